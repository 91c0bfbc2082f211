"""Finds and stores the copies of a file's blocks, and counts what they save."""

import os
import struct
from collections import defaultdict
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import NamedTuple

import xxhash

from loadtune.cache.copies.mounts import LEAST_GAIN, MountTimes
from loadtune.cache.copies.stamps import ContentStamp, stamp_at
from loadtune.cache.store.entries import Store
from loadtune.cache.store.memory import MemoryStore
from loadtune.cache.store.temp_file import BoundedStore, TempFileStore

# Rule of thumb: most samples' files are one block, and to read a little of one costs little more.
BLOCK_BYTES = 2**18
# Rule of thumb: room for the classes of a large dataset, in a few megabytes.
_MOST_LOCAL_GROUPS = 2**15
# An entry's header: the seconds that the original took to read.
_SECONDS = struct.Struct("<d")


class CopyUsage(NamedTuple):
    """What a loader's workers have read of files on slow storage."""

    hit_bytes: int = 0
    miss_bytes: int = 0
    copied_bytes: int = 0


class FileVersion(NamedTuple):
    """A file in one state. Its path counts too, since some mounts make up their inode numbers."""

    path: str
    stamp: ContentStamp

    def block_name(self, number: int) -> bytes:
        facts = (os.fsencode(self.path), *self.stamp, BLOCK_BYTES, number)
        return xxhash.xxh3_128_digest(repr(facts).encode())


class BlockCopies:
    """A loader's copies, in a `store` on `device`. It reaches workers by a fork, or by pickling."""

    def __init__(self, store: Store, device: int, least_gain: float = LEAST_GAIN) -> None:
        self._device = device
        # The folder and suffix of each file that was found to be on that device.
        self._local_groups: set[tuple[str, str]] = set()
        self._store = store
        self._mounts: dict[int, MountTimes] = defaultdict(partial(MountTimes, least_gain))
        # Its header holds the totals of all workers.
        self._shared = MemoryStore.create(0, entries=0)
        # This worker's counts since its last batch.
        self._unreported: list[CopyUsage] = []

    @classmethod
    def private(cls, folder: str, size: int) -> "BlockCopies":
        """Copies in a nameless file of at most `size` bytes, on the disk that holds `folder`."""
        return cls(BoundedStore(TempFileStore.create(folder, size), size), os.stat(folder).st_dev)

    def stamp_if_elsewhere(self, path: str) -> ContentStamp | None:
        """A file's stamp as it was last known. None if a copy would be on the same disk."""
        # A folder of labels may also hold links to images that are elsewhere.
        group = path.rpartition(os.sep)[0], path.rpartition(".")[2]
        if group in self._local_groups:
            return None
        stamp = stamp_at(path, asks_server=False)
        if stamp is None or stamp.device != self._device:
            return stamp
        if len(self._local_groups) < _MOST_LOCAL_GROUPS:
            self._local_groups.add(group)
        return None

    def times_of(self, stamp: ContentStamp) -> MountTimes:
        return self._mounts[stamp.device]

    def recall(self, file: FileVersion, number: int, *, asks_server: bool) -> bytes | None:
        """A block's copy. With `asks_server`, only if the file is still in that state."""
        started = perf_counter()
        try:
            entry = self._store.get(file.block_name(number))
            if entry is None:
                return None
            block = entry.read()
        except OSError:
            return None
        if asks_server and stamp_at(file.path, asks_server=True) != file.stamp:
            return None
        (avoided,) = _SECONDS.unpack(entry.header)
        self.times_of(file.stamp).add_hit(perf_counter() - started, avoided, len(block))
        self._unreported.append(CopyUsage(hit_bytes=len(block)))
        return block

    def count_miss(self, file: FileVersion, size: int, seconds: float) -> None:
        """Counts a read of the original."""
        times = self.times_of(file.stamp)
        times.add_miss(seconds, size)
        if times.is_slow:
            self._unreported.append(CopyUsage(miss_bytes=size))

    def remember(self, file: FileVersion, number: int, block: bytes, seconds: float) -> None:
        """Stores a block that took `seconds` to read, if that pays."""
        times = self.times_of(file.stamp)
        if not times.is_worth_storing:
            return
        started = perf_counter()
        name = file.block_name(number)
        with suppress(OSError):
            if self._store.put(name, _SECONDS.pack(seconds), [block], len(block)):
                self._unreported.append(CopyUsage(copied_bytes=len(block)))
        times.add_write(perf_counter() - started)

    def report(self) -> None:
        """In a worker: adds its counts to the loader's."""
        later = self._unreported
        if not later:
            return
        self._unreported = []
        with self._shared.locked():
            totals = self._shared.header.cast("Q")
            for at, column in enumerate(zip(*later, strict=True)):
                totals[at] += sum(column)

    def usage(self) -> CopyUsage:
        totals = self._shared.header.cast("Q")
        return CopyUsage(*totals[: len(CopyUsage._fields)])
