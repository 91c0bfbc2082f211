"""Tells a pause in the loop, such as a checkpoint, from a wait for the device.

A step on a device returns at once, and the loop waits for many steps together, at a `loss.item()`
now and then. That wait is part of the steps' time, and a pause is not.
"""

import math
import statistics
from collections import deque
from typing import Literal

from loadtune.measure.meter import Timing

# An ordinary step; a long one that waited for the device; a long one that did something else.
StepKind = Literal["step", "sync", "pause"]

# These are rules of thumb, which the simulated loop shapes check.
# A step this much longer than the usual one is a gap. More than two in a row are the new usual.
_GAP_FACTOR = 5.0
_GAP_SECONDS = 0.05
_MOST_GAPS_IN_A_ROW = 2
# Syncs come no further apart than this many steps, and have ended after this many periods of none.
_LONGEST_PERIOD = 200
_MISSED_PERIODS = 3
# The usual step is the median of this many, and is worked out again every so many steps.
_RECENT_STEPS = 9
_UPDATE_STEPS = 16


class SyncDetector:
    """Classifies each step, and finds how often the loop synchronizes with its device."""

    def __init__(self) -> None:
        # The number of steps between two syncs, if the loop has such.
        self.period: int | None = None
        self._recent: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._gap_threshold = math.inf
        self._gaps_in_a_row = 0
        self._steps = 0
        # The last step that may have been a sync, and how long after the one before it came.
        self._last_sync = 0
        self._last_interval = 0

    @property
    def usual_step(self) -> float:
        return statistics.median_low(self._recent)

    def classify(self, timing: Timing) -> StepKind:
        """Takes the loop's next step, and returns its kind."""
        self._steps += 1
        interval = self._steps - self._last_sync
        if self.period and interval > _MISSED_PERIODS * self.period:
            self.period = None
        if timing.step <= self._gap_threshold or self._gaps_in_a_row == _MOST_GAPS_IN_A_ROW:
            self._add_usual_step(timing.step)
            return "step"
        self._gaps_in_a_row += 1
        if timing.queued is not None:
            # The device's backlog must account for all that this step has over the usual one.
            is_sync = timing.step <= self.usual_step + _GAP_SECONDS + 2 * timing.queued
        elif timing.step_cpu > timing.step / 2:
            is_sync = False
        else:
            # With no device's clock to ask, idle gaps at equal intervals are taken for syncs.
            is_regular = interval == self._last_interval and 1 < interval <= _LONGEST_PERIOD
            is_sync = bool(self.period) or is_regular
            self._last_sync = self._steps
            self._last_interval = interval
        if not is_sync:
            return "pause"
        self._last_sync = self._steps
        self.period = max(self.period or 0, interval)
        return "sync"

    def _add_usual_step(self, seconds: float) -> None:
        self._gaps_in_a_row = 0
        self._recent.append(seconds)
        is_due = len(self._recent) < _RECENT_STEPS or self._steps % _UPDATE_STEPS == 0
        if is_due or seconds > self._gap_threshold:
            self._gap_threshold = _GAP_FACTOR * self.usual_step + _GAP_SECONDS
