"""Tries rewiring on disposable copies: where to cut, what it saves, and whether the bits hold."""

import re
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch.utils.data import default_collate

from loadtune.cache.store import Store
from loadtune.pipeline.device import to_device
from loadtune.pipeline.fetcher import Fetcher
from loadtune.pipeline.keys import Request
from loadtune.pipeline.source import ReadError, Source
from loadtune.records.errors import describe_error
from loadtune.records.record import Lessons, Savings
from loadtune.rewiring.packing import exact_digest
from loadtune.rewiring.reading import RewiredDataset, RewiredFetcher, Rewiring
from loadtune.rewiring.recording import contents
from loadtune.rewiring.study import Study
from loadtune.rewiring.tokens import Touched
from loadtune.screen.collecting import Task
from loadtune.screen.readings import Reading
from loadtune.state.summary import bytes_of
from loadtune.system import devices
from loadtune.system.failures import ReaderLost
from loadtune.system.stopwatch import Cost, Stopwatch
from loadtune.system.workers import unchanged

# Rule of thumb: a rehearsal reads each key about eight times, and should take half a second.
_LEAST_KEYS, _MOST_KEYS, _READING_SECONDS, _LEAST_READS = 2, 8, 0.02, 18
# Where the cache is not allowed: no quicker sample could gain, and advice is worth no more time.
_NOTABLE_SECONDS, _ADVISING_SECONDS = 2e-4, 2.0
_FLOAT_IMAGE = re.compile(r"float\d+ \[[1-4], \d+, \d+\]")
# Room for any few samples. Only what is written takes memory.
_STORE_BYTES = 2**30
_UNLIKE = "a sample depends on what reading an earlier one has done"


@dataclass(frozen=True)
class Rehearsal:
    """With `proves` off, what the cache would save is measured, but its batches are not checked."""

    caches: bool
    finishes: bool
    proves: bool = True

    def __call__(
        self, run: Callable[[Task], Any], keys: Sequence[Any], first: Reading | None, seconds: float
    ) -> Savings | None:
        """`run` gives each task a fresh copy. `first` is a reading that may show that there is
        nothing to gain, or that it would not be done in `seconds`."""
        if first is not None:
            each = statistics.median(first.seconds)
            has_images = _FLOAT_IMAGE.search(first.outline) is not None
            is_notable = _NOTABLE_SECONDS < each < _ADVISING_SECONDS / _LEAST_READS
            caches, finishes = (
                self.caches and (self.proves or is_notable),
                self.finishes and has_images,
            )
            if _LEAST_READS * each > seconds / 2:
                return _refused("samples are too slow to try it on within the budget")
            narrowed = replace(self, caches=caches, finishes=finishes)
            return narrowed(run, keys, None, seconds) if caches or finishes else None
        try:
            savings, keys = run(partial(self._measure, keys))
            return self._proven(savings, partial(_play, keys, savings.lessons), run)
        except ReaderLost as error:
            return _refused(f"reading failed: {error}")

    def _measure(self, keys: Sequence[Any], source: Source) -> tuple[Savings, Sequence[Any]]:
        try:
            keys = _affordable(source, keys)
            return _timed(
                source, keys, Study(source.dataset, keys, self.caches, self.finishes)
            ), keys
        except ReadError as error:
            return _refused(str(error)), ()
        except (Exception, Touched) as error:
            # The rest of the screen stands without this.
            return _refused(f"watching a sample raised {describe_error(error)}"), ()

    def _proven(self, savings: Savings, play: Any, run: Callable[[Any], Any]) -> Savings:
        caches, finishes = savings.hit is not None and self.proves, savings.tail is not None
        if not (caches or finishes):
            return savings
        plain = run(partial(play, False, False))
        if run(partial(play, caches, finishes)) == plain:
            return savings
        if run(partial(play, False, False)) != plain:
            # Nothing can be compared. The study has seen that each kept part is steady.
            return savings if not savings.lessons.keeps_state else _without_cache(savings, _UNLIKE)
        if finishes and (not caches or run(partial(play, False, True)) != plain):
            savings = replace(savings, tail=None, why_not_finished="the batches were not the same")
            if not caches or run(partial(play, True, False)) == plain:
                return savings
        return _without_cache(savings, _UNLIKE)


