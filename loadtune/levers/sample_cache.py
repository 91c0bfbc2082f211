"""`sample_cache`: what is the same every epoch is made once, and kept where all readers see it."""

import math
from functools import partial

from loadtune.cache.samples.sample_store import CHECK_EVERY
from loadtune.cache.samples.status import SharedStatus
from loadtune.cache.store import budget
from loadtune.cache.store.entries import Lookups
from loadtune.cache.store.memory import MemoryStore
from loadtune.levers.finish_on_device import finishes_images
from loadtune.levers.in_samples import (
    SampleLever,
    collating_seconds,
    for_a_batch,
    with_cached_fetcher,
)
from loadtune.levers.lever import BatchCosts, Config, CostModel, Plan, Savings, Space
from loadtune.levers.workers import memory_needed
from loadtune.pipeline.events import CacheStopped
from loadtune.pipeline.hooks import Action, ReaderHook
from loadtune.pipeline.keys import RequestQueue
from loadtune.pipeline.resources import LoaderResources
from loadtune.pipeline.source import length_of
from loadtune.pipeline.stage import FetchedBatch
from loadtune.records import units
from loadtune.records.findings import finding
from loadtune.records.log import log
from loadtune.records.record import Work
from loadtune.search.explain.uncached import located
from loadtune.state.graph.cells import ANY_KEY, shortest_path
from loadtune.state.graph.walk import Graph
from loadtune.state.watch import StateWatch

# An entry's name, its lengths and its share of the index.
_ENTRY_BYTES = 128
# Rules of thumb: a few samples give only a rough mean, and pages that are not written cost nothing.
_ROOM_IF_ALIKE = 1.05
_ROOM_IF_VARIED = 2.0
_SPARE_BYTES = 8 * units.MEGABYTE
# Where the dataset has no length, the index is sized for this many.
_ASSUMED_ENTRIES = 2**20
# Rule of thumb: over this many, the dearer first epoch of whole samples is repaid.
_MANY_EPOCHS = 5


