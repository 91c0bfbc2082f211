"""The hits, misses and writes of one decoder, with the time and the bytes that they took."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields

from loadtune.cache.store.entries import expected_hit_seconds

# Rule of thumb: how soon the comparison of hits with decoding forgets, in hits.
_HALF_LIFE = 128
# Rule of thumb: one pause of the process must not outweigh many hits.
_MOST_LOSS_RATIO = 10


@dataclass
class WriteCounts:
    """The results that were written to the store, and the writes that failed."""

    bytes: float = 0
    seconds: float = 0
    failures: float = 0


@dataclass
class Counts:
    """What one decoder has done for one loader."""

    writes: WriteCounts = field(default_factory=WriteCounts)
    hits: float = 0
    # Those of the hits that the disk cache served.
    disk_hits: float = 0
    misses: float = 0
    # Calls that were not looked up.
    skips: float = 0
    hit_seconds: float = 0
    # The decoding that hits avoided.
    avoided_seconds: float = 0
    miss_seconds: float = 0
    miss_bytes: float = 0
    # What hits would take, by `expected_hit_seconds`, if all lookups were hits.
    expected_seconds: float = 0
    misses_in_a_row: float = 0
    # The seconds by which the latest hits were slower than decoding. Negative is a gain.
    recent_loss: float = 0

    @classmethod
    def from_numbers(cls, numbers: Sequence[float]) -> "Counts":
        split = len(_WRITE_FIELDS)
        return cls(WriteCounts(*numbers[:split]), *numbers[split:])

    def to_numbers(self) -> list[float]:
        writes = [getattr(self.writes, name) for name in _WRITE_FIELDS]
        return writes + [getattr(self, name) for name in _CALL_FIELDS]

    @property
    def lookups(self) -> float:
        return self.hits + self.misses

    @property
    def decoding_seconds(self) -> float:
        """The time that misses and skips took. A skip is not timed, and counts as the average."""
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
        for name in _CALL_FIELDS:
            setattr(self, name, getattr(self, name) + getattr(later, name))
        self.writes.bytes += later.writes.bytes
        self.writes.seconds += later.writes.seconds
        self.writes.failures += later.writes.failures


_WRITE_FIELDS = tuple(each.name for each in fields(WriteCounts))
_CALL_FIELDS = tuple(each.name for each in fields(Counts) if each.name != "writes")
