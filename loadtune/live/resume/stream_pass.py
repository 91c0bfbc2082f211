"""One reader's pass over an iterable dataset: its batches, each with what resuming needs."""

import copy
import itertools
import pickle
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from loadtune.live.resume.sampler_state import has_state, named_generators, to_text
from loadtune.live.resume.stream_draws import StreamDraws
from loadtune.live.resume.throttle import SnapshotThrottle
from loadtune.pipeline.channels.channel import Channel, Parcel
from loadtune.pipeline.source import Source
from loadtune.state.summary import digests
from loadtune.system import frameworks, torch_internals
from loadtune.system.accelerator.capture import other_captures_ignored
from loadtune.system.snapshot import generator_state


class Mark(NamedTuple):
    """One reader's news. `changes` holds the fields of its `SavedWorker` that are new, pickled."""

    worker: int
    batches: int = 0
    changes: tuple[tuple[str, bytes], ...] = ()
    has_batch: bool = False
    has_ended: bool = False
    # Set once, if a resumed pass could not be brought to where it was saved.
    is_astray: bool = False


@dataclass
class Marked:
    """A batch, as it passes through torch's loader."""

    batch: Any
    mark: Mark
    # How it leaves a worker. With None, as torch sends it.
    channel: Channel | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        if self.channel is None:
            return Marked, (self.batch, self.mark)
        return _opened, (self.channel.send(self.batch), self.mark)

    def pin_memory(self) -> "Marked":
        with other_captures_ignored():
            return replace(self, batch=torch_internals.pin_batch(self.batch))


def _opened(parcel: Parcel, mark: Mark) -> Marked:
    return Marked(parcel.open().batch, mark)


class StreamPass(Iterator[Marked]):
    """Batches a stream as torch does, once it has been opened. Its last item may hold no batch."""

    iterator: Iterator[Any]

    def __init__(self, source: Source, throttle: SnapshotThrottle) -> None:
        info = torch.utils.data.get_worker_info()
        self.worker = info.id if info else 0
        self.source = source
        self.draws = StreamDraws()
        self.batches = 0
        self.has_ended = False
        self.is_astray = False
        # Whether a state has been loaded that may be that of a finished pass.
        self.may_be_spent = False
        # Whether a state has been loaded that no sample has been read from yet.
        self.is_loaded = False
        self.on_sample: Callable[[Any], None] | None = None
        self._throttle = throttle
        self._changes: dict[str, bytes] = {}
        self._draws_told = 0

    def open(self, samples: Iterator[Any] | None = None) -> None:
        """Starts at the beginning of the dataset, or of `samples`, and forgets the pass before."""
        self._changes |= _pickled(state=None, at=0, check=None, start=None, draws=[])
        self._changes |= self._throttle.take(self._start, surely=True) or {}
        with self.draws:
            self.iterator = iter(self.source.dataset if samples is None else samples)

    def __next__(self) -> Marked:
        if self.has_ended:
            raise StopIteration
        dataset = self.source.dataset
        is_stateful = has_state(dataset) or has_state(self.iterator)
        place = self._throttle.take(self._place) if is_stateful else None
        self.draws.batch = self.batches
        with self.draws:
            made = self.read_batch()
        if self.has_ended:
            final = self._throttle.take(lambda: _pickled(state=state_of(dataset)), surely=True)
            self._changes |= final or _pickled(state=None)
        elif place is not None:
            self._changes |= (
                self._throttle.take(lambda: _checked(*place, made[0]), surely=True) or {}
            )
        if len(self.draws.log) > self._draws_told:
            self._draws_told = len(self.draws.log)
            self._changes |= _pickled(draws=self.draws.log)
        changes = tuple(self._changes.items())
        self._changes = {}
        mark = Mark(self.worker, self.batches, changes, bool(made), self.has_ended, self.is_astray)
        self.is_astray = False
        return Marked(made[0] if made else None, mark)

    def read_batch(self) -> list[Any]:
        """The next batch in a list, or an empty list."""
        source = self.source
        size = self.source.batch_size or 1
        self.batches += 1
        taken = self._take(size)
        if self.is_loaded:
            self.is_loaded = False
            forget_loaded_state(source.dataset)
        if self.may_be_spent and not taken:
            # This pass has only used up that state.
            self.iterator = iter(source.dataset)
            taken = self._take(size)
        self.may_be_spent = False
        self.has_ended = len(taken) < size
        if not taken or (self.has_ended and source.drop_last):
            return []
        return [source.collate_fn(taken if source.batched else taken[0])]

    def _take(self, count: int) -> list[Any]:
        # `islice` would call `iter` again, which rewinds a stream that is its own iterator.
        coming = map(next, itertools.repeat(self.iterator, count))
        if self.on_sample is None:
            return list(coming)
        taken = []
        for sample in coming:
            self.on_sample(sample)
            taken.append(sample)
        return taken

    def _start(self) -> dict[str, bytes]:
        state = opening_state(self.source.dataset)
        return _pickled(start={"state": state, "generators": self._own_generators()})

    def _place(self) -> tuple[dict[str, bytes], dict[str, Any]]:
        """The fields for the place before a batch, and its check but for the batch's digests."""
        if not self.batches:
            # Until a generator has run, its dataset's state may be the last pass's.
            return _pickled(state=None, at=0), {"iterator": None, "generators": {}}
        dataset = self.source.dataset
        iterator = self.iterator
        check = {
            "iterator": None if iterator is dataset else copy.deepcopy(state_of(iterator)),
            "generators": self._own_generators() | self.draws.saved(),
        }
        return _pickled(state=state_of(dataset), at=self.batches), check

    def _own_generators(self) -> dict[str, str]:
        found = named_generators(self.source.dataset).items()
        return {name: to_text(generator_state(generator)) for name, generator in found}


def _pickled(**fields: Any) -> dict[str, bytes]:
    return {name: pickle.dumps(value) for name, value in fields.items()}


def _checked(place: dict[str, bytes], check: dict[str, Any], batch: Any) -> dict[str, bytes]:
    return place | _pickled(check=check | {"digests": digests(batch)})


def state_of(item: Any) -> Any:
    return item.state_dict() if has_state(item) else None


def opening_state(dataset: Any) -> Any:
    """The state that a pass which is opened now starts from, if the dataset has one.

    A Hugging Face stream starts afresh, and gives that of whichever pass ran last.
    """
    if not frameworks.is_from(dataset, "datasets"):
        # torch's loader never asks for it, so the job must not fail of that.
        with suppress(Exception):
            return copy.deepcopy(state_of(dataset))
    return None


def forget_loaded_state(dataset: Any) -> None:
    """A Hugging Face stream would begin every later pass there too."""
    if frameworks.is_from(dataset, "datasets"):
        dataset.load_state_dict({})
