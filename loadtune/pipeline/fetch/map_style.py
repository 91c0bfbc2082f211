"""From keys to samples to a batch. This is all that runs in a worker."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from loadtune.pipeline.channels.channel import Channel
from loadtune.pipeline.hooks import Hook, fetch_through
from loadtune.pipeline.keys import Request
from loadtune.pipeline.seeding import WorkerSeeds
from loadtune.pipeline.source import ReadError, Source
from loadtune.pipeline.stage import FetchedBatch
from loadtune.system.clock import perf_counter, process_time
from loadtune.system.rng import RngState, derive_seed
from loadtune.system.stopwatch import Stopwatch
from loadtune.system.twisters import drawn_since

# A note: the global generators that making the batch drew from.
DRAWN = "drawn"


class Fetcher:
    """Reads and collates a batch. `alone` says that its process does nothing else."""

    # Whether the user's code runs, and may draw random numbers.
    draws = True
    # Whether its costs are scaled up from a part of the batch.
    estimates = False

    def __init__(self, source: Source, alone: bool) -> None:
        self.source = source
        self.stopwatch = Stopwatch(alone=alone)

    def enter_worker(self, worker: int) -> None:
        self.source.enter_worker(worker)

    def source_for_threads(self) -> Source:
        """What threads read from. They split each batch between them, and so call no `fetch`."""
        return self.source

    def fetch(self, request: Request) -> FetchedBatch:
        self.stopwatch.start()
        try:
            batch = self._batch(request)
        except ReadError as error:
            return FetchedBatch(request.number, None, self.stopwatch.stop(), error.failure)
        fetched = FetchedBatch(request.number, batch, self.stopwatch.stop())
        if self.draws and request.seed is not None:
            fetched.notes[DRAWN] = drawn_since(derive_seed(request.seed, request.number))
        return fetched

    def _batch(self, request: Request) -> Any:
        if self.draws:
            request.seed_rngs()
        return self.source.collate(self.source.read(request.keys), request.keys)


class HeraldingFetcher(Fetcher):
    """If its first batch proves to take over `seconds`, it tells `on_slow` between two samples,
    with the batch's keys and the time that each has taken."""

    def __init__(
        self, seconds: float, on_slow: Callable[[Any, float], None], source: Source, alone: bool
    ) -> None:
        super().__init__(source, alone)
        self._seconds = seconds
        self._on_slow = on_slow
        self._is_first = True

    def _batch(self, request: Request) -> Any:
        is_first = self._is_first
        self._is_first = False
        if not (is_first and self.source.reads_one_by_one and type(request.keys) is list):
            return super()._batch(request)
        request.seed_rngs()
        return self.source.collate(self.source.read(self._timed(request.keys)), request.keys)

    def _timed(self, keys: list[Any]) -> Iterator[Any]:
        rest = iter(keys)
        # The first sample may only have set things up.
        yield from itertools.islice(rest, 1)
        began = perf_counter()
        for count, key in enumerate(rest, 1):
            yield key
            if (took := perf_counter() - began) > self._seconds:
                self._on_slow(keys, took / count)
                yield from rest


class WorkerDataset(torch.utils.data.Dataset[FetchedBatch]):
    """What torch's workers index, with a request as the index."""

    def __init__(
        self, fetcher: Fetcher, hooks: Sequence[Hook], channel: Channel, seeds: WorkerSeeds | None
    ) -> None:
        self._fetcher = fetcher
        self._worker = 0
        self._hooks = hooks
        self._channel = channel
        self._seeds = seeds
        self._cpu_mark: float | None = None

    def enter(self, worker: int) -> None:
        self._worker = worker
        self._channel.on_worker_start()
        for hook in self._hooks:
            hook.on_worker_start(self._fetcher.source)
        before = RngState()
        self._fetcher.enter_worker(worker)
        if self._seeds is not None:
            self._seeds.publish(worker, before)

    def __getitem__(self, request: Request) -> FetchedBatch:
        if self._seeds is not None:
            request = self._seeds.applied_to(request)
        fetched = fetch_through(self._hooks, self._fetcher.source, request, self._fetcher.fetch)
        if self._seeds is not None:
            fetched.notes |= self._seeds.take_notes()
        # All CPU time since the last batch takes in the cost of sending that one.
        mark = self._cpu_mark
        self._cpu_mark = process_time()
        if mark is not None and not self._fetcher.estimates:
            fetched.cost = fetched.cost._replace(cpu=self._cpu_mark - mark)
        fetched.worker = self._worker
        fetched.channel = self._channel
        return fetched


class IterableWorkerDataset(WorkerDataset, torch.utils.data.IterableDataset[FetchedBatch]):
    """The same for an iterable dataset, whose fetcher ends with StopIteration."""

    def __iter__(self) -> Iterator[FetchedBatch]:
        return map(self.__getitem__, (Request(number, None) for number in itertools.count()))
