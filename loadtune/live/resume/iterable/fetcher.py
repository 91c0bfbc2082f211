"""One reader's pass over an iterable dataset: its batches, each with what resuming needs."""

import copy
import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from loadtune.live.resume.iterable.draws import IterableDraws
from loadtune.live.resume.sampler_state import encode_rng_state, has_state, named_generators
from loadtune.live.resume.throttle import SnapshotThrottle
from loadtune.pipeline.fetch.iterable import IterableFetcher
from loadtune.pipeline.keys import Request
from loadtune.pipeline.source import Source
from loadtune.pipeline.stage import NO_COST, FetchedBatch
from loadtune.state.values.digest import checksums_by_path
from loadtune.system import frameworks
from loadtune.system.generators import generator_state

# The name of the note that holds a batch's `Mark`.
MARK = "mark"


class Mark(NamedTuple):
    """How far one reader has come. `changes` holds its `SavedWorker`'s new fields, pickled."""

    worker: int
    batches: int = 0
    changes: tuple[tuple[str, bytes], ...] = ()
    has_batch: bool = False
    has_ended: bool = False
    # Set once, if a resumed pass could not be brought to where it was saved.
    is_astray: bool = False


class _MarkWriter:
    """Gathers the fields of one reader's `SavedWorker` that have changed since its last mark."""

    def __init__(self, throttle: SnapshotThrottle) -> None:
        self.throttle = throttle
        self._changes: dict[str, bytes] = {}
        self._draws_told = 0

    def add(self, fields: dict[str, bytes]) -> None:
        self._changes |= fields

    def add_surely(self, take: Callable[[], dict[str, bytes]]) -> bool:
        """Adds what `take` returns, whatever that costs. Returns False if it raised."""
        fields = self.throttle.take(take, surely=True)
        self.add(fields or {})
        return fields is not None

    def take_changes(self, draws: IterableDraws) -> tuple[tuple[str, bytes], ...]:
        if len(draws.log) > self._draws_told:
            self._draws_told = len(draws.log)
            self.add(_pickled(draws=draws.log))
        changes = tuple(self._changes.items())
        self._changes = {}
        return changes


class MarkFetcher(IterableFetcher):
    """Fetches an iterable dataset's batches, each with a `Mark` in its notes.

    The last item of a pass may hold a mark and no batch.
    """

    def __init__(self, source: Source, alone: bool, throttle: SnapshotThrottle) -> None:
        super().__init__(source, alone)
        self.draws = IterableDraws()
        # Set if a resumed pass could not be brought to where it was saved.
        self.is_astray = False
        # Whether a state has been loaded that may be that of a finished pass.
        self.may_be_spent = False
        # Whether a state has been loaded that no sample has been read from yet.
        self.is_loaded = False
        self._marks = _MarkWriter(throttle)

    def open(self) -> None:
        self.draws = IterableDraws()
        self._marks = _MarkWriter(self._marks.throttle)
        self._marks.add(_pickled(state=None, at=0, check=None, start=None, draws=[]))
        self._marks.add_surely(self._start_fields)
        with self.draws:
            super().open()

    def fetch(self, request: Request) -> FetchedBatch:
        self.stopwatch.start()
        if not request.number:
            self.open()
        fetched = self.next_marked()
        fetched.number = request.number
        fetched.cost = self.stopwatch.stop()
        return fetched

    def next_marked(self) -> FetchedBatch:
        """The next item of a pass that is open. Raises StopIteration after the last."""
        if self.has_ended:
            raise StopIteration
        dataset = self.source.dataset
        marks = self._marks
        is_stateful = has_state(dataset) or has_state(self.iterator)
        position = marks.throttle.take(self._position) if is_stateful else None
        self.draws.batch = self.batches
        with self.draws:
            made = self.read_batch()
        if self.has_ended:
            if not marks.add_surely(lambda: _pickled(state=state_of(dataset))):
                marks.add(_pickled(state=None))
        elif position is not None:
            marks.add_surely(lambda: _checked(*position, made[0]))
        changes = marks.take_changes(self.draws)
        mark = Mark(worker_id(), self.batches, changes, bool(made), self.has_ended, self.is_astray)
        self.is_astray = False
        return marked(made[0] if made else None, mark)

    def _take(self, count: int) -> list[Any]:
        samples = super()._take(count)
        if self.is_loaded:
            self.is_loaded = False
            forget_loaded_state(self.source.dataset)
        if self.may_be_spent and not samples:
            # This pass has only used up that state.
            self.iterator = iter(self.source.dataset)
            samples = super()._take(count)
        self.may_be_spent = False
        return samples

    def _start_fields(self) -> dict[str, bytes]:
        state = opening_state(self.source.dataset)
        return _pickled(start={"state": state, "generators": self._own_generators()})

    def _position(self) -> tuple[dict[str, bytes], dict[str, Any]]:
        """The fields for the position before a batch, and its check but for the batch's digests."""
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
        return {name: encode_rng_state(generator_state(generator)) for name, generator in found}


def marked(batch: Any, mark: Mark) -> FetchedBatch:
    return FetchedBatch(0, batch, NO_COST, notes={MARK: mark})


def worker_id() -> int:
    """This worker's id, or 0 in the loop's process."""
    info = torch.utils.data.get_worker_info()
    return 0 if info is None else info.id


def _pickled(**fields: Any) -> dict[str, bytes]:
    return {name: pickle.dumps(value) for name, value in fields.items()}


def _checked(fields: dict[str, bytes], check: dict[str, Any], batch: Any) -> dict[str, bytes]:
    return fields | _pickled(check=check | {"digests": checksums_by_path(batch)})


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
    """Has a Hugging Face dataset forget a loaded state, at which it would begin every pass."""
    if frameworks.is_from(dataset, "datasets"):
        dataset.load_state_dict({})
