"""The dataset wrapper and the fetchers that read through the sample cache and lookup tables."""

import os
import threading
from dataclasses import replace
from typing import Any

from loadtune.cache.samples.batches import CachedBatches
from loadtune.cache.samples.codec import Packed
from loadtune.cache.samples.entry import contradicts, replay
from loadtune.cache.samples.misfits import Misfit, is_draw
from loadtune.cache.samples.recording import Recording
from loadtune.cache.samples.sample_store import SampleStore
from loadtune.cache.samples.transforms import lookup_table
from loadtune.cache.samples.transforms.cuts import TransformCuts
from loadtune.cache.samples.transforms.placeholders import OutputUsedError
from loadtune.cache.samples.transforms.views import AttributePath, view_of
from loadtune.cache.store.memory import MemoryStore
from loadtune.pipeline.fetch.map_style import Fetcher
from loadtune.pipeline.keys import Request
from loadtune.pipeline.source import ReadError, Source
from loadtune.records.record import Lessons
from loadtune.system.rng import may_borrow_rngs

# Each attempt that fails takes one more transform's cut or table away.
_MOST_ATTEMPTS = 8
# Rule of thumb: this many batches may lose a cut or a table by chance, before the loss stays.
_MOST_RESTORES = 3


class CacheSetup:
    """What a loader's readers need to use the sample cache, lookup tables (`finishes`), or both.

    With `checks_hits` on, some hits are compared with a real read. It is off in timed trials.
    """

    def __init__(
        self, lessons: Lessons, store: MemoryStore | None, finishes: bool, checks_hits: bool = True
    ) -> None:
        self.lessons = lessons
        self.store = store
        self.finishes = finishes
        self.checks_hits = checks_hits
        self._cuts: TransformCuts | None = None
        self._pid = os.getpid()

    def cuts_for(self, dataset: Any) -> TransformCuts:
        """This process's cuts. They outlive an epoch, since tables take milliseconds to make."""
        # In a forked worker, `worker_init_fn` may have given the dataset other generators.
        is_inherited = self._pid != os.getpid()
        if self._cuts is None or self._cuts.dataset is not dataset or is_inherited:
            self._pid = os.getpid()
            self._cuts = TransformCuts(dataset, self.lessons, self.finishes)
        return self._cuts

    def __reduce__(self) -> tuple[Any, ...]:
        return CacheSetup, (self.lessons, self.store, self.finishes, self.checks_hits)


class CachedDataset:
    """Wraps a map-style dataset, and serves its samples from the cache.

    Unless it `owns_rngs`, a draw may be another thread's, so only whole samples are cached.
    """

    def __init__(self, dataset: Any, setup: CacheSetup, *, owns_rngs: bool) -> None:
        self.cuts = setup.cuts_for(dataset)
        self._samples = SampleStore(setup.store, self.cuts)
        self._owns_rngs = owns_rngs
        self._checks_hits = setup.checks_hits
        # The view must not refer to `self`: a cycle would keep the cache after its loader has gone.
        current = threading.local()
        self._current = current

        def call_transform(
            path: AttributePath, transform: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
        ) -> Any:
            return current.recording.call_transform(path, transform, args, kwargs)

        self._view = view_of(dataset, call_transform) if owns_rngs else dataset
        # Since `begin_batch`: each count of Uint8Images that a sample has had.
        self.uint8_counts: set[int] = set()

    def begin_batch(self, *, checks_hits: bool) -> None:
        self._checks_hits = checks_hits
        self.cuts.begin_batch()
        self.uint8_counts.clear()

    def __getitem__(self, key: Any) -> Any:
        store = self._samples.open()
        name = b"" if store is None else self._samples.name_of(key)
        if store is None or not name:
            return self._read_uncached(key)
        entry = store.get(name)
        if entry is None:
            self._samples.count_miss()
            return self._read_uncached(key) if store.is_full else self._read_and_store(key, name)
        if self._checks_hits and self._samples.is_check_due():
            return self._read_and_check(key, entry)
        sample, uint8_images = replay(self.cuts, entry)
        self.uint8_counts.add(uint8_images)
        return sample

    def _read_uncached(self, key: Any) -> Any:
        if self.cuts.table_starts:
            return self._read(key, Recording(self.cuts, makes_entry=False))[0]
        self.uint8_counts.add(0)
        return self.cuts.dataset[key]

    def _read_and_store(self, key: Any, name: bytes) -> Any:
        sample, entry, recording = self._record(key)
        if entry is not None:
            self._samples.put_if_verified(name, entry, recording.code_path)
        elif self._has_drawn(recording.misfit):
            self._samples.on_draw()
        return sample

    def _read_and_check(self, key: Any, stored: Packed) -> Any:
        """Reads a sample that is cached, and stops the cache if its entry is no longer right."""
        sample, entry, recording = self._record(key)
        changed = f"Sample {key!r:.60} was not the same when it was made again"
        if entry is not None and contradicts(stored, entry):
            self._samples.stop(f"{changed}.")
        elif recording.misfit is not None and self._has_drawn(recording.misfit):
            self._samples.stop(f"{changed}: {recording.misfit.why}.")
        return sample

    def _has_drawn(self, misfit: Misfit | None) -> bool:
        return self._owns_rngs and is_draw(misfit)

    def _record(self, key: Any) -> tuple[Any, Packed | None, Recording]:
        recording = Recording(self.cuts, makes_entry=True)
        sample, entry = self._read(key, recording)
        if self.cuts.find_new_generators():
            entry = None
        return sample, entry, recording

    def _read(self, key: Any, recording: Recording) -> tuple[Any, Packed | None]:
        self._current.recording = recording
        sample, entry = recording.read(self._view, key)
        self.uint8_counts.add(recording.uint8_images)
        if recording.earlier_cuts:
            self._samples.move_cuts(recording.earlier_cuts)
        return sample, entry


