"""Projects the costs of a batch to an epoch and a job, for predictions, trials and comparisons."""

import math
from dataclasses import replace
from typing import NamedTuple

from loadtune.records.config import Config
from loadtune.records.record import Compilation, Costs, Layout, Trial, Work

# These two are rules of thumb, tried on the simulator.
# Near the knee, where supply just meets demand, each side sometimes waits for the other. With this
# power an exact tie costs 6%.
_KNEE = 12
# What queueing for a nearly full resource costs a reader. It falls with the root of their number.
_QUEUEING = 0.3


class BatchCosts(NamedTuple):
    """What one configuration pays. Times are seconds per batch, but for `startup` and `setup`."""

    cpu: float
    wait: float
    step: float = 0.0
    step_cpu: float = 0.0
    # The parts of the step in which a GPU runs kernels, and in which the host is free.
    busy: float | None = None
    slack: float = 0.0
    # What moving a batch to the device adds to the step.
    copy: float = 0.0
    send: float = 0.0
    receive: float = 0.0
    # The least time between two batches that the storage allows.
    storage: float = 0.0
    # The share of batches that are far slower than the rest, and what one of those takes.
    slow_share: float = 0.0
    slow_seconds: float = 0.0
    readers: int = 0
    in_flight: int = 0
    # Whether the readers share the loop's process, and split each batch between them.
    threaded: bool = False
    # Starting and stopping the readers: each epoch, unless they persist.
    startup: float = 0.0
    persists: bool = False
    # Paid once for the job.
    setup: float = 0.0
    # Whether a later epoch's first batches are ready when it begins.
    overlaps: bool = False
    # The share of a batch's bytes that is sent, and the CPU time that sending fewer has saved.
    sent: float = 1.0
    saved: float = 0.0
    # The share of a later epoch's samples that a cache has, and what a batch of those costs.
    hits: float = 0.0
    hit_cpu: float = 0.0
    hit_wait: float = 0.0

    def later(self, hits: float | None = None) -> "BatchCosts":
        """The costs after the first epoch, when the cache has this share of the samples."""
        hits = self.hits if hits is None else hits
        return self._replace(
            cpu=hits * self.hit_cpu + (1 - hits) * self.cpu,
            wait=hits * self.hit_wait + (1 - hits) * self.wait,
            storage=(1 - hits) * self.storage,
            slow_share=(1 - hits) * self.slow_share,
        )

    @property
    def loop(self) -> float:
        """The loop's time for a batch that is ready."""
        return self.step + self.copy


class EpochTiming(NamedTuple):
    """The times of an epoch, which takes `startup + busy` seconds.

    `latency` is the wait for the first batch, and `steady` the time for each later one.
    """

    startup: float
    latency: float
    steady: float
    busy: float


class Rounds(NamedTuple):
    """The times of the rounds in which batches arrive, since `workers` make them side by side."""

    workers: int
    # Seconds for the first round, for a later one, and for one batch with no other beside it.
    first: float
    later: float
    alone: float
    # The loop's time for each batch.
    loop: float

    def seconds(self, batches: int) -> float:
        """The time from the workers' start until the loop has finished with `batches`."""
        rounds = math.ceil(batches / self.workers)
        if_never_starved = self.first + batches * self.loop
        if rounds < 2:
            return if_never_starved
        last = batches - (rounds - 1) * self.workers
        before_last = self.first + (rounds - 2) * self.later
        # A short last round has the cores and the storage to itself.
        last_round = max(min(self.alone, self.later), self.later * last / self.workers)
        ending = max(last_round, self.workers * self.loop) + last * self.loop
        return max(if_never_starved, before_last + ending)


def with_job_time(
    trial: Trial, work: Work, first: float, later: float, setup: float = 0.0
) -> Trial:
    """`trial` with its times for a first and a later epoch, and the job that they make."""
    first = max(first, 1e-9)
    later = max(later, 1e-9)
    job = work.job_seconds(first, later) + setup
    return replace(trial, first_epoch_seconds=first, later_epoch_seconds=later, job_seconds=job)


def epoch_seconds(parts: BatchCosts, work: Work, cores: float) -> tuple[float, float]:
    """The time of the first epoch, and of a later one."""
    first = epoch_timing(parts, work, cores)
    later = epoch_timing(parts.later(), work, cores) if parts.hits else first
    busy = later.busy
    if parts.overlaps:
        # Readers run no more than one epoch ahead.
        busy = min(busy, max(work.batches * later.steady, later.latency))
    later_startup = 0.0 if parts.persists else first.startup
    return first.startup + first.busy, later_startup + busy


