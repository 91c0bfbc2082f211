"""One process's access to one kind of entry in a disk cache."""

import errno
import os
from collections.abc import Iterable, Sequence
from functools import cache, partial

from loadtune.cache.disk import files, packing
from loadtune.cache.disk.allowance import Allowance
from loadtune.cache.disk.files import CacheFile, Shelf
from loadtune.cache.disk.folder import CacheFolder
from loadtune.cache.disk.index import SlotIndex
from loadtune.cache.disk.packing import CheckedEntry
from loadtune.cache.disk.segments import SegmentReader, SegmentWriter
from loadtune.cache.store.entries import Bytes

# Rules of thumb. With many segments, each worker can have one, and little is dropped at a time.
# With few, the folder is seldom listed.
_MOST_SEGMENTS = 256
_FEWEST_SEGMENTS = 32
_ENTRIES_IN_A_SEGMENT = 32
_MOST_CAPACITY = 2**28
# An offset in the index has 32 bits.
_MOST_ENTRY_BYTES = 2**30


class NoRoom(OSError):
    """The cache is at its limit, and holds nothing that this job may drop."""

    def __init__(self) -> None:
        super().__init__(errno.EDQUOT, "the disk cache is full")


class OpenShelf:
    """A shelf's files. Any threads may `get`, but only one at a time may `put`."""

    def __init__(self, cache_dir: str, shelf: Shelf, allowance: Allowance) -> None:
        self._shelf = shelf
        self._allowance = allowance
        self._folder = CacheFolder(cache_dir)
        self._writer: SegmentWriter | None = None
        self._is_gone = cache(partial(_is_gone, self._folder, shelf))
        self._open_index()

    def get(self, name: bytes, is_repeat: bool = False) -> CheckedEntry | None:
        """The entry, if it is there and whole. Raises OSError if it cannot be read."""
        place = self._index.find(name)
        if place is None:
            return None
        try:
            entry = packing.unpack(name, self._reader.read(place, is_repeat))
        except FileNotFoundError:
            return None
        if entry is not None:
            self._reader.mark_used(place.segment)
        return entry

    def put(self, name: bytes, header: bytes, body: Iterable[Bytes], size: int) -> bool:
        """Adds an entry, unless it is there or is too large. Raises NoRoom, or another OSError."""
        if self._index.is_deleted:
            self._open_index()
        length = packing.packed_length(header, size)
        if length > _MOST_ENTRY_BYTES or self.get(name) is not None:
            return False
        writer = self._writer_for(length)
        if writer is None:
            return False
        place = writer.append(packing.pack(name, header, body), length)
        vacancy = self._index.vacancy_for(name, self._is_gone)
        if vacancy is None:
            raise NoRoom
        if (growth := vacancy.file_size - self._index.size) > 0:
            if not self._allowance.make_room(self._folder, self._shelf, growth):
                raise NoRoom
            self._index.grow(vacancy.file_size)
        self._index.write(vacancy.position, name, place)
        return True

    def _open_index(self) -> None:
        descriptor = self._folder.open(files.index_name(self._shelf), os.O_RDWR | os.O_CREAT)
        self._index = SlotIndex(descriptor)
        self._reader = SegmentReader(self._folder, self._shelf)

    def _writer_for(self, length: int) -> SegmentWriter | None:
        if self._writer is not None:
            if self._writer.has_room_for(length):
                return self._writer
            self._writer.seal()
            self._writer = None
        self._is_gone.cache_clear()
        # Else the index might be what makes way.
        self._folder.mark_used(files.index_name(self._shelf))
        found = self._folder.files()
        self._writer = self._resumed_writer(found, length) or self._new_writer(found, length)
        return self._writer

    def _resumed_writer(self, found: Sequence[CacheFile], length: int) -> SegmentWriter | None:
        for file in reversed(found):
            # An empty one's writer may not have made room for it yet.
            if file.shelf is not self._shelf or file.number is None or not file.size:
                continue
            if file.size + length <= file.reserved_bytes and not file.is_sealed:
                writer = SegmentWriter.resume(self._folder, self._shelf, file.number)
                if writer is not None and writer.has_room_for(length):
                    return writer
        return None

    def _new_writer(self, found: Sequence[CacheFile], length: int) -> SegmentWriter | None:
        limit = self._allowance.limit(self._folder, found)
        if not limit:
            raise NoRoom
        if length > limit // 2:
            return None
        # The file comes first, so that of two jobs which ask at once, one sees both.
        writer = SegmentWriter.create(self._folder, self._shelf, _capacity_for(length, limit))
        if not self._allowance.make_room(self._folder, self._shelf):
            name = files.segment_name(self._shelf, writer.number)
            self._folder.delete(name, even_if_locked=True)
            raise NoRoom
        return writer


def _capacity_for(length: int, limit: int) -> int:
    """The size of a new segment, for entries of about `length` bytes."""
    wanted = max(_ENTRIES_IN_A_SEGMENT * length, limit // _MOST_SEGMENTS)
    return max(length, min(wanted, limit // _FEWEST_SEGMENTS, _MOST_CAPACITY))


def _is_gone(folder: CacheFolder, shelf: Shelf, segment: int) -> bool:
    return not folder.has(files.segment_name(shelf, segment))
