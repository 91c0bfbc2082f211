"""Reads the bytes that a decoder is about to decode, from regular files and buffers only."""

import io
import os
import stat
import time
from typing import NamedTuple

# Rule of thumb. The content is held in memory beside the result, which the library may not do.
MOST_BYTES = 2**28
# Linux takes a file's times from a clock that ticks every 10 ms or less. Some file systems keep
# only whole seconds, or every second one.
_TICK_NS = 2 * 10**7
_COARSE_TICK_NS = 2 * 10**9


class ContentStamp(NamedTuple):
    """A file's identity, size and times, which change when it is written or replaced."""

    device: int
    inode: int
    size: int
    modified_ns: int
    changed_ns: int


def read_path(path: "str | bytes | os.PathLike[str]") -> bytes | None:
    """Reads a whole file. None if it is not a regular one of a fitting size, or cannot be read."""
    try:
        # Even to open a named pipe has an effect on its writer.
        if not _is_fitting(os.stat(path), MOST_BYTES):
            return None
        descriptor = os.open(path, os.O_RDONLY)
    except (OSError, ValueError):
        return None
    try:
        return _read_descriptor(descriptor, MOST_BYTES)
    finally:
        os.close(descriptor)


def read_file(file: object, most_bytes: int = MOST_BYTES) -> bytes | None:
    """Reads all of an open file, and leaves its position. None if its class reads its own way."""
    most_bytes = min(most_bytes, MOST_BYTES)
    if type(file) is io.BytesIO and not file.closed:
        # This shares the bytes, until the file is next written.
        content = file.getvalue()
        return content if 0 < len(content) <= most_bytes else None
    descriptor = descriptor_of(file)
    return None if descriptor is None else _read_descriptor(descriptor, most_bytes)


def descriptor_of(file: object) -> int | None:
    """The descriptor of an open file, if the file gives the descriptor's bytes as they are."""
    raw = file.raw if type(file) is io.BufferedReader else file
    return raw.fileno() if type(raw) is io.FileIO and not raw.closed else None


def settled_stamp(file: "int | str | bytes | os.PathLike[str]") -> ContentStamp | None:
    """The stamp of a regular file, by its path or descriptor.

    None if it was written so lately that the next write may not change its times.
    """
    try:
        status = os.stat(file)
    except (OSError, ValueError):
        return None
    tick = _TICK_NS if status.st_ctime_ns % 10**9 else _COARSE_TICK_NS
    if not stat.S_ISREG(status.st_mode) or time.time_ns() - status.st_ctime_ns < tick:
        return None
    return ContentStamp(
        status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    )


def _read_descriptor(descriptor: int, most_bytes: int) -> bytes | None:
    try:
        status = os.fstat(descriptor)
        if not _is_fitting(status, most_bytes):
            return None
        # The extra byte shows a file that is longer than its size says.
        content = os.pread(descriptor, status.st_size + 1, 0)
    except OSError:
        return None
    return content if len(content) == status.st_size else None


def _is_fitting(status: os.stat_result, most_bytes: int) -> bool:
    return stat.S_ISREG(status.st_mode) and 0 < status.st_size <= most_bytes
