"""Remembers what decoders return in a loader's workers, by the content that they were given."""

import sys
import weakref
from typing import NamedTuple

from loadtune.cache import decoders, memo
from loadtune.cache.admission import AdmissionPolicy, Counts, Progress, Verdict
from loadtune.cache.counters import SharedCounters
from loadtune.cache.store import local_disks
from loadtune.cache.store.disk import DiskStore
from loadtune.system import limits
from loadtune.system.launchers import in_process_group, ranks_on_node

# Rules of thumb: they leave room for the job's other files, in memory and on the disk.
_MEMORY_SHARE = 4
_DISK_SHARE = 10

# The one store of this process's caches, for as long as any of them lives.
_common: "weakref.WeakSet[DiskStore]" = weakref.WeakSet()


class Usage(NamedTuple):
    """A loader's totals over all of its workers, up to the last batch that each has made."""

    hits: int
    misses: int
    admitted_bytes: int
    # The decoding that misses took. For calls that were not looked up, it is taken from the rest.
    miss_seconds: float
    # The decoding that hits avoided, and what they took instead.
    avoided_seconds: float
    hit_seconds: float
    # Why admission has stopped, in words that can follow "because".
    stopped: str | None
    # The batches that have been made, and the mean time of one.
    batches: int
    batch_seconds: float


def default_size() -> int:
    """The most bytes that a cache takes by default. It is 0 where there is no local disk."""
    folder = local_disks.local_folder()
    if folder is None:
        return 0
    size = min(limits.memory_free() // _MEMORY_SHARE, local_disks.free_bytes(folder) // _DISK_SHARE)
    # Ranks that are not in a process group cannot find each other's store.
    return size if in_process_group() else size // ranks_on_node()


class DecodeCache:
    """One loader's use of the store. It reaches workers by a fork, or by being pickled."""

    def __init__(self, store: DiskStore, policy: AdmissionPolicy) -> None:
        self.policy = policy
        self.store = store
        self._tally = SharedCounters(len(decoders.NAMES))

    @classmethod
    def open(cls, size: int, samples: int | None, batch_size: int) -> "DecodeCache | None":
        """A cache on the store that all loaders of this process, and all ranks of this node, share.

        It admits while the store holds less than `size` bytes. `samples` is the dataset's length.
        """
        try:
            store = next(iter(_common), None) or _new_common_store(size)
            return cls(store, AdmissionPolicy(size, samples, batch_size))
        except OSError:
            return None

    @classmethod
    def private(cls, size: int) -> "DecodeCache | None":
        """A cache with a store of its own, which starts empty."""
        try:
            return cls(_new_store(size), AdmissionPolicy(size, samples=None, batch_size=1))
        except OSError:
            return None

    @property
    def used(self) -> int:
        """The bytes in the store, whichever loader has put them there."""
        return self.store.used

    def install(self) -> None:
        """In a worker: patches the decoders of the libraries that have been imported so far."""
        if not self._is_installed():
            for name in decoders.NAMES:
                memo.active[name] = memo.Memo(self.store, self._tally, self.policy)
            for number, name in enumerate(decoders.NAMES):
                memo.active[name].verdict = self._judge(self._tally.counts_of(number))
        decoders.patch_imported(sys.modules)

    def batch_made(self, seconds: float = 0.0) -> None:
        """In a worker: reports its counts, and decides anew what to admit and to look up."""
        if not self._is_installed():
            return
        memos = [memo.active[name] for name in decoders.NAMES]
        taken = enumerate(each.take_counts() for each in memos)
        news = {number: counts for number, counts in taken if counts.lookups or counts.skips}
        with self.store.locked():
            self._tally.add_batch(news, seconds)
        for number in news:
            memos[number].verdict = self._judge(self._tally.counts_of(number))

    def close_admission(self) -> None:
        """Has this loader's workers store nothing more, from now on. They still get hits."""
        self._tally.close_admission()

    def usage(self) -> Usage:
        each = [self._tally.counts_of(number) for number in range(len(decoders.NAMES))]
        busiest = max(each, key=lambda counts: counts.miss_seconds + counts.avoided_seconds)
        return Usage(
            hits=int(sum(counts.hits for counts in each)),
            misses=int(sum(counts.misses + counts.skips for counts in each)),
            admitted_bytes=int(sum(counts.admitted_bytes for counts in each)),
            miss_seconds=sum(counts.decoding_seconds for counts in each),
            avoided_seconds=sum(counts.avoided_seconds for counts in each),
            hit_seconds=sum(counts.hit_seconds for counts in each),
            stopped=self._judge(busiest).stopped,
            batches=self._tally.batches,
            batch_seconds=self._tally.seconds / max(1, self._tally.batches),
        )

    def _is_installed(self) -> bool:
        return any(each.tally is self._tally for each in memo.active.values())

    def _judge(self, counts: Counts) -> Verdict:
        progress = Progress(
            batches=self._tally.batches,
            free_bytes=self.store.room_within(self.policy.size),
            is_empty=not self.store.used,
            is_closed=self._tally.is_closed,
        )
        return self.policy.judge(counts, progress)


def _new_store(size: int) -> DiskStore:
    folder = local_disks.local_folder()
    if folder is None or size <= 0:
        raise OSError("there is no room on a local disk")
    return DiskStore.create(folder, size)


def _new_common_store(size: int) -> DiskStore:
    store = _new_store(size)
    if in_process_group():
        store = store.shared_among_ranks("decoded")
    _common.add(store)
    return store
