"""The files of a disk cache: their names, and the space that each stands for."""

import os
import re
import stat
from enum import Enum
from typing import NamedTuple

from loadtune.cache.disk.packing import FORMAT_VERSION

# A segment that takes no more entries is read-only.
SEALED_MODE = 0o400
OPEN_MODE = 0o600
# The last bits of a segment's number are the base-2 logarithm of its capacity. So to make the
# file is to reserve its space, in one step that every other job can see.
_EXPONENT_BITS = 5
_NUMBER_BITS = 32
_BLOCK_BYTES = 4096
# Every format keeps to this pattern, so that each can count and drop the others' files.
_NAME = re.compile(r"loadtune-v([0-9]+)-([a-z]+)(?:\.index|-([0-9a-f]{8})\.segment)")


class Shelf(Enum):
    """A kind of entry. Each kind has its own index and its own segments."""

    DECODED = "decoded"
    COPIES = "copies"


_SHELVES = {shelf.value: shelf for shelf in Shelf}


class CacheFile(NamedTuple):
    """An index or a segment. `shelf` is None for another format, and `number` for an index."""

    name: str
    shelf: Shelf | None
    number: int | None
    size: int
    is_sealed: bool
    # When a job last wrote to it, or had a hit in it.
    used_ns: int

    @classmethod
    def of(cls, name: str, status: os.stat_result) -> "CacheFile | None":
        """Describes a file of the folder. None if loadtune did not make it."""
        match = _NAME.fullmatch(name)
        if match is None or not stat.S_ISREG(status.st_mode):
            return None
        version, kind, digits = match.groups()
        return cls(
            name,
            shelf=_SHELVES.get(kind) if int(version) == FORMAT_VERSION else None,
            number=None if digits is None else int(digits, 16),
            size=status.st_size,
            is_sealed=is_sealed(status),
            used_ns=status.st_mtime_ns,
        )

    @property
    def written_bytes(self) -> int:
        """What it takes of the disk, in whole blocks."""
        return -(-self.size // _BLOCK_BYTES) * _BLOCK_BYTES

    @property
    def reserved_bytes(self) -> int:
        """What it takes of the disk, or may come to without asking again."""
        if self.shelf is None or self.number is None or self.is_sealed:
            return self.written_bytes
        return max(self.written_bytes, capacity_of(self.number))


def is_sealed(status: os.stat_result) -> bool:
    return not status.st_mode & stat.S_IWUSR


def index_name(shelf: Shelf) -> str:
    return f"loadtune-v{FORMAT_VERSION}-{shelf.value}.index"


def segment_name(shelf: Shelf, number: int) -> str:
    return f"loadtune-v{FORMAT_VERSION}-{shelf.value}-{number:08x}.segment"


def segment_number(drawn: int, least_capacity: int) -> int:
    """Makes a segment's number from an arbitrary one. Its capacity is the next power of two."""
    exponent = (max(least_capacity, _BLOCK_BYTES) - 1).bit_length()
    return (drawn << _EXPONENT_BITS | exponent) % 2**_NUMBER_BITS


def capacity_of(number: int) -> int:
    return 1 << number % 2**_EXPONENT_BITS
