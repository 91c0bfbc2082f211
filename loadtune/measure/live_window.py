"""The window that a running job is filling: where its warm-up ends, and when it is full."""

import copy

from loadtune.measure.meter import Meter, Timing
from loadtune.measure.sync_detector import StepKind
from loadtune.measure.window import Window
from loadtune.records.config import Config, batches_in_flight

# These are rules of thumb, which `make bench`'s live jobs check.
_SLOW_BATCH_SECONDS = 0.1
# A window needs this many rounds; or this many, if it has slow batches or several workers.
_LEAST_ROUNDS = 4
_LEAST_LONG_ROUNDS = 2
# A short epoch is timed whole, which takes in its start and end.
_SHORT_EPOCH_SECONDS = 2.5


class LiveWindow:
    """Fills a `Window` from a job that it cannot control, and that may pause or end an epoch.

    One that began `at_epoch_start` may take in several short epochs whole.
    """

    def __init__(self, config: Config, epoch_batches: int, at_epoch_start: bool) -> None:
        self.window = Window(config, epoch_batches)
        # A trial's workers begin with the loop. These may have had time to fill their queue.
        self.window.first = max(1, min(batches_in_flight(config), 2 * config.num_workers))
        self.at_epoch_start = at_epoch_start
        # In all, and since the warm-up.
        self.seconds = 0.0
        self._steady_seconds = 0.0
        # The epochs that it holds whole, and what they show one to take.
        self.epochs = 0
        self.epoch_seconds = 0.0
        self._delivered = 0
        self._has_paused = False
        self._began_at_sync = False

    @property
    def is_warm(self) -> bool:
        """Whether a whole round has come since the warm-up."""
        return self.window.timed >= self.window.round_size

    def skip_warm_up(self, last_step: StepKind) -> None:
        """Times from the first batch on, since the window before this one was warm."""
        self.window.first = 0
        self._began_at_sync = last_step == "sync"

    def resize(self, epoch_batches: int) -> None:
        """Keeps the timings for an epoch of another length, which may use more workers or fewer."""
        old = self.window
        self.window = Window(old.config, epoch_batches)
        self.window.timings = old.timings
        self.window.first = old.first

    def add(self, timing: Timing, kind: StepKind) -> float:
        """Adds a batch, and returns the seconds that have been timed since the warm-up."""
        window = self.window
        window.timings.append(timing)
        seconds = timing.wait + timing.step
        self.seconds += seconds
        if kind == "pause" and not self._has_paused:
            # The queue filled meanwhile. If pauses are frequent, that is how this loop runs.
            self._extend_warm_up(batches_in_flight(window.config))
            self._has_paused = True
        elif kind == "sync" and not self._began_at_sync and window.timed >= 0:
            # Only from one sync to another is the host's time the device's too.
            self._extend_warm_up(0)
            self._began_at_sync = True
        if window.timed > 0:
            self._steady_seconds += seconds
        return self._steady_seconds

    def add_epoch(self, meter: Meter, epoch_batches: int, counts: bool) -> None:
        """Takes in the end of an epoch whose batches are all in this window."""
        if counts:
            self.epochs += 1
        self._delivered += meter.delivered
        self.seconds += meter.closing
        self.epoch_seconds = self.seconds * epoch_batches / self._delivered

    def has_enough_rounds(self) -> bool:
        window = self.window
        is_slow = self._steady_seconds > window.timed * _SLOW_BATCH_SECONDS
        rounds = _LEAST_LONG_ROUNDS if is_slow or window.round_size > 1 else _LEAST_ROUNDS
        return window.timed >= rounds * window.round_size

    def waits_for_epoch_end(self, epoch_batches: int) -> bool:
        """Whether the epoch is short enough to be timed whole."""
        if not self.at_epoch_start:
            return False
        expected = self._steady_seconds / self.window.timed * epoch_batches
        return self.epochs > 0 or expected < _SHORT_EPOCH_SECONDS

    def has_first_round(self, least_seconds: float) -> bool:
        """Whether this is the first window of several workers, and has timed a round of theirs.

        Workers that began late in an epoch may have time for no more than that.
        """
        window = self.window
        is_first = bool(window.first) and window.round_size > 1
        return is_first and self.is_warm and self._steady_seconds >= least_seconds

    def for_trial(self) -> Window:
        """Returns a copy of the window whose steady span is what a trial should stand on."""
        window = copy.copy(self.window)
        window.whole = self.epochs > 0 or self._began_at_sync
        if self.epochs:
            window.first = 0
            window.round_size = min(window.round_size, len(window.timings))
        elif not self.is_warm and len(window.timings) > 1:
            # Even a first guess leaves out the first batch, which sets things up.
            window.timings = window.timings[1:]
        return window

    def _extend_warm_up(self, more_batches: int) -> None:
        self.window.first = len(self.window.timings) + more_batches
        self._steady_seconds = 0.0
