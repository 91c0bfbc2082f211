"""The memory that a process shares with others, and making it private. It needs Linux."""

import ctypes
import mmap
import os
import re
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

from loadtune.system.process import descriptors

_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000
_MAP_FAILED = ctypes.c_void_p(-1).value
_MADV_REMOVE = 9
_SHARED = re.compile(r"^(\w+)-(\w+) .w.s (\w+) \S+ (\d+) *(.*)$", re.MULTILINE)
_COPIED = re.compile(r"^(\w+)-\w+ .*?^Anonymous: *(\d+)", re.MULTILINE | re.DOTALL)


class SharedMapping(NamedTuple):
    """A writable mapping whose changes reach a file, or another process."""

    start: int
    length: int
    offset: int
    inode: int
    path: str


def shared_mappings() -> list[SharedMapping]:
    if sys.platform != "linux":
        return []
    lines = _SHARED.findall(os.fsdecode(Path("/proc/self/maps").read_bytes()))
    return [
        SharedMapping(int(start, 16), int(end, 16) - int(start, 16), int(at, 16), int(inode), path)
        for start, end, at, inode, path in lines
    ]


def make_private(mapping: SharedMapping) -> None:
    """In a child: maps the memory again privately, so that its writes there stay in it.

    Where the file can be had, pages are copied only when they are written.
    """
    if (descriptor := descriptors.descriptor_of(mapping.inode)) is not None:
        _map_privately(mapping, descriptor)
    elif os.path.isfile(mapping.path):
        with open(mapping.path, "rb") as file:
            _map_privately(mapping, file.fileno())
    else:
        content = (ctypes.c_char * mapping.length)()
        ctypes.memmove(content, mapping.start, mapping.length)
        _map_privately(mapping._replace(offset=0), -1)
        ctypes.memmove(mapping.start, content, mapping.length)


def first_written(mappings: list[SharedMapping]) -> SharedMapping | None:
    """The first of these mappings that was written to after `make_private`, if any was."""
    if not mappings:
        return None
    text = os.fsdecode(Path("/proc/self/smaps").read_bytes())
    # A write has copied its page, which then counts as anonymous.
    written = {int(start, 16) for start, size in _COPIED.findall(text) if int(size)}
    return next((mapping for mapping in mappings if mapping.start in written), None)


def map_shared(descriptor: int, length: int) -> int:
    """Maps a file, and returns the address. Unlike Python's own mapping, it holds no descriptor."""
    access = mmap.PROT_READ | mmap.PROT_WRITE
    address = _libc().mmap(None, length, access, mmap.MAP_SHARED, descriptor, 0)
    if address == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(address)


def unmap(address: int, length: int) -> None:
    _libc().munmap(address, length)


def discard(address: int, length: int) -> None:
    """Frees the pages of a shared mapping, in every process. They then read as zeros."""
    _libc().madvise(address, length, _MADV_REMOVE)


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [
        ctypes.c_void_p,
        ctypes.c_size_t,
        ctypes.c_int,
        ctypes.c_int,
        ctypes.c_int,
        ctypes.c_long,
    ]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return libc


def _map_privately(mapping: SharedMapping, descriptor: int) -> None:
    access = mmap.PROT_READ | mmap.PROT_WRITE
    flags = mmap.MAP_PRIVATE | _MAP_FIXED | _MAP_NORESERVE
    if descriptor == -1:
        flags |= mmap.MAP_ANONYMOUS
    start, length, offset, *_ = mapping
    if _libc().mmap(start, length, access, flags, descriptor, offset) != start:
        raise MemoryError("no room for a private copy of the dataset's shared memory")
