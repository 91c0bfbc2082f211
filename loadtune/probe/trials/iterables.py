"""A trial's batches from an iterable dataset, each with its cost."""

from collections.abc import Iterator
from typing import Any

from loadtune.pipeline.fetch.iterable import IterableFetcher
from loadtune.pipeline.keys import Request
from loadtune.pipeline.source import Source, failure_of
from loadtune.pipeline.stage import NO_COST, FetchedBatch
from loadtune.probe.trials.partial_batches import take_excerpt, timed_collate


class TrialIterableFetcher(IterableFetcher):
    """Tells which sample a failure came at. With `excerpts`, it reads only part of each batch."""

    def __init__(self, source: Source, alone: bool, *, excerpts: bool = False) -> None:
        super().__init__(source, alone)
        self.estimates = excerpts
        self._samples_read = 0
        self._batch_start = 0
        self._estimate = NO_COST

    def open(self) -> None:
        self._samples_read = 0
        super().open()

    def fetch(self, request: Request) -> FetchedBatch:
        try:
            fetched = super().fetch(request)
        except StopIteration:
            raise
        except Exception as error:
            self.has_ended = True
            failure = failure_of(error, f"reading sample {self._samples_read}")
            return FetchedBatch(request.number, None, self.stopwatch.stop(), failure)
        if self.estimates:
            fetched.cost = self._estimate
        return fetched

    def _take(self, count: int) -> list[Any]:
        self._batch_start = self._samples_read
        if not self.estimates:
            return super()._take(count)
        samples, self._estimate = take_excerpt(self._samples(count), count, self.stopwatch)
        return samples

    def _samples(self, count: int) -> Iterator[Any]:
        for sample in super()._samples(count):
            self._samples_read += 1
            yield sample

    def _collate(self, samples: Any) -> Any:
        count = len(samples) if self.source.batched else 1
        positions = list(range(self._batch_start, self._batch_start + count))
        if not self.estimates:
            return self.source.collate(samples, positions)
        batch, self._estimate = timed_collate(
            self.source, samples, positions, self._estimate, self.stopwatch
        )
        return batch
