"""Decides, from counts alone, whether a decoder's results are worth storing and looking up."""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from loadtune.cache.decode.lookup.counts import Counts
from loadtune.cache.store.entries import expected_hit_seconds

# All are rules of thumb. An average of fewer calls than this is not acted on.
_LEAST_CALLS = 32
# Writing may take as long as decoding has, and this much more. Past that, admission pauses until
# decoding has caught up, which also gives a slow disk time to drain.
_STALL_GRACE_SECONDS = 1.0
# In a job's last epoch, writing may take this share of the workers' time, and these seconds more.
_SHARE_FOR_LATER_JOBS = 0.06
_GRACE_FOR_LATER_JOBS_SECONDS = 0.2
# With a dataset of this many times the room, hits save less than filling and looking up cost.
_MOST_OVERSIZE = 10
# A long dataset may draw on a few files. If those fit, then by the time that this share of the
# room is filled, more than that share of the lookups have hit.
_EARLY_SHARE = 0.05
_EARLY_HIT_RATE = 0.01
# After this many passes, two thirds of the lookups hit if the content repeats.
_PASSES = 3
_FEW_HITS = 0.05
# At a hit rate of 10%, one run of misses in 850 is this long.
_LONG_RUN = 64


class StopReason(Enum):
    """Why the cache stores no more results. As text, each can follow "because"."""

    CLOSED = "no later epoch would use it"
    WRITE_FAILED = "a write to the disk failed"
    SLOW_WRITES = "writing to the disk took longer than decoding"
    WRITE_BUDGET = "more writing would slow down the job's last epoch"
    SLOW_HITS = "reading from the cache took longer than decoding"
    FAST_DECODER = "decoding is about as fast as reading from the cache"
    FULL = "the cache is full"
    TOO_LARGE = "the dataset is far larger than the cache"
    NO_REPEATS = "the same data is not read twice"

    def __str__(self) -> str:
        return self.value


class CacheState(NamedTuple):
    """The state of the loader, and of the store, that all decoders share."""

    batches: int = 0
    free_bytes: int = 0
    is_empty: bool = False
    is_closed: bool = False
    # Whether no later epoch would read a new entry; and the time that the batches have taken.
    is_for_later_jobs: bool = False
    seconds: float = 0.0


class Admission(NamedTuple):
    """Why nothing is stored, if so; and whether every call is looked up, or only a few."""

    stopped: StopReason | None
    looks_up: bool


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

    def passes_in(self, batches: int) -> float:
        """How often so many batches go over the dataset. It is 0 if that has no length."""
        return batches * min(self.batch_size / self.samples, 1) if self.samples else 0.0

    def judge(self, counts: Counts, state: CacheState) -> Admission:
        if self.least_gain and counts.hits >= _LEAST_CALLS and counts.recent_loss > 0:
            return Admission(StopReason.SLOW_HITS, looks_up=False)
        stopped = self._reason_to_stop(counts, state)
        is_in_vain = state.is_empty or counts.misses_in_a_row >= _LONG_RUN
        return Admission(stopped, looks_up=stopped is None or not is_in_vain)

    def _reason_to_stop(self, counts: Counts, state: CacheState) -> StopReason | None:
        if state.is_closed:
            return StopReason.CLOSED
        if counts.writes.failures:
            return StopReason.WRITE_FAILED
        if counts.writes.seconds > counts.decoding_seconds + _STALL_GRACE_SECONDS:
            return StopReason.SLOW_WRITES
        budget = _SHARE_FOR_LATER_JOBS * state.seconds + _GRACE_FOR_LATER_JOBS_SECONDS
        if state.is_for_later_jobs and counts.writes.seconds > budget:
            return StopReason.WRITE_BUDGET
        if self._is_fast(counts):
            return StopReason.FAST_DECODER
        if state.free_bytes <= counts.miss_bytes / max(counts.misses, 1):
            return StopReason.FULL
        passes = self.passes_in(state.batches)
        if not passes or not counts.misses:
            return None
        if self._is_too_large(counts, passes):
            return StopReason.TOO_LARGE
        if passes >= _PASSES and counts.hits < _FEW_HITS * counts.lookups:
            return StopReason.NO_REPEATS
        return None

    def _is_fast(self, counts: Counts) -> bool:
        decoding = counts.miss_seconds + counts.avoided_seconds
        is_known = counts.lookups >= _LEAST_CALLS
        return is_known and decoding < self.least_gain * counts.expected_seconds

    def _is_too_large(self, counts: Counts, passes: float) -> bool:
        if counts.writes.bytes < _EARLY_SHARE * self.size:
            return False
        if counts.hits >= _EARLY_HIT_RATE * counts.lookups:
            return False
        decoded_bytes = counts.miss_bytes / counts.misses * (counts.misses + counts.skips)
        return decoded_bytes / passes > _MOST_OVERSIZE * self.size
