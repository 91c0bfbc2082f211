"""What a cache asks of a store and of its entries, and the entry of a job's own store."""

import errno
import os
from collections.abc import Iterable
from typing import NamedTuple, Protocol

Bytes = bytes | memoryview

# Measured on a 2-core virtual machine, and rounded toward slower: a hit's fixed cost, and the
# rate at which it hashes the content and copies the result.
_HIT_SECONDS = 25e-6
_HIT_BYTES_PER_SECOND = 5e9


def expected_hit_seconds(moved_bytes: int) -> float:
    """Predicts the time of a hit whose content and result are `moved_bytes` together."""
    return _HIT_SECONDS + moved_bytes / _HIT_BYTES_PER_SECOND


class Lookups(NamedTuple):
    """How often a cache has had what it was asked for, and how often not."""

    hits: int = 0
    misses: int = 0


class Entry(Protocol):
    """A stored header, and a body of `size` bytes. Reads raise OSError."""

    @property
    def header(self) -> bytes: ...

    @property
    def size(self) -> int: ...

    def read(self) -> bytes: ...

    def read_into(self, buffer: memoryview, start: int = 0) -> None:
        """Fills `buffer`, which is flat bytes, from the body's byte `start` on."""

    def part(self, start: int, scratch: memoryview) -> memoryview:
        """As many bytes as `scratch` has, from `start` on: in place, or else read into that."""


class Store(Protocol):
    """Entries by names of 16 bytes."""

    def get(self, name: bytes) -> Entry | None: ...

    def put(self, name: bytes, header: bytes, body: Iterable[Bytes], size: int) -> bool:
        """Adds an entry if it can. `body` gives flat buffers, of `size` bytes in all."""


class FileEntry(NamedTuple):
    """An entry whose body is still in its file, so that a hit can read it into the result."""

    header: bytes
    size: int
    descriptor: int
    offset: int

    def read(self) -> bytes:
        return read_exactly(self.descriptor, self.size, self.offset)

    def read_into(self, buffer: memoryview, start: int = 0) -> None:
        done = os.preadv(self.descriptor, [buffer], self.offset + start)
        if done == len(buffer):
            return
        if done == 0:
            raise _cut_short()
        # Linux moves at most 2 GiB in a call.
        self.read_into(buffer[done:], start + done)

    def part(self, start: int, scratch: memoryview) -> memoryview:
        self.read_into(scratch, start)
        return scratch


def read_exactly(descriptor: int, size: int, offset: int) -> bytes:
    data = os.pread(descriptor, size, offset)
    if len(data) < size:
        raise _cut_short()
    return data


def write_all(descriptor: int, data: Bytes) -> None:
    left = memoryview(data)
    while left:
        left = left[os.write(descriptor, left) :]


def _cut_short() -> OSError:
    return OSError(errno.EIO, "an entry could not be read to its end")
