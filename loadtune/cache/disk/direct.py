"""Reads past the system's page cache, for a disk cache that memory cannot hold.

To bring a page in, the system must drop another that is as likely to be read next. That costs a
worker more than the read itself does, and pushes the dataset's own files out of memory.
"""

import ctypes
import mmap
import os
from functools import cache

import numpy as np

# No disk needs a coarser alignment.
_ALIGNMENT = 4096
_MAP_FAILED = ctypes.c_void_p(-1).value
# Rules of thumb. A smaller read is no faster past the page cache. Some always go through it, so
# that the data comes back into memory if there is room again.
_LEAST_BYTES = 2**16
_CACHED_EVERY = 16
# The check costs a tenth of a hit. After this many reads from memory, only one in as many gets it.
_WARM_RUN = 32


class ColdReads:
    """Picks out the reads whose data the page cache has not kept."""

    def __init__(self) -> None:
        self._since_cold = 0
        self._cold = 0

    def should_bypass(self, descriptor: int, length: int, offset: int) -> bool:
        if length < _LEAST_BYTES:
            return False
        self._since_cold += 1
        is_asked = self._since_cold < _WARM_RUN or self._since_cold % _WARM_RUN == 0
        if not is_asked or is_in_memory(descriptor, offset + length // 2):
            return False
        self._since_cold = 0
        self._cold += 1
        return self._cold % _CACHED_EVERY != 0


def is_in_memory(descriptor: int, position: int) -> bool:
    """Whether the page at `position` is in the page cache. It does not bring it there."""
    library = _c_library()
    start = position // mmap.PAGESIZE * mmap.PAGESIZE
    address = library.mmap(None, mmap.PAGESIZE, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, start)
    if address == _MAP_FAILED:
        return True
    flags = ctypes.c_ubyte(1)
    library.mincore(address, mmap.PAGESIZE, ctypes.byref(flags))
    library.munmap(address, mmap.PAGESIZE)
    return bool(flags.value & 1)


def read_directly(descriptor: int, length: int, offset: int) -> memoryview:
    """Like `os.pread`. Raises OSError where the file system cannot read so."""
    before = offset % _ALIGNMENT
    size = -(-(before + length) // _ALIGNMENT) * _ALIGNMENT
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    skipped = -memory.ctypes.data % _ALIGNMENT
    buffer = memory.data[skipped : skipped + size]
    direct = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY | os.O_DIRECT)
    try:
        done = os.preadv(direct, [buffer], offset - before)
    finally:
        os.close(direct)
    return buffer[before : min(done, before + length)]


@cache
def _c_library() -> ctypes.CDLL:
    library = ctypes.CDLL(None)
    pointer = ctypes.c_void_p
    size = ctypes.c_size_t
    library.mmap.restype = pointer
    library.mmap.argtypes = [pointer, size, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    library.mincore.argtypes = [pointer, size, pointer]
    library.munmap.argtypes = [pointer, size]
    return library
