"""How much a disk cache may hold, and which files make way for new ones."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from loadtune.cache.disk.files import CacheFile, Shelf
from loadtune.cache.disk.folder import CacheFolder

# Rules of thumb: whatever `max_disk` says, this much of the disk stays free for checkpoints.
_SPARE_SHARE = 10
_MOST_SPARE_BYTES = 10 * 2**30
# A file that was used further in the future than this dates from before the clock was set back.
_CLOCK_SLACK_NS = 60 * 10**9


@dataclass(frozen=True)
class Allowance:
    """One job's bound on the folder. The job began at `since_ns`."""

    max_disk: int | None
    since_ns: int

    def limit(self, folder: CacheFolder, files: Sequence[CacheFile]) -> int:
        """The most bytes that `files` may take, as the disk is now."""
        disk = folder.disk_status()
        # What would be free with an empty cache.
        free = disk.f_bavail * disk.f_frsize + sum(file.written_bytes for file in files)
        spare = min(disk.f_blocks * disk.f_frsize // _SPARE_SHARE, _MOST_SPARE_BYTES)
        wanted = free // 2 if self.max_disk is None else self.max_disk
        return max(0, min(wanted, free - spare) - folder.own_bytes)

    def trim(self, folder: CacheFolder) -> int:
        """Deletes files until the rest are within the limit, which it returns."""
        files = folder.files()
        limit = self.limit(folder, files)
        _delete_oldest(folder, files, _reserved(files) - limit)
        return limit

    def make_room(self, folder: CacheFolder, shelf: Shelf, extra: int = 0) -> bool:
        """Deletes files until the rest, and `extra` bytes for `shelf`, are within the limit.

        What has been used since the job began stays. Else a dataset that does not fit would push
        each entry out just before its next use. Only copies push out decoded data that is in use,
        since they take less room and save more.
        """
        files = folder.files()
        excess = _reserved(files) + extra - self.limit(folder, files)
        if excess <= 0:
            return True
        in_use = range(self.since_ns, time.time_ns() + _CLOCK_SLACK_NS)
        deletable = [file for file in files if file.used_ns not in in_use]
        if shelf is Shelf.COPIES:
            decoded = (file for file in files if file.shelf is Shelf.DECODED)
            deletable += [file for file in decoded if file.used_ns in in_use]
        elif any(file.shelf is Shelf.COPIES and file.used_ns in in_use for file in files):
            # A job that reads copies may not have come to all of its own yet.
            deletable = [file for file in deletable if file.shelf is not Shelf.COPIES]
        return _reserved(deletable) >= excess and _delete_oldest(folder, deletable, excess)


def _reserved(files: Sequence[CacheFile]) -> int:
    return sum(file.reserved_bytes for file in files)


def _delete_oldest(folder: CacheFolder, files: Sequence[CacheFile], excess: int) -> bool:
    """Deletes the first of `files`. Returns whether that has freed `excess` bytes."""
    for file in files:
        if excess <= 0:
            break
        if folder.delete(file.name):
            excess -= file.reserved_bytes
    return excess <= 0
