"""A running job's steps on a CUDA device's own clock. Nothing here makes the loop wait."""

import time
from collections import deque
from statistics import fmean, median
from typing import Any, NamedTuple

import torch

from loadtune.measure.gpu_timing import BACKLOG, event_on
from loadtune.system.accelerator.gpu import open_nvml

# Rules of thumb: enough steps for a mean; and more than any launch queue holds.
_KEPT = 64
_MOST_PENDING = 256
# A step this many times the usual one had validation or the like in it.
_ODD = 5.0


class _Span(NamedTuple):
    """A step on the device, and whether that had work queued throughout."""

    seconds: float
    is_full: bool
    # By the calendar, which is the driver's clock too.
    ended: float


class StepTimeline:
    """Puts an event on each side of a step, and reads those that the device has passed."""

    def __init__(self) -> None:
        self.device: torch.device | None = None
        self._start: Any = None
        self._pending: deque[tuple[Any, Any, float, bool]] = deque(maxlen=_MOST_PENDING)
        self._spans: deque[_Span] = deque(maxlen=_KEPT)
        self._queued = 0
        self._steady_since = time.time()
        # Of all the steps read so far, and of those in which work was queued throughout.
        self.all_seconds = self.full_seconds = 0.0

    def step_begins(self) -> None:
        if self.device is not None:
            self._start, self._queued = event_on(self.device), len(self._pending)

    def step_ended(self, host_seconds: float) -> float | None:
        """About how much work the device may have had to finish in it. None with no device."""
        start = self._start
        self._start = None
        if start is None or self.device is None:
            return None
        self._pending.append((start, event_on(self.device), host_seconds, not start.query()))
        self._read()
        return (self._queued + 1) * self._spans[-2].seconds if len(self._spans) > 1 else 0.0

    def epoch_ended(self) -> None:
        """No event is kept: a worker that is forked later must not come to free one."""
        self._read()
        self._pending.clear()
        self._start = None

    def loop_changed(self) -> None:
        """The steps until now say nothing of those from here on."""
        self._pending.clear()
        self._spans.clear()
        self._steady_since = time.time()

    def step_seconds(self) -> float | None:
        return fmean(span.seconds for span in usual) if (usual := self._usual()) else None

    def busy_seconds(self, pace: float) -> float | None:
        """The part of a step in which kernels run, if it can be told, at `pace` seconds a batch."""
        if self.device is None or not (usual := self._usual()):
            return None
        if full := [span.seconds for span in usual if span.is_full]:
            return fmean(full)
        with open_nvml(self.device) as nvml:
            share = nvml.busy_share(self._steady_since, usual[-1].ended) if nvml else None
        return share and share * pace

    def _usual(self) -> list[_Span]:
        limit = _ODD * median(span.seconds for span in self._spans) if self._spans else 0.0
        return [span for span in self._spans if span.seconds <= limit]

    def _read(self) -> None:
        # The loop may have changed streams within a step, so either event can be the later.
        while self._pending and all(event.query() for event in self._pending[0][:2]):
            start, end, host_seconds, was_held = self._pending.popleft()
            seconds = max(0.0, start.elapsed_time(end) / 1000)
            is_full = was_held or seconds - host_seconds > BACKLOG * seconds
            self._spans.append(_Span(seconds, is_full, time.time()))
            self.all_seconds += seconds
            self.full_seconds += seconds * is_full
