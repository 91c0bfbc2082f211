"""Times a running job's steps on a CUDA device's own clock. Nothing here makes the loop wait."""

import time
from collections import deque
from statistics import fmean, median
from typing import NamedTuple

import torch

from loadtune.measure.gpu_span import BACKLOG, GpuSpan
from loadtune.system.accelerator.gpu import open_nvml

# Rules of thumb: enough steps for a mean; and more than any launch queue holds.
_KEPT_STEPS = 64
_MOST_PENDING = 256
# A step this many times the usual one had validation or the like in it.
_OUTLIER_FACTOR = 5.0


class _PendingStep(NamedTuple):
    """A step that the host has queued, and that the device may still be running."""

    span: GpuSpan
    host_seconds: float
    # Whether the device had not even begun it when the host had finished.
    was_held: bool


class _FinishedStep(NamedTuple):
    """A step that the device has run."""

    seconds: float
    # Whether the device had work queued throughout.
    is_full: bool
    # By `time.time()`, which is the driver's clock too.
    ended: float


class GpuStepTimer:
    """Puts a `GpuSpan` round each step, and reads those that the device has finished.

    It does nothing until `device` is set.
    """

    def __init__(self) -> None:
        self.device: torch.device | None = None
        # Totals of all the steps read so far, and of those with work queued throughout.
        self.all_seconds = 0.0
        self.full_seconds = 0.0
        self._open: GpuSpan | None = None
        # How many steps were pending when the open one began.
        self._steps_ahead = 0
        self._pending: deque[_PendingStep] = deque(maxlen=_MOST_PENDING)
        self._finished: deque[_FinishedStep] = deque(maxlen=_KEPT_STEPS)
        self._steady_since = time.time()

    def step_begins(self) -> None:
        if self.device is not None:
            self._open = GpuSpan(self.device)
            self._steps_ahead = len(self._pending)

    def step_ended(self, host_seconds: float) -> float | None:
        """Returns about how many seconds of work the device may have had to finish in this step.

        None if the step was not timed on a device.
        """
        span = self._open
        self._open = None
        if span is None:
            return None
        span.end()
        self._pending.append(_PendingStep(span, host_seconds, not span.has_started()))
        self._read_finished()
        if len(self._finished) < 2:
            return 0.0
        # Not the latest, which may be this very step with a pause in it.
        return (self._steps_ahead + 1) * self._finished[-2].seconds

    def epoch_ended(self) -> None:
        """Drops every CUDA event, so that no worker that is forked later comes to free one."""
        self._read_finished()
        self._pending.clear()
        self._open = None

    def forget_steps(self) -> None:
        """Starts the mean afresh, for a loop whose settings have changed. The totals go on."""
        self._pending.clear()
        self._finished.clear()
        self._steady_since = time.time()

    def step_seconds(self) -> float | None:
        """The mean of the recent steps, without outliers."""
        steps = self._usual_steps()
        return fmean(step.seconds for step in steps) if steps else None

    def busy_seconds(self, pace: float) -> float | None:
        """The part of a step in which kernels run, if it can be told, at `pace` seconds a batch."""
        steps = self._usual_steps()
        if self.device is None or not steps:
            return None
        full = [step.seconds for step in steps if step.is_full]
        if full:
            return fmean(full)
        with open_nvml(self.device) as nvml:
            share = nvml.busy_share(self._steady_since, steps[-1].ended) if nvml else None
        return None if share is None else share * pace

    def _usual_steps(self) -> list[_FinishedStep]:
        if not self._finished:
            return []
        limit = _OUTLIER_FACTOR * median(step.seconds for step in self._finished)
        return [step for step in self._finished if step.seconds <= limit]

    def _read_finished(self) -> None:
        while self._pending and self._pending[0].span.has_finished():
            span, host_seconds, was_held = self._pending.popleft()
            seconds = span.seconds()
            is_full = was_held or seconds - host_seconds > BACKLOG * seconds
            self._finished.append(_FinishedStep(seconds, is_full, time.time()))
            self.all_seconds += seconds
            if is_full:
                self.full_seconds += seconds
