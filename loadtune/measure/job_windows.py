"""Cuts a running job into timed windows, each under one configuration."""

import copy
import math
from dataclasses import replace
from typing import Any

from loadtune.measure.meter import Meter, Timing
from loadtune.measure.step_timeline import StepTimeline
from loadtune.measure.sync_detector import SyncDetector
from loadtune.measure.window import Window
from loadtune.records.config import Config, batches_in_flight, readers
from loadtune.records.projection import scored
from loadtune.records.record import Trial, Work

# These are rules of thumb, which `make bench`'s live jobs check.
SHORTEST_SECONDS = 0.3
_SLOW_BATCH_SECONDS = 0.1
# A short epoch is timed whole, which takes in its start and end.
_SHORT_EPOCH_SECONDS = 2.5


class JobWindows:
    """Takes a job's timings, and gives a trial for each window of about `length` seconds.

    Where ranks keep `in_step`, a step includes the wait for the slowest, which is left out.
    """

    def __init__(self, work: Work, in_step: bool = False) -> None:
        self.work = work
        self.length = SHORTEST_SECONDS
        self.step_cpu = 0.0
        self.startups: dict[Config, float] = {}
        self.sync_detector = SyncDetector()
        self.timeline = StepTimeline()
        # The host's part of a step, where the device goes on alone for longer.
        self._launch: float | None = None
        self._in_step = in_step
        self._least_step = math.inf
        self._window = Window(Config(), work.batches)
        self.restart(Config())

    @property
    def of_step(self) -> dict[str, Any]:
        """The fields of `Costs` that the last window showed, and that its trial does not hold."""
        return {"step_cpu": self.step_cpu, "step_launch": self._launch}

    def restart(self, config: Config, *, from_start: bool = False) -> None:
        """Forgets the window so far."""
        if config != self._window.config:
            self.timeline.loop_changed()
        self._window = Window(config, self.work.batches)
        self._from_start = from_start
        # A trial's workers begin with the loop. These may have had time to fill their queue.
        self._window.first = min(batches_in_flight(config), 2 * config.num_workers) or 1
        self._seconds = 0.0
        self._total = 0.0
        self._epochs = 0
        self._batches = 0
        self._has_paused = self._began_at_wait = False

    def fit(self, work: Work) -> None:
        """The epoch has another length, which may hold more workers or fewer."""
        old = self._window
        self.work = work
        self._window = Window(old.config, work.batches)
        self._window.timings = old.timings
        self._window.first = old.first

    def epoch_started(self, config: Config) -> None:
        if not (self._from_start and self._epochs and config == self._window.config):
            self.restart(config, from_start=True)

    def add(self, timing: Timing) -> Trial | None:
        """Returns a trial when this batch completes a window."""
        config = timing.config
        if config is not self._window.config and config != self._window.config:
            self.restart(config)
        window = self._window
        kind = self.sync_detector.kind_of(timing)
        window.timings.append(timing)
        if kind == "pause":
            timing.step = self.sync_detector.usual
            timing.step_cpu = self.step_cpu
            if not self._has_paused:
                # The queue filled meanwhile. If pauses are frequent, that is how this loop runs.
                self._begin_after(len(window.timings) + batches_in_flight(config))
            self._has_paused = True
        self._total += timing.wait + timing.step
        if kind == "wait" and not self._began_at_wait and window.timed >= 0:
            # Only from one wait to another is the host's time the device's too.
            self._begin_after(len(window.timings))
            self._began_at_wait = True
        if (count := window.timed) <= 0:
            return None
        self._seconds += timing.wait + timing.step
        can_end = kind == "wait" if self.sync_detector.period else not count % window.unit
        if self._seconds < self.length or not can_end or self._is_short_epoch():
            return None
        slow = self._seconds > count * _SLOW_BATCH_SECONDS
        if count < (2 if slow or window.unit > 1 else 4) * window.unit:
            return None
        trial = self._trial()
        self.restart(config)
        self._window.first = 0
        self._began_at_wait = kind == "wait"
        return trial

    def epoch_ended(self, config: Config, meter: Meter, counts: bool) -> Trial | None:
        """An epoch `counts` if the loop took about as much of it as `work` says."""
        window = self._window
        trial = None
        is_whole = self._from_start and bool(window.timings) and config == window.config
        if is_whole and (counts or self._epochs):
            self._epochs = self._epochs + counts
            self._batches = self._batches + meter.delivered
            self._total += meter.closing
            self._epoch_seconds = self._total * self.work.batches / self._batches
            if self._total < self.length / 2 or not counts:
                return None
            trial = self._trial()
        elif self._is_only_evidence(config):
            trial = self._trial()
        self.restart(config)
        return trial

    def so_far(self) -> Trial | None:
        """The unfinished window: a first guess, or all there is of a short job."""
        return self._trial() if self._window.timings else None

    def _is_only_evidence(self, config: Config) -> bool:
        """Workers that began late in an epoch may have time for one round after their warm-up."""
        window = self._window
        is_first = bool(window.first) and config == window.config and not self.sync_detector.period
        return is_first and window.timed >= window.unit > 1 and self._seconds >= self.length

    def _begin_after(self, batches: int) -> None:
        self._window.first = batches
        self._seconds = 0.0

    def _is_short_epoch(self) -> bool:
        expected = self._seconds / self._window.timed * self.work.batches
        return self._from_start and (bool(self._epochs) or expected < _SHORT_EPOCH_SECONDS)

    def _trial(self) -> Trial:
        window = copy.copy(self._window)
        config = self._window.config
        startup = self.startups.get(config)
        is_warm = window.timed >= window.unit
        window.whole = bool(self._epochs or self._began_at_wait)
        if self._epochs:
            window.first, window.unit = 0, min(window.unit, len(window.timings))
        elif not is_warm:
            # Even a first guess leaves out the first batch if it can: that sets things up.
            window.timings = window.timings[len(window.timings) > 1 :]
        self.step_cpu = window.mean("step_cpu")
        step = window.mean("step")
        on_device = self.timeline.step_seconds()
        is_ahead = bool(self.sync_detector.period) or (on_device or 0.0) > step
        self._launch = min(step, self.sync_detector.usual) if is_ahead else None
        others = self._waiting_for_ranks(window, step) if is_warm else 0.0
        step = max(step - others, on_device or 0.0)
        window.least_pace = step
        if self._epochs:
            first = later = self._epoch_seconds - others * self.work.batches
            if config.persistent_workers and self.startups.pop(config, None) is not None:
                later = max(first / 10, first - (startup or 0.0) / self._epochs)
        else:
            later = window.projected(self.work.batches)
            first = later + (startup or 0.0)
        trial = replace(
            window.as_trial(step),
            phase="live",
            whole_epoch=bool(self._epochs),
            seconds=self._total,
            startup_seconds=startup if readers(config) else None,
        )
        # The host can be ahead of the device, but the job cannot.
        first, later = (max(each, step * self.work.batches) for each in (first, later))
        return scored(trial, self.work, first, later if config.persistent_workers else first)

    def _waiting_for_ranks(self, window: Window, step: float) -> float:
        """Takes it out of `window`. Or each rank would see no gain while another is still slow."""
        self._least_step = min(self._least_step, step)
        if not self._in_step or self.sync_detector.period or step == self._least_step:
            return 0.0
        share = self._least_step / step
        window.timings = [replace(timing, step=timing.step * share) for timing in window.timings]
        return step - self._least_step
