"""Works out what a running job's step costs by itself, from the host's clock and the device's."""

import math
from dataclasses import replace
from typing import NamedTuple

from loadtune.measure.gpu_steps import GpuStepTimer
from loadtune.measure.meter import Timing
from loadtune.measure.sync_detector import SyncDetector
from loadtune.measure.window import Window


class StepEstimate(NamedTuple):
    """A window's mean step, and the wait for other ranks that was left out of it."""

    seconds: float
    rank_wait: float


class StepEstimator:
    """Estimates the step from each window, and keeps what the last one showed.

    Where ranks keep `in_step`, a step includes the wait for the slowest. That is left out, or each
    rank would see no gain while another is still slow.
    """

    def __init__(self, sync_detector: SyncDetector, gpu_timer: GpuStepTimer, in_step: bool) -> None:
        self.cpu = 0.0
        # The host's part of a step, where the device goes on alone for longer.
        self.launch: float | None = None
        self._sync_detector = sync_detector
        self._gpu_timer = gpu_timer
        self._in_step = in_step
        self._shortest = math.inf

    def replace_pause(self, timing: Timing) -> None:
        """Gives a step that was a pause the figures of a usual one."""
        timing.step = self._sync_detector.usual_step
        timing.step_cpu = self.cpu

    def estimate(self, window: Window, is_warm: bool) -> StepEstimate:
        """Estimates the step, and gives `window` timings without the wait for other ranks."""
        self.cpu = window.mean("step_cpu")
        on_host = window.mean("step")
        on_device = self._gpu_timer.step_seconds() or 0.0
        host_is_ahead = bool(self._sync_detector.period) or on_device > on_host
        self.launch = min(on_host, self._sync_detector.usual_step) if host_is_ahead else None
        rank_wait = self._remove_rank_wait(window, on_host) if is_warm else 0.0
        return StepEstimate(max(on_host - rank_wait, on_device), rank_wait)

    def _remove_rank_wait(self, window: Window, step: float) -> float:
        """Scales the window's steps down to the shortest mean so far. Returns the difference."""
        self._shortest = min(self._shortest, step)
        if not self._in_step or self._sync_detector.period or step == self._shortest:
            return 0.0
        share = self._shortest / step
        window.timings = [replace(timing, step=timing.step * share) for timing in window.timings]
        return step - self._shortest
