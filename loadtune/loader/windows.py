"""Cuts a running job into timed windows, each under one configuration."""

import statistics
from collections import deque
from dataclasses import replace

from loadtune.loader.tally import Tally, round_of, scored, warm_up_batches
from loadtune.records.config import Config, batches_in_flight, readers
from loadtune.records.record import Trial, Work
from loadtune.system.usage import Cost

SHORTEST_SECONDS = 0.3
# A gap this much longer than the usual step is validation, a checkpoint or the like.
_PAUSE_FACTOR = 5.0
_PAUSE_SECONDS = 0.05
_SLOW_BATCH_SECONDS = 0.1
# A short epoch is timed whole, which takes in its start and end. The first cannot wait as long.
_SHORT_FIRST_EPOCH_SECONDS = 1.2
_SHORT_EPOCH_SECONDS = 2.5


class Windows:
    def __init__(self, work: Work) -> None:
        self.work = work
        self.length = SHORTEST_SECONDS
        self.step_cpu = 0.0
        self._recent_steps: deque[float] = deque(maxlen=9)
        self._pause_limit = float("inf")
        self._pauses_in_a_row = 0
        self._startups: dict[Config, float] = {}
        self._latency = 0.0
        self._short_epoch = _SHORT_FIRST_EPOCH_SECONDS
        self._epoch_seconds = float("inf")
        self._begin(Config(), whole=False)

    def restart(self, config: Config) -> None:
        """Forgets the window so far."""
        self._begin(config, whole=False)

    def epoch_started(self, config: Config) -> None:
        if not (self._whole and self._epochs and config == self._tally.config):
            self._begin(config, whole=True)

    def note_startup(self, config: Config, seconds: float) -> None:
        self._startups[config] = seconds

    def add(
        self, config: Config, wait: float, step: float, step_cpu: float, receive: float, cost: Cost
    ) -> Trial | None:
        """Returns a trial when this batch completes a window."""
        if config is not self._tally.config and config != self._tally.config:
            self._begin(config, whole=False)
        tally = self._tally
        if not tally.steps:
            self._latency = cost.seconds
        if step > self._pause_limit and self._pauses_in_a_row < 2:
            self._pauses_in_a_row += 1
            step, step_cpu = statistics.median(self._recent_steps), self.step_cpu
            # The queue filled during the pause.
            self._first = len(tally) + 1 + batches_in_flight(config)
            self._seconds = 0.0
        else:
            self._pauses_in_a_row = 0
            self._note_step(step)
        tally.add(wait, step, receive, cost)
        self._cpu += step_cpu
        count = len(tally) - self._first
        if count <= 0:
            return None
        self._seconds += wait + step
        if self._seconds < self.length or count % self._unit or self._is_short_epoch():
            return None
        slow = self._seconds > count * _SLOW_BATCH_SECONDS
        if count < (2 if slow or self._unit > 1 else 4) * self._unit:
            return None
        trial = self._trial(self._first)
        self._begin(config, whole=False)
        self._first = 0
        return trial

    def epoch_ended(self, config: Config, complete: bool, closing_seconds: float) -> Trial | None:
        tally = self._tally
        self._short_epoch = _SHORT_EPOCH_SECONDS if complete else 0.0
        if not (complete and self._whole and tally.steps and config == tally.config):
            self._begin(config, whole=False)
            return None
        self._epochs += 1
        self._closing += closing_seconds
        seconds = tally.seconds + self._closing
        self._epoch_seconds = seconds / self._epochs
        if seconds < self.length / 2:
            return None
        trial = self._trial(0, self._epoch_seconds)
        self._begin(config, whole=False)
        return trial

    def so_far(self) -> Trial | None:
        """The unfinished window, for a job too short to complete one."""
        if self._epochs:
            return self._trial(0, self._epoch_seconds)
        return self._trial(self._first) if len(self._tally) > self._first else None

    def _is_short_epoch(self) -> bool:
        if not self._whole:
            return False
        expected = self._seconds / (len(self._tally) - self._first) * self.work.batches
        return bool(self._epochs) or expected < self._short_epoch

    def _note_step(self, step: float) -> None:
        self._recent_steps.append(step)
        if len(self._recent_steps) < 9 or step > self._pause_limit or not len(self._tally) % 16:
            usual = statistics.median_low(self._recent_steps)
            self._pause_limit = _PAUSE_FACTOR * usual + _PAUSE_SECONDS

    def _begin(self, config: Config, *, whole: bool) -> None:
        self._tally, self._whole = Tally(config), whole
        self._first, self._unit = warm_up_batches(config), round_of(config)
        self._seconds = self._cpu = self._closing = 0.0
        self._epochs = 0

    def _trial(self, first: int, epoch_seconds: float | None = None) -> Trial:
        tally, config = self._tally, self._tally.config
        trial = tally.as_trial(first, len(tally), self._unit)
        self.step_cpu = self._cpu / len(tally)
        startup = self._startups.get(config)
        if epoch_seconds is None:
            filling = self._latency if config.num_workers else 0.0
            later = filling + self.work.batches * (trial.steady_seconds or 0.0)
            epoch = later + (startup or 0.0)
        else:
            epoch = later = epoch_seconds
            if config.persistent_workers and self._startups.pop(config, None) is not None:
                later = max(epoch / 10, epoch - (startup or 0.0) / self._epochs)
        trial = replace(
            trial,
            phase="live",
            seconds=tally.seconds + self._closing,
            whole_epoch=epoch_seconds is not None,
            startup_seconds=startup if readers(config) else None,
        )
        return scored(trial, self.work, epoch, later if config.persistent_workers else epoch)
