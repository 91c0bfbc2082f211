"""Remembers what decoders return in a loader's workers, by the content that they were given."""

import sys
import weakref
from dataclasses import replace
from typing import NamedTuple

from loadtune.cache.decode import decoders
from loadtune.cache.decode.lookup import memo
from loadtune.cache.decode.lookup.admission import (
    Admission,
    AdmissionPolicy,
    CacheState,
    StopReason,
)
from loadtune.cache.decode.lookup.counts import Counts
from loadtune.cache.decode.lookup.shared_counts import SharedCounts
from loadtune.cache.decode.lookup.tiers import Tiers
from loadtune.cache.disk.store import DiskCache
from loadtune.cache.store.entries import Lookups
from loadtune.cache.store.temp_file import BoundedStore, TempFileStore
from loadtune.system import limits, local_disks
from loadtune.system.launchers import in_process_group, ranks_on_node

# Rules of thumb: they leave room for the job's other files, in memory and on the disk.
_MEMORY_SHARE = 4
_DISK_SHARE = 10

# The one store of this process's caches, for as long as any of them lives.
_common: "weakref.WeakSet[TempFileStore]" = weakref.WeakSet()
# Rule of thumb: a hit costs a tenth of the decoding.
SAVED_BY_A_HIT = 0.9


class DecodeUsage(NamedTuple):
    """A loader's totals over all of its workers, up to the last batch that each has made."""

    hits: int
    misses: int
    # Those of the hits that the disk cache served.
    disk_hits: int
    admitted_bytes: int
    # The mean size of a result that has missed.
    result_bytes: float
    # The decoding that misses took. For calls that were not looked up, it is taken from the rest.
    miss_seconds: float
    # The decoding that hits avoided, and what they took instead.
    avoided_seconds: float
    hit_seconds: float
    # Why the decoder that takes the most time stores no more.
    stopped: StopReason | None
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
    """A loader's decode cache: its stores, the rules for filling them, and the loader's counts.

    It reaches workers by a fork, or by being pickled.
    """

    def __init__(
        self, store: TempFileStore, policy: AdmissionPolicy, disk: DiskCache | None = None
    ) -> None:
        self.store = store
        self._counts = SharedCounts(len(decoders.NAMES))
        temporary = BoundedStore(store, policy.size)
        self._tiers = Tiers(temporary, self._counts, disk.decoded if disk else None)
        self._disk = disk
        self.policy = replace(policy, size=policy.size + (disk.limit if disk else 0))

    @classmethod
    def open(
        cls, size: int, samples: int | None, batch_size: int, disk: DiskCache | None = None
    ) -> "DecodeCache | None":
        """A cache on the store that all loaders of this process, and all ranks of this node, share.

        It admits while the store holds less than `size` bytes. `samples` is the dataset's length.
        With a `disk`, that is filled first.
        """
        try:
            store = _common_store(size, disk.cache_dir if disk else None)
            return cls(store, AdmissionPolicy(size, samples, batch_size), disk)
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
            for number, name in enumerate(decoders.NAMES):
                admission = self._judge(self._counts.counts_of(number))
                tiers = self._tiers._replace(shared_object=decoders.SHARED_OBJECTS[name])
                memo.active[name] = memo.DecoderMemo(tiers, self.policy, admission)
        decoders.patch_imported(sys.modules)

    def batch_made(self, seconds: float = 0.0) -> None:
        """In a worker: reports its counts, and decides anew what to admit and to look up."""
        if not self._is_installed():
            return
        memos = [memo.active[name] for name in decoders.NAMES]
        called = {
            number: each.take_counts() for number, each in enumerate(memos) if each.has_counts
        }
        with self.store.locked():
            self._counts.add_batch(called, seconds)
        for number in called:
            memos[number].admission = self._judge(self._counts.counts_of(number))
        if self._disk is not None and self.policy.passes_in(self._counts.batches) >= 1:
            self._disk.first_pass_ended()

    def close_admission(self) -> None:
        """Has this loader's workers store only in the disk cache from now on. Hits go on."""
        self._counts.close_admission()

    def lookups(self) -> Lookups:
        by_decoder = self._counts_by_decoder()
        return Lookups(
            hits=int(sum(counts.hits for counts in by_decoder)),
            misses=int(sum(counts.misses + counts.skips for counts in by_decoder)),
        )

    def usage(self) -> DecodeUsage:
        by_decoder = self._counts_by_decoder()
        hits, misses = self.lookups()
        busiest = max(by_decoder, key=lambda counts: counts.miss_seconds + counts.avoided_seconds)
        timed_misses = sum(counts.misses for counts in by_decoder)
        return DecodeUsage(
            hits=hits,
            disk_hits=int(sum(counts.disk_hits for counts in by_decoder)),
            misses=misses,
            admitted_bytes=int(sum(counts.writes.bytes for counts in by_decoder)),
            result_bytes=sum(counts.miss_bytes for counts in by_decoder) / max(1, timed_misses),
            miss_seconds=sum(counts.decoding_seconds for counts in by_decoder),
            avoided_seconds=sum(counts.avoided_seconds for counts in by_decoder),
            hit_seconds=sum(counts.hit_seconds for counts in by_decoder),
            stopped=self._judge(busiest).stopped,
            batches=self._counts.batches,
            batch_seconds=self._counts.seconds / max(1, self._counts.batches),
        )

    def _counts_by_decoder(self) -> list[Counts]:
        return [self._counts.counts_of(number) for number in range(len(decoders.NAMES))]

    def _is_installed(self) -> bool:
        return any(each.store.counts is self._counts for each in memo.active.values())

    def _judge(self, counts: Counts) -> Admission:
        tiers = self._tiers
        on_disk = self._disk.limit if self._disk and tiers.takes_to_disk else 0
        state = CacheState(
            batches=self._counts.batches,
            free_bytes=tiers.temporary.room + on_disk,
            is_empty=not self.store.used and tiers.disk is None,
            is_closed=tiers.is_closed,
            is_for_later_jobs=self._counts.is_closed,
            seconds=self._counts.seconds,
        )
        return self.policy.judge(counts, state)


def _new_store(size: int, cache_dir: str | None = None) -> TempFileStore:
    folder = local_disks.local_folder() or cache_dir
    if folder is None or not (size > 0 or cache_dir):
        raise OSError("there is no room on a local disk")
    return TempFileStore.create(folder, size)


def _common_store(size: int, cache_dir: str | None) -> TempFileStore:
    if (existing := next(iter(_common), None)) is not None:
        return existing
    store = _new_store(size, cache_dir)
    if in_process_group():
        store = store.shared_among_ranks("decoded")
    _common.add(store)
    return store
