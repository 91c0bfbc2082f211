"""Predicts a config's time from the costs of its parts, and learns from each trial."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from loadtune.records.config import (
    Config,
    changes_sample_cost,
    changes_step,
    readers,
    reading_field,
    trial_group,
)
from loadtune.records.projection import (
    BatchCosts,
    EpochTiming,
    StepCost,
    epoch_timing,
    job_seconds,
    with_gpu_time,
)
from loadtune.records.record import Compilation, Costs, Layout, Savings, Trial, WorkerGains
from loadtune.search.lever import SearchLever
from loadtune.search.model import observations
from loadtune.search.model.observations import BatchSpread
from loadtune.search.model.statistics import EXCERPT_SECONDS, SHORTEST_WINDOW_SECONDS
from loadtune.search.space import Space

# A kind of reader that has not been tried may beat its prediction by this much. A guess.
_UNTRIED_HOPE = 0.85
# Launching takes less than this share of a step that the device makes long. On an H200 it was half.
_HOST_AHEAD = 0.8
# Rule of thumb: beyond noise, so it is the readers' doing and says nothing of the step alone.
_SLOWED_STEP = 1.6
# A step that uses more cores than this has several threads. It is clear of one thread's noise.
_THREADED_STEP_CORES = 1.2
# Rule of thumb: with this share of the cores in use, whatever else runs competes for them.
FULL_CORES = 0.75


class _Prediction(NamedTuple):
    """Whole-job seconds for an untried config."""

    likeliest: float
    best_case: float


@dataclass
class _Memo:
    """What has been worked out from the present costs and trials."""

    parts: dict[Config, BatchCosts] = field(default_factory=dict)
    # By lever, the parts that it was given, and the values of its `predicts_from`.
    effects: dict[tuple[object, ...], BatchCosts] = field(default_factory=dict)
    # By config, and whether the model was contradicted.
    predictions: dict[tuple[Config, bool], _Prediction] = field(default_factory=dict)


class CostModel:
    """Predicts the whole job's seconds under any config.

    Trials on whole batches correct its answers. Trials on samples only correct its costs.
    """

    def __init__(self, costs: Costs, space: Space, compilation: Compilation | None = None) -> None:
        self.costs = costs
        # These stay as they are now, since the trials are scored for them.
        self.work = space.work
        self.machine = space.machine
        self._space = space
        self.compilation = compilation
        self.trials: dict[Config, list[Trial]] = {}
        self.sampled: list[Trial] = []
        self.spread = BatchSpread()
        # Set while trials show what the model cannot explain.
        self.is_contradicted = False
        # Timings of the step with cores to spare.
        self._steps: list[float] = []
        # For each tried config, the log of its measured time over its structural one.
        self._errors: dict[Config, float] = {}
        self._memo = _Memo()

    @property
    def savings(self) -> Savings:
        return self._space.facts.savings or Savings()

    @property
    def gains(self) -> WorkerGains:
        return self._space.facts.gains or WorkerGains()

    @property
    def layout(self) -> Layout | None:
        return self._space.facts.layout

    @property
    def cache_sharers(self) -> int:
        return self._space.room.cache_sharers

    @property
    def disk_bytes(self) -> int:
        """The room in the job's disk cache. It is 0 if there is none."""
        return self._space.room.disk_bytes if self.work.cache_dir else 0

    @property
    def step_is_threaded(self) -> bool:
        """Whether the step uses several CPU threads. It can then slow severalfold beside workers,
        which only a trial shows."""
        return self.costs.step_cores > _THREADED_STEP_CORES

    @property
    def step_fills_cores(self) -> bool:
        return self.step_is_threaded and self.costs.step_cores > FULL_CORES * self.machine.cores

    def set_costs(self, costs: Costs) -> None:
        self.costs = costs
        self._memo = _Memo()

    def learn(self, trial: Trial) -> None:
        if trial.phase == "sample" and not trial.error:
            self.sampled.append(trial)
        elif trial.job_seconds is None:
            return
        else:
            self._learn_whole_batches(trial)
        self._memo = _Memo()
        self._errors = {c: math.log(self.measured(c) / self.structural(c)) for c in self.trials}

    def trials_of(self, kind: str | None) -> list[Trial]:
        """The trials with this kind of reader in which the user's own code made the samples."""
        alike = (c for c in self.trials if reading_field(c) == kind and not changes_sample_cost(c))
        return [trial for config in alike for trial in self.trials[config]]

    def with_gpu_time(self, trial: Trial) -> Trial:
        step = StepCost.under(trial.config, self.costs, self.compilation, self.layout)
        return with_gpu_time(trial, self.work, self.costs, step, self.parts(trial.config).sent)

    def measured(self, config: Config) -> float:
        """The median whole-job seconds of a tried config."""
        return statistics.median(trial.job_seconds or 0.0 for trial in self.trials[config])

    def predict(self, config: Config) -> float:
        """Whole-job seconds: as measured, or else structural and corrected by nearby trials."""
        if config in self.trials:
            return self.measured(config)
        return self._prediction(config).likeliest

    def best_case(self, config: Config) -> float:
        """The least whole-job seconds that an untried config could plausibly take."""
        return self._prediction(config).best_case

    def structural(
        self, config: Config, change: Callable[[BatchCosts], BatchCosts] | None = None
    ) -> float:
        """Whole-job seconds from the parts alone, or from the parts as `change` would have them."""
        parts = self.parts(config)
        if change is not None:
            parts = change(parts)
        return job_seconds(parts, self.work, self.machine.cores)

    def floor(self, config: Config) -> float:
        """Whole-job seconds if data cost nothing. 0 if there is no step."""
        return self.parts(config).step * self.work.total_batches

    def shape(self, config: Config) -> EpochTiming:
        return epoch_timing(self.parts(config), self.work, self.machine.cores)

    def parts(self, config: Config) -> BatchCosts:
        """One batch's costs: those with no workers, as each lever that is on then changes them."""
        parts = self._memo.parts.get(config)
        if parts is None:
            parts = self._work_out_parts(config)
            self._memo.parts[config] = parts
        return parts

    def storage_pace(self, count: int) -> float:
        """Seconds per batch at which storage is full, as seen near `count` readers. 0 if never."""
        if self.spread.slow_share:
            # A few slow batches would pass for a queue.
            return 0.0
        trials = [*self.trials_of("num_workers"), *self.sampled]
        return observations.storage_pace(count, trials, self.costs.batch_wait)

    def later_epochs_are_predicted(self, config: Config, ran_whole_epoch: bool) -> bool:
        """Whether a trial cannot time a warm cache: part of a stream cannot be read again."""
        return self.work.iterable and self.parts(config).hits > 0 and not ran_whole_epoch

    def trial_seconds(self, config: Config) -> float:
        """About how long a trial on whole batches would take."""
        if config in self.trials:
            return statistics.median(trial.seconds for trial in self.trials[config])
        shape = self.shape(config)
        parts = self.parts(config)
        round_of = max(1, config.num_workers)
        window = max(round_of * shape.steady, 1.5 * SHORTEST_WINDOW_SECONDS)
        timed = shape.latency + round_of * parts.loop + window
        # A cache's trial also times a warm epoch.
        warm = 2 * SHORTEST_WINDOW_SECONDS if parts.hits else 0.0
        return shape.startup + max(SHORTEST_WINDOW_SECONDS, min(timed, shape.busy)) + warm

    def sampling_seconds(self, workers: int) -> float:
        """About how long a trial on samples would take."""
        shape = self.shape(Config(num_workers=workers))
        # The workers of a larger trial on samples are used again.
        are_running = any(trial.config.num_workers >= workers for trial in self.sampled)
        startup = 0.0 if are_running else shape.startup
        one_sample = shape.latency / (self.work.batch_size or 1)
        return startup + EXCERPT_SECONDS + 2 * one_sample

    def _work_out_parts(self, config: Config) -> BatchCosts:
        costs = self.costs
        copy = costs.copy or 0.0
        parts = BatchCosts(
            costs.batch_cpu, costs.batch_wait, costs.step or 0.0, 0.0, costs.step_busy
        )
        parts = parts._replace(copy=copy)
        for lever in self._space.levers_in(config):
            parts = self._effect_of(lever, parts, config)
        # Threads that wait for each other hold their cores, busy or not.
        cores = self.machine.cores if self.step_fills_cores else costs.step_cores
        step = parts.step
        launch = step if costs.step_launch is None else costs.step_launch
        slack = step - launch if launch < _HOST_AHEAD * (parts.busy or step) else 0.0
        # Pinned or not, some thread copies the batch on the host; or finishes it there.
        host_copy = parts.copy if self.work.device == "cpu" else copy * parts.sent
        return parts._replace(step_cpu=cores * step + host_copy, slack=slack)

    def _effect_of(self, lever: SearchLever, parts: BatchCosts, config: Config) -> BatchCosts:
        if not lever.predicts_from:
            return lever.predict(parts, config, self)
        key = (lever.field, parts, *(getattr(config, name) for name in lever.predicts_from))
        if key not in self._memo.effects:
            self._memo.effects[key] = lever.predict(parts, config, self)
        return self._memo.effects[key]

    def _learn_whole_batches(self, trial: Trial) -> None:
        self.trials.setdefault(trial.config, []).append(trial)
        if reading_field(trial.config) is None and not changes_sample_cost(trial.config):
            alike = self.trials_of(None)
            self.costs = replace(
                self.costs,
                batch_cpu=statistics.median(t.batch_cpu_seconds or 0.0 for t in alike),
                batch_wait=statistics.median(t.batch_wait_seconds or 0.0 for t in alike),
            )
        self._learn_step(trial)
        uncached = [t for ts in self.trials.values() for t in ts if not self.parts(t.config).hits]
        if uncached:
            unthreaded = [t for t in uncached if not self.parts(t.config).threaded]
            self.spread = observations.batch_spread(uncached, unthreaded)

    def _learn_step(self, trial: Trial) -> None:
        """Takes a trial's step as one more timing of the step alone, if it had cores to spare."""
        costs = self.costs
        config = trial.config
        step_cores = costs.step_cores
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
            if self.step_is_threaded or used + step_cores > FULL_CORES * self.machine.cores:
                return
        if not self._steps:
            self._steps = [costs.step]
        self._steps.append(trial.step_seconds)
        step = max(statistics.median_low(self._steps), costs.step_busy or 0.0)
        step_cpu = step_cores * step if costs.step_cpu else costs.step_cpu
        self.costs = replace(costs, step=step, step_cpu=step_cpu)

    def _prediction(self, config: Config) -> _Prediction:
        key = (config, self.is_contradicted)
        prediction = self._memo.predictions.get(key)
        if prediction is None:
            prediction = self._work_out_prediction(config)
            self._memo.predictions[key] = prediction
        return prediction

    def _work_out_prediction(self, config: Config) -> _Prediction:
        near = [
            (max(self._distance(config, tried), 0.05), self._errors[tried])
            for tried in self._comparable(config)
        ]
        error = observations.weighted_mean(((gap**-2, error) for gap, error in near), 0.0)
        if near:
            # What slowed a trial may not apply far from it.
            nearest = min(gap for gap, _ in near)
            faded = error * math.exp(-0.7 * nearest)
        else:
            faded = math.log(_UNTRIED_HOPE)
        structural = self.structural(config)
        likeliest = structural * math.exp(error)
        best_case = max(structural * math.exp(min(error, faded)), self.floor(config))
        return _Prediction(likeliest, min(best_case, likeliest))

    def _comparable(self, config: Config) -> list[Config]:
        """The tried configs whose errors apply to `config`."""
        alike = [tried for tried in self._errors if trial_group(tried) == trial_group(config)]
        if self.is_contradicted and config.num_workers and changes_sample_cost(config):
            # Where workers contend, their count matters most.
            return [t for t in self._errors if t.num_workers == config.num_workers] or alike
        return alike

    def _distance(self, one: Config, other: Config) -> float:
        """How far apart two configs are, in doublings of the reader count."""
        ours = vars(one)
        theirs = vars(other)
        gaps = (on.distance for on in self._space.levers if ours[on.field] != theirs[on.field])
        return abs(math.log2(max(1, readers(one)) / max(1, readers(other)))) + sum(gaps)
