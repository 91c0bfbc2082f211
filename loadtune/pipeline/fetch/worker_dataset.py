"""What torch's workers run: a fetcher inside its hooks."""

import itertools
from collections.abc import Iterator, Sequence

import torch

from loadtune.pipeline.channels.channel import Channel
from loadtune.pipeline.fetch.map_style import Fetcher
from loadtune.pipeline.hooks import FetchHook, start_worker, with_hooks
from loadtune.pipeline.keys import Request
from loadtune.pipeline.seeding import WorkerSeeds
from loadtune.pipeline.stage import FetchedBatch
from loadtune.system.clock import process_time
from loadtune.system.rng import RngState


class WorkerDataset(torch.utils.data.Dataset[FetchedBatch]):
    """The dataset that torch's workers index, with a request as the index."""

    def __init__(
        self,
        fetcher: Fetcher,
        hooks: Sequence[FetchHook],
        channel: Channel,
        seeds: WorkerSeeds | None,
    ) -> None:
        self._fetcher = fetcher
        self._hooks = hooks
        self._channel = channel
        self._seeds = seeds
        self._fetch = with_hooks(hooks, fetcher.source, fetcher.fetch)
        self._worker = 0
        self._cpu_at_last_batch: float | None = None

    def enter_worker(self, worker: int) -> None:
        self._worker = worker
        self._channel.on_worker_start()
        start_worker(self._hooks, self._fetcher.source, self._run_worker_init_fn)

    def __getitem__(self, request: Request) -> FetchedBatch:
        if self._seeds is not None:
            request = self._seeds.applied_to(request)
        fetched = self._fetch(request)
        if self._seeds is not None:
            fetched.notes |= self._seeds.take_notes()
        # All CPU time since the last batch takes in the cost of sending that one.
        cpu = process_time()
        if self._cpu_at_last_batch is not None and not self._fetcher.estimates:
            fetched.cost = fetched.cost._replace(cpu=cpu - self._cpu_at_last_batch)
        self._cpu_at_last_batch = cpu
        fetched.worker = self._worker
        fetched.channel = self._channel
        return fetched

    def _run_worker_init_fn(self) -> None:
        before = RngState()
        self._fetcher.source.enter_worker(self._worker)
        if self._seeds is not None:
            self._seeds.publish(self._worker, before)


class IterableWorkerDataset(WorkerDataset, torch.utils.data.IterableDataset[FetchedBatch]):
    """The same for an iterable dataset, whose fetcher ends with StopIteration."""

    def __iter__(self) -> Iterator[FetchedBatch]:
        return map(self.__getitem__, (Request(number, None) for number in itertools.count()))
