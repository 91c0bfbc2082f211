"""Predicts a configuration's time from the costs of its parts, and learns from each trial."""

import math
import statistics
from collections.abc import Callable, Iterable
from dataclasses import replace

from loadtune.records.config import Config, readers
from loadtune.records.record import Compilation, Costs, Machine, Trial, Work
from loadtune.search.epoch_shape import Parts, Shape, shape_of
from loadtune.search.statistics import EXCERPT_SECONDS, SHORTEST_WINDOW_SECONDS, variation

# Guesses that stand until a trial has measured the real thing.
_FORK_SECONDS = 0.02
_SPAWN_SECONDS = 2.0
_HANDOVER_SECONDS = 0.0004
_COPY_BYTES_PER_SECOND = 2e9
_THREAD_TASK_SECONDS = 3e-5
_THREAD_START_SECONDS = 2e-4
_GATHER_SHARE = 0.15
# The pinning thread unpacks each batch, which leaves the loop about this share of receiving it.
_PINNED_RECEIVE = 0.4

# A kind of reader that has not been tried may beat its prediction by this much.
_UNTRIED_HOPE = 0.85
# Launching takes less than this share of a step that the device, not the host, makes long.
_HOST_AHEAD = 0.8
_THREADED_STEP_CORES = 1.2
_SLOW_BATCH = 2.0
_UNEVEN = 0.3
_SATURATED = 1.2
# How far apart a lever puts two settings, in doublings of the reader count. The last three leave
# the workers as they are, so a trial with one of them says much about the same count without.
_LEVER_DISTANCES = {
    "prefetch_factor": 0.5,
    "pin_memory": 0.5,
    "persistent_workers": 0.15,
    "compile": 0.15,
    "device_prefetch": 0.15,
}


def kind_of(config: Config) -> str:
    if config.num_workers:
        return "workers"
    return "threads" if config.threads else "gather" if config.gather else "inline"


def distance(one: Config, other: Config) -> float:
    """In doublings of the reader count."""
    apart = abs(math.log2(max(1, readers(one)) / max(1, readers(other))))
    return apart + sum(
        gap for name, gap in _LEVER_DISTANCES.items() if getattr(one, name) != getattr(other, name)
    )