def _refused(why: str) -> Savings:
    return Savings(why_not_kept=why, why_not_finished=why)


def _without_cache(savings: Savings, why: str) -> Savings:
    return replace(savings, hit=None, why_not_kept=why)


def _affordable(source: Source, keys: Sequence[Any]) -> Sequence[Any]:
    """The first read pays for imports and connections, so the second tells."""
    for key in (keys[0], keys[-1]):
        began = time.perf_counter()
        source.read([key] if source.batched else key)
    count = _READING_SECONDS / max(time.perf_counter() - began, 1e-6)
    return keys[: max(_LEAST_KEYS, min(_MOST_KEYS, int(count)))]


def _timed(source: Source, keys: Sequence[Any], study: Study) -> Savings:
    stopwatch, lessons = Stopwatch(alone=True), study.lessons

    def cost_of(dataset: Any) -> tuple[Cost, list[Any]]:
        twin, costs, samples = replace(source, dataset=dataset, batched=True), [], []
        for key in keys:
            stopwatch.start()
            samples += twin.read([key])
            costs.append(stopwatch.stop())
        return Cost(*map(statistics.median_low, zip(*costs, strict=True))), samples

    def rewired(store: Store | None, finishes: bool) -> RewiredDataset:
        return RewiredDataset(source.dataset, Rewiring(lessons, store, finishes, False), True)

    plain, samples = cost_of(source.dataset)
    savings = Savings(
        plain=plain.cpu,
        sample_bytes=bytes_of(samples) // len(keys),
        why_not_kept=study.why_not_kept,
        why_not_finished=None if lessons.tails else "no transform ends by scaling an 8-bit image",
        lessons=lessons,
    )
    if lessons.tails:
        byte_share = max(0.0, 1 - study.bytes_saved / max(1, bytes_of(samples)))
        tail, finishing = (seconds / len(keys) for seconds in study.tail_seconds)
        savings = replace(savings, tail=tail, finishing=finishing, byte_share=byte_share)
    if study.why_not_kept is not None:
        return savings
    dataset = rewired(Store.create(_STORE_BYTES, len(keys)), False)
    dataset.wiring.found_generators()
    miss, hit = cost_of(dataset)[0], cost_of(dataset)[0]
    sizes = [sum(map(len, entry)) for entry in study.entries]
    return replace(
        savings,
        miss=max(miss.cpu, plain.cpu),
        hit=hit.cpu,
        hit_wait=hit.waiting,
        kept_bytes=sum(sizes) // len(sizes),
        kept_varies=max(sizes) > 1.05 * min(sizes),
        is_whole=not any(contents(entry)[0] for entry in study.entries),
        fingerprint=exact_digest([contents(entry) for entry in study.entries[:_LEAST_KEYS]]),
    )


def _play(
    keys: Sequence[Any], lessons: Lessons, caches: bool, finishes: bool, source: Source
) -> list[str]:
    """Two epochs, as a digest for each batch of one sample."""
    if source.collate_fn is not default_collate:
        source = replace(source, collate_fn=unchanged)
    store = Store.create(_STORE_BYTES, len(keys)) if caches else None
    rewiring = Rewiring(lessons, store, finishes, False)
    fetcher = (
        RewiredFetcher(rewiring, source, True) if caches or finishes else Fetcher(source, True)
    )
    digests = []
    for number, key in enumerate([*keys, *reversed(keys)]):
        fetched = fetcher.fetch(Request(number, [key] if source.batched else key, 0))
        digests.append(exact_digest([str(fetched.failure), to_device(fetched.batch, devices.CPU)]))
    return digests
