"""Decides, from timings alone, whether a mount is slow enough for copies of its files to pay."""

from dataclasses import dataclass

from loadtune.cache.store.entries import expected_hit_seconds

# All are rules of thumb. A read from memory takes about as long as a hit, and must not pass for
# slow when the cores are busy.
LEAST_GAIN = 8.0
# The weight that the past keeps at each read, and the files that are timed whatever they show.
_MEMORY = 0.98
_FIRST_FILES = 16
_PROBE_EVERY = 16
# One pause of the process must not outweigh many hits.
_MOST_LOSS_RATIO = 3
# Copying pauses while it takes more than this share of the reading, and this much more.
_MOST_WRITE_SHARE = 0.5
_WRITE_GRACE_SECONDS = 0.1


@dataclass
class MountTimes:
    """What one worker's latest reads from one mount took, with copies and without."""

    # With 0, no speed counts.
    least_gain: float = LEAST_GAIN
    # What the originals took: just now, or for a hit, when they were copied.
    _original_seconds: float = 0.0
    _expected_seconds: float = 0.0
    _write_seconds: float = 0.0
    # The seconds by which hits were slower than their originals. Negative is a gain.
    _loss: float = 0.0
    _files: int = 0

    @property
    def is_slow(self) -> bool:
        return self._original_seconds >= self.least_gain * self._expected_seconds

    @property
    def has_faster_copies(self) -> bool:
        return self.is_slow and (self._loss <= 0 or not self.least_gain)

    @property
    def is_worth_storing(self) -> bool:
        budget = _MOST_WRITE_SHARE * self._original_seconds + _WRITE_GRACE_SECONDS
        keeps_up = self._write_seconds <= budget
        return self.has_faster_copies and (keeps_up or not self.least_gain)

    def takes_file(self) -> bool:
        """Whether to look for copies of the file at hand. While that does not pay, few are."""
        self._files += 1
        is_probe = self._files <= _FIRST_FILES or self._files % _PROBE_EVERY == 0
        return is_probe or self.has_faster_copies

    def add_miss(self, seconds: float, size: int) -> None:
        self._original_seconds = _MEMORY * self._original_seconds + seconds
        self._expected_seconds = _MEMORY * self._expected_seconds + expected_hit_seconds(size)
        self._write_seconds *= _MEMORY

    def add_hit(self, seconds: float, avoided: float, size: int) -> None:
        self.add_miss(avoided, size)
        self._loss = _MEMORY * self._loss + min(seconds, _MOST_LOSS_RATIO * avoided) - avoided

    def add_write(self, seconds: float) -> None:
        self._write_seconds += seconds
