"""How one entry is laid out on the disk, and checked when it is read."""

import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import xxhash

from loadtune.cache.store.entries import Bytes

# A change to the files, or to what any entry's name or bytes mean, needs the next number.
FORMAT_VERSION = 1
# The format's version, the entry's name and the length of its header.
_START = struct.Struct("<H16sI")
_CHECKSUM_BYTES = 8


class CheckedEntry(NamedTuple):
    """An entry that is in memory, and whose checksum was right."""

    header: bytes
    body: memoryview

    @property
    def size(self) -> int:
        return len(self.body)

    def read(self) -> bytes:
        return bytes(self.body)

    def read_into(self, buffer: memoryview, start: int = 0) -> None:
        buffer[:] = self.part(start, buffer)

    def part(self, start: int, scratch: memoryview) -> memoryview:
        return self.body[start : start + len(scratch)]


def packed_length(header: bytes, size: int) -> int:
    """The bytes that an entry takes on the disk, if its body has `size`."""
    return _START.size + len(header) + size + _CHECKSUM_BYTES


def pack(name: bytes, header: bytes, body: Iterable[Bytes]) -> Iterator[Bytes]:
    """Yields an entry's bytes in parts. Each must be written before the next is asked for."""
    start = _START.pack(FORMAT_VERSION, name, len(header)) + header
    checksum = xxhash.xxh3_64(start)
    yield start
    for part in body:
        checksum.update(part)
        yield part
    yield checksum.digest()


def unpack(name: bytes, data: Bytes) -> CheckedEntry | None:
    """The entry in `data`. None unless it is whole, of this format, and has this name."""
    if len(data) < packed_length(b"", 0):
        return None
    version, found_name, header_size = _START.unpack_from(data)
    if (version, found_name) != (FORMAT_VERSION, name):
        return None
    checked = memoryview(data)[:-_CHECKSUM_BYTES]
    if xxhash.xxh3_64_digest(checked) != data[-_CHECKSUM_BYTES:]:
        return None
    body_start = _START.size + header_size
    return CheckedEntry(bytes(checked[_START.size : body_start]), checked[body_start:])
