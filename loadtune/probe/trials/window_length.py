"""Decides when a trial's epoch has warmed up, and when enough of it has been timed."""

from dataclasses import dataclass
from statistics import fmean

from loadtune.measure.window import Window
from loadtune.records.projection import BatchCosts
from loadtune.search.model.statistics import SHORTEST_WINDOW_SECONDS, TIE, relative_error
from loadtune.system.clock import perf_counter

# These are rules of thumb, which `make bench` checks.
_LONGEST_SECONDS = 0.7
_REPEAT_SECONDS = 1.0
_CHECK_SECONDS = 0.03
# An epoch with less than this left is finished, which also times its end.
_CHEAP_SECONDS = 0.15
# Workers that make batches this many times faster than the loop takes them are plainly ahead.
_FAR_AHEAD = 2.0


@dataclass(frozen=True)
class EpochForecast:
    """What the cost model expects of an epoch, before it is run."""

    batches: int
    costs: BatchCosts
    # Whether a short window could miss the batches that cost most.
    is_uneven: bool
    # A repeat is timed for longer, since workers are slowest just after they start.
    is_repeat: bool
    cores: float


class WindowLength:
    """Lets the workers' first round of batches pass, then times whole rounds until steady."""

    def __init__(self, window: Window, forecast: EpochForecast) -> None:
        self._window = window
        self._forecast = forecast
        self._began = 0.0
        self._next_check = 0.0

    def is_warm(self) -> bool:
        window = self._window
        return len(window.timings) >= window.round_size or self._is_queue_full()

    def begin(self) -> None:
        """Starts the timed window at the next batch."""
        window = self._window
        if len(window.timings) < window.round_size:
            # It is warm before the first round is over, so there are no rounds to wait for.
            window.round_size = 1
        window.first = len(window.timings)
        self._began = perf_counter()

    def is_done(self, now: float) -> bool:
        window = self._window
        if now <= self._next_check or window.timed % window.round_size:
            return False
        self._next_check = now + _CHECK_SECONDS
        pace = max(window.pace(), self._forecast.costs.loop)
        # A child that reads in lock-step runs the real clock faster than the trial's.
        seconds = min(now - self._began, 3 * window.timed * pace)
        if window.timed < 2 * window.round_size and seconds < SHORTEST_WINDOW_SECONDS:
            return False
        is_nearly_whole = (self._forecast.batches - len(window.timings)) * pace < _CHEAP_SECONDS
        return self._is_long_enough(seconds) and not is_nearly_whole

    def _is_queue_full(self) -> bool:
        """Whether the workers have filled their queue, and are fast enough to keep it full."""
        window = self._window
        config = window.config
        step = self._forecast.costs.loop
        making = max(timing.cost.seconds for timing in window.timings)
        is_ahead = config.num_workers * step > max(SHORTEST_WINDOW_SECONDS, _FAR_AHEAD * making)
        is_filling = len(window.timings) * step < making * ((config.prefetch_factor or 1) - 1)
        return is_ahead and not is_filling and not self._forecast.is_uneven

    def _is_long_enough(self, seconds: float) -> bool:
        forecast = self._forecast
        if forecast.is_repeat:
            return seconds > _REPEAT_SECONDS
        if seconds > _LONGEST_SECONDS:
            return True
        if seconds < SHORTEST_WINDOW_SECONDS or forecast.is_uneven:
            return False
        blocks = self._window.blocks()
        # While the host runs ahead of an accelerator, its own times say nothing about steadiness.
        runs_ahead = fmean(blocks) < forecast.costs.loop / 2
        return len(blocks) < 2 or runs_ahead or relative_error(blocks) < TIE
