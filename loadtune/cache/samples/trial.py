"""Tries rewiring on disposable copies: where to cut, what it saves, and whether the bits hold."""

import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from loadtune.cache.samples import batches
from loadtune.cache.samples.codec import exact_digest
from loadtune.cache.samples.dataset import CachedFetcher, CacheSetup
from loadtune.cache.samples.recording import contents, replay
from loadtune.cache.store.memory import Store
from loadtune.cache.transforms.cut_finder import CutFinder, Misfit, watch_of
from loadtune.cache.transforms.trace import OutputUsed
from loadtune.cache.transforms.user_lines import place_of_reading
from loadtune.pipeline.device import to_device
from loadtune.pipeline.fetch.map_style import Fetcher
from loadtune.pipeline.keys import Request
from loadtune.pipeline.source import ReadError, Source
from loadtune.records.errors import describe_error
from loadtune.records.record import Lessons, Savings
from loadtune.screen.collecting import Run
from loadtune.screen.readings import Reading
from loadtune.state.summary import bytes_of
from loadtune.system.accelerator import devices
from loadtune.system.clock import perf_counter
from loadtune.system.process.failures import ReaderLost
from loadtune.system.process.workers import unchanged
from loadtune.system.stopwatch import Cost, Stopwatch

# Rule of thumb: a rehearsal reads each key about eight times, and should take half a second.
_LEAST_KEYS = 2
_MOST_KEYS = 8
_READING_SECONDS = 0.02
# A usual batch, since `__getitems__` spreads its own costs over its samples.
_MOST_BATCHED_KEYS = 32
# Counted, in whole reads of two keys: a thorough rehearsal, and a brief one with a read to spare.
_THOROUGH_READS = 18
_BRIEF_READS = 8
# For a slower sample, a thorough rehearsal would take over a second.
_SLOW_SECONDS = 1 / _THOROUGH_READS
# Where the cache is not allowed: no quicker sample could gain, and advice is worth no more time.
_NOTABLE_SECONDS = 2e-4
_ADVISING_SECONDS = 2.0
# Rule of thumb: enough to make a copy that reads nothing.
_COPYING_SECONDS = 1.0
_FLOAT_IMAGE = re.compile(r"float\d+ \[[1-4], \d+, \d+\]")
# Room for any few samples. Only what is written takes memory.
_STORE_BYTES = 2**30
_UNLIKE = Misfit("a sample depends on what reading an earlier one has done", "history")
_TOO_SLOW = Misfit("samples are too slow to try it on within the budget", "budget")
_NO_LIST = Misfit(batches.NO_LIST, "no-list")


class _Measured(NamedTuple):
    """What the first copy has shown. `plain` holds the user's own batch for each key of `order`."""

    savings: Savings
    order: Sequence[Any] = ()
    plain: Sequence[str] = ()
    # Of one read.
    seconds: float = 0.0
    is_brief: bool = False


