"""The dataset and the fetcher that read through the cache, and leave images unfinished."""

import os
import threading
from dataclasses import replace
from typing import Any

from loadtune.cache.samples.batches import CachedBatches, is_batchwise
from loadtune.cache.samples.codec import Packed, exact_digest
from loadtune.cache.samples.entries import DRAWS_BY_COUNT, Entries
from loadtune.cache.samples.recording import DRAWS, Recording, contents, replay
from loadtune.cache.store.memory import Store
from loadtune.cache.transforms import lookup_table
from loadtune.cache.transforms.cuts import TransformCuts
from loadtune.cache.transforms.trace import OutputUsed
from loadtune.cache.transforms.views import Path, view_of
from loadtune.pipeline.fetch.map_style import Fetcher
from loadtune.pipeline.keys import Request
from loadtune.pipeline.source import ReadError, Source
from loadtune.pipeline.stage import FetchedBatch
from loadtune.records.record import Lessons
from loadtune.system.rng import may_borrow_rngs

# Each attempt that fails makes one more transform opaque.
_MOST_ATTEMPTS = 8
# Rule of thumb: this many batches may fail by chance, before a transform stays opaque.
_FORGIVEN = 3


class CacheSetup:
    """How a loader's readers make samples. With `remakes` off, as in a trial, hits are trusted."""

    def __init__(
        self, lessons: Lessons, store: Store | None, finishes: bool, remakes: bool = True
    ) -> None:
        self.lessons = lessons
        self.store = store
        self.finishes = finishes
        self.remakes = remakes
        self._wiring: TransformCuts | None = None
        self._process = os.getpid()

    def wiring(self, dataset: Any) -> TransformCuts:
        """It outlives an epoch's reader, since tables take milliseconds to make."""
        # In a forked worker, `worker_init_fn` may have given the dataset other generators.
        is_inherited = self._process != os.getpid()
        if self._wiring is None or self._wiring.dataset is not dataset or is_inherited:
            self._process = os.getpid()
            self._wiring = TransformCuts(dataset, self.lessons, self.finishes)
        return self._wiring

    def for_threads(self, source: Source) -> Source:
        if is_batchwise(source):
            return source
        return replace(source, dataset=CachedDataset(source.dataset, self, is_alone=False))

    def __reduce__(self) -> tuple[Any, ...]:
        return CacheSetup, (self.lessons, self.store, self.finishes, self.remakes)


class CachedDataset:
    """Unless it `is_alone` with the random generators, it keeps only whole samples."""

    def __init__(self, dataset: Any, setup: CacheSetup, is_alone: bool) -> None:
        self.wiring = setup.wiring(dataset)
        self._entries = Entries(setup.store, self.wiring)
        self._is_alone = is_alone
        self.remakes = setup.remakes
        # Not through `self`: a cycle would keep the cache's memory after its loader has gone.
        self._now = now = threading.local()

        def on_call(path: Path, transform: Any, args: Any, kwargs: Any) -> Any:
            return now.recording.call(path, transform, args, kwargs)

        self._view = view_of(dataset, on_call) if is_alone else dataset
        # For each sample since this was last cleared, how many of its images are unfinished.
        self.unfinished: set[int] = set()
        self.why_not: str | None = None
        self.misses = 0

    def __getitem__(self, key: Any) -> Any:
        store = self._entries.open_store()
        name = store and self._entries.name_of(key)
        entry = store.get(name) if store and name else None
        self.misses += entry is None
        if store is None or not name:
            return self._read(key, keeps=False)[0]
        if entry is not None and not (self.remakes and self._entries.is_due()):
            sample, unfinished = replay(self.wiring, entry)
            self.unfinished.add(unfinished)
            return sample
        if entry is None and store.is_full:
            return self._read(key, keeps=False)[0]
        sample, fresh = self._read(key, keeps=True)
        if entry is None and fresh is not None:
            self._entries.keep_if_proved(name, fresh, self._now.recording.route)
        elif entry is not None and self._differs(entry, fresh):
            why = f": {self.why_not}" if fresh is None else ""
            stop = f"Sample {key!r:.60} was not the same when it was made again{why}."
            self._entries.post(stop=stop)
        elif self.why_not == DRAWS and self.wiring.keeps_state and self._is_alone:
            # That may be by a count of reads, which hits would not keep.
            self._entries.post(stop=DRAWS_BY_COUNT)
        return sample

    def _differs(self, entry: Packed, fresh: Packed | None) -> bool:
        if fresh is None:
            # Beside threads, the draw may have been another's.
            return self._is_alone and self.why_not == DRAWS
        if list(map(bytes, entry)) == list(map(bytes, fresh)):
            return False
        old = contents(entry)
        new = contents(fresh)
        # A reader that has given up a table keeps other things, and no less rightly.
        same_work = [op[:1] for op in old[0]] == [op[:1] for op in new[0]]
        return same_work and exact_digest(old[1:]) != exact_digest(new[1:])

    def _read(self, key: Any, keeps: bool) -> tuple[Any, Packed | None]:
        if not (keeps or self.wiring.tails):
            self.unfinished.add(0)
            return self.wiring.dataset[key], None
        recording = self._now.recording = Recording(self.wiring, keeps)
        sample, entry = recording.read(self._view, key)
        self.why_not = recording.why_not
        self.unfinished.add(recording.unfinished)
        if recording.drew:
            # Entries are named by the notice's version, so all that were cut too late are lost.
            self._entries.post(cuts=recording.drew)
        return sample, None if keeps and self.wiring.found_generators() else entry


