"""Predicts a configuration's time from the costs of its parts, and learns from each trial."""

import math
import statistics
from dataclasses import dataclass, replace
from typing import NamedTuple

from loadtune.records.config import Config, batches_in_flight, readers
from loadtune.records.record import Compilation, Costs, Machine, Trial, Work
from loadtune.search.statistics import variation

# Guesses that stand until a trial has measured the real thing.
_FORK_SECONDS = 0.02
_SPAWN_SECONDS = 2.0
_HANDOVER_SECONDS = 0.0004
_COPY_BYTES_PER_SECOND = 2e9
_THREAD_TASK_SECONDS = 3e-5
_GATHER_SHARE = 0.15

# Each doubling of workers past the core count costs this share in switching.
_CROWDING = 0.015
# A kind of reader that has not been tried may beat its prediction by this much.
_UNTRIED_HOPE = 0.85
_SLOW_BATCH = 2.0
_UNEVEN = 0.3
_SATURATED = 1.2


def kind_of(config: Config) -> str:
    if config.num_workers:
        return "workers"
    return "threads" if config.threads else "gather" if config.gather else "inline"


def distance(one: Config, other: Config) -> float:
    """In doublings of the reader count. Any other difference counts for half of one."""
    levers = ("prefetch_factor", "pin_memory", "persistent_workers", "compile", "device_prefetch")
    apart = abs(math.log2(max(1, readers(one)) / max(1, readers(other))))
    return apart + sum(getattr(one, name) != getattr(other, name) for name in levers) / 2


class Shape(NamedTuple):
    """An epoch is `startup + busy` seconds. `latency` is the wait for the first batch."""

    startup: float
    latency: float
    steady: float
    busy: float


@dataclass(frozen=True)
class _Readers:
    cpu: float
    wait: float
    receive: float
    startup_unit: float