class SampleCache(SampleLever):
    """Keeps samples in memory. It fills during the first epoch, and when full keeps what it has."""

    field = "sample_cache"
    distance = 2.0
    hint = "cache-would-help"
    needs_epochs = True

    def why_not_with(self, config: Config, savings: Savings) -> str | None:
        if savings.hit is None:
            return savings.why_not_kept and located(savings.why_not_kept, savings.place)
        if config.threads and (savings.is_batchwise or not savings.is_whole):
            return "threads share the random generators, so random transforms cannot be detected"
        return None

    def values(self, base: Config, space: Space) -> list[int]:
        work = space.work
        savings = space.facts.savings
        if savings is None or work.epoch_count < 2 or not self.builds_on(base, space):
            return []
        if base.num_workers and not base.persistent_workers:
            return []
        spare = _ROOM_IF_VARIED if savings.kept_varies else _ROOM_IF_ALIKE
        wanted = units.whole_megabytes(spare * bytes_for_all(work, savings) + _SPARE_BYTES)
        own = max(space.facts.worker_bytes, space.facts.dataset_bytes)
        reserved = memory_needed(base, space.machine.start_method, work.batch_bytes or 0, own)
        free = space.machine.memory_free_bytes or 0
        spare_room = (
            max(0, free - reserved) // 2 - space.room.claimed_bytes
        ) * space.room.cache_sharers
        size = min(wanted, spare_room // units.MEGABYTE * units.MEGABYTE)
        if work.max_cache is not None:
            size = min(size, work.max_cache)
        return [size] if size > 2 * savings.kept_bytes else []

    def install(self, plan: Plan) -> Plan:
        cache = plan.resources.get_or_make(self.field, partial(_Cache, plan))
        if cache.store is None:
            return plan
        plan = with_cached_fetcher(plan, cache.store, finishes_images(plan))
        if plan.resources.is_trial:
            return plan
        return plan.with_reader_hooks(_CacheInvalidator(cache, plan.config))

    def cached_bytes(self, resources: LoaderResources) -> int:
        store = store_in(resources)
        return store.used if store is not None and store.entries else 0

    def lookups(self, resources: LoaderResources) -> Lookups:
        store = store_in(resources)
        return Lookups() if store is None else SharedStatus(store).lookups()

    def predict(self, parts: BatchCosts, config: Config, model: CostModel) -> BatchCosts:
        savings = model.savings
        work = model.work
        hits = share_of_hits(config, model)
        collating = collating_seconds(model)
        size = work.batch_size or 1
        hit = for_a_batch(savings.hit or 0.0, savings, model) + collating
        storing = for_a_batch(savings.miss - savings.plain, savings, model)
        # Where the dataset reads whole batches, a whole batch is made again.
        remade = size if savings.is_batchwise else 1
        later = hits * (work.total_batches - work.batches) * size / remade
        remakes = math.log2(min(later, CHECK_EVERY) + 1) + later / CHECK_EVERY
        remakes += 0 if parts.persists else work.epoch_count - 1
        remakes *= remade
        return parts._replace(
            cpu=parts.cpu + storing * hits,
            hits=hits,
            hit_cpu=max(hit - parts.saved, collating * parts.sent),
            hit_wait=savings.hit_wait * size,
            setup=parts.setup + remakes * (parts.cpu + parts.wait) / size / max(1, parts.readers),
        )


def keeps_all_work(space: Space) -> bool:
    """Whether a sample cache is allowed, and would leave a long job's readers nothing to make."""
    savings = space.facts.savings
    cache = SampleCache()
    if savings is None or not savings.is_whole or cache.field not in space.offered:
        return False
    if space.work.epoch_count < _MANY_EPOCHS or space.stateful_finding():
        return False
    return max(cache.values(Config(), space), default=0) >= bytes_for_all(space.work, savings)


def bytes_for_all(work: Work, savings: Savings) -> int:
    return _samples(work) * (savings.kept_bytes + _ENTRY_BYTES)


def share_of_hits(config: Config, model: CostModel) -> float:
    """The cache's share of later epochs. An epoch that draws only some samples fills it slowly."""
    work = model.work
    later = max(1, model.work.epoch_count - 1)
    drawn = min(1.0, work.batches * (work.batch_size or 1) * model.cache_sharers / _samples(work))
    seen = 1 - (1 - drawn) * (1 - (1 - drawn) ** later) / (drawn * later)
    kept = min(seen, config.sample_cache / bytes_for_all(work, model.savings))
    # One miss has the whole batch read.
    return kept ** (work.batch_size or 1) if model.savings.is_batchwise else kept


def _samples(work: Work) -> int:
    return work.samples or work.batches * (work.batch_size or 1)


def store_in(resources: LoaderResources) -> MemoryStore | None:
    cache = resources.get(SampleCache.field)
    return None if cache is None else cache.store


class _Cache:
    """A loader's store, and a watch on the dataset that the user has promised not to change."""

    def __init__(self, plan: Plan) -> None:
        source = plan.source
        resources = plan.resources
        config = plan.config
        savings = resources.savings or Savings()
        entries = length_of(source.dataset)
        size = config.sample_cache
        entries = entries or _ASSUMED_ENTRIES
        self._dataset = source.dataset
        self._events = resources.events
        self._watch: StateWatch | None = None
        self._scratch = set[str]()
        self._version = 0
        self.store: MemoryStore | None
        if resources.is_trial:
            self.store = MemoryStore.create(size, entries)
            return
        size = size if resources.max_cache is None else min(size, resources.max_cache)
        reserved = memory_needed(
            config, source.method, savings.sample_bytes * (source.batch_size or 1)
        )
        is_shared = resources.is_sharded and savings.fingerprint
        name = f"{type(source.dataset).__name__} {entries} {savings.fingerprint}"
        self.store = budget.claim(size, entries, reserved, name if is_shared else None)
        if self.store is None:
            self._report_stop("There is no room for the sample cache.", "no-room")
        else:
            log.debug("The sample cache holds at most %s", units.size(self.store.size))

    def check_dataset(self, *, paced: bool) -> None:
        """Stops the cache if the loop has changed the dataset. The first call starts the watch."""
        if self.store is None:
            return
        if self._watch is None:
            graph = Graph({"dataset": self._dataset}, skipped=self._scratch)
            self._watch = StateWatch(graph, has_modes=False)
        elif changes := self._watch.changes(paced=paced):
            path = shortest_path(changes)
            SharedStatus(self.store).post(stop=f"The loop has changed {path}, which reading uses.")
        self.read_notice()

    def note_own_writes(self) -> None:
        """Takes what has changed since the last check for reading's doing, such as a new handle."""
        changes = [] if self._watch is None else self._watch.changes(paced=True)
        self._scratch.update(cell.path.removesuffix(ANY_KEY) for cell in changes)

    def read_notice(self) -> None:
        """Stops the cache if a reader, here or in another process, has said that it must."""
        board = None if self.store is None else SharedStatus(self.store)
        if board is not None and board.version != self._version:
            self._version, notice = board.read()
            if notice.stop is not None:
                self.store = None
                self._watch = None
                self._report_stop(notice.stop, notice.cause)

    def _report_stop(self, message: str, cause: str | None) -> None:
        self._events.append(CacheStopped(finding("cache-stopped", message, cause=cause)))


class _CacheInvalidator(ReaderHook):
    """Has the cache look for changes to the dataset before each epoch and batch."""

    def __init__(self, cache: _Cache, config: Config) -> None:
        self._cache = cache
        self._config = config

    def before_requests(self) -> None:
        self._cache.check_dataset(paced=False)

    def before_batch(self) -> None:
        # Threads read between two batches too, so their writes cannot be told from the loop's.
        if not self._config.threads:
            self._cache.check_dataset(paced=True)

    def on_batch(self, fetched: FetchedBatch, requests: RequestQueue) -> Action:
        self._after_reading()
        return Action.CONTINUE

    def on_error(self) -> None:
        self._after_reading()

    def _after_reading(self) -> None:
        if not self._config.num_workers:
            self._cache.note_own_writes()
        self._cache.read_notice()
