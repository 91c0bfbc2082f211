"""What a stock loader's batches cost, added up where they are made. Seen from outside, a worker
that waits for storage looks like one that queues for a core, or has nothing to do."""

import ctypes
import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.machinery import PathFinder
from typing import Any

from loadtune.search.passive import Reading
from loadtune.system import torch_internals
from loadtune.system.clock import process_time
from loadtune.system.stopwatch import Cost, Stopwatch

# Enough to show a slow tail, and little to save.
_KEPT = 64


class _Sums(ctypes.Structure):
    """Over a number of batches."""

    _fields_ = tuple((name, ctypes.c_double) for name in ("count", *Cost._fields[1:]))


class _Row(ctypes.Structure):
    """One reader, and those that take its place in later epochs. Only that reader writes here."""

    _fields_ = (
        ("first", _Sums),
        ("later", _Sums),
        ("recent", ctypes.c_float * _KEPT),
        # When its last first batch began; CPU time between batches; and CPU time in all.
        *((name, ctypes.c_double) for name in ("began", "sending", "all_cpu")),
    )

    def add(self, cost: Cost, is_first: bool) -> None:
        sums = self.first if is_first else self.later
        if is_first:
            self.began = cost.began
        else:
            self.recent[int(sums.count) % _KEPT] = cost.cpu + cost.waiting
        sums.seconds += cost.seconds
        sums.cpu += cost.cpu
        sums.waiting += cost.waiting
        sums.helped += cost.helped
        sums.count += 1


@dataclass
class _TimedStart:
    """Stands in for `worker_init_fn`. It holds the rows for as long as torch holds the workers."""

    rows: Any
    users_own: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        self._row = self.rows[worker % len(self.rows)]
        self._stopwatch = Stopwatch(alone=True)
        self._mark = 0.0
        self._is_fetching = False
        torch_internals.wrap_fetching(self._timed)
        if self.users_own is not None:
            self.users_own(worker)

    def _timed(self, fetch: Callable[[], Any]) -> Any:
        if self._is_fetching:
            # The dataset reads through a loader of its own.
            return fetch()
        self._is_fetching = True
        self._stopwatch.start()
        try:
            batch = fetch()
        finally:
            self._is_fetching = False
        cost = self._stopwatch.stop()
        row = self._row
        mark = self._mark
        self._mark = _cpu()
        row.add(cost, is_first=not mark)
        row.all_cpu += self._mark - mark
        row.sending += self._mark - mark - cost.cpu if mark else 0.0
        return batch


def _cpu() -> float:
    return max(process_time(), 1e-9)


class WorkerTimings:
    """For one loader, over all its epochs."""

    def __init__(self, workers: int) -> None:
        self._rows: Any = multiprocessing.RawArray(_Row, workers) if workers else [_Row()]

    def add(self, cost: Cost) -> None:
        """A batch that the loop's own process made."""
        self._rows[0].add(cost, is_first=not self._rows[0].first.count)

    @contextmanager
    def in_workers_of(self, loader: Any, method: str) -> Iterator[None]:
        """Times the workers that `loader` starts meanwhile."""
        settings = vars(loader)
        own = settings.get("worker_init_fn")
        if "worker_init_fn" not in settings or isinstance(own, _TimedStart) or not _reaches(method):
            yield
            return
        settings["worker_init_fn"] = _TimedStart(self._rows, own)
        try:
            yield
        finally:
            settings["worker_init_fn"] = own

    @property
    def workers_cpu(self) -> float:
        return sum(row.all_cpu for row in self._rows)

    @property
    def last_start(self) -> float:
        """When the last reader to start began its first batch."""
        return max(row.began for row in self._rows)

    def reading(self) -> Reading | None:
        """None until a batch has been timed."""
        first, later = (self._total(part) for part in ("first", "later"))
        if not (usual := later if later.count else first).count:
            return None
        cpu = usual.cpu / usual.count
        wait = usual.waiting / usual.count
        kept = [row.recent[: min(int(row.later.count), _KEPT)] for row in self._rows]
        share = max(1, _KEPT // len(kept))
        return Reading(
            cpu=cpu,
            wait=wait,
            send=max(0.0, sum(row.sending for row in self._rows)) / usual.count,
            first_use=max(0.0, (first.cpu + first.waiting) / max(1, first.count) - cpu - wait),
            crowding=(usual.seconds - usual.waiting) / max(usual.cpu, 1e-9),
            helped=usual.helped / usual.count,
            recent=tuple(round(seconds, 6) for each in kept for seconds in each[:share])[:_KEPT],
        )

    def _total(self, part: str) -> _Sums:
        each = [getattr(row, part) for row in self._rows]
        return _Sums(*(sum(getattr(sums, field[0]) for sums in each) for field in _Sums._fields_))


def _reaches(method: str) -> bool:
    """Another library's processes cannot be sent the rows, and a new interpreter must find us."""
    is_standard = method in multiprocessing.get_all_start_methods()
    return method == "fork" or (is_standard and PathFinder.find_spec("loadtune") is not None)
