"""What an epoch tells a loader's monitor, and what others may ask of it."""

import math
from abc import ABC, abstractmethod
from functools import partial

from loadtune.live.monitors.job import JobState
from loadtune.live.monitors.report import NO_SCRIPT, ScriptFacts
from loadtune.measure.meter import Meter, Timing
from loadtune.pipeline.source import Source
from loadtune.pipeline.stage import FetchedBatch
from loadtune.records.record import Record
from loadtune.system.clock import perf_counter

# Asking which GPU is in use takes too long to do for every batch.
_FIRST_STEPS = 3
# Rule of thumb: the screen of a dataset whose whole epoch is shorter has answered by then.
_REPORT_SECONDS = 3.0


class Monitor(ABC):
    """Hears of each batch and step of a loader's epochs, and makes its record."""

    def __init__(self, job: JobState) -> None:
        self.job = job

    @abstractmethod
    def first_batch_wanted(self) -> None: ...

    @abstractmethod
    def batch_arrived(self, epoch: int, fetched: FetchedBatch, timing: Timing) -> None: ...

    @abstractmethod
    def step_ended(self, epoch: int, timing: Timing) -> None: ...

    @abstractmethod
    def epoch_ended(self, epoch: int, meter: Meter, is_complete: bool) -> None: ...

    @abstractmethod
    def apply_new_verdict(self) -> None:
        """Acts on the screen's verdict, if one has come since the last call."""

    @abstractmethod
    def record(self, script: ScriptFacts = NO_SCRIPT) -> Record: ...

    def take_own_seconds(self) -> float:
        """What monitoring has cost the loop since the last call, which was no wait for data."""
        return 0.0

    def poll_screen(self) -> None:
        job = self.job
        job.attempt(job.screen.poll, job.source)
        job.attempt(self.apply_new_verdict)

    def wait_for_screen(self, until_age: float = math.inf) -> None:
        """Waits for a screen that is running, until it has run for `until_age` seconds."""
        job = self.job
        job.attempt(job.screen.wait, job.source, until_age)
        job.attempt(self.apply_new_verdict)

    def prepare_report(self, has_open_epoch: bool) -> None:
        """Takes in the screen's verdict. A short job waits for it, if its workers may do harm."""
        job = self.job
        if job.space.baseline.num_workers and not has_open_epoch:
            self.wait_for_screen(_REPORT_SECONDS)
        self.poll_screen()

    def close(self) -> None:
        self.job.close()


class EpochTimer:
    """Joins one epoch's meter to the monitor. What the monitor does is left out of the timings."""

    def __init__(self, monitor: Monitor, source: Source) -> None:
        job = monitor.job
        job.source = source
        job.totals.epochs += 1
        self.number = job.totals.epochs
        self.meter = Meter(perf_counter, partial(job.attempt, monitor.batch_arrived, self.number))
        self._monitor = monitor
        self._job = job
        self._gpu_timer = job.windows.gpu_timer
        self._steps = 0

    def before_batch(self) -> None:
        timing = self.meter.lap()
        if timing is not None:
            self._job.attempt(self._step_ended, timing)
            self.meter.skip()
        elif not self._steps:
            self._job.attempt(self._monitor.first_batch_wanted)
            self.meter.skip()

    def after_batch(self) -> None:
        if self._gpu_timer.device is not None:
            self._job.attempt(self._gpu_timer.step_begins)

    def end(self, is_complete: bool) -> None:
        self._job.attempt(self._gpu_timer.epoch_ended)
        self._job.attempt(self._monitor.epoch_ended, self.number, self.meter, is_complete)

    def _step_ended(self, timing: Timing) -> None:
        job = self._job
        self._steps += 1
        timing.queued = self._gpu_timer.step_ended(timing.step)
        if self._steps <= _FIRST_STEPS and self._gpu_timer.device is None:
            job.find_gpu()
        job.regret.seconds += timing.wait + timing.step
        job.regret.batches += 1
        self._monitor.step_ended(self.number, timing)
