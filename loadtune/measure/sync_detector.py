"""Tells a pause from the wait for a device. A step on one returns at once, and the loop waits for
many steps together, at a `loss.item()` now and then."""

import statistics
from collections import deque
from typing import Literal

from loadtune.measure.meter import Timing

# These are rules of thumb, which the simulated loop shapes check.
# A step this much longer than the usual one is a gap. More than two in a row are the new usual.
_GAP_FACTOR = 5.0
_GAP_SECONDS = 0.05
_MOST_IN_A_ROW = 2
# Waits come no further apart than this many steps, and have ended after this many periods of none.
_LONGEST_PERIOD = 200
_MISSED_PERIODS = 3
_RECENT = 9


class SyncDetector:
    """`period` is the number of steps between two waits for the device, where there are such."""

    def __init__(self) -> None:
        self.period: int | None = None
        self._recent: deque[float] = deque(maxlen=_RECENT)
        self._limit = float("inf")
        self._in_a_row = 0
        self._steps = self._last_wait = self._interval = 0

    @property
    def usual(self) -> float:
        return statistics.median_low(self._recent)

    def kind_of(self, timing: Timing) -> Literal["step", "wait", "pause"]:
        self._steps += 1
        since = self._steps - self._last_wait
        if self.period and since > _MISSED_PERIODS * self.period:
            self.period = None
        if timing.step <= self._limit or self._in_a_row == _MOST_IN_A_ROW:
            self._note_step(timing.step)
            return "step"
        self._in_a_row += 1
        if timing.queued is not None:
            # The device's backlog must account for all that this step has over the usual one.
            is_wait = timing.step <= self.usual + _GAP_SECONDS + 2 * timing.queued
        elif timing.step_cpu > timing.step / 2:
            is_wait = False
        else:
            # With no device's clock to ask, an idle gap that keeps time is taken for one.
            is_wait = bool(self.period) or 1 < since == self._interval <= _LONGEST_PERIOD
            self._last_wait = self._steps
            self._interval = since
        if is_wait:
            self._last_wait, self.period = self._steps, max(self.period or 0, since)
        return "wait" if is_wait else "pause"

    def _note_step(self, step: float) -> None:
        self._in_a_row = 0
        self._recent.append(step)
        if len(self._recent) < _RECENT or step > self._limit or not self._steps % 16:
            self._limit = _GAP_FACTOR * self.usual + _GAP_SECONDS
