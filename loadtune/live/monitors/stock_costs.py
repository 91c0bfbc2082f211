"""What a stock loader's batches and its workers' starts cost, as seen from outside it."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, ClassVar

from torch.utils.data import DataLoader

from loadtune.live.monitors.job import JobCounts
from loadtune.measure import usage
from loadtune.measure.meter import Timing
from loadtune.measure.worker_timings import WorkerTimings
from loadtune.pipeline.stage import FetchedBatch
from loadtune.records.record import Costs
from loadtune.search import passive
from loadtune.system.clock import perf_counter
from loadtune.system.machine import allowed_cores
from loadtune.system.stopwatch import sees_queueing

# Resuming persistent workers takes less than this, and starting any takes more.
_RESUMING_SECONDS = 0.002
# A mean below this share of the first epoch's has had later epochs that were far cheaper.
_WARMED = 0.7


class StockCosts:
    """Adds up the costs of one stock loader that has `workers`."""

    # One loader's workers are not "other programs" to another loader of the same job.
    _all: ClassVar["weakref.WeakSet[StockCosts]"] = weakref.WeakSet()

    def __init__(self, workers: int) -> None:
        self.timings = WorkerTimings(workers)
        self._workers = workers
        self._pids: list[int] = []
        self._receiving = 0.0
        self._first_epoch: passive.ReaderCosts | None = None
        # How many starts have been timed, and what they took in all, with stopping.
        self._starts = 0
        self._starting = 0.0
        # When the last iterator was asked for; and what making it took, if that start is untimed.
        self._asked_at = 0.0
        self._launch: tuple[float, float] | None = None
        self._all.add(self)
        self._others = usage.ForeignLoad(self._all_workers)

    @classmethod
    def _all_workers(cls) -> tuple[list[int], float]:
        """The pids and the CPU time of every monitored loader's workers."""
        every = list(cls._all)
        pids = [pid for costs in every for pid in costs._pids]
        return pids, sum(costs.timings.workers_cpu for costs in every)

    @contextmanager
    def starting(self, loader: DataLoader[Any], method: str) -> Iterator[None]:
        """Goes round the making of torch's iterator, and has its workers time their batches."""
        self._count_start()
        self._asked_at = perf_counter()
        is_timed = 0 < loader.num_workers == self._workers
        with self.timings.in_workers_of(loader, method) if is_timed else nullcontext():
            yield

    def epoch_started(self, pids: list[int], opening_seconds: float) -> None:
        if pids and pids != self._pids and opening_seconds > _RESUMING_SECONDS:
            self._launch = self._asked_at, opening_seconds
        self._pids = pids

    def batch_arrived(self, fetched: FetchedBatch, timing: Timing) -> None:
        self._receiving += timing.receive
        if not self._workers:
            self.timings.add(fetched.cost)

    def epoch_ended(self, is_complete: bool, stopping_seconds: float) -> None:
        if is_complete:
            self._first_epoch = self._first_epoch or self.timings.reading()
            if self._launch is not None:
                self._starting += stopping_seconds
        self._count_start()

    def has_warmed(self) -> bool:
        """Whether later epochs' batches were far cheaper than the first's."""
        cold = self._first_epoch
        mean = self.timings.reading()
        if cold is None or mean is None:
            return False
        return mean.cpu + mean.wait < _WARMED * (cold.cpu + cold.wait)

    def seen(self, totals: JobCounts, costs: Costs) -> passive.RunSummary:
        """All that has been observed, for the passive search."""
        starts = self._starts if self._launch is None else self._starts + 1
        starting = min(totals.waited, self._starting + self._last_start())
        return passive.RunSummary(
            waited=(totals.waited - starting) / totals.batches,
            receive=self._receiving / totals.batches,
            costs=costs,
            startup=starting / starts if starts else None,
            others=self._others.cores(),
            all_cores=len(allowed_cores()),
            sees_queueing=sees_queueing(),
        )

    def _last_start(self) -> float:
        """The time until the last worker began its first batch. A spawned one imports first."""
        if self._launch is None:
            return 0.0
        asked_at, opening = self._launch
        return max(opening, self.timings.last_start - asked_at)

    def _count_start(self) -> None:
        if self._launch is not None:
            self._starts += 1
            self._starting += self._last_start()
        self._launch = None
