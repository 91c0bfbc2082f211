"""Settings of glibc's allocator, for a worker. Under another allocator they do nothing."""

import ctypes
import os

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
# The most that glibc accepts.
_LARGEST_HEAP_BLOCK = 32 * 2**20
_USERS_SETTINGS = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES")


def keep_freed_memory(most: int) -> None:
    """Keeps up to `most` freed bytes for the next batch, which then takes no page faults."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt") and not any(name in os.environ for name in _USERS_SETTINGS):
        libc.mallopt(_M_TRIM_THRESHOLD, most)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK)


def return_freed_memory() -> None:
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)
