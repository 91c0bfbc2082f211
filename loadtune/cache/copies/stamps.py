"""What tells one state of a file from another, without reading it."""

import ctypes
import os
import stat
import struct
import time
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

# Linux takes a file's times from a clock that ticks every 10 ms or less. Some file systems keep
# only whole seconds, or every second one.
_TICK_NS = 2 * 10**7
_COARSE_TICK_NS = 2 * 10**9
# From linux/stat.h and linux/fcntl.h.
_CURRENT_FOLDER = -100
_FORCE_SYNC = 0x2000
_DONT_SYNC = 0x4000
# The type, both times, the inode and the size.
_WANTED = 0x3C1
# The mask, mode, inode, size, times of change and of modification, and device of `struct statx`.
_STATX = struct.Struct("=I24xH2xQQ48xqI4xqI4x8xII112x")


class ContentStamp(NamedTuple):
    """A file's identity, size and times, which change when it is written or replaced."""

    device: int
    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> "ContentStamp":
        return cls(
            status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        )

    @property
    def is_settled(self) -> bool:
        """Whether it was written long enough ago that the next write will change its times."""
        tick = _TICK_NS if self.changed_ns % 10**9 else _COARSE_TICK_NS
        return time.time_ns() - self.changed_ns >= tick


def stamp_at(path: str, *, asks_server: bool) -> ContentStamp | None:
    """The stamp of a regular file, or None.

    `os.stat` may answer from what a network mount said a minute ago, where `open` would not.
    """
    statx = _statx()
    if statx is None or "\0" in path:
        return None
    answer = ctypes.create_string_buffer(_STATX.size)
    flags = _FORCE_SYNC if asks_server else _DONT_SYNC
    if statx(_CURRENT_FOLDER, os.fsencode(path), flags, _WANTED, answer):
        return None
    mask, mode, inode, size, *times, major, minor = _STATX.unpack(answer.raw)
    if mask & _WANTED != _WANTED or not stat.S_ISREG(mode):
        return None
    changed_ns = times[0] * 10**9 + times[1]
    modified_ns = times[2] * 10**9 + times[3]
    return ContentStamp(os.makedev(major, minor), inode, size, modified_ns, changed_ns)


@cache
def _statx() -> Callable[..., int] | None:
    return getattr(ctypes.CDLL(None), "statx", None)
