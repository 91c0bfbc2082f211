"""Trials on samples: what reading costs among many workers, in a fraction of a batch's time."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from statistics import fmean
from typing import Any

from loadtune.pipeline.keys import Keys
from loadtune.pipeline.readers import Plan, Reader
from loadtune.pipeline.transport import Timeouts
from loadtune.probe.trials.environment import ProbeEnvironment
from loadtune.probe.trials.epoch import good_batches, pipeline_on
from loadtune.records.record import Trial
from loadtune.search.model.statistics import WITH_STOPPING
from loadtune.system.clock import perf_counter
from loadtune.system.stopwatch import Cost


class SampleReaders:
    """One pool serves every count up to its size: the rest of its workers are given no keys."""

    def __init__(self, environment: ProbeEnvironment) -> None:
        self._environment = environment
        self._stack = ExitStack()
        self._size = 0

    def measure(
        self,
        plan: Plan,
        items: list[Any],
        patience: Timeouts,
        open_reader: Callable[[], AbstractContextManager[Reader]],
    ) -> Trial:
        """A worker for each of `items` reads an excerpt of it, all at the same time."""

        def costs_of(items: list[Any]) -> list[Cost]:
            stage = pipeline_on(self._reader, plan, Keys(items), patience)
            return [fetched.cost for fetched in good_batches(stage, patience.deadline)]

        workers = plan.config.num_workers
        startup = None
        if workers > self._size:
            self.close()
            began = perf_counter()
            self._reader = self._stack.enter_context(open_reader())
            self._size = workers
            # They must all be running before any is timed.
            costs_of([[]] * workers)
            startup = (perf_counter() - began) * WITH_STOPPING
        costs = costs_of(items)
        return Trial(
            config=plan.config,
            startup_seconds=startup,
            steady_seconds=fmean(cost.seconds for cost in costs) / workers,
            batch_cpu_seconds=fmean(cost.cpu for cost in costs),
            batch_wait_seconds=fmean(cost.waiting for cost in costs),
            worker_bytes=self._environment.memory_bytes(self._reader.pids[:1])[1],
        )

    def close(self) -> None:
        self._size = 0
        self._stack.close()
