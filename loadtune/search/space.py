"""The settings worth considering, and why any one of them is ruled out."""

import bisect
import itertools
import math
from dataclasses import dataclass, field, replace

from loadtune.records import units
from loadtune.records.config import DEFAULT_PREFETCH, Config, batches_in_flight
from loadtune.records.findings import Finding, finding, with_advice_for
from loadtune.records.hazard import Hazard
from loadtune.records.record import Machine, Trial, Work

_WORKERS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 18, 20, 24, 28, 32, 36, 40, 48, 56, 64, 80, 96)
_MANY_WORKERS = (112, 128, 160, 192, 256)
_THREADS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
_PREFETCH = (DEFAULT_PREFETCH, 4, 8)

# What a worker holds before any batch, until a trial has measured it.
_FORKED_WORKER_BYTES = 20 * 2**20
_SPAWNED_WORKER_BYTES = 300 * 2**20
_DESCRIPTORS_PER_WORKER = 5
_SPARE_DESCRIPTORS = 16
# The part of a limit that loadtune's own choices may fill. The user's may fill it all.
_HEADROOM = 0.95


@dataclass(frozen=True)
class Levers:
    persistent: bool = False
    threads: bool = False
    gather: bool = False
    pin_memory: bool = False
    device_prefetch: bool = False
    compile: bool = False


