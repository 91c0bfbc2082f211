"""A trial's batches from an iterable dataset, each with its cost."""

import itertools
from collections.abc import Iterator
from typing import Any

from loadtune.pipeline.fetch.map_style import Fetcher
from loadtune.pipeline.keys import Request
from loadtune.pipeline.source import Source, failure_of
from loadtune.pipeline.stage import FetchedBatch
from loadtune.probe.trials.partial_batches import take_excerpt, timed_collate


class IterableFetcher(Fetcher):
    """Starts the dataset afresh for request 0, and raises StopIteration at its end."""

    def __init__(self, source: Source, alone: bool, *, excerpts: bool = False) -> None:
        super().__init__(source, alone)
        self.estimates = excerpts

    def fetch(self, request: Request) -> FetchedBatch:
        if not request.number:
            self._batches = _batches(self.source, self.stopwatch, self.estimates)
        return next(self._batches)


def _batches(source: Source, stopwatch: Any, excerpts: bool) -> Iterator[FetchedBatch]:
    size = source.batch_size or 1
    count = 0
    given_up = False

    def counted() -> Iterator[Any]:
        nonlocal count, given_up
        for sample in source.dataset:
            count += 1
            yield sample
            if given_up := not source.is_wanted():
                return

    samples = counted()
    for number in itertools.count():
        before = count
        try:
            if excerpts:
                taken, cost = take_excerpt(samples, size, stopwatch)
            else:
                stopwatch.start()
                taken = list(itertools.islice(samples, size))
                cost = stopwatch.stop()
            if not taken or given_up or (source.drop_last and len(taken) < size):
                return
            places = list(range(before, before + len(taken)))
            whole = len(taken) == size
            item = taken if source.batched else taken[0]
            batch = timed_collate(source, item, places, cost, stopwatch)
        except Exception as error:
            failure = failure_of(error, f"reading sample {count}")
            yield FetchedBatch(number, None, stopwatch.stop(), failure)
            return
        yield FetchedBatch(number, *batch)
        if not whole:
            return
