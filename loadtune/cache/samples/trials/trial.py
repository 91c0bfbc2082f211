"""Tries the sample cache and lookup tables on copies of a dataset, before a loader relies on them.

One copy shows where to cut and what that saves. Another must then give the same batches with the
cuts as the first gave without.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from loadtune.cache.samples import batches
from loadtune.cache.samples.misfits import Misfit, MisfitCause
from loadtune.cache.samples.transforms.placeholders import OutputUsedError
from loadtune.cache.samples.trials.batch_digests import BatchDigests, digest_batches
from loadtune.cache.samples.trials.cut_finder import CutFinder
from loadtune.cache.samples.trials.estimate import (
    estimate_batch_savings,
    estimate_savings,
    no_savings,
    plain_cost,
    without_cache,
)
from loadtune.cache.samples.trials.steps import watch_of
from loadtune.cache.samples.trials.user_lines import location_of_reading
from loadtune.pipeline.fetch.map_style import Fetcher
from loadtune.pipeline.source import ReadError, Source
from loadtune.records.errors import describe_error
from loadtune.records.record import Savings
from loadtune.screen.reading.collecting import RunOnCopy
from loadtune.screen.reading.readings import Reading
from loadtune.state.values.summary import bytes_of
from loadtune.system.clock import perf_counter
from loadtune.system.process.failures import ReaderLost

# Rule of thumb: a trial reads each key about eight times, and should take half a second.
_LEAST_KEYS = 2
_MOST_KEYS = 8
_READING_SECONDS = 0.02
# A usual batch, since `__getitems__` spreads its own costs over its samples.
_MOST_BATCHED_KEYS = 32
# Counted, in whole reads of two keys: a thorough trial, and a brief one with a read to spare.
_THOROUGH_READS = 18
_BRIEF_READS = 8
# For a slower sample, a thorough trial would take over a second.
_SLOW_SECONDS = 1 / _THOROUGH_READS
# Where the cache is not allowed: no quicker sample could gain, and advice is worth no more time.
_NOTABLE_SECONDS = 2e-4
_ADVISING_SECONDS = 2.0
# Rule of thumb: enough to make a copy that reads nothing.
_COPYING_SECONDS = 1.0
_HISTORY = Misfit("a sample depends on what reading an earlier one has done", MisfitCause.HISTORY)
_TOO_SLOW = Misfit("samples are too slow to try it on within the budget", MisfitCause.BUDGET)
_TOO_SLOW_TO_EXPLAIN = Misfit(
    "its batches were not the same, and samples are too slow to find out why", MisfitCause.BUDGET
)


class _Measurement(NamedTuple):
    """What the first copy of the dataset has shown."""

    savings: Savings
    # The keys as they were read, and the digest of the user's own batch for each.
    keys: Sequence[Any] = ()
    digests: Sequence[str] = ()
    read_seconds: float = 0.0
    is_brief: bool = False

    def matches(self, run: RunOnCopy, *, caches: bool, finishes: bool) -> bool:
        """Whether a fresh copy gives the same batches with these levers on."""
        lessons = self.savings.lessons
        task = partial(digest_batches, self.keys, lessons, caches=caches, finishes=finishes)
        return bool(run(task) == self.digests)

    def has_time_for(self, reads: int, deadline: float) -> bool:
        return perf_counter() + reads * self.read_seconds < deadline


@dataclass(frozen=True)
class CacheTrial:
    """Measures what the sample cache (`caches`) and lookup tables (`finishes`) would save.

    Unless it `is_thorough`, slow samples get a brief trial: three plain reads, two to find the cut,
    and two misses and a hit that must match the plain reads.
    """

    caches: bool
    finishes: bool
    # Whether the cache's batches are compared. Advice to allow the cache needs only its savings.
    verifies: bool = True
    is_thorough: bool = False

    def __call__(
        self, run: RunOnCopy, keys: Sequence[Any], first: Reading | None, seconds: float
    ) -> Savings | None:
        """Runs the trial within `seconds`. `run` gives each task a fresh copy of the dataset.

        The screen's `first` reading may show that there is nothing to gain, and None is returned.
        """
        deadline = perf_counter() + seconds
        try:
            if first is None:
                return self._run(run, keys, deadline)
            read_seconds = statistics.median(first.seconds)
            is_notable = _NOTABLE_SECONDS < read_seconds < _ADVISING_SECONDS / _THOROUGH_READS
            caches = self.caches and (self.verifies or is_notable)
            finishes = self.finishes and first.has_float_image
            if not (caches or finishes):
                return None
            reads = _BRIEF_READS if read_seconds > _SLOW_SECONDS else 2 * _THOROUGH_READS
            if reads * read_seconds > seconds:
                location = run(_reading_location) if seconds > _COPYING_SECONDS else ""
                return no_savings(_TOO_SLOW._replace(location=location))
            return replace(self, caches=caches, finishes=finishes)._run(run, keys, deadline)
        except ReaderLost as error:
            return no_savings(Misfit(f"reading failed: {error}"))

    def _run(self, run: RunOnCopy, keys: Sequence[Any], deadline: float) -> Savings:
        measurement: _Measurement = run(partial(self._measure_or_explain, keys))
        savings = measurement.savings
        caches = savings.hit is not None and self.verifies
        finishes = savings.tail is not None
        if savings.is_batchwise or not (caches or finishes):
            return savings
        if measurement.is_brief and not measurement.has_time_for(len(measurement.keys), deadline):
            return no_savings(_TOO_SLOW._replace(location=savings.place))
        if measurement.matches(run, caches=caches, finishes=finishes):
            return savings
        if not measurement.is_brief:
            return _without_faulty_lever(measurement, run, caches=caches, finishes=finishes)
        if measurement.has_time_for(2 * _THOROUGH_READS, deadline):
            return replace(self, is_thorough=True)._run(run, keys, deadline)
        return no_savings(_TOO_SLOW_TO_EXPLAIN._replace(location=savings.place))

    def _measure_or_explain(self, keys: Sequence[Any], source: Source) -> _Measurement:
        try:
            measurement = self._measure(keys, source)
        except batches.NoListError:
            measurement = _Measurement(no_savings(batches.NO_LIST))
        except ReadError as error:
            measurement = _Measurement(no_savings(Misfit(str(error))))
        except (Exception, OutputUsedError) as error:
            # The rest of the screen stands without this trial.
            why = f"watching a sample raised {describe_error(error)}"
            measurement = _Measurement(no_savings(Misfit(why)))
        if measurement.savings.place:
            return measurement
        savings = replace(measurement.savings, place=_reading_location(source))
        return measurement._replace(savings=savings)

    def _measure(self, keys: Sequence[Any], source: Source) -> _Measurement:
        if len(keys) < _LEAST_KEYS:
            keys = list(keys) * _LEAST_KEYS
        plain = BatchDigests(source, Fetcher)
        # The first read pays for imports and connections, so the second is the one that is timed.
        plain.read(keys[0])
        watch = watch_of(source.dataset)
        samples, cost = plain.read(keys[1])
        read_seconds = max(cost.cpu - cost.helped + cost.waiting, 1e-6)
        is_brief = read_seconds > _SLOW_SECONDS and not self.is_thorough
        keys = keys[: _key_count(source, read_seconds)]
        finder = CutFinder(source, caches=self.caches, finishes=self.finishes, is_brief=is_brief)
        if batches.is_batchwise(source):
            return _Measurement(estimate_batch_savings(finder.find(keys, watch), source))
        # There and back, so that each hit follows the read of another sample.
        order = [*keys, *reversed(keys[:-1])]
        if self.verifies or self.finishes:
            for key in order[2:]:
                plain.read(key)
        report = finder.find(keys[:1] if is_brief else keys, watch)
        if not is_brief and (report.misfit is None or report.cuts.table_starts):
            savings = estimate_savings(report, *plain_cost(source, keys))
        else:
            savings = estimate_savings(report, cost.cpu, bytes_of(samples))
        return _Measurement(savings, order, plain.digests, read_seconds, is_brief)


def _key_count(source: Source, read_seconds: float) -> int:
    most = _MOST_KEYS
    if batches.is_batchwise(source):
        most = max(most, min(_MOST_BATCHED_KEYS, source.batch_size or 0))
    return max(_LEAST_KEYS, min(most, int(_READING_SECONDS / read_seconds)))


def _without_faulty_lever(
    measurement: _Measurement, run: RunOnCopy, *, caches: bool, finishes: bool
) -> Savings:
    """Finds which of the levers that were on has made the batches differ, and takes it out."""
    savings = measurement.savings
    matches = partial(measurement.matches, run)
    if not matches(caches=False, finishes=False):
        # Nothing can be compared, but the cut finder has seen each cached part repeat.
        return without_cache(savings, _HISTORY) if savings.lessons.keeps_state else savings
    if finishes and not (caches and matches(caches=False, finishes=True)):
        savings = replace(savings, tail=None, why_not_finished="the batches were not the same")
        if not caches or matches(caches=True, finishes=False):
            return savings
    return without_cache(savings, _HISTORY)


def _reading_location(source: Source) -> str:
    method = "__getitems__" if batches.is_batchwise(source) else "__getitem__"
    return location_of_reading(source.dataset, method)
