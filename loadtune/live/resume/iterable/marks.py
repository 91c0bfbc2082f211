"""What resuming a stream needs travels with its batches, since each worker has its own copy."""

import copy
import itertools
import pickle
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from loadtune.live.resume.iterable.fetcher import (
    MARK,
    Mark,
    MarkFetcher,
    forget_loaded_state,
    marked,
    opening_state,
    worker_id,
)
from loadtune.live.resume.iterable.seek import IterableSeeker
from loadtune.live.resume.progress import EpochProgress
from loadtune.live.resume.sampler_state import SamplerState, has_state
from loadtune.live.resume.throttle import SnapshotThrottle
from loadtune.pipeline.channels.channel import Channel
from loadtune.pipeline.hooks import Fetch, start_worker, with_hooks
from loadtune.pipeline.keys import Request
from loadtune.pipeline.readers.reader import Plan
from loadtune.pipeline.stage import FetchedBatch
from loadtune.pipeline.transport import StockTransport
from loadtune.records.config import Config
from loadtune.records.loader_state import SavedIterable, SavedWorker, unread_worker
from loadtune.system import lightning


class MarkDataset(torch.utils.data.IterableDataset[FetchedBatch]):
    """What torch's loader iterates in place of the dataset. Its first pass carries on from `saved`.

    `throttle` is for passes in the loop's own process.
    """

    def __init__(self, plan: Plan, saved: SavedIterable | None, throttle: SnapshotThrottle) -> None:
        self.source = plan.source
        self._hooks = plan.fetch_hooks
        self._channel = plan.channel() if plan.channel else Channel()
        self._saved = saved
        self._throttle = throttle
        self._may_be_spent = False
        self._is_in_own_worker = False

    def enter_worker(self, worker: int) -> None:
        self._is_in_own_worker = True
        self._channel.on_worker_start()
        start_worker(self._hooks, self.source, partial(self.source.enter_worker, worker))

    def __iter__(self) -> Iterator[FetchedBatch]:
        items = self._open()
        if not self._is_in_own_worker:
            return items
        fetch = with_hooks(self._hooks, self.source, lambda _: next(items))
        return map(partial(self._fetch, fetch), itertools.count())

    def _fetch(self, fetch: Fetch, number: int) -> FetchedBatch:
        fetched = fetch(Request(number, None))
        fetched.channel = self._channel
        return fetched

    def _open(self) -> Iterator[FetchedBatch]:
        saved = self._saved
        self._saved = None
        is_worker = torch.utils.data.get_worker_info() is not None
        throttle = SnapshotThrottle() if is_worker else self._throttle
        fetcher = MarkFetcher(self.source, is_worker, throttle)
        worker = worker_id()
        own = saved["marks"][worker] if saved and saved["marks"] else unread_worker()
        # torch begins with worker 0, whoever's turn it was.
        passed_turn = [marked(None, Mark(worker))] if saved and worker < saved["turn"] else []
        if own["has_ended"]:
            self._load_final_state(own["state"])
            if saved and worker not in saved["waiting"]:
                return iter(passed_turn)
        if own["batches"] and not own["has_ended"]:
            IterableSeeker(fetcher, own).seek()
        else:
            fetcher.open()
            fetcher.may_be_spent = self._may_be_spent
            self._may_be_spent = False
        # Unlike a generator, this goes on after the dataset has raised, as torch's loader does.
        return itertools.chain(passed_turn, iter(fetcher.next_marked, None))

    def _load_final_state(self, state: Any) -> None:
        dataset = self.source.dataset
        if state is not None and has_state(dataset):
            dataset.load_state_dict(copy.deepcopy(state))
            forget_loaded_state(dataset)
            self._may_be_spent = True


class MarkTransport(StockTransport):
    """Runs torch's iterator over a `MarkDataset`, and notes the marks that have no batch."""

    def __init__(
        self, iterator: Iterator[FetchedBatch], config: Config, progress: "IterableProgress"
    ) -> None:
        super().__init__(iterator, config)
        self._progress = progress

    def _take(self) -> FetchedBatch:
        fetched: FetchedBatch = next(self._iterator)
        while not fetched.notes[MARK].has_batch:
            self._progress.take_note(fetched.notes[MARK])
            fetched = next(self._iterator)
        return fetched


