"""A hash table in a file, which says where an entry should be.

It is read in place, so it costs nothing to open and no memory to hold. Writers take no lock: if
two choose one slot, an entry is lost, and that is a miss.
"""

import os
import struct
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

# A tag from the entry's name, and its `EntryPlace`. A tag of 0 marks a slot that was never used.
_SLOT = struct.Struct("<4sIII")
_UNUSED = bytes(4)
_BUCKET_BYTES = 32 * _SLOT.size
# The table is in levels. A name has a bucket in each, and goes in the first that has room.
_LEVEL_BUCKETS = tuple(16 * 8**level for level in range(7))
# How much is read at once to count the entries.
_SCAN_BYTES = 2**20


class EntryPlace(NamedTuple):
    """The bytes of a segment that hold an entry."""

    segment: int
    offset: int
    length: int


class Vacancy(NamedTuple):
    """A slot's position, and the size that the file needs for its level."""

    position: int
    file_size: int


class SlotIndex:
    """The index in the file `descriptor`, which it owns. Its methods raise OSError."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)

    @property
    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    @property
    def is_deleted(self) -> bool:
        return not os.fstat(self._descriptor).st_nlink

    def find(self, name: bytes) -> EntryPlace | None:
        tag = _tag_of(name)
        for position, _ in _buckets_of(name):
            bucket = self._read(position)
            at = _slot_with(tag, bucket)
            if at is not None:
                return EntryPlace(*_SLOT.unpack_from(bucket, at)[1:])
            if bucket.startswith(_UNUSED, _BUCKET_BYTES - _SLOT.size):
                break
        return None

    def vacancy_for(self, name: bytes, is_gone: Callable[[int], bool]) -> Vacancy | None:
        """The first slot that has this name, or has none, or leads to a segment that `is_gone`."""
        tag = _tag_of(name)
        for position, file_size in _buckets_of(name):
            bucket = self._read(position)
            at = _slot_with(tag, bucket)
            if at is not None:
                return Vacancy(position + at, file_size)
            for number, (found, segment, _, _) in enumerate(_SLOT.iter_unpack(bucket)):
                if found == _UNUSED or is_gone(segment):
                    return Vacancy(position + number * _SLOT.size, file_size)
        return None

    def grow(self, size: int) -> None:
        # Unlike truncating, this cannot undo another job's growth.
        os.posix_fallocate(self._descriptor, 0, size)

    def write(self, position: int, name: bytes, place: EntryPlace) -> None:
        # The guard on a worker's files would have to be asked about each `pwrite`.
        os.lseek(self._descriptor, position, os.SEEK_SET)
        os.write(self._descriptor, _SLOT.pack(_tag_of(name), *place))

    def segments(self) -> Iterator[int]:
        """The segment that each used slot leads to."""
        for position in range(0, self.size, _SCAN_BYTES):
            slots = os.pread(self._descriptor, _SCAN_BYTES, position).ljust(_SCAN_BYTES, b"\0")
            yield from (slot[1] for slot in _SLOT.iter_unpack(slots) if slot[0] != _UNUSED)

    def _read(self, position: int) -> bytes:
        return os.pread(self._descriptor, _BUCKET_BYTES, position).ljust(_BUCKET_BYTES, b"\0")


def _tag_of(name: bytes) -> bytes:
    tag = name[-len(_UNUSED) :]
    return b"\1" * len(tag) if tag == _UNUSED else tag


def _buckets_of(name: bytes) -> Iterator[tuple[int, int]]:
    """For each level, the position of the name's bucket and that of the level's end."""
    number = int.from_bytes(name[:8], "little")
    start = 0
    for buckets in _LEVEL_BUCKETS:
        end = start + buckets * _BUCKET_BYTES
        yield start + number % buckets * _BUCKET_BYTES, end
        start = end


def _slot_with(tag: bytes, bucket: bytes) -> int | None:
    at = bucket.find(tag)
    while at > 0 and at % _SLOT.size:
        at = bucket.find(tag, at + 1)
    return None if at < 0 else at