class CostModel:
    def __init__(
        self, costs: Costs, work: Work, machine: Machine, compilation: Compilation | None = None
    ) -> None:
        self.costs, self.work, self.machine, self.compilation = costs, work, machine, compilation
        self.trials: dict[Config, list[Trial]] = {}
        self._storage_floor = 0.0
        self._shards = 0
        self.tail = (0.0, 0.0)
        # Whether batches differ enough in cost for a deeper queue to matter.
        self.uneven = False
        self._errors: dict[Config, float] = {}
        self._readers: dict[tuple[str, int], _Readers] = {}

    def set_costs(self, costs: Costs) -> None:
        self.costs, self._readers = costs, {}

    def learn(self, trial: Trial) -> None:
        if trial.job_seconds is None:
            return
        self.trials.setdefault(trial.config, []).append(trial)
        if kind_of(trial.config) == "inline":
            alike = self.trials[trial.config]
            self.costs = replace(
                self.costs,
                batch_cpu=statistics.median(t.batch_cpu_seconds or 0.0 for t in alike),
                batch_wait=statistics.median(t.batch_wait_seconds or 0.0 for t in alike),
            )
        every = [trial for trials in self.trials.values() for trial in trials]
        self._readers = {}
        self._shards = max(map(_shards_of, every)) if self.work.iterable else 0
        self.tail = _tail_of(every)
        self.uneven = self.tail[0] > 0 or statistics.median(map(_unevenness, every)) > _UNEVEN
        self._storage_floor = 0.0 if self.tail[0] else self._find_storage_floor(every)
        self._errors = {
            config: math.log(self.measured(config) / self._structural(config))
            for config in self.trials
        }

    def measured(self, config: Config) -> float:
        return statistics.median(trial.job_seconds or 0.0 for trial in self.trials[config])

    def predict(self, config: Config) -> float:
        """Whole-job seconds: the structure's answer, corrected by its errors on nearby trials."""
        if config in self.trials:
            return self.measured(config)
        return self._structural(config) * math.exp(self._error_near(config)[0])

    def hope(self, config: Config) -> float:
        """The best that an untried configuration could plausibly do."""
        error, nearest = self._error_near(config)
        if nearest is None:
            return self._structural(config) * _UNTRIED_HOPE
        # What slowed a trial may not apply far from it.
        fading = math.exp(-0.7 * nearest)
        return self._structural(config) * math.exp(min(error, error * fading))

    def floor(self, compiled: bool = False) -> float | None:
        """The job with data that costs nothing."""
        if self.costs.step is None:
            return None
        return self._step(Config(compile=compiled)) * self.work.total_batches

    def epochs(self, config: Config) -> tuple[float, float]:
        """Predicted seconds for the first epoch and for a later one."""
        shape = self.shape(config)
        first = shape.startup + shape.busy
        return first, shape.busy if config.persistent_workers else first

    def trial_seconds(self, config: Config) -> float:
        """Roughly the least time that measuring this would take."""
        if config in self.trials:
            return statistics.median(trial.seconds for trial in self.trials[config])
        shape = self.shape(config)
        batches = min(self.work.batches, 2 * batches_in_flight(config) + config.num_workers + 3)
        passes = 2 if config.persistent_workers else 1
        return shape.startup + passes * (shape.latency + batches * shape.steady)

    def shape(self, config: Config) -> Shape:
        costs, batches, cores = self.costs, self.work.batches, self.machine.cores
        step = self._step(config)
        if not readers(config):
            share = _GATHER_SHARE if config.gather else 1.0
            batch = max(1e-7, (costs.batch_cpu + costs.batch_wait) * share)
            return Shape(0.0, batch, batch + step, batches * (batch + step))
        own = self._reader_costs(config)
        count = min(config.num_workers, batches) or config.threads
        loop, lane = step + own.receive, own.cpu + own.wait
        if self._shards and config.num_workers:
            # The epoch lasts as long as the worker with the most shards takes.
            count = max(1, round(self._shards / math.ceil(self._shards / count)))
        step_cpu = (costs.step_cpu or 0.0) * step / max(self._step(Config()), 1e-12)
        crowding = 1 + _CROWDING * max(0.0, math.log2(count / cores))
        shared = max((own.cpu + own.receive + step_cpu) / cores * crowding, self._storage_floor)
        # Near the knee, where supply just meets demand, each side sometimes waits for the other.
        steady = max(shared, (loop**12 + (lane / count) ** 12) ** (1 / 12))
        if config.threads:
            latency = max(lane / min(count, self.work.batch_size or 1), own.cpu / cores)
            return Shape(own.startup_unit * count, latency, steady, latency + batches * steady)
        steady = max(steady, self._with_stalls(config, loop))
        latency = max(own.wait + own.cpu * max(1, count / cores), self._storage_floor * count)
        rounds = math.ceil(batches / count)
        last_round = (batches - (rounds - 1) * count) * loop
        busy = max(
            latency + batches * loop,
            rounds * lane + last_round,
            (batches - count) * steady + latency + min(last_round, count * steady) / 2,
        )
        return Shape(
            own.startup_unit * self._startup_units(config.num_workers), latency, steady, busy
        )

    def _structural(self, config: Config) -> float:
        compiling = self.compilation.seconds if config.compile and self.compilation else 0.0
        return self.work.job_seconds(*self.epochs(config)) + compiling

    def _step(self, config: Config) -> float:
        """What the loop spends on a batch that is ready, its copy to the device included."""
        costs = self.costs
        step, copy = costs.step or 0.0, costs.copy or 0.0
        if config.compile and self.compilation:
            step *= self.compilation.compiled_step / max(self.compilation.eager_step, 1e-12)
        if not config.pin_memory:
            return step + copy
        pinned = copy / 2 if costs.copy_pinned is None else costs.copy_pinned
        pinning = 0.0 if readers(config) else copy / 2
        return pinning + (max(step, pinned) if config.device_prefetch else step + pinned)

    def _error_near(self, config: Config) -> tuple[float, float | None]:
        near = [
            (max(distance(config, tried), 0.05), error)
            for tried, error in self._errors.items()
            if kind_of(tried) == kind_of(config)
        ]
        if not near:
            return 0.0, None
        total = sum(gap**-2 for gap, _ in near)
        return sum(error * gap**-2 for gap, error in near) / total, min(near)[0]

    def _startup_units(self, workers: int) -> float:
        """Forks happen one after another. Spawned workers import side by side, a core each."""
        if self.machine.start_method == "fork":
            return 1.0 + workers
        return max(1.0, workers / self.machine.cores) + 0.01 * workers

    def _reader_costs(self, config: Config) -> _Readers:
        key = (kind_of(config), readers(config))
        if key not in self._readers:
            self._readers[key] = self._estimate_reader_costs(*key)
        return self._readers[key]

    def _estimate_reader_costs(self, kind: str, count: int) -> _Readers:
        costs = self.costs
        if kind == "threads":
            tasks = min(count, self.work.batch_size or 1) * _THREAD_TASK_SECONDS
            return _Readers(costs.batch_cpu + tasks, costs.batch_wait, tasks, 2e-4)
        tried = [t for config, ts in self.trials.items() if config.num_workers for t in ts]
        unit = _FORK_SECONDS if self.machine.start_method == "fork" else _SPAWN_SECONDS
        if costs.startup is not None:
            unit = costs.startup / self._startup_units(2)
        sending = _HANDOVER_SECONDS + (self.work.batch_bytes or 0) / _COPY_BYTES_PER_SECOND

        def learnt(name: str, guess: float, per_unit: bool = False) -> float:
            weighed = [
                (
                    (0.5 + abs(math.log2(trial.config.num_workers / count))) ** -2,
                    value / (self._startup_units(trial.config.num_workers) if per_unit else 1),
                )
                for trial in tried
                if (value := getattr(trial, name)) is not None
            ]
            total = sum(weight for weight, _ in weighed)
            return sum(weight * value for weight, value in weighed) / total if weighed else guess

        unqueued = [t.batch_wait_seconds for t in tried if t.batch_wait_seconds is not None]
        return _Readers(
            cpu=learnt("batch_cpu_seconds", costs.batch_cpu + sending),
            wait=(
                min(costs.batch_wait, *unqueued)
                if self._storage_floor
                else learnt("batch_wait_seconds", costs.batch_wait)
            ),
            receive=learnt("receive_seconds", costs.transfer or _HANDOVER_SECONDS),
            startup_unit=learnt("startup_seconds", unit, per_unit=True),
        )

    def _find_storage_floor(self, trials: list[Trial]) -> float:
        """Storage is full when a read waits longer among many readers than it does alone."""
        alone = self.costs.batch_wait
        paces = [
            trial.steady_seconds
            for trial in trials
            if trial.config.num_workers > 1
            and trial.steady_seconds
            and (wait := trial.batch_wait_seconds or 0.0) > _SATURATED * alone
            and wait - alone > 0.15 * trial.steady_seconds * trial.config.num_workers
        ]
        return statistics.median(paces) if paces else 0.0

    def _with_stalls(self, config: Config, loop: float) -> float:
        """A slow batch stops the loop once the batches queued behind it are all made."""
        share, seconds = self.tail
        if not share:
            return 0.0
        own, depth = self._reader_costs(config), batches_in_flight(config)
        usual = max(0.0, own.cpu + own.wait - share * seconds) / (1 - share)
        pace = max(loop, usual / config.num_workers)
        return pace + max(0.0, seconds - depth * pace) * share / (1 + share * (depth - 1))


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