class CostModel:
    """Trials on whole batches correct its answers. Those on samples only correct its costs."""

    def __init__(
        self, costs: Costs, work: Work, machine: Machine, compilation: Compilation | None = None
    ) -> None:
        self.costs, self.work, self.machine, self.compilation = costs, work, machine, compilation
        self.trials: dict[Config, list[Trial]] = {}
        self.sampled: list[Trial] = []
        self._shards = 0
        self._steps: list[float] = []
        self.tail = (0.0, 0.0)
        # Whether batches differ enough in cost for a deeper queue to matter.
        self.uneven = False
        self._errors: dict[Config, float] = {}
        self._readers: dict[tuple[str, int, bool], Parts] = {}
        self._predictions: dict[Config, tuple[float, float]] = {}

    @property
    def step_is_threaded(self) -> bool:
        """Such a step can slow severalfold beside workers, which only a trial shows."""
        return self.costs.step_cores > _THREADED_STEP_CORES

    @property
    def step_fills_cores(self) -> bool:
        return self.step_is_threaded and self.costs.step_cores > 0.75 * self.machine.cores

    def set_costs(self, costs: Costs) -> None:
        self.costs, self._readers, self._predictions = costs, {}, {}

    def learn(self, trial: Trial) -> None:
        if trial.phase == "sample" and not trial.error:
            self.sampled.append(trial)
        elif trial.job_seconds is None:
            return
        else:
            self._learn_whole_batches(trial)
        self.set_costs(self.costs)
        self._errors = {
            config: math.log(self.measured(config) / self.structural(config))
            for config in self.trials
        }

    def measured(self, config: Config) -> float:
        return statistics.median(trial.job_seconds or 0.0 for trial in self.trials[config])

    def predict(self, config: Config) -> float:
        """Whole-job seconds: the structure's answer, corrected by its errors on nearby trials."""
        return self.measured(config) if config in self.trials else self._prediction(config)[0]

    def hope(self, config: Config) -> float:
        """The best that an untried configuration could plausibly do."""
        return self._prediction(config)[1]

    def structural(self, config: Config, change: Callable[[Parts], Parts] | None = None) -> float:
        """Whole-job seconds from the parts alone, or from the parts as `change` would have them."""
        compiling = self.compilation.seconds if config.compile and self.compilation else 0.0
        return self.work.job_seconds(*self.shape(config, change).epochs(config)) + compiling

    def floor(self, compiled: bool = False) -> float | None:
        """The job with data that costs nothing."""
        if self.costs.step is None:
            return None
        return self.step_alone(compiled)[0] * self.work.total_batches

    def epochs(self, config: Config) -> tuple[float, float]:
        return self.shape(config).epochs(config)

    def trial_seconds(self, config: Config) -> float:
        """About how long a trial on whole batches would take."""
        if config in self.trials:
            return statistics.median(trial.seconds for trial in self.trials[config])
        shape, loop = self.shape(config), self.parts(config).step
        one_round = max(1, config.num_workers) * shape.steady
        window = max(one_round, 1.5 * SHORTEST_WINDOW_SECONDS)
        part = shape.latency + max(1, config.num_workers) * loop + window
        return shape.startup + max(SHORTEST_WINDOW_SECONDS, min(part, shape.busy))

    def sampling_seconds(self, workers: int) -> float:
        """The same for a trial on samples. It needs no start-up if a larger one has been run."""
        shape = self.shape(Config(num_workers=workers))
        running = any(trial.config.num_workers >= workers for trial in self.sampled)
        one_sample = shape.latency / (self.work.batch_size or 1)
        return (0.0 if running else shape.startup) + EXCERPT_SECONDS + 2 * one_sample

    def shape(self, config: Config, change: Callable[[Parts], Parts] | None = None) -> Shape:
        parts = self.parts(config)
        parts = change(parts) if change else parts
        return shape_of(parts, config, self.work, self.machine.cores, self._shards)

    def parts(self, config: Config) -> Parts:
        key = (kind_of(config), readers(config), config.pin_memory)
        if key not in self._readers:
            self._readers[key] = self._reader_parts(*key)
        costs, (step, busy) = self.costs, self.step_alone(config.compile)
        # Threads that wait for each other hold their cores, busy or not.
        cores = self.machine.cores if self.step_fills_cores else costs.step_cores
        # Pinned or not, some thread copies the batch on the host.
        step_cpu = cores * step + (costs.copy or 0.0)
        launch = step if costs.step_launch is None else costs.step_launch
        return self._readers[key]._replace(
            step=self._step_with_copy(config),
            step_cpu=step_cpu,
            slack=step - launch if launch < _HOST_AHEAD * (busy or step) else 0.0,
        )

    def step_alone(self, compiled: bool) -> tuple[float, float | None]:
        """The step's seconds, and those in which a GPU is busy."""
        step, compilation = self.costs.step or 0.0, self.compilation
        if not (compiled and compilation):
            return step, self.costs.step_busy
        speed = compilation.compiled_step / max(compilation.eager_step, 1e-12)
        return step * speed, compilation.compiled_busy

    def _step_with_copy(self, config: Config) -> float:
        (step, busy), copy = self.step_alone(config.compile), self.costs.copy or 0.0
        if not config.pin_memory:
            return step + copy
        pinned = copy / 2 if self.costs.copy_pinned is None else self.costs.copy_pinned
        if not readers(config):
            return step + pinned + copy / 2
        # A pinned copy takes the device's time only, so it can hide behind the host's launches.
        before = 0.0 if config.device_prefetch else step if busy is None else busy
        return max(step, before + pinned)

    def _learn_whole_batches(self, trial: Trial) -> None:
        self.trials.setdefault(trial.config, []).append(trial)
        if kind_of(trial.config) == "inline":
            alike = self._trials_of("inline")
            self.costs = replace(
                self.costs,
                batch_cpu=statistics.median(t.batch_cpu_seconds or 0.0 for t in alike),
                batch_wait=statistics.median(t.batch_wait_seconds or 0.0 for t in alike),
            )
        self._learn_step(trial)
        every = [trial for trials in self.trials.values() for trial in trials]
        self._shards = max(map(_shards_of, every)) if self.work.iterable else 0
        self.tail = _tail_of(every)
        self.uneven = self.tail[0] > 0 or statistics.median(map(_unevenness, every)) > _UNEVEN

    def _learn_step(self, trial: Trial) -> None:
        """A probe's step that had cores to spare is one more timing of the step alone."""
        costs, config = self.costs, trial.config
        if trial.phase == "live" or config.compile or config.threads:
            return
        if not costs.step or not trial.step_seconds:
            return
        step_cores = costs.step_cores
        if config.num_workers and step_cores > 0.1:
            used = min(config.num_workers, (trial.batch_cpu_seconds or 0.0) / trial.step_seconds)
            if self.step_is_threaded or used + step_cores > 0.75 * self.machine.cores:
                return
        self._steps = [*(self._steps or [costs.step]), trial.step_seconds]
        step = max(statistics.median_low(self._steps), costs.step_busy or 0.0)
        self.costs = replace(costs, step=step, step_cpu=costs.step_cpu and step_cores * step)

    def _trials_of(self, kind: str) -> list[Trial]:
        return [t for config, ts in self.trials.items() if kind_of(config) == kind for t in ts]

    def _prediction(self, config: Config) -> tuple[float, float]:
        """The likeliest time, and the hope."""
        if config not in self._predictions:
            near = [
                (max(distance(config, tried), 0.05), error)
                for tried, error in self._errors.items()
                if kind_of(tried) == kind_of(config)
            ]
            error = _weighted((gap**-2, error) for gap, error in near) or 0.0
            # What slowed a trial may not apply far from it.
            faded = error * math.exp(-0.7 * min(near)[0]) if near else math.log(_UNTRIED_HOPE)
            structural = self.structural(config)
            hope = max(structural * math.exp(min(error, faded)), self.floor(config.compile) or 0.0)
            likeliest = structural * math.exp(error)
            self._predictions[config] = likeliest, min(hope, likeliest)
        return self._predictions[config]

    def _startup_units(self, workers: int) -> float:
        """Forks happen one after another. Spawned workers import side by side, a core each."""
        if self.machine.start_method == "fork":
            return 1.0 + workers
        return max(1.0, workers / self.machine.cores) + 0.01 * workers

    def _reader_parts(self, kind: str, count: int, pinned: bool) -> Parts:
        alone = Parts(0.0, 0.0, self.costs.batch_cpu, self.costs.batch_wait)
        if kind == "workers":
            return self._worker_parts(count, pinned)
        if kind == "threads":
            tasks = min(count, self.work.batch_size or 1) * _THREAD_TASK_SECONDS
            startup, storage = count * _THREAD_START_SECONDS, self._storage_pace(count)
            return alone._replace(send=tasks, receive=tasks, startup=startup, storage=storage)
        if kind == "gather":
            seen = [t.batch_cpu_seconds or 0.0 for t in self._trials_of("gather")]
            cpu = statistics.median(seen) if seen else alone.cpu * _GATHER_SHARE
            return alone._replace(cpu=cpu, wait=0.0)
        return alone

    def _worker_parts(self, count: int, pinned: bool) -> Parts:
        costs, whole = self.costs, self._trials_of("workers")
        every = [*whole, *self.sampled]
        unit = _FORK_SECONDS if self.machine.start_method == "fork" else _SPAWN_SECONDS
        if costs.startup is not None:
            unit = costs.startup / self._startup_units(2)
        # A trial on samples sends no batch, and does not see its workers stop.
        send = _HANDOVER_SECONDS + (self.work.batch_bytes or 0) / _COPY_BYTES_PER_SECOND
        starts = whole or self.sampled

        def cpu_of(trial: Trial) -> float | None:
            cpu = trial.batch_cpu_seconds
            return cpu + send if cpu is not None and trial.phase == "sample" else cpu

        def unit_of(trial: Trial) -> float | None:
            seconds = trial.startup_seconds
            return seconds and seconds / self._startup_units(trial.config.num_workers)

        cpu = _near(count, every, cpu_of, costs.batch_cpu + send)
        wait = _near(count, every, lambda t: t.batch_wait_seconds, costs.batch_wait)
        receive = _near(count, whole, _receive_as(pinned), _HANDOVER_SECONDS * _receiving(pinned))
        alike = [trial for trial in whole if trial.config.pin_memory == pinned]
        receive = _near(count, alike, _receive_as(pinned), receive)
        if storage := self._storage_pace(count):
            wait = min(costs.batch_wait, wait)
        # A worker's extra CPU time is partly sending, and partly cores that slow when all are busy.
        send = min(max(0.0, cpu - costs.batch_cpu), max(5 * send, 2 * receive))
        startup = _near(count, starts, unit_of, unit) * self._startup_units(count)
        return Parts(0.0, 0.0, cpu - send, wait, send, receive, startup, storage, *self.tail)

    def _storage_pace(self, count: int) -> float:
        """Storage is full when a read waits longer among many readers than it does alone."""

        def pace_if_full(trial: Trial) -> float | None:
            workers, wait = trial.config.num_workers, trial.batch_wait_seconds or 0.0
            lane, alone = wait + (trial.batch_cpu_seconds or 0.0), self.costs.batch_wait
            is_full = workers > 1 and wait > _SATURATED * alone and wait - alone > 0.15 * lane
            return min(lane / workers, trial.steady_seconds or math.inf) if is_full else None

        trials = [*self._trials_of("workers"), *self.sampled]
        return 0.0 if self.tail[0] else _near(count, trials, pace_if_full, 0.0)


