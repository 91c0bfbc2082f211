"""A batch's cost from a few of its samples, long before the batch would be whole."""

import copy
from collections.abc import Iterator
from itertools import cycle, islice
from typing import Any

from loadtune.pipeline.fetch.map_style import Fetcher
from loadtune.pipeline.keys import Request
from loadtune.pipeline.source import Source, failure_of
from loadtune.pipeline.stage import FetchedBatch
from loadtune.search.model.statistics import EXCERPT_SECONDS
from loadtune.system.clock import perf_counter
from loadtune.system.stopwatch import Cost, Stopwatch

# If four samples take less than this many times as long as one, the cost is in the call.
_PER_CALL = 1.5


def take_excerpt(samples: Iterator[Any], size: int, stopwatch: Stopwatch) -> tuple[list[Any], Cost]:
    """Up to `size` samples, repeated if time ran out first, and the cost of reading them all."""
    stopwatch.start()
    taken = list(islice(samples, 1))
    first = stopwatch.stop()
    began = perf_counter()
    # The first read pays for imports, indexes and connections, so it is left out.
    stopwatch.start()
    for sample in islice(samples, size - 1):
        taken.append(sample)
        if perf_counter() - began > EXCERPT_SECONDS:
            break
    else:
        size = len(taken)
    if len(taken) < 2:
        return taken, first
    cost = _plus(Cost(first.began, 0, 0, 0), stopwatch.stop(), size / (len(taken) - 1))
    return _repeated(taken, size), cost


def timed_collate(
    source: Source, samples: Any, keys: Any, cost: Cost, stopwatch: Stopwatch
) -> tuple[Any, Cost]:
    stopwatch.start()
    batch = source.collate(samples, keys)
    return batch, _plus(cost, stopwatch.stop(), 1)


class ExcerptFetcher(Fetcher):
    """Makes batches of the real size and shape from an excerpt; with `collates` off, only costs."""

    estimates = True

    def __init__(self, source: Source, alone: bool, *, collates: bool) -> None:
        # An excerpt is short, and is never given up.
        super().__init__(source.plain(), alone)
        self._collates = collates

    def fetch(self, request: Request) -> FetchedBatch:
        source = self.source
        stopwatch = self.stopwatch
        number = request.number
        keys = list(request.keys)
        try:
            if source.reads_one_by_one or not keys:
                reads = (source.read([key])[0] for key in keys)
                samples, cost = take_excerpt(reads, max(1, len(keys)), stopwatch)
            else:
                samples, cost = self._read_in_chunks(keys)
            if not self._collates:
                return FetchedBatch(number, None, cost)
            return FetchedBatch(number, *timed_collate(source, samples, keys, cost, stopwatch))
        except Exception as error:
            failure = failure_of(error, "repeating a sample")
            return FetchedBatch(number, None, stopwatch.stop(), failure)

    def _read_in_chunks(self, keys: list[Any]) -> tuple[Any, Cost]:
        """Reads ever larger chunks, to tell a cost for each call from a cost for each sample."""
        self._timed(keys[:1])
        one = self._timed(keys[1:2] or keys)[1]
        count = 4
        while count < len(keys):
            samples, cost = self._timed(keys[-count:])
            if not isinstance(samples, list) or cost.seconds < _PER_CALL * one.seconds:
                break
            if cost.seconds - one.seconds > EXCERPT_SECONDS / 2:
                share = (len(keys) - 1) / (count - 1)
                return _repeated(samples, len(keys)), _plus(one, _plus(cost, one, -1), share)
            count *= 4
        return self._timed(keys)

    def _timed(self, keys: list[Any]) -> tuple[Any, Cost]:
        self.stopwatch.start()
        return self.source.read(keys), self.stopwatch.stop()


def _repeated(samples: list[Any], size: int) -> list[Any]:
    """Fills a batch with copies of `samples`, since a collate_fn may take a sample apart."""
    return [*samples, *map(copy.copy, islice(cycle(samples), max(0, size - len(samples))))]


def _plus(cost: Cost, other: Cost, times: float) -> Cost:
    parts = (max(0.0, own + times * more) for own, more in zip(cost[1:], other[1:], strict=True))
    return Cost(cost.began, *parts)
