"""`decode_cache`: in workers, decoding bytes that were seen before gives the remembered result.

A `cache_dir` turns it on too. The results then outlive the job, as do copies of slow files.
"""

import math
import sys
from dataclasses import replace
from functools import partial

from loadtune.cache import disk_findings, for_workers
from loadtune.cache.copies import opening
from loadtune.cache.copies.blocks import BlockCopies
from loadtune.cache.decode.decoding import SAVED_BY_A_HIT, DecodeCache
from loadtune.cache.decode.lookup.admission import StopReason
from loadtune.cache.store.entries import Lookups
from loadtune.levers.in_workers import LibraryPatches, WorkerLever
from loadtune.levers.lever import BatchCosts, Config, CostModel, Job, Plan, Savings, Space
from loadtune.pipeline.hooks import Fetch
from loadtune.pipeline.keys import Request
from loadtune.pipeline.resources import LoaderResources
from loadtune.pipeline.source import Source
from loadtune.pipeline.stage import FetchedBatch
from loadtune.records import units
from loadtune.records.findings import Finding, finding
from loadtune.records.record import WorkerGains
from loadtune.system.clock import perf_counter

# A size that stays the same from run to run, as the free memory does not, lets a result be reused.
_SIGNIFICANT_BITS = 3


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
        size = _rounded_down(space.room.decode_bytes // units.MEGABYTE) * units.MEGABYTE
        size = size if work.max_cache is None else min(size, work.max_cache)
        return size if size >= units.MEGABYTE else 0

    def is_on(self, plan: Plan) -> bool:
        resources = plan.resources
        has_disk = resources.disk is not None and not resources.is_trial
        return super().is_on(plan) or (has_disk and plan.config.num_workers > 0)

    def add_to(self, plan: Plan) -> Plan:
        resources = plan.resources
        config = plan.config
        for_workers.prepare_disk(resources)
        if copies := for_workers.copies_for(resources):
            plan = plan.with_fetch_hooks(_CopiedReads(copies))
        open_cache = partial(
            for_workers.open_decode_cache,
            plan.source,
            resources,
            size=config.decode_cache,
            taken=config.sample_cache,
        )
        cache = resources.get_or_make(self.field, open_cache)
        return plan if cache is None else plan.with_fetch_hooks(_Decoders(cache))

    def was_used(self, resources: LoaderResources, space: Space) -> bool:
        cache = cache_in(resources)
        decoded = 0 if cache is None else cache.usage().hits
        copied = for_workers.copy_usage(resources).hit_bytes
        return bool(decoded or copied or self.cached_bytes(resources))

    def cached_bytes(self, resources: LoaderResources) -> int:
        cache = cache_in(resources)
        decoded = 0 if cache is None else cache.usage().admitted_bytes
        return decoded + for_workers.copy_usage(resources).copied_bytes

    def lookups(self, resources: LoaderResources) -> Lookups:
        cache = cache_in(resources)
        return Lookups() if cache is None else cache.lookups()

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
        if disk := for_workers.disk_in(resources):
            return disk_findings.usage_finding(disk, usage, for_workers.copy_usage(resources))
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
        if not usage.batches or usage.stopped not in (StopReason.FULL, StopReason.TOO_LARGE):
            return WorkerGains()
        calls = (usage.hits + usage.misses) / usage.batches / cache.policy.batch_size
        return WorkerGains(
            plain=usage.batch_seconds,
            hit_saves=SAVED_BY_A_HIT * min(usage.miss_seconds / usage.batches, usage.batch_seconds),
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
        share = min(SAVED_BY_A_HIT, decoding / max(usage.batch_seconds, decoding, 1e-9))
        saved = share * savings.plain
        return replace(savings, plain=savings.plain - saved, miss=max(0.0, savings.miss - saved))

    def predict(self, parts: BatchCosts, config: Config, model: CostModel) -> BatchCosts:
        gains = model.gains
        work = model.work
        cpu = model.costs.batch_cpu
        samples = work.samples or work.batches * (work.batch_size or 1)
        shares = gains.cached_shares(samples, config.decode_cache, model.disk_bytes)
        decoding = cpu if shares.saves_decoding else 0.0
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


def _rounded_down(size: int) -> int:
    unit = 2 ** max(0, math.floor(math.log2(max(1, size))) + 1 - _SIGNIFICANT_BITS)
    return size // unit * unit
