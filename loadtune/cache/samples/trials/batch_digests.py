"""Makes batches of one sample from a fixed seed, to compare them with the cache on and off."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch.utils.data import default_collate

from loadtune.cache.samples.batches import is_batchwise
from loadtune.cache.samples.codec import strict_digest
from loadtune.cache.samples.dataset import CachedFetcher, CacheSetup
from loadtune.cache.samples.trials.estimate import TRIAL_STORE_BYTES
from loadtune.cache.store.memory import MemoryStore
from loadtune.pipeline.device import to_device
from loadtune.pipeline.fetch.map_style import Fetcher
from loadtune.pipeline.keys import Request
from loadtune.pipeline.source import ReadError, Source
from loadtune.records.record import Lessons
from loadtune.system.accelerator import devices
from loadtune.system.process.workers import unchanged
from loadtune.system.stopwatch import Cost


class BatchDigests:
    """Reads through the fetcher that `make_fetcher` gives, and notes a digest of each batch."""

    def __init__(self, source: Source, make_fetcher: Callable[[Source, bool], Fetcher]) -> None:
        self._source = source
        self._fetcher = make_fetcher(replace(source, collate_fn=unchanged), True)
        self.digests: list[str] = []

    def read(self, key: Any) -> tuple[Any, Cost]:
        """Returns what was read, before collating, and its cost. Raises ReadError."""
        keys = self._source.item_for(key)
        fetched = self._fetcher.fetch(Request(len(self.digests), keys, 0))
        if fetched.failure is not None:
            raise ReadError(fetched.failure)
        batch = fetched.batch
        # A Uint8Image can be moved, and so turned into floats, only once it is collated.
        if self._source.collate_fn is default_collate and not is_batchwise(self._source):
            batch = self._source.collate(batch, keys)
        self.digests.append(strict_digest(to_device(batch, devices.CPU)))
        return fetched.batch, fetched.cost


def digest_batches(
    keys: Sequence[Any], lessons: Lessons, source: Source, *, caches: bool, finishes: bool
) -> list[str] | None:
    """A digest of each key's batch, with these levers on. None if a read fails."""
    if caches or finishes:
        store = MemoryStore.create(TRIAL_STORE_BYTES, len(keys)) if caches else None
        setup = CacheSetup(lessons, store, finishes, checks_hits=False)
        reader = BatchDigests(source, partial(CachedFetcher, setup))
    else:
        reader = BatchDigests(source, Fetcher)
    try:
        for key in keys:
            reader.read(key)
    except ReadError:
        return None
    return reader.digests
