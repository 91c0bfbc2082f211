"""How far the loop has come in an iterable dataset's epoch, by the marks of its batches."""

import copy
import pickle
import warnings
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from loadtune.live.resume.iterable.fetcher import (
    MARK,
    Mark,
    opening_state,
)
from loadtune.live.resume.progress import EpochProgress
from loadtune.live.resume.sampler_state import SamplerState, has_state
from loadtune.pipeline.stage import FetchedBatch
from loadtune.records.loader_state import SavedIterable, SavedWorker, unread_worker
from loadtune.system import lightning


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