@dataclass(frozen=True)
class CacheTrial:
    """With `proves` off, what the cache would save is measured, but its batches are not checked.

    Unless it `is_thorough`, slow samples get a brief rehearsal: three plain reads, two to find the
    cut, and two misses and a hit that must match the plain reads.
    """

    caches: bool
    finishes: bool
    proves: bool = True
    is_thorough: bool = False

    def __call__(
        self, run: Run, keys: Sequence[Any], first: Reading | None, seconds: float
    ) -> Savings | None:
        """`run` gives each task a fresh copy. `first` is a reading that may show that there is
        nothing to gain, or that it would not be done in `seconds`."""
        deadline = perf_counter() + seconds
        try:
            if first is None:
                return self._rehearse(run, keys, deadline)
            each = statistics.median(first.seconds)
            is_notable = _NOTABLE_SECONDS < each < _ADVISING_SECONDS / _THOROUGH_READS
            caches = self.caches and (self.proves or is_notable)
            finishes = self.finishes and _FLOAT_IMAGE.search(first.outline) is not None
            if not (caches or finishes):
                return None
            if each * (_BRIEF_READS if each > _SLOW_SECONDS else 2 * _THOROUGH_READS) > seconds:
                place = run(_place_in) if seconds > _COPYING_SECONDS else ""
                return _refused(_TOO_SLOW._replace(place=place))
            return replace(self, caches=caches, finishes=finishes)._rehearse(run, keys, deadline)
        except ReaderLost as error:
            return _refused(Misfit(f"reading failed: {error}"))

    def _rehearse(self, run: Run, keys: Sequence[Any], deadline: float) -> Savings:
        measured: _Measured = run(partial(self._measure, keys))
        savings = measured.savings
        caches = savings.hit is not None and self.proves
        finishes = savings.tail is not None
        if savings.is_batchwise or not (caches or finishes):
            return savings

        def has_time_for(reads: int) -> bool:
            return perf_counter() + reads * measured.seconds < deadline

        def is_same(caches: bool, finishes: bool) -> bool:
            play = partial(_play, measured.order, savings.lessons, caches, finishes)
            return bool(run(play) == measured.plain)

        if measured.is_brief and not has_time_for(len(measured.order)):
            return _refused(_TOO_SLOW._replace(place=savings.place))
        if is_same(caches, finishes):
            return savings
        if not measured.is_brief:
            return _what_holds(savings, caches, finishes, is_same)
        if has_time_for(2 * _THOROUGH_READS):
            return replace(self, is_thorough=True)._rehearse(run, keys, deadline)
        why = "its batches were not the same, and samples are too slow to find out why"
        return _refused(Misfit(why, "budget", savings.place))

    def _measure(self, keys: Sequence[Any], source: Source) -> _Measured:
        try:
            measured = self._read_and_study(keys, source)
        except batches.NoList:
            measured = _Measured(_refused(_NO_LIST))
        except ReadError as error:
            measured = _Measured(_refused(Misfit(str(error))))
        except (Exception, OutputUsed) as error:
            # The rest of the screen stands without this.
            why = f"watching a sample raised {describe_error(error)}"
            measured = _Measured(_refused(Misfit(why)))
        savings = replace(measured.savings, place=measured.savings.place or _place_in(source))
        return measured._replace(savings=savings)

    def _read_and_study(self, keys: Sequence[Any], source: Source) -> _Measured:
        is_batchwise = batches.is_batchwise(source)
        keys = [*keys, *keys][: max(_LEAST_KEYS, len(keys))]
        player = _Player(source, Fetcher)
        # The first read pays for imports and connections, so the second tells.
        player.read(keys[0])
        watch = watch_of(source.dataset)
        samples, cost = player.read(keys[1])
        seconds = max(cost.cpu - cost.helped + cost.waiting, 1e-6)
        is_brief = seconds > _SLOW_SECONDS and not self.is_thorough
        most = min(_MOST_BATCHED_KEYS, source.batch_size or 0) if is_batchwise else 0
        most = max(most, _MOST_KEYS)
        keys = keys[: max(_LEAST_KEYS, min(most, int(_READING_SECONDS / seconds)))]
        # There and back, so that each hit follows the read of another sample.
        order = [*keys, *keys[-2::-1]]
        if (self.proves or self.finishes) and not is_batchwise:
            for key in order[2:]:
                player.read(key)
        study = CutFinder(source, self.caches, self.finishes, is_brief)
        study.learn(keys[:1] if is_brief and not is_batchwise else keys, watch)
        if is_batchwise:
            return _Measured(_savings_in_batches(source, study))
        plain = cost.cpu
        size = bytes_of(samples)
        if not is_brief and (study.misfit is None or study.lessons.tails):
            plain, size = _plain_cost(source, keys)
        return _Measured(_savings(study, plain, size), order, player.digests, seconds, is_brief)


def _what_holds(
    savings: Savings, caches: bool, finishes: bool, is_same: Callable[[bool, bool], bool]
) -> Savings:
    """Takes out the lever that has made the batches differ."""
    if not is_same(False, False):
        # Nothing can be compared. The study has seen that each kept part is steady.
        return _without_cache(savings, _UNLIKE) if savings.lessons.keeps_state else savings
    if finishes and not (caches and is_same(False, True)):
        savings = replace(savings, tail=None, why_not_finished="the batches were not the same")
        if not caches or is_same(True, False):
            return savings
    return _without_cache(savings, _UNLIKE)


def _place_in(source: Source) -> str:
    method = "__getitems__" if batches.is_batchwise(source) else "__getitem__"
    return place_of_reading(source.dataset, method)


def _refused(misfit: Misfit) -> Savings:
    return _without_cache(Savings(why_not_finished=misfit.why), misfit)


def _without_cache(savings: Savings, misfit: Misfit) -> Savings:
    place = misfit.place or savings.place
    return replace(savings, hit=None, why_not_kept=misfit.why, cause=misfit.cause, place=place)


def _timed(work: Callable[[Any], Any], items: Iterable[Any]) -> tuple[Cost, list[Any]]:
    """The median cost of `work` on one item, and its outputs."""
    stopwatch = Stopwatch(alone=True)
    costs = []
    outputs = []
    for item in items:
        stopwatch.start()
        outputs.append(work(item))
        costs.append(stopwatch.stop())
    return Cost(*map(statistics.median_low, zip(*costs, strict=True))), outputs


