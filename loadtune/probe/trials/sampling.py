"""Trials on samples: what reading costs among many workers, in a fraction of a batch's time."""

import math
from contextlib import ExitStack
from statistics import fmean
from typing import Any

from loadtune.pipeline.keys import Keys
from loadtune.pipeline.readers.reader import Plan
from loadtune.pipeline.transport import Timeouts
from loadtune.probe.trials.loader import TrialLoader, good_batches, pipeline_on
from loadtune.probe.trials.readers import FetchMode
from loadtune.records.config import Config
from loadtune.records.record import Trial
from loadtune.search.model.cost_model import CostModel
from loadtune.search.model.statistics import WITH_STOPPING
from loadtune.system.clock import perf_counter
from loadtune.system.stopwatch import Cost


class SamplingPool:
    """Workers that each read an excerpt of a batch, all at the same time.

    One pool serves every count up to its size: the rest of its workers are given no keys.
    """

    def __init__(self, loader: TrialLoader, model: CostModel) -> None:
        self._loader = loader
        self._model = model
        self._stack = ExitStack()
        self._size = 0

    def suits_dataset(self) -> bool:
        """Whether a few samples tell what a batch costs."""
        source = self._loader.source
        if source.iterable or not source.batched:
            return False
        if source.reads_one_by_one:
            return True
        # The dataset reads many keys at once. Its cost must then grow with their number.
        sample_seconds = self._loader.verdict.costs.sample_seconds or math.inf
        costs = self._model.costs
        return sample_seconds * (source.batch_size or 1) < 2 * (costs.batch_cpu + costs.batch_wait)

    def measure(self, config: Config) -> Trial:
        workers = config.num_workers
        items = list(self._loader.items(workers))
        plan = self._loader.plan(config)
        timeouts = self._timeouts(config)
        startup = self._start(plan, timeouts) if workers > self._size else None
        costs = self._costs_of(items, plan, timeouts)
        _, worker_bytes = self._loader.environment.memory_bytes(self._reader.pids[:1])
        return Trial(
            config=config,
            startup_seconds=startup,
            steady_seconds=fmean(cost.seconds for cost in costs) / workers,
            batch_cpu_seconds=fmean(cost.cpu for cost in costs),
            batch_wait_seconds=fmean(cost.waiting for cost in costs),
            worker_bytes=worker_bytes,
        )

    def close(self) -> None:
        self._size = 0
        self._stack.close()

    def _start(self, plan: Plan, timeouts: Timeouts) -> float:
        """Replaces the pool with a larger one. Returns the seconds to start and stop that."""
        self.close()
        began = perf_counter()
        self._reader = self._stack.enter_context(self._loader.open(plan.config, FetchMode.COSTS))
        self._size = plan.config.num_workers
        # All must be running before any is timed, so each first answers an empty request.
        self._costs_of([[]] * self._size, plan, timeouts)
        return (perf_counter() - began) * WITH_STOPPING

    def _costs_of(self, items: list[Any], plan: Plan, timeouts: Timeouts) -> list[Cost]:
        stage = pipeline_on(self._reader, plan, Keys(items), timeouts)
        return [fetched.cost for fetched in good_batches(stage, timeouts.deadline)]

    def _timeouts(self, config: Config) -> Timeouts:
        model = self._model
        timeouts = self._loader.timeouts(config, model)
        # Storage may serve the workers one sample at a time.
        in_turn = config.num_workers * model.costs.batch_wait / (model.work.batch_size or 1)
        return timeouts._replace(seconds=timeouts.seconds + 4 * in_turn)
