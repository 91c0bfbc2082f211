"""Bytes by name, in a nameless file that several processes share and that ends with them.

The system keeps the file's pages in memory while there is room, and takes them back when a job
needs it. The file is not mapped, so a full disk is an error and not a signal.
"""

import contextlib
import os
import struct
import weakref
from collections.abc import Iterable
from multiprocessing import reduction
from typing import Any, NamedTuple

from loadtune.cache.store.entries import Bytes, FileEntry, read_exactly, write_all
from loadtune.cache.store.memory import MemoryStore
from loadtune.cache.store.ranks import share_on_node
from loadtune.system import local_disks

# An entry takes about 75 bytes of the index, so a 64th has room for entries of 5 kB on average.
# The least holds 190,000 entries, and the most 3 million. Unwritten pages take no memory.
_INDEX_SHARE = 64
_LEAST_INDEX_BYTES = 2**24
_MOST_INDEX_BYTES = 2**28
# The words of the index's header: the end of the last entry, and how other ranks find the file.
_TOP, _PID, _DESCRIPTOR, _DEVICE, _INODE = range(5)
# An entry's offset in the file, the length of its header, and that of its body.
_LOCATION = struct.Struct("QQQ")


class TempFileStore:
    """Keeps entries in a temporary file, and an index of them in shared memory.

    Entries are only ever added, and the index names one only once all of it is written. It holds
    three descriptors: two for the index, and a read-only one for the file.
    """

    def __init__(self, index: MemoryStore, descriptor: int) -> None:
        self._index = index
        self._words = index.header.cast("Q")
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)

    @classmethod
    def create(cls, folder: str, size: int) -> "TempFileStore":
        """An empty store, with an index that suits `size` bytes of entries."""
        index_bytes = min(max(size // _INDEX_SHARE, _LEAST_INDEX_BYTES), _MOST_INDEX_BYTES)
        index = MemoryStore.create(index_bytes, entries=index_bytes)
        store = cls(index, local_disks.nameless_file(folder))
        status = os.fstat(store._descriptor)
        store._words[_PID] = os.getpid()
        store._words[_DESCRIPTOR] = store._descriptor
        store._words[_DEVICE] = status.st_dev
        store._words[_INODE] = status.st_ino
        return store

    def shared_among_ranks(self, name: str) -> "TempFileStore":
        """The store that an earlier rank of this node has offered, or else this one."""
        # torch raises RuntimeError if the group's first rank has gone.
        with contextlib.suppress(OSError, RuntimeError):
            index = share_on_node(self._index, name)
            if index is not None and index is not self._index:
                words = index.header.cast("Q")
                path = f"/proc/{words[_PID]}/fd/{words[_DESCRIPTOR]}"
                # The rank may have closed that descriptor, and used its number again.
                other = TempFileStore(index, os.open(path, os.O_RDONLY | os.O_NONBLOCK))
                status = os.fstat(other._descriptor)
                if (status.st_dev, status.st_ino) == (words[_DEVICE], words[_INODE]):
                    return other
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self._index, reduction.DupFd(self._descriptor))

    @property
    def used(self) -> int:
        return self._words[_TOP]

    def locked(self) -> contextlib.AbstractContextManager[bool]:
        """Keeps the store's other threads and processes out."""
        return self._index.locked()

    def room_within(self, limit: int) -> int:
        """The bytes that can be added before the store holds `limit`."""
        return 0 if self._index.is_full else max(0, limit - self.used)

    def get(self, name: bytes) -> FileEntry | None:
        parts = self._index.get(name)
        if parts is None:
            return None
        offset, header_size, size = _LOCATION.unpack(parts[0])
        header = read_exactly(self._descriptor, header_size, offset)
        return FileEntry(header, size, self._descriptor, offset + header_size)

    def put(self, name: bytes, header: bytes, body: Iterable[Bytes], size: int, limit: int) -> bool:
        """Adds an entry, unless it is there or would take the store past `limit` bytes.

        `body` gives flat buffers, of `size` bytes in all. A failed write raises OSError, and
        leaves no entry.
        """
        length = len(header) + size
        with self.locked():
            if length > self.room_within(limit) or self._index.get(name) is not None:
                return False
            offset = self.used
            self._words[_TOP] = offset + length
        # A descriptor for each entry has an offset of its own. And since none stays open for
        # writing, the guard on a worker's files does not take the store for the dataset's.
        writer = os.open(f"/proc/self/fd/{self._descriptor}", os.O_WRONLY)
        try:
            os.lseek(writer, offset, os.SEEK_SET)
            write_all(writer, header)
            for part in body:
                write_all(writer, part)
        finally:
            os.close(writer)
        self._index.put(name, [_LOCATION.pack(offset, len(header), size)])
        return True


class BoundedStore(NamedTuple):
    """A store, as one who fills it up to `limit` bytes sees it."""

    store: TempFileStore
    limit: int

    @property
    def room(self) -> int:
        return self.store.room_within(self.limit)

    def get(self, name: bytes) -> FileEntry | None:
        return self.store.get(name)

    def put(self, name: bytes, header: bytes, body: Iterable[Bytes], size: int) -> bool:
        return self.store.put(name, header, body, size, self.limit)


def _rebuild(index: MemoryStore, descriptor: Any) -> TempFileStore:
    return TempFileStore(index, descriptor.detach())
