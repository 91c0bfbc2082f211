"""Timed batches from an iterable dataset."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from loadtune.loader.maker import InWorker
from loadtune.loader.tasks import Feed
from loadtune.probe.excerpts import take_excerpt, timed_collate
from loadtune.screen.source import ReadError, Source
from loadtune.system.failure import Failure
from loadtune.system.parcel import Parcel
from loadtune.system.usage import Stopwatch

Wanted = Callable[[], bool]


class _Samples:
    """A stream's samples, counted. It ends early once `wanted()` is false."""

    def __init__(self, dataset: Any, wanted: Wanted | None) -> None:
        self.count, self.given_up = 0, False
        self._dataset, self._wanted = dataset, wanted

    def __iter__(self) -> Iterator[Any]:
        for sample in self._dataset:
            self.count += 1
            yield sample
            if self._wanted is not None and not self._wanted():
                self.given_up = True
                return


def stream_parcels(
    source: Source, *, alone: bool, excerpts: bool = False, wanted: Wanted | None = None
) -> Iterator[Parcel]:
    size, stopwatch = source.batch_size or 1, Stopwatch(alone=alone)
    counted = _Samples(source.dataset, wanted)
    samples = iter(counted)
    for position in itertools.count():
        before = counted.count
        try:
            if excerpts:
                taken, cost = take_excerpt(samples, size, stopwatch)
            else:
                stopwatch.start()
                taken, cost = list(itertools.islice(samples, size)), stopwatch.stop()
            if not taken or counted.given_up or (source.drop_last and len(taken) < size):
                return
            places = list(range(before, before + len(taken)))
            batch, cost = timed_collate(
                source, taken if source.batched else taken[0], places, cost, stopwatch
            )
        except Exception as error:
            failure = Failure(error, f"reading sample {counted.count}")
            failure = error.failure if isinstance(error, ReadError) else failure
            yield Parcel(position, None, stopwatch.stop(), failure)
            return
        yield Parcel(position, batch, cost)
        if len(taken) < size:
            return


class StreamDataset(InWorker, torch.utils.data.IterableDataset[Parcel]):
    """A trial's worker, reading its share of a stream."""

    def __init__(self, source: Source, *, excerpts: bool, wanted: Wanted) -> None:
        super().__init__(source, disposable=True, counts_sending=not excerpts)
        self._excerpts, self._wanted = excerpts, wanted

    def __iter__(self) -> Iterator[Parcel]:
        parcels = stream_parcels(
            self.source, alone=True, excerpts=self._excerpts, wanted=self._wanted
        )
        return map(self.stamp, parcels)


class InlineStream:
    """A pool that reads a stream on this thread."""

    def __init__(self, source: Source, *, excerpts: bool, wanted: Wanted | None) -> None:
        self._source, self._excerpts, self._wanted = source, excerpts, wanted
        self.pids: list[int] = []

    def begin(self, feed: Feed, seed: int | None) -> None:
        self._parcels = stream_parcels(
            self._source, alone=False, excerpts=self._excerpts, wanted=self._wanted
        )

    def take(self, seconds: float) -> Parcel:
        return next(self._parcels)

    def is_ready(self) -> bool:
        return False

    def close(self, grace: float = 0.0) -> None:
        self._parcels = iter(())
