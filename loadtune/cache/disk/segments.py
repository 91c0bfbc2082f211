"""Segments: the files that hold entries end to end. Each has one writer at a time."""

import os
import time
import weakref
from collections.abc import Iterable
from contextlib import suppress

import xxhash

from loadtune.cache.disk import direct, files
from loadtune.cache.disk.files import Shelf
from loadtune.cache.disk.folder import CacheFolder, try_lock
from loadtune.cache.disk.index import EntryPlace
from loadtune.cache.store.entries import Bytes, write_all

# Rules of thumb: descriptors that no dataset will miss, and how exact a time of last use need be.
_MOST_KEPT_OPEN = 64
_MARK_EVERY_SECONDS = 60.0


class SegmentWriter:
    """A segment that this process has locked, and appends to. Its methods raise OSError."""

    def __init__(self, descriptor: int, number: int) -> None:
        self.number = number
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)

    @classmethod
    def create(cls, folder: CacheFolder, shelf: Shelf, least_capacity: int) -> "SegmentWriter":
        # No random generator is touched, since guards watch those.
        drawn = xxhash.xxh32_intdigest(f"{os.getpid()} {time.time_ns()}".encode())
        number = files.segment_number(drawn, least_capacity)
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_EXCL
        writer = cls(folder.open(files.segment_name(shelf, number), flags), number)
        try_lock(writer._descriptor)
        return writer

    @classmethod
    def resume(cls, folder: CacheFolder, shelf: Shelf, number: int) -> "SegmentWriter | None":
        """Takes over a segment whose writer has ended. None if it has not."""
        try:
            descriptor = folder.open(files.segment_name(shelf, number), os.O_WRONLY | os.O_APPEND)
        except (FileNotFoundError, PermissionError):
            # It has been deleted or sealed meanwhile.
            return None
        writer = cls(descriptor, number)
        return writer if try_lock(descriptor) else None

    def has_room_for(self, length: int) -> bool:
        status = os.fstat(self._descriptor)
        is_open = status.st_nlink > 0 and not files.is_sealed(status)
        return is_open and status.st_size + length <= files.capacity_of(self.number)

    def append(self, parts: Iterable[Bytes], length: int) -> EntryPlace:
        offset = os.lseek(self._descriptor, 0, os.SEEK_END)
        for part in parts:
            write_all(self._descriptor, part)
        return EntryPlace(self.number, offset, length)

    def seal(self) -> None:
        """Gives back the space that it has not used."""
        os.fchmod(self._descriptor, files.SEALED_MODE)


class SegmentReader:
    """Reads from a shelf's segments, and tells other jobs which ones are in use."""

    def __init__(self, folder: CacheFolder, shelf: Shelf) -> None:
        self._folder = folder
        self._shelf = shelf
        self._kept_open: dict[int, int] = {}
        self._marked_at: dict[int, float] = {}
        self._cold_reads = direct.ColdReads()
        weakref.finalize(self, _close_all, self._kept_open)

    def read(self, place: EntryPlace, is_repeat: bool) -> Bytes:
        """The bytes at `place`, or fewer. Raises OSError if its segment has gone.

        With `is_repeat`, the job has had them before, so memory has no room if they are not there.
        """
        descriptor = self._kept_open.get(place.segment)
        if descriptor is not None:
            return self._read(descriptor, place, is_repeat)
        name = files.segment_name(self._shelf, place.segment)
        descriptor = self._folder.open(name, os.O_RDONLY)
        try:
            return self._read(descriptor, place, is_repeat)
        finally:
            self._keep_or_close(place.segment, descriptor)

    def mark_used(self, segment: int) -> None:
        now = time.monotonic()
        if segment not in self._marked_at or now - self._marked_at[segment] > _MARK_EVERY_SECONDS:
            self._marked_at[segment] = now
            name = files.segment_name(self._shelf, segment)
            self._folder.mark_used(name, files.index_name(self._shelf))

    def _read(self, descriptor: int, place: EntryPlace, is_repeat: bool) -> Bytes:
        _, offset, length = place
        # A damaged index must not make a worker ask for gigabytes.
        if offset + length > os.fstat(descriptor).st_size:
            return b""
        if is_repeat and self._cold_reads.should_bypass(descriptor, length, offset):
            with suppress(OSError):
                return direct.read_directly(descriptor, length, offset)
        return os.pread(descriptor, length, offset)

    def _keep_or_close(self, segment: int, descriptor: int) -> None:
        if len(self._kept_open) < _MOST_KEPT_OPEN:
            # Another thread may have been first.
            self._kept_open.setdefault(segment, descriptor)
        if self._kept_open.get(segment) != descriptor:
            os.close(descriptor)


def _close_all(descriptors: dict[int, int]) -> None:
    for descriptor in descriptors.values():
        os.close(descriptor)
