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

# A ctypes array over a buffer's memory.
Lease = ctypes.Array[ctypes.c_char]
# What `DupFd` returns. Another process calls its `detach` to get the file descriptor.
FileHandle = Any

# Changes at each fork, so that a lease can tell whether one came in its lifetime.
_forks = 0


class Buffer:
    """One mapping of a nameless file. Its first page counts the leases that the loop has ended."""

    def __init__(self, descriptor: int) -> None:
        length = os.fstat(descriptor).st_size
        start = shared_memory.map_shared(descriptor, length)
        finalizer = weakref.finalize(self, shared_memory.unmap, start, length)
        finalizer.atexit = False
        self.address = start + mmap.PAGESIZE
        self.capacity = length - mmap.PAGESIZE
        self._returned = ctypes.c_int64.from_address(start)

    def lease(self, on_end: Callable[[], None]) -> Lease:
        """Lends out the memory, and calls `on_end` when the last reference to it dies.

        It is never called if a child is forked meanwhile, since the child may use the memory.
        """
        _watch_forks()
        memory = (ctypes.c_char * self.capacity).from_address(self.address)
        finalizer = weakref.finalize(memory, _end_lease, on_end, _forks)
        finalizer.atexit = False
        return memory

    def give_back(self) -> None:
        """Tells the worker that the loop is done with one batch that was sent in this buffer."""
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

    def send(self) -> FileHandle | None:
        """Counts one more use by the loop. The first time, it returns a handle on the file."""
        handle = None if self._sent else DupFd(self._descriptor)
        self._close()
        self._sent += 1
        return handle


class BufferPool:
    """A worker's buffers.

    It forgets one that has not been used for `idle_batches`, since either the loop keeps it or
    batches are now of another size.
    """

    def __init__(self, idle_batches: int) -> None:
        self.batches = 0
        self._idle_batches = idle_batches
        self._buffers: list[WorkerBuffer] = []
        self._by_address = weakref.WeakValueDictionary[int, WorkerBuffer]()
        self._numbers = itertools.count()
        # The queue's own thread sends a batch while the next one is collated.
        self._lock = threading.Lock()

    def take(self, size: int) -> Lease:
        """Leases a free buffer of at least `size` bytes, or a new one."""
        # The next power of two. Pages that are never written take no memory.
        capacity = 1 << (size - 1).bit_length()
        with self._lock:
            free = (each for each in self._buffers if each.capacity == capacity and each.is_free)
            buffer = next(free, None)
            if buffer is None:
                buffer = WorkerBuffer(next(self._numbers), capacity)
                self._buffers.append(buffer)
                self._by_address[buffer.address] = buffer
            buffer.is_leased = True
            buffer.last_batch = self.batches
        return buffer.lease(buffer.end_lease)

    def buffer_at(self, address: int) -> WorkerBuffer | None:
        return self._by_address.get(address)

    def end_batch(self) -> list[int]:
        """Forgets idle buffers, and returns the numbers of those that may still be sent."""
        with self._lock:
            self.batches += 1
            oldest = self.batches - self._idle_batches
            self._buffers = [each for each in self._buffers if each.last_batch >= oldest]
            return [each.number for each in self._by_address.values()]

    def empty_free_buffers(self) -> None:
        """Returns their pages to the system. The buffers can still be used."""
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
