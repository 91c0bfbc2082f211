"""Predicts a configuration's time from the costs of its parts, and learns from each trial."""

import math
import statistics
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from loadtune.records.config import Config, changes_step, is_rewired, kind_of, readers, sort_of
from loadtune.records.projection import (
    BatchCosts,
    EpochTiming,
    Step,
    job_seconds,
    shape_of,
    with_gpu_time,
)
from loadtune.records.record import Compilation, Costs, Layout, Savings, Trial, WorkerGains
from loadtune.search.model import observations
from loadtune.search.model.statistics import EXCERPT_SECONDS, SHORTEST_WINDOW_SECONDS
from loadtune.search.space import Space

# A kind of reader that has not been tried may beat its prediction by this much. A guess.
_UNTRIED_HOPE = 0.85
# Launching takes less than this share of a step that the device makes long. On an H200 it was half.
_HOST_AHEAD = 0.8
# Rule of thumb: beyond noise, so it is the readers' doing and says nothing of the step alone.
_SLOWED_STEP = 1.6
# Clear of one thread's noise.
_THREADED_STEP_CORES = 1.2


class CostModel:
    """Trials on whole batches correct its answers. Those on samples only correct its costs."""

    def __init__(self, costs: Costs, space: Space, compilation: Compilation | None = None) -> None:
        self.work = space.work
        self.machine = space.machine
        self._space = space
        self.compilation = compilation
        self.cache_sharers = space.cache_sharers
        self.trials: dict[Config, list[Trial]] = {}
        self.sampled: list[Trial] = []
        self.tail = (0.0, 0.0)
        self.uneven = False
        # Set while trials show what it cannot explain.
        self.is_contradicted = False
        self._steps: list[float] = []
        self._errors: dict[Config, float] = {}
        self.set_costs(costs)

    @property
    def savings(self) -> Savings:
        return self._space.savings or Savings()

    @property
    def gains(self) -> WorkerGains:
        return self._space.gains or WorkerGains()

    @property
    def layout(self) -> Layout | None:
        return self._space.layout

    @property
    def step_is_threaded(self) -> bool:
        """Such a step can slow severalfold beside workers, which only a trial shows."""
        return self.costs.step_cores > _THREADED_STEP_CORES

    @property
    def step_fills_cores(self) -> bool:
        return self.step_is_threaded and self.costs.step_cores > 0.75 * self.machine.cores

    def set_costs(self, costs: Costs) -> None:
        self.costs = costs
        # What has been worked out from the present costs and trials. Levers may use it too.
        self.memo: dict[Any, Any] = {}

    def learn(self, trial: Trial) -> None:
        if trial.phase == "sample" and not trial.error:
            self.sampled.append(trial)
        elif trial.job_seconds is None:
            return
        else:
            self._learn_whole_batches(trial)
        self.set_costs(self.costs)
        self._errors = {c: math.log(self.measured(c) / self.structural(c)) for c in self.trials}

    def trials_of(self, kind: str | None) -> list[Trial]:
        """Those that show what the user's own code costs."""
        alike = (c for c in self.trials if kind_of(c) == kind and not is_rewired(c))
        return [trial for config in alike for trial in self.trials[config]]

    def with_gpu_time(self, trial: Trial) -> Trial:
        step = Step.under(trial.config, self.costs, self.compilation, self.layout)
        return with_gpu_time(trial, self.work, self.costs, step, self.parts(trial.config).sent)

    def measured(self, config: Config) -> float:
        return statistics.median(trial.job_seconds or 0.0 for trial in self.trials[config])

    def predict(self, config: Config) -> float:
        """Whole-job seconds: the structure's answer, corrected by its errors on nearby trials."""
        return self.measured(config) if config in self.trials else self._prediction(config)[0]

    def hope(self, config: Config) -> float:
        """The best that an untried configuration could plausibly do."""
        return self._prediction(config)[1]

    def structural(
        self, config: Config, change: Callable[[BatchCosts], BatchCosts] | None = None
    ) -> float:
        """Whole-job seconds from the parts alone, or from the parts as `change` would have them."""
        parts = self.parts(config)
        return job_seconds(change(parts) if change else parts, self.work, self.machine.cores)

    def floor(self, config: Config) -> float:
        """The job with data that costs nothing. 0 if there is no step."""
        return self.parts(config).step * self.work.total_batches

    def shape(self, config: Config) -> EpochTiming:
        return shape_of(self.parts(config), self.work, self.machine.cores)

    def parts(self, config: Config) -> BatchCosts:
        """The costs with no workers, as each lever that is on then changes them."""
        if (known := self.memo.get(config)) is not None:
            return known
        costs = self.costs
        copy = self.costs.copy or 0.0
        parts = BatchCosts(
            costs.batch_cpu, costs.batch_wait, costs.step or 0.0, 0.0, costs.step_busy
        )
        parts = parts._replace(copy=copy)
        for lever in self._space.levers_in(config):
            parts = lever.predict(parts, config, self)
        # Threads that wait for each other hold their cores, busy or not.
        cores = self.machine.cores if self.step_fills_cores else costs.step_cores
        step = parts.step
        launch = step if costs.step_launch is None else costs.step_launch
        slack = step - launch if launch < _HOST_AHEAD * (parts.busy or step) else 0.0
        # Pinned or not, some thread copies the batch on the host; or finishes it there.
        copy = parts.copy if self.work.device == "cpu" else copy * parts.sent
        return self.memo.setdefault(
            config, parts._replace(step_cpu=cores * step + copy, slack=slack)
        )

    def storage_pace(self, count: int) -> float:
        """Seconds per batch at which storage is full, as seen near `count` readers. 0 if never."""
        trials = [*self.trials_of("num_workers"), *self.sampled]
        alone = self.costs.batch_wait
        return 0.0 if self.tail[0] else observations.storage_pace(count, trials, alone)

    def distance(self, one: Config, other: Config) -> float:
        """In doublings of the reader count."""
        ours = vars(one)
        theirs = vars(other)
        gaps = (on.distance for on in self._space.levers if ours[on.field] != theirs[on.field])
        return abs(math.log2(max(1, readers(one)) / max(1, readers(other)))) + sum(gaps)

    def trial_seconds(self, config: Config) -> float:
        """About how long a trial on whole batches would take."""
        if config in self.trials:
            return statistics.median(trial.seconds for trial in self.trials[config])
        shape = self.shape(config)
        round_of = max(1, config.num_workers)
        window = max(round_of * shape.steady, 1.5 * SHORTEST_WINDOW_SECONDS)
        part = shape.latency + round_of * self.parts(config).loop + window
        warm = 2 * SHORTEST_WINDOW_SECONDS * bool(self.parts(config).hits)
        return shape.startup + max(SHORTEST_WINDOW_SECONDS, min(part, shape.busy)) + warm

    def sampling_seconds(self, workers: int) -> float:
        """The same for a trial on samples. It needs no start-up if a larger one has been run."""
        shape = self.shape(Config(num_workers=workers))
        running = any(trial.config.num_workers >= workers for trial in self.sampled)
        one_sample = shape.latency / (self.work.batch_size or 1)
        return (0.0 if running else shape.startup) + EXCERPT_SECONDS + 2 * one_sample

    def _learn_whole_batches(self, trial: Trial) -> None:
        self.trials.setdefault(trial.config, []).append(trial)
        if kind_of(trial.config) is None and not is_rewired(trial.config):
            alike = self.trials_of(None)
            self.costs = replace(
                self.costs,
                batch_cpu=statistics.median(t.batch_cpu_seconds or 0.0 for t in alike),
                batch_wait=statistics.median(t.batch_wait_seconds or 0.0 for t in alike),
            )
        self._learn_step(trial)
        every = [t for ts in self.trials.values() for t in ts if not self.parts(t.config).hits]
        if not every:
            return
        self.tail = observations.slow_tail(t for t in every if not self.parts(t.config).threaded)
        self.uneven = self.tail[0] > 0 or observations.are_uneven(every)

    def _learn_step(self, trial: Trial) -> None:
        """A probe's step that had cores to spare is one more timing of the step alone."""
        costs = self.costs
        config = trial.config
        step_cores = self.costs.step_cores
        is_apart = trial.phase == "live" or changes_step(config) or self.parts(config).threaded
        if is_apart or not costs.step or not trial.step_seconds:
            return
        if trial.step_seconds > _SLOWED_STEP * costs.step:
            return
        if _SLOWED_STEP * trial.step_seconds < costs.step:
            # Workers never make a step faster, so the timings so far were disturbed.
            self._steps = [trial.step_seconds]
        elif config.num_workers and step_cores > 0.1:
            used = min(config.num_workers, (trial.batch_cpu_seconds or 0.0) / trial.step_seconds)
            if self.step_is_threaded or used + step_cores > 0.75 * self.machine.cores:
                return
        self._steps = [*(self._steps or [costs.step]), trial.step_seconds]
        step = max(statistics.median_low(self._steps), costs.step_busy or 0.0)
        self.costs = replace(costs, step=step, step_cpu=costs.step_cpu and step_cores * step)

    def _prediction(self, config: Config) -> tuple[float, float]:
        """The likeliest time, and the hope."""
        key = ("prediction", config, self.is_contradicted)
        if (known := self.memo.get(key)) is not None:
            return known
        near = [
            (max(self.distance(config, tried), 0.05), self._errors[tried])
            for tried in self._witnesses(config)
        ]
        error = observations.weighted(((gap**-2, error) for gap, error in near), 0.0)
        # What slowed a trial may not apply far from it.
        faded = error * math.exp(-0.7 * min(near)[0]) if near else math.log(_UNTRIED_HOPE)
        structural = self.structural(config)
        hope = max(structural * math.exp(min(error, faded)), self.floor(config))
        likeliest = structural * math.exp(error)
        return self.memo.setdefault(key, (likeliest, min(hope, likeliest)))

    def _witnesses(self, config: Config) -> list[Config]:
        """The trials whose errors apply. Where workers contend, their count matters most."""
        alike = [tried for tried in self._errors if sort_of(tried) == sort_of(config)]
        if self.is_contradicted and config.num_workers and is_rewired(config):
            return [t for t in self._errors if t.num_workers == config.num_workers] or alike
        return alike
