"""How the parts of a batch's cost add up to an epoch. Predictions and short trials both use it."""

import math
from typing import NamedTuple

from loadtune.records.config import Config, batches_in_flight, readers
from loadtune.records.record import Work

# Each doubling of workers past the core count costs this share in switching.
_CROWDING = 0.015
# Near the knee, where supply just meets demand, each side sometimes waits for the other. With this
# power an exact tie costs 6%.
_KNEE = 12
# What that costs one reader among a few; it falls with the root of their number.
_QUEUEING = 0.3


class Parts(NamedTuple):
    """What one configuration pays. Seconds per batch, but for `startup` and `slow_share`."""

    # The loop's time for a batch that is ready, its copy to the device included.
    step: float
    step_cpu: float
    cpu: float
    wait: float
    send: float = 0.0
    receive: float = 0.0
    startup: float = 0.0
    # The pace at which the storage is full.
    storage: float = 0.0
    slow_share: float = 0.0
    slow_seconds: float = 0.0
    # The part of the step in which the host is free, having queued it all.
    slack: float = 0.0


class Shape(NamedTuple):
    """An epoch is `startup + busy` seconds. `latency` is the wait for the first batch."""

    startup: float
    latency: float
    steady: float
    busy: float

    def epochs(self, config: Config) -> tuple[float, float]:
        """Seconds for the first epoch and for a later one."""
        first = self.startup + self.busy
        return first, self.busy if config.persistent_workers else first


class Rounds(NamedTuple):
    """`workers` make their batches side by side, so those arrive a round at a time."""

    workers: int
    # Seconds for the first round, for a later one, and for one batch with no other beside it.
    first: float
    later: float
    alone: float
    # The loop's time for each batch.
    loop: float

    def seconds(self, batches: int) -> float:
        """From the workers' start until the loop has finished with `batches`."""
        rounds = math.ceil(batches / self.workers)
        fed = self.first + batches * self.loop
        if rounds < 2:
            return fed
        last = batches - (rounds - 1) * self.workers
        before_last = self.first + (rounds - 2) * self.later
        # A short last round has the cores and the storage to itself.
        last_round = max(min(self.alone, self.later), self.later * last / self.workers)
        ending = max(last_round, self.workers * self.loop) + last * self.loop
        return max(fed, before_last + ending)


def shape_of(parts: Parts, config: Config, work: Work, cores: float, shards: int = 0) -> Shape:
    batches, cpu = work.batches, parts.cpu + parts.send
    alone, slack = max(1e-7, cpu + parts.wait), min(parts.slack, parts.step)
    if not readers(config):
        steady = parts.step + max(0.0, alone - slack)
        return Shape(0.0, alone, steady, batches * steady + min(alone, slack))
    loop = parts.step + max(0.0, parts.receive - slack)
    count = min(config.num_workers, batches) or config.threads
    if shards and config.num_workers:
        # The epoch lasts as long as the worker with the most shards takes.
        count = max(1, round(shards / math.ceil(shards / count)))
    crowding = 1 + _CROWDING * max(0.0, math.log2(count / cores))
    shared = max((cpu + parts.receive + parts.step_cpu) / cores * crowding, parts.storage)
    full = parts.wait if shared == parts.storage else cpu
    shared = _with_queueing(alone / count, shared, min(1 - full / alone, _QUEUEING / count**0.5))
    steady = max(shared, (loop**_KNEE + (alone / count) ** _KNEE) ** (1 / _KNEE))
    if config.threads:
        latency = max(alone / min(count, work.batch_size or 1), cpu / cores)
        return Shape(parts.startup, latency, steady, latency + batches * steady)
    steady = max(steady, _with_stalls(parts, config, loop))
    latency = max(alone, count * max(cpu / cores * crowding, parts.storage))
    busy = Rounds(count, latency, count * steady, alone, loop).seconds(batches)
    return Shape(parts.startup, latency, steady, busy)


def _with_queueing(free: float, full: float, most: float) -> float:
    """The pace of readers that turn between two resources, one of them nearly `full`. Where their
    `free` pace would just fill it, they queue for it at one moment and leave it idle the next."""
    slower, faster = max(free, full), min(free, full)
    return slower * (1 + max(0.0, most) * (faster / slower) ** 4)


def _with_stalls(parts: Parts, config: Config, loop: float) -> float:
    """A slow batch stops the loop once the batches queued behind it are all made."""
    share, seconds, depth = parts.slow_share, parts.slow_seconds, batches_in_flight(config)
    if not share:
        return 0.0
    usual = max(0.0, parts.cpu + parts.send + parts.wait - share * seconds) / (1 - share)
    pace = max(loop, usual / config.num_workers)
    return pace + max(0.0, seconds - depth * pace) * share / (1 + share * (depth - 1))
