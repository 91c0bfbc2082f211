"""`num_workers`: torch's worker processes."""

import math
from bisect import bisect
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from loadtune.levers.lever import BatchCosts, CostModel, Lever, Space
from loadtune.pipeline.readers.reader import Plan
from loadtune.pipeline.readers.workers import WorkerReader
from loadtune.records import units
from loadtune.records.config import Config, batches_in_flight, sends_as_torch
from loadtune.records.findings import Finding, finding
from loadtune.records.record import Machine, Trial
from loadtune.search.model.observations import near, shards_in
from loadtune.system import limits

# Steps of a quarter or less, from 4 up.
_COUNTS = (*range(1, 8), *range(8, 20, 2), *range(20, 40, 4), *range(40, 64, 8))
_COUNTS += (*range(64, 128, 16), 128, 160, 192, 256)

# Round figures from Linux machines. They stand until the screen or a trial has measured its own.
_FORK_SECONDS = 0.02
_SPAWN_SECONDS = 2.0
_FORKED_BYTES = 20 * 2**20
_SPAWNED_BYTES = 300 * 2**20
_HANDOVER_SECONDS = 0.0004
_SENT_BYTES_PER_SECOND = 2e9
# Of the free file descriptors, beside workers that the user did not ask for.
_SCRIPTS_SHARE = 0.5


class _Need(NamedTuple):
    """How much of one resource some workers need, and how much is free."""

    code: str
    unit: str
    needed: int
    free: int | None
    show: Callable[[int], str] = units.size
    # What must stay free for the script.
    kept: float = 0.0

    def exceeds(self, headroom: float) -> bool:
        return self.free is not None and self.needed + self.kept > headroom * self.free

    def as_finding(self, workers: int) -> Finding:
        free = self.free or 0
        message = (
            f"{units.count(workers, 'worker')} would need about {self.show(self.needed)} "
            f"{self.unit}, and {self.show(free)} are free"
        )
        message += ", of which the script keeps half." if self.kept else "."
        return finding(self.code, message, workers=workers, needed=self.needed, free=free)


class Workers(Lever):
    """Reads beside the step, on other cores. It pays to start, and to send each batch."""

    field = "num_workers"
    predicts_from = ("num_workers", "pin_memory")

    def install(self, plan: Plan) -> Plan:
        return replace(plan, reader=WorkerReader)

    def values(self, base: Config, space: Space) -> list[int]:
        cores = math.ceil(space.machine.cores)
        batches = space.work.batches
        counts = {*_COUNTS, cores, cores - 1, space.baseline.num_workers}
        counts |= {hazard.max_workers or 0 for hazard in space.hazards}
        counts |= {space.work.max_workers or 0, space.room.most_readers or 0}
        # In a short epoch, these leave no worker idle in the last round.
        counts |= {math.ceil(batches / rounds) for rounds in range(1, 9)}
        every = range(1, min(batches, max(64, 8 * cores), _COUNTS[-1]) + 1)
        fitting = bisect(every, 0, key=lambda n: bool(space.over_limit(Config(num_workers=n))))
        return sorted(count for count in counts | {fitting} if count in every)

    def objection(self, config: Config, space: Space, headroom: float) -> Finding | None:
        machine = space.machine
        batch = space.work.batch_bytes or 0
        # The loop holds one batch while it takes the next.
        in_flight = min(batches_in_flight(config) + 2, space.work.batches + 1)
        own = _least_bytes(machine.start_method) + space.facts.dataset_bytes
        own = max(own, space.facts.worker_bytes)
        memory = memory_needed(config, machine.start_method, batch, own, in_flight)
        tensors = space.facts.batch_tensors if sends_as_torch(space.as_run(config)) else 0
        shared = in_flight * batch if tensors else 0
        held = in_flight * tensors if space.room.tensors_hold_descriptors else 0
        descriptors = limits.descriptors_needed(config.num_workers, held)
        # The script may open more files later, and has the first claim.
        kept = 0.0
        if config.num_workers > space.baseline.num_workers:
            scripts = _SCRIPTS_SHARE * (machine.descriptors_free or 0)
            kept = max(0.0, scripts - limits.SPARE_DESCRIPTORS)
        needs = (
            _Need("shm-limit", "of shared memory", shared, machine.shm_free_bytes),
            _Need("memory-limit", "of memory", memory, machine.memory_free_bytes),
            _Need(
                "descriptor-limit",
                "file descriptors",
                descriptors,
                machine.descriptors_free,
                str,
                kept,
            ),
        )
        for need in needs:
            if need.exceeds(headroom) and need.code not in space.work.ignore:
                return need.as_finding(config.num_workers)
        return None

    def predict(self, parts: BatchCosts, config: Config, model: CostModel) -> BatchCosts:
        count = config.num_workers
        pinned = config.pin_memory
        costs = model.costs
        machine = model.machine
        whole = model.trials_of(self.field)
        every = [*whole, *model.sampled]
        unit = _FORK_SECONDS if machine.start_method == "fork" else _SPAWN_SECONDS
        unit = unit if costs.startup is None else costs.startup / _startup_units(2, machine)
        # A trial on samples sends no batch, and does not see its workers stop.
        send = _HANDOVER_SECONDS + (model.work.batch_bytes or 0) / _SENT_BYTES_PER_SECOND

        def cpu_of(trial: Trial) -> float | None:
            cpu = trial.batch_cpu_seconds
            return cpu + send if cpu is not None and trial.phase == "sample" else cpu

        def unit_of(trial: Trial) -> float | None:
            seconds = trial.startup_seconds
            return seconds and seconds / _startup_units(trial.config.num_workers, machine)

        cpu = near(count, every, cpu_of, parts.cpu + send)
        wait = near(count, every, lambda trial: trial.batch_wait_seconds, parts.wait)
        alike = [trial for trial in whole if trial.config.pin_memory == pinned]
        receive = near(count, alike or whole, lambda t: t.receive_seconds, _HANDOVER_SECONDS)
        storage = model.storage_pace(count)
        readers = min(count, model.work.batches)
        shards = max(map(shards_in, whole), default=0) if model.work.iterable else 0
        if shards:
            # The epoch lasts as long as the worker with the most shards takes.
            readers = max(1, round(shards / math.ceil(shards / readers)))
        # A worker's extra CPU time is partly sending, and partly cores that slow when all are busy.
        send = min(max(0.0, cpu - parts.cpu), max(5 * send, 2 * receive))
        return parts._replace(
            readers=readers,
            cpu=cpu - send,
            wait=min(parts.wait, wait) if storage else wait,
            send=send,
            receive=receive,
            startup=near(count, whole or every, unit_of, unit) * _startup_units(count, machine),
            storage=storage,
        )


def memory_needed(
    config: Config, method: str, batch: int, own: int = 0, in_flight: int | None = None
) -> int:
    """The memory that workers take, for batches of `batch` bytes and `own` bytes in each."""
    in_flight = batches_in_flight(config) + 2 if in_flight is None else in_flight
    each = max(own, _least_bytes(method)) + batch
    # torch rounds each pinned block up to a power of two.
    pinned = 1 << (batch - 1).bit_length() if config.pin_memory and batch else 0
    return config.num_workers * each + in_flight * (batch + pinned)


def _least_bytes(method: str) -> int:
    return _FORKED_BYTES if method == "fork" else _SPAWNED_BYTES


def _startup_units(workers: int, machine: Machine) -> float:
    """How the time to start workers grows with their count."""
    # Forks happen one after another. Spawned workers import side by side, a core each.
    if machine.start_method == "fork":
        return 1.0 + workers
    return max(1.0, workers / machine.cores) + 0.01 * workers