def _plain_cost(source: Source, keys: Sequence[Any]) -> tuple[float, int]:
    """The CPU seconds and the bytes of one sample."""
    cost, samples = _timed(source.read, map(source.item_for, keys))
    return cost.cpu, bytes_of(samples) // len(keys)


def _savings(study: CutFinder, plain: float, size: int) -> Savings:
    lessons = study.lessons
    savings = Savings(
        plain=plain,
        sample_bytes=size,
        why_not_finished=None if lessons.tails else "no transform ends by scaling an 8-bit image",
        lessons=lessons,
    )
    if lessons.tails:
        tail, finishing, saved = study.tail_savings
        byte_share = max(0.0, 1 - saved / max(1, size))
        savings = replace(savings, tail=tail, finishing=finishing, byte_share=byte_share)
    if study.misfit is not None:
        return _without_cache(savings, study.misfit)
    entries = [kept.entry for kept in study.kept]
    store = Store.create(_STORE_BYTES, len(entries))
    names = {b"%d" % number: entry for number, entry in enumerate(entries)}
    storing = _timed(lambda name: store.put(name, names[name]), names)[0]
    hit = _timed(lambda name: replay(study.wiring, store.get(name) or names[name]), names)[0]
    making = statistics.median_low(kept.cost.cpu for kept in study.kept)
    sizes = [sum(map(len, entry)) for entry in entries]
    return replace(
        savings,
        miss=max(making + storing.cpu, plain),
        hit=hit.cpu,
        hit_wait=hit.waiting,
        kept_bytes=sum(sizes) // len(sizes),
        kept_varies=len(sizes) == 1 or max(sizes) > 1.05 * min(sizes),
        is_whole=not any(contents(entry)[0] for entry in entries),
        fingerprint=exact_digest(list(map(contents, entries[:_LEAST_KEYS])), has_addresses=True),
    )


def _savings_in_batches(source: Source, study: CutFinder) -> Savings:
    """Reads the study's samples again as one batch, which must hold the same."""
    if study.misfit is not None:
        return replace(_refused(study.misfit), is_batchwise=True)
    # No more than in a real batch: the dataset may have room for only so many.
    batch = study.kept[: source.batch_size or _MOST_KEYS]
    keys = [kept.key for kept in batch]
    mark = study.wiring.draws.mark()
    cost, (samples,) = _timed(source.read, [keys])
    why = batches.why_unlike(samples, [kept.entry for kept in batch])
    if why == batches.NO_LIST:
        return _refused(_NO_LIST)
    if why is not None or study.wiring.draws.mark() != mark:
        return _refused(Misfit(batches.NEIGHBOURS, "neighbours"))
    savings = _savings(study, cost.cpu / len(keys), bytes_of(samples) // len(keys))
    measuring = _timed(partial(batches.traits_of, samples), [()])[0].cpu / len(keys)
    # A miss is read twice: alone, and in its batch.
    miss = savings.miss + savings.plain
    return replace(savings, is_batchwise=True, miss=miss, hit=(savings.hit or 0.0) + measuring)


class _Player:
    """Makes batches of one sample from a fixed seed, and notes a digest of each."""

    def __init__(self, source: Source, make: Callable[[Source, bool], Fetcher]) -> None:
        self._source = source
        self._fetcher = make(replace(source, collate_fn=unchanged), True)
        self.digests: list[str] = []

    def read(self, key: Any) -> tuple[Any, Cost]:
        """What was read, and its cost. Raises ReadError."""
        keys = self._source.item_for(key)
        fetched = self._fetcher.fetch(Request(len(self.digests), keys, 0))
        if fetched.failure is not None:
            raise ReadError(fetched.failure)
        batch = fetched.batch
        # Bytes can be finished only once they are collated.
        if self._source.collate_fn is default_collate and not batches.is_batchwise(self._source):
            batch = self._source.collate(batch, keys)
        self.digests.append(exact_digest(to_device(batch, devices.CPU)))
        return fetched.batch, fetched.cost


def _play(
    order: Sequence[Any], lessons: Lessons, caches: bool, finishes: bool, source: Source
) -> list[str] | None:
    """A digest for each key's batch. None if a read fails."""
    store = Store.create(_STORE_BYTES, len(order)) if caches else None
    rewired = partial(CachedFetcher, CacheSetup(lessons, store, finishes, remakes=False))
    player = _Player(source, rewired if caches or finishes else Fetcher)
    try:
        for key in order:
            player.read(key)
    except ReadError:
        return None
    return player.digests
