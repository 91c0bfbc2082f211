"""`decode_cache`: in workers, decoding bytes that were seen before gives the remembered result.

A `cache_dir` turns it on too. The results then outlive the job, as do copies of slow files.
"""

import math
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial

from loadtune.cache import disk_findings
from loadtune.cache.copies import opening
from loadtune.cache.copies.blocks import BlockCopies, CopyUsage
from loadtune.cache.decode.decoding import DecodeCache, default_size
from loadtune.cache.decode.lookup.admission import StopReason
from loadtune.cache.disk import choosing
from loadtune.cache.disk.store import DiskCache
from loadtune.levers.in_workers import LibraryPatches, WorkerLever
from loadtune.levers.lever import BatchCosts, Config, CostModel, Job, Plan, Savings, Space
from loadtune.pipeline.hooks import Fetch
from loadtune.pipeline.keys import Request
from loadtune.pipeline.resources import LoaderResources
from loadtune.pipeline.source import Source, length_of
from loadtune.pipeline.stage import FetchedBatch
from loadtune.records import units
from loadtune.records.findings import Finding, finding
from loadtune.records.record import CachedShares, WorkerGains
from loadtune.system.clock import perf_counter

_MIB = 2**20
# A size that stays the same from run to run, as the free memory does not, lets a result be reused.
_SIGNIFICANT_BITS = 3
# Rule of thumb: a hit costs a tenth of the decoding.
_MOST_DECODING = 0.9
# Their names among a loader's resources.
_DISK = "disk cache"
_COPIES = "copies"


class DecodeCaching(WorkerLever):
    """Remembers what decoders return. Its key is the content, so any dataset may use it."""

    field = "decode_cache"
    needs_epochs = True

    def why_not(self, job: Job) -> str | None:
        return None if sys.platform == "linux" else "it needs Linux"

    def applies(self, config: Config, space: Space, gains: WorkerGains) -> bool:
        has_work = gains.decoded_bytes > 0 or bool(gains.file_bytes and space.work.cache_dir)
        return has_work and not self.is_replaced_in(config)

    def start_value(self, space: Space) -> int:
        work = space.work
        if work.has_one_epoch:
            return 0
        size = _rounded_down(space.room.decode_bytes)
        size = size if work.max_cache is None else min(size, work.max_cache)
        return size if size >= _MIB else 0

    def is_on(self, plan: Plan) -> bool:
        resources = plan.resources
        has_disk = resources.disk is not None and not resources.is_trial
        return super().is_on(plan) or (has_disk and plan.config.num_workers > 0)

    def install(self, plan: Plan) -> Plan:
        resources = plan.resources
        disk = None
        if resources.disk is not None and not resources.is_trial:
            disk = resources.get_or_make(_DISK, partial(DiskCache, *resources.disk))
            disk.before_workers()
        copies = resources.get_or_make(_COPIES, partial(_open_copies, resources, disk))
        if copies is not None:
            plan = plan.with_fetch_hooks(_CopiedReads(copies))
        cache = resources.get_or_make(self.field, partial(_open_cache, plan, disk))
        return plan if cache is None else plan.with_fetch_hooks(_Decoders(cache))

    def was_used(self, resources: LoaderResources, space: Space) -> bool:
        cache = cache_in(resources)
        has_hits = (cache is not None and cache.usage().hits) or _copy_usage(resources).hit_bytes
        return bool(has_hits or self.cached_bytes(resources))

    def cached_bytes(self, resources: LoaderResources) -> int:
        cache = cache_in(resources)
        decoded = 0 if cache is None else cache.usage().admitted_bytes
        return decoded + int(_copy_usage(resources).copied_bytes)

    def stop_filling(self, resources: LoaderResources) -> None:
        if cache := cache_in(resources):
            cache.close_admission()

    def is_replaced_in(self, config: Config) -> bool:
        # The sample cache already keeps whatever was decoded.
        return config.sample_cache > 0

    def usage(self, resources: LoaderResources) -> Finding | None:
        cache = cache_in(resources)
        if cache is None:
            return None
        usage = cache.usage()
        if disk := resources.get(_DISK):
            return disk_findings.usage_finding(disk, usage, _copy_usage(resources))
        calls = usage.hits + usage.misses
        if not calls:
            return None
        message = (
            f"{usage.hits:,} of {units.count(calls, 'decoder call')} came from the decode cache, "
            f"which holds {units.size(cache.used)}."
        )
        if usage.stopped not in (None, StopReason.CLOSED):
            message += f" It takes no more, because {usage.stopped}."
        return finding("decode-cache", message, hits=usage.hits, calls=calls, bytes=cache.used)

    def gains_left(self, resources: LoaderResources) -> WorkerGains | None:
        cache = cache_in(resources)
        if cache is None:
            return None
        usage = cache.usage()
        if usage.stopped not in (StopReason.FULL, StopReason.TOO_LARGE):
            return WorkerGains()
        calls = (usage.hits + usage.misses) / usage.batches / cache.policy.batch_size
        return WorkerGains(
            plain=usage.batch_seconds,
            hit_saves=_MOST_DECODING * min(usage.miss_seconds / usage.batches, usage.batch_seconds),
            decoded_bytes=round(calls * usage.result_bytes),
        )

    def discount(self, savings: Savings, resources: LoaderResources, model: CostModel) -> Savings:
        cache = cache_in(resources)
        if cache is None:
            return savings
        usage = cache.usage()
        if usage.stopped or not usage.batches:
            return savings
        if usage.admitted_bytes * model.work.batches / usage.batches > cache.policy.size:
            return savings
        decoding = (usage.miss_seconds + usage.avoided_seconds) / usage.batches
        # Both are by the clock, and so grow alike when the cores are busy.
        share = min(_MOST_DECODING, decoding / max(usage.batch_seconds, decoding, 1e-9))
        saved = share * savings.plain
        return replace(savings, plain=savings.plain - saved, miss=max(0.0, savings.miss - saved))

    def predict(self, parts: BatchCosts, config: Config, model: CostModel) -> BatchCosts:
        gains = model.gains
        work = model.work
        cpu = model.costs.batch_cpu
        samples = work.samples or work.batches * (work.batch_size or 1)
        shares = gains.cached_shares(samples, config.decode_cache, model.disk_bytes)
        decoding = cpu if _counts_decoding(shares) else 0.0
        return parts._replace(
            cpu=parts.cpu + shares.decoded * gains.share(gains.storing) * decoding,
            hits=shares.copied or shares.decoded,
            hit_cpu=max(parts.cpu - gains.share(gains.hit_saves) * decoding, parts.cpu / 20),
            # With no copy of it, the file is still read, for its content.
            hit_wait=0.0 if shares.copied else parts.wait,
        )


