"""`num_workers`: torch's worker processes."""

import math
from bisect import bisect
from dataclasses import replace

from loadtune.levers.lever import BatchCosts, CostModel, Lever, Space
from loadtune.pipeline.readers import Plan, WorkerReader
from loadtune.records import units
from loadtune.records.config import Config, batches_in_flight, sends_as_torch
from loadtune.records.findings import Finding, finding
from loadtune.records.record import Machine, Trial
from loadtune.search.model.observations import near, shards_in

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
# The pipes of a worker and its queue; and room for the script's own files.
_DESCRIPTORS_PER_WORKER = 5
_SPARE_DESCRIPTORS = 16
_SCRIPTS_SHARE = 0.5


class Workers(Lever):
    """Gains by reading beside the step, on other cores. Pays to start, and to send each batch."""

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
        workers = config.num_workers
        batch = space.work.batch_bytes or 0
        # The loop holds one batch while it takes the next.
        in_flight = min(batches_in_flight(config) + 2, space.work.batches + 1)
        own = max(
            _least_bytes(machine.start_method) + space.facts.dataset_bytes, space.facts.worker_bytes
        )
        memory = memory_needed(config, machine.start_method, batch, own, in_flight)
        descriptors = workers * _DESCRIPTORS_PER_WORKER + _SPARE_DESCRIPTORS
        tensors = space.facts.batch_tensors if sends_as_torch(space.as_run(config)) else 0
        descriptors += in_flight * tensors * space.room.tensors_hold_descriptors
        shared = in_flight * batch if tensors else 0
        for code, name, needed, free in (
            ("shm-limit", "of shared memory", shared, machine.shm_free_bytes),
            ("memory-limit", "of memory", memory, machine.memory_free_bytes),
            ("descriptor-limit", "file descriptors", descriptors, machine.descriptors_free),
        ):
            # The script may open more files later, and has the first claim.
            is_added = code == "descriptor-limit" and workers > space.baseline.num_workers
            kept = max(0.0, _SCRIPTS_SHARE * (free or 0) - _SPARE_DESCRIPTORS) * is_added
            if (
                free is not None
                and needed + kept > headroom * free
                and code not in space.work.ignore
            ):
                show = str if code == "descriptor-limit" else units.size
                message = (
                    f"{units.count(workers, 'worker')} would need about {show(needed)} {name}, "
                    f"and {show(free)} are free{', of which the script keeps half' * bool(kept)}."
                )
                return finding(code, message, workers=workers, needed=needed, free=free)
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
        if model.work.iterable and (shards := max(map(shards_in, whole), default=0)):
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
    """For batches of `batch` bytes, where each worker holds `own` bytes beside them."""
    in_flight = batches_in_flight(config) + 2 if in_flight is None else in_flight
    each = max(own, _least_bytes(method)) + batch
    # torch rounds each pinned block up to a power of two.
    pinned = 1 << (batch - 1).bit_length() if config.pin_memory and batch else 0
    return config.num_workers * each + in_flight * (batch + pinned)


def _least_bytes(method: str) -> int:
    return _FORKED_BYTES if method == "fork" else _SPAWNED_BYTES


def _startup_units(workers: int, machine: Machine) -> float:
    """Forks happen one after another. Spawned workers import side by side, a core each."""
    if machine.start_method == "fork":
        return 1.0 + workers
    return max(1.0, workers / machine.cores) + 0.01 * workers