class _ReaderState(NamedTuple):
    """A `SavedWorker` whose later `changes` stay pickled until it is saved."""

    fields: SavedWorker
    changes: Mapping[str, bytes] = MappingProxyType({})

    def after(self, mark: Mark) -> "_ReaderState":
        fields: SavedWorker = {**self.fields, "batches": mark.batches, "has_ended": mark.has_ended}
        return _ReaderState(fields, {**self.changes, **dict(mark.changes)})

    def saved(self) -> SavedWorker:
        changes: Any = {name: pickle.loads(value) for name, value in self.changes.items()}
        return copy.deepcopy(self.fields) | changes


class IterableProgress(EpochProgress):
    """An iterable dataset's epoch, over `workers`. Unless it `has_marks`, only batches count."""

    def __init__(self, opened: SamplerState, workers: int, dataset: Any, has_marks: bool) -> None:
        super().__init__()
        self.opened = opened
        self.workers = workers
        self._dataset = dataset
        self._has_marks = has_marks
        self._turn = 0
        self._readers = [_ReaderState(unread_worker())] * max(1, workers)
        # The readers that have not begun, and whose marks are from the end of the epoch before.
        self._waiting: set[int] = set()
        state = opening_state(dataset) if has_marks and not workers else None
        if state is not None:
            self._readers = [_ReaderState({**unread_worker(), "state": state, "has_ended": True})]
            self._waiting = {0}
        # Only Lightning holds a batch back, and so may ask for the place before the last one.
        self._is_read_ahead = lightning.calling_trainer() is not None
        self._before_last: IterableProgress | None = None

    @property
    def epochs(self) -> dict[str, int]:
        return self.opened.epochs

    def carry_on(self, saved: SavedIterable) -> None:
        self.batches = saved["batches"]
        self._turn = saved["turn"]
        self._waiting = set(saved["waiting"])
        if saved["marks"]:
            self._readers = list(map(_ReaderState, saved["marks"]))

    def follow(self, earlier: "IterableProgress") -> None:
        """Persistent workers begin an epoch with the state that they ended the last with."""
        if earlier.is_complete and earlier.workers == self.workers:
            self._readers = list(earlier._readers)
            self._waiting = set(range(self.workers))

    def take_note(self, mark: Mark) -> None:
        if mark.is_astray:
            warnings.warn(
                "loadtune: on resuming, this iterable dataset did not give the batch that it gave "
                "before, from its own state or from its start. If its order has changed, samples "
                "of this epoch are missed or repeated.",
                stacklevel=2,
            )
        if mark.has_batch or mark.has_ended:
            self._readers[mark.worker] = self._readers[mark.worker].after(mark)
            self._waiting.discard(mark.worker)

    def delivered(self, fetched: FetchedBatch) -> None:
        if self._is_read_ahead:
            self._before_last = None
            before = copy.copy(self)
            before._readers = list(self._readers)
            before._waiting = set(self._waiting)
            self._before_last = before
        self.batches += 1
        if MARK not in fetched.notes:
            self._has_marks = False
        if self._has_marks:
            self.take_note(fetched.notes[MARK])
            self._turn = (fetched.notes[MARK].worker + 1) % len(self._readers)

    def saved(self, without_last: bool = False) -> SavedIterable | None:
        progress = self._before_last if without_last and self._before_last else self
        return progress._saved(asks_dataset=not (self.workers or without_last))

    def _saved(self, asks_dataset: bool) -> SavedIterable | None:
        marks = [reader.saved() for reader in self._readers]
        has_ended = not self._waiting and all(mark["has_ended"] for mark in marks)
        is_over = self.is_complete or has_ended
        if is_over and not (self._has_marks and has_state(self._dataset)):
            return None
        if is_over and asks_dataset:
            # The loop may have changed it since.
            marks[0]["state"] = copy.deepcopy(self._dataset.state_dict())
        return {
            "batches": 0 if is_over else self.batches,
            "workers": self.workers,
            "marks": marks if self._has_marks else None,
            "turn": 0 if is_over else self._turn,
            "waiting": list(range(len(marks))) if is_over else sorted(self._waiting),
            "is_over": is_over,
            "opened": self.opened.saved(),
        }