class CachedFetcher(Fetcher):
    """Makes batches through a `CachedDataset`.

    Whatever goes wrong, the batch is made again from its seed, at last by the user's own code.
    """

    def __init__(self, setup: CacheSetup, source: Source, alone: bool) -> None:
        super().__init__(source, alone)
        self._setup = setup
        self._alone = alone
        # It is made in the process that reads, with the first batch.
        self._cached_source: Source | None = None
        self._restores = 0

    def source_for_threads(self) -> Source:
        dataset = CachedDataset(self.source.dataset, self._setup, owns_rngs=False)
        return replace(self.source, dataset=dataset)

    def _batch(self, request: Request) -> Any:
        if self._cached_source is None:
            owns_rngs = self._alone or may_borrow_rngs()
            dataset = CachedDataset(self.source.dataset, self._setup, owns_rngs=owns_rngs)
            self._cached_source = replace(self.source, dataset=dataset)
        cuts: TransformCuts = self._cached_source.dataset.cuts
        uncuttable = set(cuts.uncuttable)
        table_starts = dict(cuts.table_starts)
        try:
            return self._attempt_batch(self._cached_source, request)
        finally:
            has_lost = uncuttable != cuts.uncuttable or table_starts != cuts.table_starts
            # One odd sample, or one failed read, says little of the rest.
            if has_lost and self._restores < _MOST_RESTORES:
                cuts.uncuttable = uncuttable
                cuts.table_starts = table_starts
                self._restores += 1

    def _attempt_batch(self, source: Source, request: Request) -> Any:
        dataset: CachedDataset = source.dataset
        for attempt in range(_MOST_ATTEMPTS):
            request.seed_rngs()
            dataset.begin_batch(checks_hits=self._setup.checks_hits and attempt == 0)
            try:
                samples = source.read(request.keys)
                # Bytes and floats cannot be collated together.
                if len(dataset.uint8_counts) > 1:
                    samples = lookup_table.apply_tables(samples)
                return source.collate(samples, request.keys)
            except OutputUsedError:
                continue
            except ReadError:
                break
        return super()._batch(request)


class BatchwiseFetcher(Fetcher):
    """Makes batches through `CachedBatches`, for a dataset that has `__getitems__`."""

    def __init__(self, setup: CacheSetup, source: Source, alone: bool) -> None:
        super().__init__(source, alone)
        self._setup = setup
        self._alone = alone
        self._batches: CachedBatches | None = None

    def _batch(self, request: Request) -> Any:
        # Off the main thread, a draw may be the loop's.
        if not (self._alone or may_borrow_rngs()):
            return super()._batch(request)
        if self._batches is None:
            cuts = self._setup.cuts_for(self.source.dataset)
            self._batches = CachedBatches(cuts, self._setup.store, self._setup.checks_hits)
        request.seed_rngs()
        samples = replace(self.source, dataset=self._batches).read(request.keys)
        return self.source.collate(samples, request.keys)