class CachedFetcher(Fetcher):
    """Whatever goes wrong, the batch is made again from its seed, at last by the user's code."""

    def __init__(self, setup: CacheSetup, source: Source, alone: bool) -> None:
        super().__init__(source, alone)
        self._setup = setup
        self._alone = alone
        self._rewired: Source | None = None
        self._forgiven = 0

    def source_for_threads(self) -> Source:
        return self._setup.for_threads(self.source)

    def fetch(self, request: Request) -> FetchedBatch:
        self._is_warm = False
        fetched = super().fetch(request)
        return replace(fetched, is_warm=self._is_warm)

    def _batch(self, request: Request) -> Any:
        if self._rewired is None:
            is_alone = self._alone or may_borrow_rngs()
            dataset = CachedDataset(self.source.dataset, self._setup, is_alone)
            self._rewired = replace(self.source, dataset=dataset)
        wiring = self._rewired.dataset.wiring
        opaque = set(wiring.opaque)
        tails = dict(wiring.tails)
        try:
            return self._attempts(self._rewired, request)
        finally:
            # One odd sample, or one failed read, says little of the rest.
            if (opaque, tails) != (wiring.opaque, wiring.tails) and self._forgiven < _FORGIVEN:
                wiring.opaque = opaque
                wiring.tails = tails
                self._forgiven = self._forgiven + 1

    def _attempts(self, source: Source, request: Request) -> Any:
        for attempt in range(_MOST_ATTEMPTS):
            request.seed_rngs()
            source.dataset.remakes = self._setup.remakes and not attempt
            source.dataset.wiring.batch_begins()
            source.dataset.unfinished.clear()
            source.dataset.misses = 0
            try:
                samples = source.read(request.keys)
                self._is_warm = not source.dataset.misses
                is_mixed = len(source.dataset.unfinished) > 1
                return source.collate(
                    lookup_table.finished(samples) if is_mixed else samples, request.keys
                )
            except OutputUsed:
                continue
            except ReadError:
                break
        return super()._batch(request)


class BatchwiseFetcher(Fetcher):
    """Reads through the cache from a dataset that has `__getitems__`."""

    def __init__(self, setup: CacheSetup, source: Source, alone: bool) -> None:
        super().__init__(source, alone)
        self._setup = setup
        self._alone = alone
        self._batches: CachedBatches | None = None

    def fetch(self, request: Request) -> FetchedBatch:
        fetched = super().fetch(request)
        return replace(fetched, is_warm=self._batches is not None and self._batches.is_warm)

    def _batch(self, request: Request) -> Any:
        # Off the main thread, a draw may be the loop's.
        if not (self._alone or may_borrow_rngs()):
            return super()._batch(request)
        if self._batches is None:
            wiring = self._setup.wiring(self.source.dataset)
            self._batches = CachedBatches(wiring, self._setup.store, self._setup.remakes)
        request.seed_rngs()
        samples = replace(self.source, dataset=self._batches).read(request.keys)
        return self.source.collate(samples, request.keys)