def _receiving(pinned: bool) -> float:
    return _PINNED_RECEIVE if pinned else 1.0


def _receive_as(pinned: bool) -> Callable[[Trial], float | None]:
    """A trial's time to receive a batch, had it been pinned or not."""
    return lambda trial: (
        trial.receive_seconds
        and (trial.receive_seconds * _receiving(pinned) / _receiving(trial.config.pin_memory))
    )


def _weighted(pairs: Iterable[tuple[float, float]]) -> float | None:
    weighed = list(pairs)
    total = sum(weight for weight, _ in weighed)
    return sum(weight * value for weight, value in weighed) / total if weighed else None


def _near(
    count: int, trials: list[Trial], figure: Callable[[Trial], float | None], guess: float
) -> float:
    """A figure at `count` workers, mostly from the trials at the nearest counts."""
    value = _weighted(
        ((0.5 + abs(math.log2(trial.config.num_workers / count))) ** -2, value)
        for trial in trials
        if (value := figure(trial)) is not None
    )
    return guess if value is None else value


def _shards_of(trial: Trial) -> int:
    """Workers with one shard and with two show how many equal shards there are. 0 if unknown."""
    shares = trial.worker_batches
    if not trial.whole_epoch or not shares or max(shares) < max(1.5 * min(shares), min(shares) + 2):
        return 0
    return round(sum(shares) / (max(shares) - min(shares)))


def _settled_batches(trial: Trial) -> tuple[float, ...]:
    """A reader's first batch is slow for reasons that do not last."""
    return trial.batch_seconds[max(1, trial.config.num_workers) :]


def _unevenness(trial: Trial) -> float:
    return variation(_settled_batches(trial))


def _tail_of(trials: list[Trial]) -> tuple[float, float]:
    """The share of batches that are much slower than the rest of their trial, and their time."""
    slow, count = [], 0
    for trial in trials:
        seconds = _settled_batches(trial)
        if len(seconds) >= 4 and not trial.config.threads:
            usual = statistics.median(seconds)
            slow += [s for s in seconds if s > _SLOW_BATCH * usual and s > usual + 0.03]
            count += len(seconds)
    return (len(slow) / count, statistics.fmean(slow)) if len(slow) >= 2 else (0.0, 0.0)
