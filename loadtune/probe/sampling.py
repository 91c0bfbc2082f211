"""Trials on samples: what reading costs among many workers, in a fraction of a batch's time."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from statistics import fmean
from typing import Any

from loadtune.loader.pools import Pool
from loadtune.loader.tasks import Feed, Tasks
from loadtune.probe.passes import take_parcel
from loadtune.records.config import Config
from loadtune.records.record import Trial
from loadtune.system import usage
from loadtune.system.usage import Cost

# Stopping workers takes about half as long as starting them, and is not waited for here.
_WITH_STOPPING = 1.5
# Idle workers have nothing to finish.
_GRACE_SECONDS = 0.1


class SampleReaders:
    """One pool serves every count up to its size: the rest of its workers are given no keys."""

    def __init__(self, open_pool: Callable[[Config], AbstractContextManager[Pool]]) -> None:
        self._open_pool, self._stack, self._size = open_pool, ExitStack(), 0

    def measure(self, items: list[Any], patience: float, deadline: float) -> Trial:
        """A worker for each of `items` reads an excerpt of it, all at the same time."""
        workers, startup = len(items), None
        if workers > self._size:
            self.close()
            began = time.perf_counter()
            self._pool = self._stack.enter_context(self._open_pool(Config(num_workers=workers)))
            self._size = workers
            # They must all be running before any is timed.
            self._costs([[]] * workers, patience, deadline)
            startup = (time.perf_counter() - began) * _WITH_STOPPING
        costs = self._costs(items, patience, deadline)
        return Trial(
            config=Config(num_workers=workers),
            startup_seconds=startup,
            steady_seconds=fmean(cost.seconds for cost in costs) / workers,
            batch_cpu_seconds=fmean(cost.cpu for cost in costs),
            batch_wait_seconds=fmean(cost.waiting for cost in costs),
            worker_bytes=usage.memory_bytes(self._pool.pids[:1])[1],
        )

    def close(self) -> None:
        if self._size:
            self._size = 0
            with self._stack:
                self._pool.close(_GRACE_SECONDS)

    def _costs(self, items: list[Any], patience: float, deadline: float) -> list[Cost]:
        feed = Feed(Tasks(iter(items)))
        self._pool.begin(feed, None)
        return [take_parcel(self._pool, feed, patience, deadline)[0].cost for _ in items]