@dataclass
class Space:
    work: Work
    machine: Machine
    baseline: Config
    levers: Levers = field(default_factory=Levers)
    hazards: list[Hazard] = field(default_factory=list)
    batch_tensors: int = 1
    # What each worker comes to copy from the dataset.
    dataset_bytes: int = 0
    measured_worker_bytes: int = 0
    _candidates: tuple[object, list[Config]] = field(default=(None, []), repr=False)

    def candidates(self) -> list[Config]:
        """Everything that the levers can express, ruled out or not."""
        limits = tuple(hazard.max_workers for hazard in self.hazards)
        made_for: tuple[object, ...] = (self.levers, self.work, self.machine, self.baseline, limits)
        made_for += (self.batch_tensors, self.dataset_bytes, self.measured_worker_bytes)
        if self._candidates[0] != made_for:
            self._candidates = (made_for, self._make_candidates())
        return self._candidates[1]

    def _make_candidates(self) -> list[Config]:
        levers = self.levers
        readers = [Config()]
        readers += [Config(gather=True)] if levers.gather else []
        readers += [Config(threads=count) for count in _THREADS if levers.threads]
        for workers in self._worker_counts():
            depths = [d for d in _PREFETCH if d == 2 or workers * d // 2 < self.work.batches]
            if self.over_limit(Config(num_workers=workers)):
                depths = [DEFAULT_PREFETCH, 1]
            readers += [
                Config(num_workers=workers, prefetch_factor=depth, persistent_workers=persistent)
                for depth in depths
                for persistent in _off_and_on(levers.persistent)
            ]
        extras = itertools.product(
            readers,
            _off_and_on(levers.pin_memory),
            _off_and_on(levers.device_prefetch),
            _off_and_on(levers.compile),
        )
        configs = [
            replace(config, pin_memory=pin, device_prefetch=ahead, compile=compiled)
            for config, pin, ahead, compiled in extras
            # With no reader beside the loop, the next batch is never there to be copied early.
            if not ahead or (pin and (config.num_workers or config.threads))
        ]
        return list(dict.fromkeys([*configs, self.baseline]))

    def allowed(self) -> list[Config]:
        return [config for config in self.candidates() if self.objection(config) is None]

    def objection(self, config: Config) -> Finding | None:
        is_baseline = vars(config) | {"compile": False} == vars(self.baseline)
        for hazard in self.hazards:
            if hazard.covers(config) and (hazard.harmful or not is_baseline):
                return hazard.finding
        return self.over_limit(config, 1.0 if is_baseline else _HEADROOM)

    def learn(self, trial: Trial) -> None:
        """Narrows the space by what a trial showed."""
        workers = trial.config.num_workers
        if trial.cause == "gpu-memory":
            # Only these two take more of it. The workers take none.
            self.levers = replace(
                self.levers,
                compile=self.levers.compile and not trial.config.compile,
                device_prefetch=self.levers.device_prefetch and not trial.config.device_prefetch,
            )
        elif trial.error and trial.at_fault and workers and not trial.config.compile:
            message = f"{units.count(workers, 'worker')} failed: {trial.error.rstrip('.')}."
            cause = finding("worker-failure", message, workers=workers)
            cause = with_advice_for(trial.cause, cause)
            if trial.cause == "pinning":
                self.hazards.append(Hazard(cause, pin_memory=False))
            else:
                self.hazards.append(Hazard(cause, max_workers=workers - 1))
        if trial.worker_bytes:
            depth = 0 if trial.phase == "sample" else trial.config.prefetch_factor or 0
            held = depth * (self.work.batch_bytes or 0)
            self.measured_worker_bytes = max(self.measured_worker_bytes, trial.worker_bytes - held)
        if self.work.iterable and 0 < len(trial.worker_batches) < workers:
            self.limit_to_shards(len(trial.worker_batches))

    def limit_to_shards(self, shards: int) -> None:
        message = f"The dataset has work for only {units.count(shards, 'worker')}."
        cause = finding("few-shards", message, shards=shards)
        self.hazards.append(Hazard(cause, max_workers=shards, harmful=False))

    def over_limit(self, config: Config, headroom: float = _HEADROOM) -> Finding | None:
        machine, workers = self.machine, config.num_workers
        batch = self.work.batch_bytes or 0
        if not workers:
            return None
        # The loop holds one batch while it takes the next.
        in_flight = min(batches_in_flight(config) + 2, self.work.batches + 1)
        own = _FORKED_WORKER_BYTES if machine.start_method == "fork" else _SPAWNED_WORKER_BYTES
        own = max(own + self.dataset_bytes, self.measured_worker_bytes)
        memory = workers * (own + batch) + in_flight * batch * (1 + config.pin_memory)
        descriptors = (
            _SPARE_DESCRIPTORS + workers * _DESCRIPTORS_PER_WORKER + in_flight * self.batch_tensors
        )
        shared = in_flight * batch if self.batch_tensors else 0
        for code, name, needed, free in (
            ("shm-limit", "of shared memory", shared, machine.shm_free_bytes),
            ("memory-limit", "of memory", memory, machine.memory_free_bytes),
            ("descriptor-limit", "file descriptors", descriptors, machine.descriptors_free),
        ):
            if free is not None and needed > headroom * free:
                show = str if code == "descriptor-limit" else units.size
                message = (
                    f"{units.count(workers, 'worker')} would need about {show(needed)} {name}, "
                    f"and {show(free)} are free."
                )
                return finding(code, message, workers=workers, needed=needed, free=free)
        return None

    def _worker_counts(self) -> list[int]:
        cores, batches = math.ceil(self.machine.cores), self.work.batches
        counts = {*_WORKERS, *_MANY_WORKERS, cores, cores - 1, self.baseline.num_workers}
        counts |= {hazard.max_workers or 0 for hazard in self.hazards}
        # In a short epoch, these leave no worker idle in the last round.
        counts |= {math.ceil(batches / rounds) for rounds in range(1, 9)}
        most = min(batches, max(64, 8 * cores), _MANY_WORKERS[-1])
        # The largest count that the limits leave room for.
        counts.add(
            bisect.bisect(
                range(1, most + 1),
                False,
                key=lambda n: bool(self.over_limit(Config(num_workers=n))),
            )
        )
        return sorted(count for count in counts if 1 <= count <= most)


def _off_and_on(available: bool) -> tuple[bool, ...]:
    return (False, True) if available else (False,)
