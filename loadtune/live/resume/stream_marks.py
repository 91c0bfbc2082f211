"""An iterable dataset's own state travels with its batches, since each worker has its own copy."""

import copy
import itertools
import pickle
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from loadtune.live.resume.moments import Moment
from loadtune.live.resume.pacing import Pacer
from loadtune.live.resume.place import Place
from loadtune.pipeline.readers import Plan
from loadtune.pipeline.source import Source
from loadtune.pipeline.stage import FetchedBatch
from loadtune.pipeline.transport import StockTransport
from loadtune.records.loader_state import SavedStream, SavedWorker
from loadtune.system import frameworks, lightning, torch_internals

MARK = "mark"


class Mark(NamedTuple):
    """One worker's news. With no `state`, its last one stands."""

    worker: int
    state: bytes | None = None
    has_batch: bool = True
    has_ended: bool = False


@dataclass
class Marked:
    """A batch, as it passes through torch's loader."""

    batch: Any
    mark: Mark

    def pin_memory(self) -> "Marked":
        return replace(self, batch=torch_internals.pin_batch(self.batch))


class MarkedStream(torch.utils.data.IterableDataset[Marked]):
    """Batches a stream as torch does. Its first pass carries on from `saved`."""

    def __init__(self, source: Source, saved: SavedStream | None, is_read_ahead: bool) -> None:
        self.source, self._saved, self._may_be_spent = source, saved, False
        self._is_read_ahead = is_read_ahead

    def __iter__(self) -> Iterator[Marked]:
        info, saved, self._saved = torch.utils.data.get_worker_info(), self._saved, None
        worker, dataset, pacer = info.id if info else 0, self.source.dataset, Pacer()
        own = saved["marks"][worker] if saved and saved["marks"] else None
        if saved and worker < saved["turn"]:
            # torch begins with worker 0, whoever's turn it was.
            yield Marked(None, Mark(worker, has_batch=False))
        if saved and own:
            if own["state"] is not None:
                dataset.load_state_dict(copy.deepcopy(own["state"]))
            self._may_be_spent = own["has_ended"]
            if own["has_ended"]:
                _forget_loaded_state(dataset)
                if worker not in saved["waiting"]:
                    return
        size = self.source.batch_size or 1
        samples = self._samples(own["since"] * size if own and not own["has_ended"] else 0, own)

        def mark(has_batch: bool, has_ended: bool) -> Mark:
            # In the loop's own process, the state can be asked for when it is wanted.
            is_due = info or self._is_read_ahead
            state = pacer.take(dataset.state_dict, surely=has_ended) if is_due else None
            return Mark(worker, state, has_batch, has_ended)

        while len(taken := list(itertools.islice(samples, size))) == size:
            batch = self.source.collate_fn(taken if self.source.batched else taken[0])
            yield Marked(batch, mark(True, False))
        has_batch = bool(taken) and not self.source.drop_last
        yield Marked(self.source.collate_fn(taken) if has_batch else None, mark(has_batch, True))

    def _samples(self, passed_over: int, loaded: SavedWorker | None) -> Iterator[Any]:
        dataset, may_be_spent, self._may_be_spent = self.source.dataset, self._may_be_spent, False
        samples = iter(dataset)
        first = list(itertools.islice(samples, 1))
        if loaded:
            _forget_loaded_state(dataset)
        if may_be_spent and not first:
            # The state was that of a finished pass, and this one has only used it up.
            samples = iter(dataset)
        return itertools.islice(itertools.chain(first, samples), passed_over, None)


def _forget_loaded_state(dataset: Any) -> None:
    """A Hugging Face stream would begin every later pass there too."""
    if frameworks.is_from(dataset, "datasets"):
        dataset.load_state_dict({})


class MarkedTransport(StockTransport):
    """Unwraps the batches. Each one's mark goes in its notes."""

    def __init__(self, iterator: Iterator[Marked], plan: Plan, place: "StreamPlace") -> None:
        super().__init__(iterator, plan)
        self._place = place

    def __next__(self) -> FetchedBatch:
        while not (fetched := super().__next__()).batch.mark.has_batch:
            self._place.take_note(fetched.batch.mark)
            self._drawn -= 1
        fetched.notes[MARK] = fetched.batch.mark
        fetched.batch = fetched.batch.batch
        return fetched


class StreamPlace(Place):
    """An iterable dataset's epoch, over `workers`. `dataset` is given where it has a state."""

    def __init__(self, opened: Moment, workers: int, dataset: Any = None) -> None:
        super().__init__()
        self._opened, self.workers, self._dataset = opened, workers, dataset
        self._has_marks, self._turn, self._waiting = dataset is not None, 0, set[int]()
        # For each worker: its last state, its batches since, and whether it has ended.
        self._marks: list[tuple[bytes | None, int, bool]] = [(None, 0, False)] * max(1, workers)
        # Only Lightning holds a batch back, and so may ask for the place before the last one.
        self.is_read_ahead = lightning.calling_lightning_trainer() is not None
        self._before_last: StreamPlace | None = None

    def carry_on(self, saved: SavedStream) -> None:
        self.batches, self._turn = saved["batches"], saved["turn"]
        self._waiting = set(saved["waiting"])
        for worker, own in enumerate(saved["marks"] or ()):
            state = None if own["state"] is None else pickle.dumps(own["state"])
            self._marks[worker] = state, own["since"], own["has_ended"]

    def follow(self, earlier: "StreamPlace") -> None:
        """Persistent workers begin an epoch with the state that they ended the last with."""
        if earlier.is_complete and earlier.workers == self.workers:
            self._marks, self._waiting = list(earlier._marks), set(range(self.workers))

    def take_note(self, mark: Mark) -> None:
        if not (mark.has_batch or mark.has_ended):
            return
        state, since, has_ended = self._marks[mark.worker]
        if mark.state is None and has_ended:
            state, since = None, 0
        state, since = (state, since + 1) if mark.state is None else (mark.state, 0)
        self._marks[mark.worker] = state, since, mark.has_ended
        self._waiting.discard(mark.worker)

    def delivered(self, fetched: FetchedBatch) -> None:
        if self.is_read_ahead:
            self._before_last = None
            before = self._before_last = copy.copy(self)
            before._marks, before._waiting = list(self._marks), set(self._waiting)
        self.batches += 1
        self._has_marks &= MARK in fetched.notes
        if self._has_marks:
            self.take_note(fetched.notes[MARK])
            self._turn = (fetched.notes[MARK].worker + 1) % len(self._marks)

    def saved(self, without_last: bool = False) -> SavedStream | None:
        place = self._before_last if without_last and self._before_last else self
        return place._saved(asks_dataset=not (self.workers or without_last))

    def _saved(self, asks_dataset: bool) -> SavedStream | None:
        marks: list[SavedWorker] = [
            {"state": pickle.loads(state) if state else None, "since": since, "has_ended": ended}
            for state, since, ended in self._marks
        ]
        is_over = self.is_complete or (not self._waiting and all(m["has_ended"] for m in marks))
        if self._has_marks and asks_dataset and (self.batches or is_over):
            marks[0].update({"state": copy.deepcopy(self._dataset.state_dict()), "since": 0})
        if is_over and not self._has_marks:
            return None
        return {
            "batches": 0 if is_over else self.batches,
            "workers": self.workers,
            "marks": marks if self._has_marks else None,
            "turn": 0 if is_over else self._turn,
            "waiting": list(range(len(marks))) if is_over else sorted(self._waiting),
            "is_over": is_over,
            "opened": self._opened.saved(),
        }
