"""Decides, from counts alone, whether a decoder's results are worth storing and looking up."""

from dataclasses import dataclass, fields
from typing import NamedTuple

# Why admission has stopped. Each can follow "because".
CLOSED = "no later epoch would use it"
WRITE_FAILED = "a write to the disk failed"
SLOW_WRITES = "writing to the disk took longer than decoding"
SLOW_HITS = "reading from the cache took longer than decoding"
FAST_DECODER = "decoding is about as fast as reading from the cache"
FULL = "the cache is full"
TOO_LARGE = "the dataset is far larger than the cache"
NO_REPEATS = "the same data is not read twice"

# Measured on a 2-core virtual machine, and rounded toward slower: a hit's fixed cost, and the
# rate at which it hashes the content and copies the result.
_HIT_SECONDS = 25e-6
_HIT_BYTES_PER_SECOND = 5e9
# The rest are rules of thumb. An average of fewer calls than this is not acted on.
_LEAST_CALLS = 32
# Writing may take as long as decoding has, and this much more. Past that, admission pauses until
# decoding has caught up, which also gives a slow disk time to drain.
_STALL_GRACE_SECONDS = 1.0
# With a dataset of this many times the room, hits save less than filling and looking up cost.
_MOST_OVERSIZE = 10
# A long dataset may draw on a few files. If those fit, then by the time that this share of the
# room is filled, more than that share of the lookups have hit.
_TRIAL_SHARE = 0.05
_TRIAL_HIT_RATE = 0.01
# After this many passes, two thirds of the lookups hit if the content repeats.
_PASSES = 3
_FEW_HITS = 0.05
# At a hit rate of 10%, one run of misses in 850 is this long.
_LONG_RUN = 64
# How soon the comparison of hits with decoding forgets, in hits.
_HALF_LIFE = 128
# One pause of the process must not outweigh many hits.
_MOST_LOSS_RATIO = 10


@dataclass
class Counts:
    """What one decoder has done for one loader."""

    hits: float = 0
    misses: float = 0
    # Calls that were not looked up.
    skips: float = 0
    hit_seconds: float = 0
    avoided_seconds: float = 0
    miss_seconds: float = 0
    miss_bytes: float = 0
    # What hits would take, by `expected_hit_seconds`, if all lookups were hits.
    expected_seconds: float = 0
    admitted_bytes: float = 0
    write_seconds: float = 0
    failed_writes: float = 0
    misses_in_a_row: float = 0
    # The seconds by which the latest hits were slower than decoding. Negative is a gain.
    recent_loss: float = 0

    @property
    def lookups(self) -> float:
        return self.hits + self.misses

    @property
    def decoding_seconds(self) -> float:
        """Of misses and skips. A skip is not timed, and counts as the average call."""
        mean = (self.miss_seconds + self.avoided_seconds) / max(self.lookups, 1)
        return self.miss_seconds + mean * self.skips

    def add_hit(self, seconds: float, avoided: float, moved_bytes: int) -> None:
        self.hits += 1
        self.hit_seconds += seconds
        self.avoided_seconds += avoided
        self.expected_seconds += expected_hit_seconds(moved_bytes)
        self.recent_loss += min(seconds, _MOST_LOSS_RATIO * avoided) - avoided
        self.misses_in_a_row = 0

    def add_miss(self, seconds: float, result_bytes: int, moved_bytes: int) -> None:
        self.misses += 1
        self.miss_seconds += seconds
        self.miss_bytes += result_bytes
        self.expected_seconds += expected_hit_seconds(moved_bytes)
        self.misses_in_a_row += 1

    def add(self, later: "Counts") -> None:
        self.recent_loss *= 0.5 ** (later.hits / _HALF_LIFE)
        if later.hits:
            self.misses_in_a_row = 0
        for name in COUNT_NAMES:
            setattr(self, name, getattr(self, name) + getattr(later, name))


COUNT_NAMES = tuple(field.name for field in fields(Counts))


class Progress(NamedTuple):
    """The state of the loader, and of the store, that all decoders share."""

    batches: int = 0
    free_bytes: int = 0
    is_empty: bool = False
    is_closed: bool = False


class Verdict(NamedTuple):
    """Why nothing is admitted, if so; and whether every call is looked up, or only a few."""

    stopped: str | None
    looks_up: bool


def expected_hit_seconds(moved_bytes: int) -> float:
    """For a content and a result of `moved_bytes` together."""
    return _HIT_SECONDS + moved_bytes / _HIT_BYTES_PER_SECOND


@dataclass(frozen=True)
class AdmissionPolicy:
    """The rules for one loader. It keeps no state, so admission resumes if the counts change."""

    size: int
    samples: int | None
    batch_size: int
    # Decoding must take this many times as long as a hit. With 0, the speed of neither counts.
    least_gain: float = 2.0

    def is_worth_storing(self, seconds: float, moved_bytes: int) -> bool:
        return seconds >= self.least_gain * expected_hit_seconds(moved_bytes)

    def judge(self, counts: Counts, progress: Progress) -> Verdict:
        if self.least_gain and counts.hits >= _LEAST_CALLS and counts.recent_loss > 0:
            return Verdict(SLOW_HITS, looks_up=False)
        stopped = self._reason_to_stop(counts, progress)
        is_in_vain = progress.is_empty or counts.misses_in_a_row >= _LONG_RUN
        return Verdict(stopped, looks_up=stopped is None or not is_in_vain)

    def _reason_to_stop(self, counts: Counts, progress: Progress) -> str | None:
        if progress.is_closed:
            return CLOSED
        if counts.failed_writes:
            return WRITE_FAILED
        if counts.write_seconds > counts.decoding_seconds + _STALL_GRACE_SECONDS:
            return SLOW_WRITES
        if self._is_fast(counts):
            return FAST_DECODER
        if progress.free_bytes <= counts.miss_bytes / max(counts.misses, 1):
            return FULL
        if not self.samples or not progress.batches or not counts.misses:
            return None
        passes = progress.batches * min(self.batch_size / self.samples, 1)
        if self._is_too_large(counts, passes):
            return TOO_LARGE
        if passes >= _PASSES and counts.hits < _FEW_HITS * counts.lookups:
            return NO_REPEATS
        return None

    def _is_fast(self, counts: Counts) -> bool:
        decoding = counts.miss_seconds + counts.avoided_seconds
        is_known = counts.lookups >= _LEAST_CALLS
        return is_known and decoding < self.least_gain * counts.expected_seconds

    def _is_too_large(self, counts: Counts, passes: float) -> bool:
        if counts.admitted_bytes < _TRIAL_SHARE * self.size:
            return False
        if counts.hits >= _TRIAL_HIT_RATE * counts.lookups:
            return False
        decoded_bytes = counts.miss_bytes / counts.misses * (counts.misses + counts.skips)
        return decoded_bytes / passes > _MOST_OVERSIZE * self.size
