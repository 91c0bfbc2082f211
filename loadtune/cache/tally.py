"""A loader's counts, in memory that it shares with all of its workers."""

import struct
from collections.abc import Mapping
from typing import Any

from loadtune.cache.admission import COUNT_NAMES, Counts
from loadtune.cache.store import LEAST_BYTES, Store

_BATCHES, _IS_CLOSED = range(2)
_COUNTS_AT = 16
_COUNTS = struct.Struct(f"{len(COUNT_NAMES)}d")


class Tally:
    """Holds the counts of each decoder, by its number. It takes two descriptors."""

    def __init__(self, memory: Store | None = None) -> None:
        # Only the store's header and its lock are used.
        self._memory = memory or Store.create(LEAST_BYTES, entries=0)
        self._words = self._memory.header[:_COUNTS_AT].cast("Q")

    def __reduce__(self) -> tuple[Any, ...]:
        return Tally, (self._memory,)

    @property
    def batches(self) -> int:
        return self._words[_BATCHES]

    @property
    def is_closed(self) -> bool:
        return bool(self._words[_IS_CLOSED])

    def close_admission(self) -> None:
        self._words[_IS_CLOSED] = 1

    def counts_of(self, decoder: int) -> Counts:
        """It takes no lock, so that the loop never waits for a worker."""
        return Counts(*_COUNTS.unpack_from(self._memory.header, _offset_of(decoder)))

    def add_batch(self, news: Mapping[int, Counts]) -> None:
        with self._memory.locked():
            self._words[_BATCHES] += 1
            for decoder, later in news.items():
                counts = self.counts_of(decoder)
                counts.add(later)
                # `pack_into` would clear the place first, where a reader could see it.
                packed = _COUNTS.pack(*vars(counts).values())
                self._memory.header[_offset_of(decoder) : _offset_of(decoder + 1)] = packed


def _offset_of(decoder: int) -> int:
    return _COUNTS_AT + decoder * _COUNTS.size
