"""Tells when a running job's step or batches have changed for good."""

import statistics
from collections.abc import Sequence

from loadtune.records.config import readers
from loadtune.records.record import Trial

# These are rules of thumb, which the simulated loop shapes check.
# The job has changed when this many windows in a row differ in the same way, by this share.
_CHANGED_WINDOWS = 3
_CHANGE = 0.35
# A part of the job is measured against at least this share of the pace, so that a small part's
# noise is no change.
_LEAST_SHARE = 0.7


class ChangeDetector:
    """Counts the windows in a row that differ from the earlier ones of their config."""

    def __init__(self) -> None:
        # The part that the last window differed in, and whether it grew.
        self._shift: tuple[str, bool] | None = None
        self._windows = 0

    @property
    def has_changed(self) -> bool:
        return self._windows >= _CHANGED_WINDOWS

    @property
    def is_unsure(self) -> bool:
        """Whether the last windows differ, but are too few to tell a change from a blip."""
        return 0 < self._windows < _CHANGED_WINDOWS

    def add(self, window: Trial, earlier: Sequence[Trial]) -> None:
        shift = _shift_of(window, earlier)
        if shift is None:
            self._windows = 0
        elif shift == self._shift:
            self._windows += 1
        else:
            self._windows = 1
        self._shift = shift


def _shift_of(window: Trial, earlier: Sequence[Trial]) -> tuple[str, bool] | None:
    if not earlier:
        return None
    least = _LEAST_SHARE * (window.steady_seconds or 0.0)
    for part, seconds_of in (("step", _step_seconds), ("reading", _reading_seconds)):
        now = seconds_of(window)
        was = statistics.median(map(seconds_of, earlier))
        if abs(now - was) > _CHANGE * max(now, was, least):
            return part, now > was
    return None


def _step_seconds(window: Trial) -> float:
    return window.step_seconds or 0.0


def _reading_seconds(window: Trial) -> float:
    """The time to make a batch, shared among the readers."""
    making = (window.batch_cpu_seconds or 0.0) + (window.batch_wait_seconds or 0.0)
    return making / max(1, readers(window.config))
