"""The reader that fetches in torch's worker processes."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from loadtune.pipeline.channels.channel import Channel, unshare
from loadtune.pipeline.fetch.worker_dataset import IterableWorkerDataset, WorkerDataset
from loadtune.pipeline.keys import Request
from loadtune.pipeline.readers.reader import Plan, Reader, Seed
from loadtune.pipeline.seeding import WorkerSeeds
from loadtune.pipeline.stage import RECEIVING
from loadtune.records.errors import NO_DESCRIPTORS, NO_DESCRIPTORS_TO_PIN, cause_of
from loadtune.system.accelerator import devices
from loadtune.system.process.failures import ReaderLost
from loadtune.system.process.workers import NOTHING, SharedFlag, WorkerPool


class _EpochSampler:
    """The workers' sampler. Persistent workers find each epoch's requests through it."""

    requests: Iterator[Request]

    def __iter__(self) -> Iterator[Request]:
        return self.requests


class WorkerReader(Reader):
    """Fetches in torch's worker processes. None is started after `deadline`."""

    def __init__(self, plan: Plan, seed: Seed, deadline: float = math.inf) -> None:
        config = plan.config
        self._plan = plan
        self._deadline = deadline
        self._cancelled = SharedFlag(plan.source.method)
        self._sampler = _EpochSampler()
        source = plan.source
        # The user's own workers finish each batch, as torch's do, unless one may be a mere guess.
        if not plan.is_asked_for or config.across_epochs:
            source = replace(source, is_cancelled=self._cancelled.is_set)
        seeds = None
        if source.worker_init_fn is not None and not source.iterable:
            seeds = WorkerSeeds(config.num_workers, plan.is_asked_for)
        channel = plan.channel() if plan.channel else Channel()
        kind = IterableWorkerDataset if source.iterable else WorkerDataset
        dataset = kind(plan.fetcher(source, True), plan.fetch_hooks, channel, seeds)
        self._workers = WorkerPool(
            dataset,
            method=source.method,
            seed=seed,
            asked=plan.is_asked_for,
            sampler=None if source.iterable else self._sampler,
            worker_init_fn=dataset.enter_worker,
            in_order=source.in_order,
            num_workers=config.num_workers,
            prefetch_factor=config.prefetch_factor,
            persistent_workers=plan.keeps_reader,
            pin_memory=plan.pins,
        )

    def begin(self, requests: Iterator[Request]) -> None:
        self._cancelled.clear()
        self._start_epoch(requests)

    def restart(self, requests: Iterator[Request]) -> None:
        self._cancelled.set()
        try:
            self._start_epoch(requests)
        finally:
            self._cancelled.clear()

    def hand_out(self) -> None:
        self._workers.hand_out()

    def take(self, seconds: float) -> Any:
        fetched = self._workers.take(seconds)
        if fetched is NOTHING:
            return fetched
        if fetched.failure is not None and fetched.failure.doing == RECEIVING:
            self._workers.raise_if_one_died()
            if self._plan.pins:
                message = f"on the thread that pins batches, {fetched.failure}"
                lacks_descriptors = cause_of(fetched.failure.error) == NO_DESCRIPTORS
                cause = NO_DESCRIPTORS_TO_PIN if lacks_descriptors else "pinning"
                raise ReaderLost(message, cause) from fetched.take_error()
        unshare(() if self._plan.is_asked_for else fetched.tensors)
        return fetched

    def is_ready(self) -> bool:
        return any(fetched.failure is None for fetched in self._workers.arrived_next())

    def cancel(self) -> None:
        self._cancelled.set()

    def close(self, grace: float = 0.0) -> None:
        if not self._plan.is_asked_for:
            # A loop that breaks off does not wait for batches that the user never asked for.
            self.cancel()
        self._workers.close(grace)

    def _start_epoch(self, requests: Iterator[Request]) -> None:
        self._sampler.requests = requests
        with devices.selected(self._plan.device if self._plan.pins else None):
            self._workers.start_epoch(self._deadline)
        self.pids = self._workers.pids