def cache_in(resources: LoaderResources) -> DecodeCache | None:
    return resources.get(DecodeCaching.field)


class _Decoders(LibraryPatches):
    """Sends a worker's decoder calls through `cache`."""

    def __init__(self, cache: DecodeCache) -> None:
        self._cache = cache

    def patch(self) -> None:
        self._cache.install()

    def around_fetch(self, source: Source, request: Request, fetch: Fetch) -> FetchedBatch:
        began = perf_counter()
        fetched = super().around_fetch(source, request, fetch)
        self._cache.batch_made(perf_counter() - began)
        return fetched


class _CopiedReads(LibraryPatches):
    """Has a worker read its files on slow storage through `copies`."""

    def __init__(self, copies: BlockCopies) -> None:
        self._copies = copies

    def patch(self) -> None:
        opening.install(self._copies)

    def around_fetch(self, source: Source, request: Request, fetch: Fetch) -> FetchedBatch:
        fetched = super().around_fetch(source, request, fetch)
        opening.open_originals()
        self._copies.report()
        return fetched


def _copy_usage(resources: LoaderResources) -> CopyUsage:
    copies = resources.get(_COPIES)
    return CopyUsage() if copies is None else copies.usage()


def _counts_decoding(shares: CachedShares) -> bool:
    """Whether a hit is taken to save decoding. Beside copies, that needs room for as many."""
    return shares.decoded >= shares.copied


def _open_copies(resources: LoaderResources, disk: DiskCache | None) -> BlockCopies | None:
    if resources.disk is None:
        return None
    with suppress(OSError):
        if disk is not None:
            return BlockCopies(disk.copies, disk.device)
        # A trial starts cold, and leaves nothing behind.
        return BlockCopies.private(resources.disk.cache_dir, choosing.disk_room(*resources.disk))
    return None


def _open_for_trial(plan: Plan) -> DecodeCache | None:
    """A cache that ends with the trial, and holds as much as the job's would."""
    size = plan.config.decode_cache
    disk = plan.resources.disk
    if disk is None:
        return DecodeCache.private(size)
    room = choosing.disk_room(*disk)
    gains = plan.resources.gains or WorkerGains()
    shares = gains.cached_shares(length_of(plan.source.dataset) or 1, size, room)
    cache = DecodeCache.private(size + room)
    if cache is not None and not _counts_decoding(shares):
        cache.close_admission()
    return cache


def _open_cache(plan: Plan, disk: DiskCache | None) -> DecodeCache | None:
    source = plan.source
    resources = plan.resources
    config = plan.config
    size = config.decode_cache
    if resources.is_trial:
        return _open_for_trial(plan)
    # A result may come from a machine with more room.
    size = min(size, default_size())
    if resources.max_cache is not None:
        size = min(size, resources.max_cache - config.sample_cache)
    if size <= 0 and disk is None:
        return None
    cache = DecodeCache.open(max(size, 0), length_of(source.dataset), source.batch_size or 1, disk)
    if cache is not None and disk is not None and resources.has_one_epoch:
        cache.close_admission()
    return cache


def _rounded_down(size: int) -> int:
    unit = 2 ** max(0, math.floor(math.log2(max(1, size))) + 1 - _SIGNIFICANT_BITS)
    return size // unit * unit