def job_seconds(parts: BatchCosts, work: Work, cores: float) -> float:
    return work.job_seconds(*epoch_seconds(parts, work, cores)) + parts.setup


def epoch_timing(parts: BatchCosts, work: Work, cores: float) -> EpochTiming:
    """Predicts one epoch, whose pace is set by the slowest of the loop, the readers, the cores and
    the storage."""
    batches = work.batches
    cpu = parts.cpu + parts.send
    count = parts.readers
    alone = max(1e-7, cpu + parts.wait)
    slack = min(parts.slack, parts.loop)
    if not count:
        steady = parts.loop + max(0.0, alone - slack)
        return EpochTiming(0.0, alone, steady, batches * steady + min(alone, slack))
    loop = parts.loop + max(0.0, parts.receive - slack)
    on_cores = (cpu + parts.receive + parts.step_cpu) / cores
    shared = max(on_cores, parts.storage)
    full = parts.wait if shared == parts.storage else cpu
    shared = _with_queueing(alone / count, shared, min(1 - full / alone, _QUEUEING / count**0.5))
    steady = max(shared, (loop**_KNEE + (alone / count) ** _KNEE) ** (1 / _KNEE))
    if parts.threaded:
        latency = max(alone / min(count, work.batch_size or 1), cpu / cores)
        return EpochTiming(parts.startup, latency, steady, latency + batches * steady)
    steady = max(steady, _with_stalls(parts, loop))
    latency = max(alone, count * max(cpu / cores, parts.storage))
    busy = Rounds(count, latency, count * steady, alone, loop).seconds(batches)
    # Steps cannot hide behind a last round that already fills the cores.
    return EpochTiming(parts.startup, latency, steady, max(busy, batches * on_cores))


def _with_queueing(free: float, full: float, most: float) -> float:
    """The pace of readers that turn between two resources, one of them nearly `full`.

    Where their `free` pace would just fill it, they queue for it at one moment and leave it idle
    the next.
    """
    slower = max(free, full)
    faster = min(free, full)
    return slower * (1 + max(0.0, most) * (faster / slower) ** 4)


def _with_stalls(parts: BatchCosts, loop: float) -> float:
    """The pace with slow batches, each of which stops the loop once the queue has run dry."""
    share = parts.slow_share
    seconds = parts.slow_seconds
    depth = parts.in_flight
    if not share:
        return 0.0
    usual = max(0.0, parts.cpu + parts.send + parts.wait - share * seconds) / (1 - share)
    pace = max(loop, usual / parts.readers)
    return pace + max(0.0, seconds - depth * pace) * share / (1 + share * (depth - 1))


class StepCost(NamedTuple):
    """The step alone, the GPU's busy part of it, and what was paid once to have it so."""

    seconds: float | None
    busy: float | None
    setup: float = 0.0

    @classmethod
    def under(
        cls, config: Config, costs: Costs, compilation: Compilation | None, layout: Layout | None
    ) -> "StepCost":
        """The step as it is with the layout and the compilation that `config` asks for."""
        step = cls(costs.step, costs.step_busy)
        if config.channels_last and layout:
            step = cls(layout.step, layout.busy, layout.seconds)
        if config.compile and compilation:
            setup = step.setup + compilation.seconds
            step = cls(compilation.compiled_step, compilation.compiled_busy, setup)
        return step


def with_gpu_time(
    trial: Trial, work: Work, costs: Costs, alone: StepCost, sent: float = 1.0
) -> Trial:
    """`trial` with the shares of its job in which the GPU is busy, and waits for data or launches.

    Within a step the device is busy or waits for launches. Outside one, and outside the copy of a
    batch, it waits for data. A trial with no step time of its own gets that of the step `alone`.
    """
    job = trial.job_seconds
    step, busy, setup = alone
    if job is None or step is None or not work.on_cuda:
        return trial
    job -= setup
    pace = max(job / work.total_batches, 1e-12)
    step = min(pace, step if trial.step_seconds is None else trial.step_seconds)
    copy = costs.copy_pinned if trial.config.pin_memory else costs.copy
    copy = min(pace - step, sent * (copy or 0.0))
    data = max(0.0, 1 - (step + copy) / pace)
    if busy is None:
        return replace(trial, gpu_data_wait=data)
    launch = max(0.0, step - busy) / pace
    return replace(
        trial,
        gpu_busy=max(0.0, 1 - data - launch),
        gpu_data_wait=data,
        gpu_launch_wait=launch,
        gpu_idle=data + launch,
    )
