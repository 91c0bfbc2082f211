"""Reads the bytes that a decoder is about to decode, from regular files and buffers only."""

import io
import os
import stat

from loadtune.cache.copies import opening
from loadtune.cache.copies.stamps import ContentStamp

# Rule of thumb. The content is held in memory beside the result, which the library may not do.
MOST_BYTES = 2**28


def read_path(path: "str | bytes | os.PathLike[str]") -> bytes | None:
    """Reads a whole file. None if it is not a regular one of a fitting size, or cannot be read."""
    if (copied := read_copied(path)) is not None:
        return copied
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


def read_copied(path: object) -> bytes | None:
    """Reads a whole file on slow storage, through the disk cache. None for any other file."""
    file = opening.open_copied(path)
    if file is None:
        return None
    with file:
        return read_file(file)


def read_file(file: object, most_bytes: int = MOST_BYTES) -> bytes | None:
    """Reads all of an open file, and leaves its position. None if its class reads its own way."""
    most_bytes = min(most_bytes, MOST_BYTES)
    if type(file) is io.BytesIO and not file.closed:
        # This shares the bytes, until the file is next written.
        content = file.getvalue()
        return content if 0 < len(content) <= most_bytes else None
    if (copied := opening.copied_file_in(file)) is not None:
        return copied.content(most_bytes)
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
    stamp = ContentStamp.of(status)
    return stamp if stat.S_ISREG(status.st_mode) and stamp.is_settled else None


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
