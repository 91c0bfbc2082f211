"""Cuts a running job into timed windows, each under one configuration."""

import copy
import statistics
from collections import deque
from dataclasses import replace

from loadtune.measure.meter import Timing
from loadtune.measure.window import Window
from loadtune.records.config import Config, batches_in_flight, readers
from loadtune.records.projection import scored
from loadtune.records.record import Trial, Work

# These are rules of thumb, which `make bench`'s live jobs check.
SHORTEST_SECONDS = 0.3
# A gap this much longer than the usual step is validation, a checkpoint or the like.
_PAUSE_FACTOR = 5.0
_PAUSE_SECONDS = 0.05
_SLOW_BATCH_SECONDS = 0.1
# A short epoch is timed whole, which takes in its start and end. The first cannot wait as long.
_SHORT_FIRST_EPOCH_SECONDS = 1.2
_SHORT_EPOCH_SECONDS = 2.5


class JobWindows:
    """Takes a job's timings, and gives a trial for each window of about `length` seconds."""

    def __init__(self, work: Work) -> None:
        self.work, self.length, self.step_cpu = work, SHORTEST_SECONDS, 0.0
        self.startups: dict[Config, float] = {}
        self._recent_steps: deque[float] = deque(maxlen=9)
        self._pause_limit, self._pauses_in_a_row = float("inf"), 0
        self._short_epoch = _SHORT_FIRST_EPOCH_SECONDS
        self.restart(Config())

    def restart(self, config: Config, *, from_start: bool = False) -> None:
        """Forgets the window so far."""
        self._window, self._from_start = Window(config, self.work.batches), from_start
        # A trial's workers begin with the loop. These may have had time to fill their queue.
        self._window.first = min(batches_in_flight(config), 2 * config.num_workers) or 1
        self._seconds, self._total, self._epochs = 0.0, 0.0, 0

    def epoch_started(self, config: Config) -> None:
        if not (self._from_start and self._epochs and config == self._window.config):
            self.restart(config, from_start=True)

    def add(self, timing: Timing) -> Trial | None:
        """Returns a trial when this batch completes a window."""
        config = timing.config
        if config is not self._window.config and config != self._window.config:
            self.restart(config)
        window = self._window
        window.timings.append(timing)
        if timing.step > self._pause_limit and self._pauses_in_a_row < 2:
            self._pauses_in_a_row += 1
            timing.step, timing.step_cpu = statistics.median(self._recent_steps), self.step_cpu
            # The queue filled during the pause.
            window.first, self._seconds = len(window.timings) + batches_in_flight(config), 0.0
        else:
            self._note_step(timing.step)
        self._total += timing.wait + timing.step
        if (count := window.timed) <= 0:
            return None
        self._seconds += timing.wait + timing.step
        if self._seconds < self.length or count % window.unit or self._is_short_epoch():
            return None
        slow = self._seconds > count * _SLOW_BATCH_SECONDS
        if count < (2 if slow or window.unit > 1 else 4) * window.unit:
            return None
        trial = self._trial()
        self.restart(config)
        self._window.first = 0
        return trial

    def epoch_ended(self, config: Config, complete: bool, closing_seconds: float) -> Trial | None:
        window, trial = self._window, None
        self._short_epoch = _SHORT_EPOCH_SECONDS if complete else 0.0
        if complete and self._from_start and window.timings and config == window.config:
            self._epochs += 1
            self._total += closing_seconds
            self._epoch_seconds = self._total / self._epochs
            if self._total < self.length / 2:
                return None
            trial = self._trial()
        self.restart(config)
        return trial

    def so_far(self) -> Trial | None:
        """The unfinished window, for a job too short to complete one."""
        return self._trial() if self._epochs or self._window.timed > 0 else None

    def _is_short_epoch(self) -> bool:
        expected = self._seconds / self._window.timed * self.work.batches
        return self._from_start and (bool(self._epochs) or expected < self._short_epoch)

    def _note_step(self, step: float) -> None:
        self._pauses_in_a_row, recent = 0, self._recent_steps
        recent.append(step)
        if len(recent) < 9 or step > self._pause_limit or not len(self._window.timings) % 16:
            self._pause_limit = _PAUSE_FACTOR * statistics.median_low(recent) + _PAUSE_SECONDS

    def _trial(self) -> Trial:
        window, config = copy.copy(self._window), self._window.config
        startup = self.startups.get(config)
        if self._epochs:
            window.first, window.whole = 0, True
        window.unit = min(window.unit, window.timed)
        if self._epochs:
            first = later = self._epoch_seconds
            if config.persistent_workers and self.startups.pop(config, None) is not None:
                later = max(first / 10, first - (startup or 0.0) / self._epochs)
        else:
            later = window.projected(self.work.batches)
            first = later + (startup or 0.0)
        self.step_cpu = window.mean("step_cpu")
        trial = replace(
            window.as_trial(),
            phase="live",
            seconds=self._total,
            startup_seconds=startup if readers(config) else None,
        )
        return scored(trial, self.work, first, later if config.persistent_workers else first)
