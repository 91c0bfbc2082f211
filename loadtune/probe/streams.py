"""Timed batches from an iterable dataset."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from loadtune.loader.maker import InWorker
from loadtune.loader.tasks import Feed
from loadtune.screen.source import ReadError, Source
from loadtune.system.failure import Failure
from loadtune.system.parcel import Parcel
from loadtune.system.usage import Stopwatch


def stream_parcels(source: Source, *, alone: bool) -> Iterator[Parcel]:
    size, stopwatch, read = source.batch_size or 1, Stopwatch(alone=alone), 0
    samples: Iterator[Any] | None = None
    for position in itertools.count():
        stopwatch.start()
        taken: list[Any] = []
        try:
            samples = iter(source.dataset) if samples is None else samples
            for sample in itertools.islice(samples, size):
                taken.append(sample)
            if not taken or (source.drop_last and len(taken) < size):
                return
            places = list(range(read, read + len(taken)))
            batch = source.collate(taken if source.batched else taken[0], places)
        except Exception as error:
            failure = Failure(error, f"reading sample {read + len(taken)}")
            failure = error.failure if isinstance(error, ReadError) else failure
            yield Parcel(position, None, stopwatch.stop(), failure)
            return
        read += len(taken)
        yield Parcel(position, batch, stopwatch.stop())
        if len(taken) < size:
            return


class StreamDataset(InWorker, torch.utils.data.IterableDataset[Parcel]):
    def __iter__(self) -> Iterator[Parcel]:
        return map(self.stamp, stream_parcels(self.source, alone=True))


class InlineStream:
    def __init__(self, source: Source) -> None:
        self._source = source
        self.pids: list[int] = []

    def begin(self, feed: Feed, seed: int | None) -> None:
        self._parcels = stream_parcels(self._source, alone=False)

    def take(self, seconds: float) -> Parcel:
        return next(self._parcels)

    def close(self, grace: float = 0.0) -> None:
        self._parcels = iter(())
