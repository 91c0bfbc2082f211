"""Shared memory that a worker fills, the loop reads, and the worker then fills again.

Each process reaches a buffer only through a lease: an object that every tensor, array and view of
that memory refers to. So a buffer is free exactly when all of its leases have died.
"""

import ctypes
import itertools
import mmap
import os
import threading
import weakref
from collections.abc import Callable
from functools import cache
from multiprocessing.reduction import DupFd
from typing import Any

from loadtune.system.process import shared_memory

_forks = 0


class Buffer:
    """One mapping of a nameless file. Its first page counts the leases that the loop has ended."""

    def __init__(self, descriptor: int) -> None:
        length = os.fstat(descriptor).st_size
        start = shared_memory.map_shared(descriptor, length)
        weakref.finalize(self, shared_memory.unmap, start, length).atexit = False
        self.address = start + mmap.PAGESIZE
        self.capacity = length - mmap.PAGESIZE
        self._returned = ctypes.c_int64.from_address(start)

    def lease(self, on_end: Callable[[], None]) -> Any:
        """The memory. If a child is forked meanwhile, it may hold the lease for ever."""
        _watch_forks()
        memory = (ctypes.c_char * self.capacity).from_address(self.address)
        weakref.finalize(memory, _end_lease, on_end, _forks).atexit = False
        return memory

    def give_back(self) -> None:
        """In the loop's process: one batch that was sent in it is no longer in use."""
        self._returned.value += 1


class WorkerBuffer(Buffer):
    """A buffer as the worker that made it sees it."""

    def __init__(self, number: int, capacity: int) -> None:
        descriptor = os.memfd_create("loadtune-batch")
        self._close = weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, mmap.PAGESIZE + capacity)
        super().__init__(descriptor)
        self.number = number
        self.last_batch = 0
        self.is_leased = False
        self._descriptor = descriptor
        self._sent = 0

    @property
    def is_free(self) -> bool:
        return not self.is_leased and self._returned.value == self._sent

    def end_lease(self) -> None:
        self.is_leased = False

    def send(self) -> Any:
        """Counts one more use by the loop. The first time, it returns a handle on the file."""
        handle = None if self._sent else DupFd(self._descriptor)
        self._close()
        self._sent += 1
        return handle


class BufferPool:
    """A worker's buffers. It forgets one that has not been used for `timeouts` batches, since the
    loop keeps it or batches are now of another size."""

    def __init__(self, timeouts: int) -> None:
        self.batches = 0
        self._timeouts = timeouts
        self._buffers: list[WorkerBuffer] = []
        self._by_address = weakref.WeakValueDictionary[int, WorkerBuffer]()
        self._numbers = itertools.count()
        # The queue's own thread sends a batch while the next one is collated.
        self._lock = threading.Lock()

    def take(self, size: int) -> Any:
        """A lease on at least `size` bytes. Pages that are never written take no memory."""
        capacity = 1 << (size - 1).bit_length()
        with self._lock:
            free = (each for each in self._buffers if each.capacity == capacity and each.is_free)
            if (buffer := next(free, None)) is None:
                buffer = WorkerBuffer(next(self._numbers), capacity)
                self._buffers.append(buffer)
                self._by_address[buffer.address] = buffer
            buffer.is_leased = True
            buffer.last_batch = self.batches
        return buffer.lease(buffer.end_lease)

    def buffer_at(self, address: int) -> WorkerBuffer | None:
        return self._by_address.get(address)

    def end_batch(self) -> list[int]:
        """Returns the numbers of the buffers that may still be sent."""
        with self._lock:
            self.batches += 1
            oldest = self.batches - self._timeouts
            self._buffers = [each for each in self._buffers if each.last_batch >= oldest]
            return [each.number for each in self._by_address.values()]

    def empty_free_buffers(self) -> None:
        with self._lock:
            for buffer in self._buffers:
                if buffer.is_free:
                    shared_memory.discard(buffer.address, buffer.capacity)


def _end_lease(on_end: Callable[[], None], forks: int) -> None:
    if forks == _forks:
        on_end()


def _count_fork() -> None:
    global _forks
    _forks += 1


@cache
def _watch_forks() -> None:
    # On both sides, since another thread may take a lease in between.
    os.register_at_fork(before=_count_fork, after_in_parent=_count_fork, after_in_child=_count_fork)
