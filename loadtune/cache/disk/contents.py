"""Says what a disk cache holds, and empties it."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from loadtune.cache.disk.files import CacheFile, Shelf, index_name
from loadtune.cache.disk.folder import CacheFolder
from loadtune.cache.disk.index import SlotIndex


class Holding(NamedTuple):
    """The files of one shelf. For those of other formats, `shelf` and `entries` are None."""

    shelf: Shelf | None
    entries: int | None
    size: int
    used_ns: int


def holdings(folder: CacheFolder) -> list[Holding]:
    """What each shelf holds, but for those that have no segment."""
    files = folder.files()
    found = []
    for shelf in (*Shelf, None):
        own = [file for file in files if file.shelf is shelf]
        if any(file.number is not None for file in own):
            entries = None if shelf is None else _count_entries(folder, shelf, own)
            size = sum(file.written_bytes for file in own)
            found.append(Holding(shelf, entries, size, max(file.used_ns for file in own)))
    return found


def clear(folder: CacheFolder) -> int:
    """Deletes all of loadtune's files, even while jobs use them. Returns the bytes freed."""
    files = folder.files()
    for file in files:
        folder.delete(file.name, even_if_locked=True)
    return sum(file.written_bytes for file in files)


def _count_entries(folder: CacheFolder, shelf: Shelf, files: Sequence[CacheFile]) -> int:
    try:
        index = SlotIndex(folder.open(index_name(shelf), os.O_RDONLY))
    except FileNotFoundError:
        return 0
    numbers = {file.number for file in files}
    return sum(1 for segment in index.segments() if segment in numbers)
