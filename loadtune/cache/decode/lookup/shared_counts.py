"""A loader's counts, in memory that it shares with all of its workers."""

import multiprocessing
import struct
from collections.abc import Mapping

from loadtune.cache.decode.lookup.counts import Counts

# The first words. Each decoder's counts follow them.
_BATCHES, _NANOSECONDS, _IS_CLOSED = range(3)
_COUNTS_AT = 24
_COUNTS = struct.Struct(f"{len(Counts().to_numbers())}d")


class SharedCounts:
    """Holds the `Counts` of each decoder, by its number, and the loader's count of batches.

    It takes no descriptor, since a job may hold thousands of loaders.
    """

    def __init__(self, decoders: int) -> None:
        self._memory = multiprocessing.RawArray("B", _offset_of(decoders))

    @property
    def batches(self) -> int:
        return self._words[_BATCHES]

    @property
    def seconds(self) -> float:
        """The time that making the batches has taken."""
        return self._words[_NANOSECONDS] / 1e9

    @property
    def is_closed(self) -> bool:
        return bool(self._words[_IS_CLOSED])

    def close_admission(self) -> None:
        self._words[_IS_CLOSED] = 1

    def counts_of(self, decoder: int) -> Counts:
        """Reads a decoder's counts with no lock, so that the loop never waits for a worker."""
        return Counts.from_numbers(_COUNTS.unpack_from(self._memory, _offset_of(decoder)))

    def add_batch(self, by_decoder: Mapping[int, Counts], seconds: float) -> None:
        """Adds one batch's counts. The caller holds a lock that keeps other workers out."""
        self._words[_BATCHES] += 1
        self._words[_NANOSECONDS] += round(seconds * 1e9)
        for decoder, later in by_decoder.items():
            counts = self.counts_of(decoder)
            counts.add(later)
            # `pack_into` would write zeros first, which a reader could see.
            packed = _COUNTS.pack(*counts.to_numbers())
            self._bytes[_offset_of(decoder) : _offset_of(decoder + 1)] = packed

    @property
    def _bytes(self) -> memoryview:
        return memoryview(self._memory).cast("B")

    @property
    def _words(self) -> memoryview:
        return self._bytes[:_COUNTS_AT].cast("Q")


def _offset_of(decoder: int) -> int:
    return _COUNTS_AT + decoder * _COUNTS.size
