"""Times a stock loader's batches in its workers, and adds them up in shared memory.

Seen from outside, a worker that waits for storage looks like one that queues for a core, or has
nothing to do.
"""

import ctypes
import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from typing import Any

from torch.utils.data import DataLoader

from loadtune.measure.window import KEPT_BATCH_TIMES
from loadtune.search.passive import ReaderCosts
from loadtune.system import torch_internals
from loadtune.system.clock import process_time
from loadtune.system.stopwatch import Cost, Stopwatch


class _CostSums(ctypes.Structure):
    """The fields of `Cost`, summed over `count` batches."""

    _fields_ = (
        ("count", ctypes.c_double),
        ("seconds", ctypes.c_double),
        ("cpu", ctypes.c_double),
        ("waiting", ctypes.c_double),
        ("helped", ctypes.c_double),
    )

    def add(self, cost: "Cost | _CostSums", count: float = 1) -> None:
        self.seconds += cost.seconds
        self.cpu += cost.cpu
        self.waiting += cost.waiting
        self.helped += cost.helped
        self.count += count


class _WorkerRow(ctypes.Structure):
    """The sums of the workers with one id, over all epochs. Only the running one writes here."""

    _fields_ = (
        # Each worker's first batch, which sets things up; and all its others.
        ("first", _CostSums),
        ("later", _CostSums),
        # A ring of the later batches' seconds.
        ("recent", ctypes.c_float * KEPT_BATCH_TIMES),
        # When the latest worker began its first batch.
        ("began", ctypes.c_double),
        # CPU time between two batches, and in all.
        ("sending", ctypes.c_double),
        ("all_cpu", ctypes.c_double),
    )

    def add(self, cost: Cost, is_first: bool) -> None:
        if is_first:
            self.began = cost.began
            self.first.add(cost)
        else:
            later = self.later
            self.recent[int(later.count) % KEPT_BATCH_TIMES] = cost.cpu + cost.waiting
            later.add(cost)

    def recent_seconds(self, most: int) -> list[float]:
        return self.recent[: min(int(self.later.count), most)]


class _FetchTimer:
    """Times each fetch in one worker, and adds it to that worker's row."""

    def __init__(self, row: _WorkerRow) -> None:
        self._row = row
        self._stopwatch = Stopwatch(alone=True)
        self._cpu_after_last: float | None = None
        self._is_fetching = False

    def __call__(self, fetch: Callable[[], Any]) -> Any:
        if self._is_fetching:
            # The dataset reads through a loader of its own.
            return fetch()
        self._is_fetching = True
        self._stopwatch.start()
        try:
            batch = fetch()
        finally:
            self._is_fetching = False
        self._add(self._stopwatch.stop())
        return batch

    def _add(self, cost: Cost) -> None:
        row = self._row
        before = self._cpu_after_last
        now = process_time()
        self._cpu_after_last = now
        row.add(cost, is_first=before is None)
        if before is None:
            row.all_cpu += now
        else:
            row.all_cpu += now - before
            row.sending += now - before - cost.cpu


class _TimingInitFn:
    """A `worker_init_fn` that installs a `_FetchTimer`, and then calls the user's own.

    It keeps the rows alive for as long as torch keeps the workers.
    """

    def __init__(
        self, rows: "ctypes.Array[_WorkerRow]", users_own: Callable[[int], None] | None
    ) -> None:
        self._rows = rows
        self._users_own = users_own

    def __call__(self, worker: int) -> None:
        torch_internals.wrap_fetching(_FetchTimer(self._rows[worker % len(self._rows)]))
        if self._users_own is not None:
            self._users_own(worker)


class WorkerTimings:
    """What one loader's batches have cost to make, over all its epochs."""

    def __init__(self, workers: int) -> None:
        self._rows = (
            multiprocessing.RawArray(_WorkerRow, workers) if workers else (_WorkerRow * 1)()
        )

    def add(self, cost: Cost) -> None:
        """Adds a batch that the loop's own process made."""
        row = self._rows[0]
        row.add(cost, is_first=not row.first.count)

    @contextmanager
    def in_workers_of(self, loader: DataLoader[Any], method: str) -> Iterator[None]:
        """Times the workers that `loader` starts inside this block, by the start `method`."""
        # Straight into its dict, past any property or `__setattr__` of a subclass.
        settings = vars(loader)
        users_own = settings.get("worker_init_fn")
        is_timed_already = isinstance(users_own, _TimingInitFn)
        if "worker_init_fn" not in settings or is_timed_already or not _can_send_rows(method):
            yield
            return
        settings["worker_init_fn"] = _TimingInitFn(self._rows, users_own)
        try:
            yield
        finally:
            settings["worker_init_fn"] = users_own

    @property
    def workers_cpu(self) -> float:
        return sum(row.all_cpu for row in self._rows)

    @property
    def last_start(self) -> float:
        """When the last worker to start began its first batch."""
        return max(row.began for row in self._rows)

    def reading(self) -> ReaderCosts | None:
        """Returns the mean costs of a batch, or None until one has been timed."""
        first = _total(row.first for row in self._rows)
        later = _total(row.later for row in self._rows)
        usual = later if later.count else first
        if not usual.count:
            return None
        cpu = usual.cpu / usual.count
        wait = usual.waiting / usual.count
        first_batch = (first.cpu + first.waiting) / max(1, first.count)
        return ReaderCosts(
            cpu=cpu,
            wait=wait,
            send=max(0.0, sum(row.sending for row in self._rows)) / usual.count,
            first_use=max(0.0, first_batch - cpu - wait),
            crowding=(usual.seconds - usual.waiting) / max(usual.cpu, 1e-9),
            helped=usual.helped / usual.count,
            recent=self._recent_seconds(),
        )

    def _recent_seconds(self) -> tuple[float, ...]:
        """Returns the times of some recent batches, an equal share from each worker."""
        share = max(1, KEPT_BATCH_TIMES // len(self._rows))
        times = [seconds for row in self._rows for seconds in row.recent_seconds(share)]
        return tuple(round(seconds, 6) for seconds in times[:KEPT_BATCH_TIMES])


def _total(parts: Iterable[_CostSums]) -> _CostSums:
    total = _CostSums()
    for part in parts:
        total.add(part, part.count)
    return total


def _can_send_rows(method: str) -> bool:
    """Whether workers that are started by `method` can be given a `_TimingInitFn`.

    Another library's processes cannot take shared memory, and a new interpreter must find loadtune.
    """
    if method == "fork":
        return True
    is_standard = method in multiprocessing.get_all_start_methods()
    return is_standard and PathFinder.find_spec("loadtune") is not None
