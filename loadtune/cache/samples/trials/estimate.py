"""Times a plain read, a miss and a hit, and puts them in the `Savings` that the search is given."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from loadtune.cache.samples import batches
from loadtune.cache.samples.codec import strict_digest
from loadtune.cache.samples.entry import contents, is_whole, replay
from loadtune.cache.samples.misfits import Misfit
from loadtune.cache.samples.trials.cut_finder import CutReport
from loadtune.cache.store.memory import MemoryStore
from loadtune.pipeline.source import Source
from loadtune.records.record import Savings
from loadtune.state.values.summary import bytes_of
from loadtune.system.stopwatch import Cost, Stopwatch

T = TypeVar("T")

# Room for any few samples. Only what is written takes memory.
TRIAL_STORE_BYTES = 2**30
# Every trial that is not brief reads this many, so ranks can compare them.
_FINGERPRINT_SAMPLES = 2
# Rule of thumb: entries whose sizes are within this ratio count as being of one size.
_SAME_SIZE = 1.05
# Rule of thumb, for a batch sampler that does not give its size.
_ASSUMED_BATCH_SIZE = 8


def no_savings(misfit: Misfit) -> Savings:
    """Says that neither the cache nor lookup tables fit."""
    return without_cache(Savings(why_not_finished=misfit.why), misfit)


def without_cache(savings: Savings, misfit: Misfit) -> Savings:
    return replace(
        savings,
        hit=None,
        why_not_kept=misfit.why,
        cause=misfit.cause.value,
        place=misfit.location or savings.place,
    )


def plain_cost(source: Source, keys: Sequence[Any]) -> tuple[float, int]:
    """The CPU seconds and the bytes of one sample, as the user's own code makes it."""
    cost, samples = _median_cost(source.read, map(source.item_for, keys))
    return cost.cpu, bytes_of(samples) // len(keys)


def estimate_savings(report: CutReport, plain: float, sample_bytes: int) -> Savings:
    """For a dataset that reads one sample at a time, which takes `plain` seconds of CPU."""
    savings = Savings(plain=plain, sample_bytes=sample_bytes, lessons=report.cuts.to_lessons())
    savings = _with_tables(savings, report)
    if report.misfit is not None:
        return without_cache(savings, report.misfit)
    return _with_cache(savings, report)


def estimate_batch_savings(report: CutReport, source: Source) -> Savings:
    """For a dataset with `__getitems__`. The samples are read again as one batch, to compare."""
    if report.misfit is not None:
        return replace(no_savings(report.misfit), is_batchwise=True)
    # No more than in a real batch: the dataset may have room for only so many.
    batch = report.samples[: source.batch_size or _ASSUMED_BATCH_SIZE]
    keys = [sample.key for sample in batch]
    mark = report.cuts.draws.mark()
    cost, (samples,) = _median_cost(source.read, [keys])
    if (mismatch := batches.find_mismatch(samples, [each.entry for each in batch])) is not None:
        return no_savings(mismatch)
    if report.cuts.draws.mark() != mark:
        return no_savings(batches.NEIGHBOURS)
    savings = estimate_savings(report, cost.cpu / len(keys), bytes_of(samples) // len(keys))
    traits_cost, _ = _median_cost(partial(batches.traits_of, names=()), [samples])
    return replace(
        savings,
        is_batchwise=True,
        # A miss is read twice: alone, and in its batch.
        miss=savings.miss + savings.plain,
        hit=(savings.hit or 0.0) + traits_cost.cpu / len(keys),
    )


def _with_tables(savings: Savings, report: CutReport) -> Savings:
    if not report.cuts.table_starts:
        return replace(savings, why_not_finished="no transform ends by scaling an 8-bit image")
    tables = report.table_savings
    return replace(
        savings,
        tail=tables.step_seconds,
        finishing=tables.table_seconds,
        byte_share=max(0.0, 1 - tables.saved_bytes / max(1, savings.sample_bytes)),
    )


def _with_cache(savings: Savings, report: CutReport) -> Savings:
    entries = [sample.entry for sample in report.samples]
    by_name = {b"%d" % number: entry for number, entry in enumerate(entries)}
    store = MemoryStore.create(TRIAL_STORE_BYTES, len(entries))

    def put(name: bytes) -> None:
        store.put(name, by_name[name])

    def hit(name: bytes) -> object:
        # An entry may be too large even for this store.
        return replay(report.cuts, store.get(name) or by_name[name])

    put_cost, _ = _median_cost(put, by_name)
    hit_cost, _ = _median_cost(hit, by_name)
    recording = statistics.median_low(sample.cost.cpu for sample in report.samples)
    sizes = [sum(map(len, entry)) for entry in entries]
    first_contents = list(map(contents, entries[:_FINGERPRINT_SAMPLES]))
    return replace(
        savings,
        miss=max(recording + put_cost.cpu, savings.plain),
        hit=hit_cost.cpu,
        hit_wait=hit_cost.waiting,
        kept_bytes=sum(sizes) // len(sizes),
        kept_varies=len(sizes) == 1 or max(sizes) > _SAME_SIZE * min(sizes),
        is_whole=all(map(is_whole, entries)),
        fingerprint=strict_digest(first_contents, has_addresses=True),
    )


def _median_cost(work: Callable[[T], Any], items: Iterable[T]) -> tuple[Cost, list[Any]]:
    """The median cost of `work` on one item, and its outputs."""
    stopwatch = Stopwatch(alone=True)
    costs = []
    outputs = []
    for item in items:
        stopwatch.start()
        outputs.append(work(item))
        costs.append(stopwatch.stop())
    return Cost(*map(statistics.median_low, zip(*costs, strict=True))), outputs
