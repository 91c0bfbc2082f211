"""Bytes by name, in memory that several processes share. It has no name that could outlive them."""

import contextlib
import multiprocessing
import os
import sys
import threading
import uuid
import zlib
from array import array
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from loadtune.cache.store.entries import Bytes
from loadtune.system import torch_internals

if TYPE_CHECKING:
    from multiprocessing.synchronize import Lock

# The first words: the end of the last entry, the number of entries, whether the store is full, the
# length of the index, and how many entries are only marks. The header follows them, then the index,
# then the entries.
_TOP, _ENTRIES, _FULL, _SLOTS, _MARKS = range(5)
_WORD = 8
_HEADER_AT = 64
_INDEX_AT = 4096
# Rules of thumb: an index this sparse has short runs, and it takes at most an eighth of the store.
_SLOTS_PER_ENTRY = 4
_MOST_INDEX_SHARE = 8
LEAST_BYTES = 4 * _INDEX_AT
# Past this size, one system call takes half as long as a fault for each new page.
_WRITTEN_BY_CALL = 2**14 if sys.platform == "linux" else sys.maxsize
# On Windows a killed process keeps the lock, and the rest then go on without writing.
_LOCK_SECONDS = 1.0


class MemoryStore:
    """A hash table in shared memory, from a name to a list of byte strings.

    Entries are only ever added. One word commits each, after the rest of it is written.
    """

    def __init__(self, memory: Any, lock: "Lock | None" = None) -> None:
        self._memory = memory
        self._lock = lock
        self.size = memory.size
        self._bytes = memoryview(memory.buffer)
        self._words = self._bytes[: self.size // _WORD * _WORD].cast("Q")
        # Spare bytes, zero at first, for whatever else the store's users have to share.
        self.header = self._bytes[_HEADER_AT:_INDEX_AT]
        self._thread_lock = threading.Lock()
        self._thread_lock_pid = os.getpid()

    @classmethod
    def create(cls, size: int, entries: int) -> "MemoryStore":
        """An empty store of `size` bytes, with its index. Pages take memory only once written."""
        size = max(size, LEAST_BYTES)
        descriptor = -1
        if hasattr(os, "memfd_create"):
            # Unlike /dev/shm, which Docker keeps small, this is limited only as memory is.
            descriptor = os.memfd_create(f"loadtune-{uuid.uuid4().hex}")
            os.ftruncate(descriptor, size)
        lock = multiprocessing.get_context("spawn").Lock() if sys.platform == "win32" else None
        store = cls(torch_internals.shared_memory(size, descriptor), lock)
        slots = min(_SLOTS_PER_ENTRY * entries + 64, size // _MOST_INDEX_SHARE // _WORD) | 1
        store._words[_SLOTS] = slots
        store._words[_TOP] = _INDEX_AT + slots * _WORD
        return store

    @property
    def address(self) -> str:
        """The text that another process on this Linux machine passes to `attach`."""
        path = f"/proc/{os.getpid()}/fd/{self._memory.fd}"
        return f"{path} {os.readlink(path)}"

    @classmethod
    def attach(cls, address: str) -> "MemoryStore | None":
        """Opens another process's store. None if that has gone, or cannot be seen from here."""
        path, _, name = address.partition(" ")
        with contextlib.suppress(OSError):
            if os.readlink(path) == name:
                descriptor = os.open(path, os.O_RDWR)
                return cls(torch_internals.shared_memory(os.fstat(descriptor).st_size, descriptor))
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryStore, (self._memory, self._lock)

    @property
    def used(self) -> int:
        return self._words[_TOP]

    @property
    def entries(self) -> int:
        return self._words[_ENTRIES] - self._words[_MARKS]

    @property
    def is_full(self) -> bool:
        return bool(self._words[_FULL])

    def get(self, name: bytes) -> list[Bytes] | None:
        """The parts of an entry, as views of the store itself, which the caller must copy."""
        at = self._words[self._slot_for(name)]
        return self._parts(at)[1:] if at else None

    def has_seen(self, mark: bytes) -> bool:
        """Stores `mark`, and says whether any process had stored it before."""
        if self.get(mark) is not None:
            return True
        self.put(mark, [])
        return False

    def put(self, name: bytes, parts: Sequence[Bytes]) -> None:
        """Adds an entry, unless the store is full or has one of this name."""
        parts = [name, *parts]
        words = self._words
        lengths = array("Q", [len(parts), *map(len, parts)]).tobytes()
        size = sum(_padded(len(part)) for part in (lengths, *parts))
        with self.locked() as is_held:
            start = words[_TOP]
            if start + size > self.size or self._is_crowded():
                words[_FULL] = 1
            if not is_held or words[_FULL]:
                return
            words[_TOP] = start + size
        at = start
        for part in (lengths, *parts):
            self._write(part, at)
            at += _padded(len(part))
        with self.locked() as is_held:
            if is_held:
                self._commit(name, start, is_mark=len(parts) == 1)

    def _write(self, part: Bytes, at: int) -> None:
        done = 0
        if len(part) > _WRITTEN_BY_CALL:
            done = os.pwrite(self._memory.fd, part, at)
        self._bytes[at + done : at + len(part)] = memoryview(part)[done:]

    def _commit(self, name: bytes, start: int, *, is_mark: bool) -> None:
        # While the entry was written, other writers may have filled the index or put the same name.
        if self._is_crowded():
            return
        slot = self._slot_for(name)
        if self._words[slot]:
            return
        self._words[_ENTRIES] += 1
        if is_mark:
            self._words[_MARKS] += 1
        self._words[slot] = start

    def _is_crowded(self) -> bool:
        return 4 * self._words[_ENTRIES] > 3 * self._words[_SLOTS]

    def _slot_for(self, name: bytes) -> int:
        """The word that holds the entry of this name, or the empty one that would."""
        words = self._words
        first = _INDEX_AT // _WORD
        slots = self._words[_SLOTS]
        slot = zlib.crc32(name) % slots
        while at := words[first + slot]:
            # An entry is the number of its parts, their lengths, and the parts. Its name is first.
            begins = at + (words[at // _WORD] + 1) * _WORD
            if self._bytes[begins : begins + words[at // _WORD + 1]] == name:
                break
            slot = (slot + 1) % slots
        return first + slot

    def _parts(self, at: int) -> list[Bytes]:
        word = at // _WORD
        parts: list[Bytes] = []
        count = self._words[word]
        at += (count + 1) * _WORD
        for length in self._words[word + 1 : word + 1 + count]:
            parts.append(self._bytes[at : at + length])
            at += _padded(length)
        return parts

    @contextlib.contextmanager
    def locked(self) -> Iterator[bool]:
        """Keeps other threads and processes out. Gives False if the lock could not be had."""
        if sys.platform == "win32":
            is_held = self._lock.acquire(timeout=_LOCK_SECONDS)
            try:
                yield is_held
            finally:
                if is_held:
                    self._lock.release()
            return
        import fcntl

        if self._thread_lock_pid != os.getpid():
            # A forked child may have inherited the lock while another thread held it. The new one
            # is set first, so that no thread can see this process's id beside the old one.
            self._thread_lock = threading.Lock()
            self._thread_lock_pid = os.getpid()
        # The system frees this lock when its process is killed. Threads share it, so they queue.
        with self._thread_lock:
            fcntl.lockf(self._memory.fd, fcntl.LOCK_EX)
            try:
                yield True
            finally:
                fcntl.lockf(self._memory.fd, fcntl.LOCK_UN)


def _padded(length: int) -> int:
    return -(-length // _WORD) * _WORD
