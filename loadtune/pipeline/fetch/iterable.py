"""From an iterable dataset's samples to batches."""

import itertools
from collections.abc import Iterator
from typing import Any

from loadtune.pipeline.fetch.map_style import Fetcher
from loadtune.pipeline.keys import Request
from loadtune.pipeline.source import Source
from loadtune.pipeline.stage import FetchedBatch


class IterableFetcher(Fetcher):
    """Batches an iterable dataset as torch does: for trials, for resuming and for added workers.

    Request 0 starts a pass, and `fetch` raises StopIteration at its end.
    """

    def __init__(self, source: Source, alone: bool) -> None:
        super().__init__(source, alone)
        self.iterator: Iterator[Any] = iter(())
        # How many batches this pass has begun.
        self.batches = 0
        self.has_ended = False

    def open(self) -> None:
        """Starts a pass."""
        self.iterator = self._new_iterator()
        self.batches = 0
        self.has_ended = False

    def fetch(self, request: Request) -> FetchedBatch:
        self.stopwatch.start()
        if not request.number:
            self.open()
        made = [] if self.has_ended else self.read_batch()
        if not made:
            raise StopIteration
        return FetchedBatch(request.number, made[0], self.stopwatch.stop())

    def read_batch(self) -> list[Any]:
        """Returns a list that holds the next batch, or nothing. A batch may itself be None."""
        source = self.source
        size = source.batch_size or 1
        self.batches += 1
        samples = self._take(size)
        self.has_ended = len(samples) < size
        if not samples or (self.has_ended and source.drop_last) or not source.is_wanted():
            return []
        return [self._collate(samples if source.batched else samples[0])]

    def _new_iterator(self) -> Iterator[Any]:
        return iter(self.source.dataset)

    def _take(self, count: int) -> list[Any]:
        return list(self._samples(count))

    def _samples(self, count: int) -> Iterator[Any]:
        # `islice` would call `iter` again, which rewinds a dataset that is its own iterator.
        return map(next, self.source.while_wanted(itertools.repeat(self.iterator, count)))

    def _collate(self, samples: Any) -> Any:
        return self.source.collate_fn(samples)
