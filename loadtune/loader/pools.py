"""The readers of a map-style dataset: this thread, or worker processes."""

import math
import threading
from collections.abc import Iterator
from typing import Any, Protocol

import torch

from loadtune.loader.maker import Maker, Order, WorkerDataset
from loadtune.loader.tasks import Feed
from loadtune.loader.thread_pool import ThreadPool
from loadtune.records.config import Config
from loadtune.screen.source import Source
from loadtune.system import devices
from loadtune.system.random_streams import SideStreams
from loadtune.system.workers import Workers


class Pool(Protocol):
    @property
    def pids(self) -> list[int]: ...

    def begin(self, feed: Feed, seed: int | None) -> None: ...

    def take(self, seconds: float) -> Any:
        """The next Parcel, or NOTHING after `seconds`. Raises StopIteration when all are taken."""

    def is_ready(self) -> bool:
        """Whether `take` would give a good, pinned batch at once."""

    def close(self, grace: float = 0.0) -> None: ...


def pins(config: Config) -> bool:
    return config.pin_memory and devices.can_pin(devices.accelerator())


def open_pool(
    source: Source, config: Config, device: torch.device | None, worker_seed: int
) -> Pool:
    if config.num_workers:
        maker = Maker(source, use_gather=config.gather, alone=True)
        return WorkerPool(WorkerDataset(maker, disposable=False), config, device, worker_seed)
    if config.threads:
        return ThreadPool(source, config.threads, pins(config), device)
    return InlinePool(Maker(source, use_gather=config.gather), config, device)


class InlinePool:
    def __init__(self, maker: Maker, config: Config, device: torch.device | None) -> None:
        self.pids: list[int] = []
        self._maker = maker
        self._pins, self._device = pins(config), device
        self._side = None if self._maker.gathers else SideStreams()

    def begin(self, feed: Feed, seed: int | None) -> None:
        self._feed, self._seed = feed, seed

    def take(self, seconds: float) -> Any:
        position, keys = next(self._feed)
        # From a background thread, lending the streams would rewind the loop's own draws.
        if self._side is None or self._seed is None or threading.get_ident() != self._feed.thread:
            parcel = self._maker.make(position, keys, None)
        else:
            with self._side:
                parcel = self._maker.make(position, keys, self._seed)
        if self._pins:
            with devices.selected(self._device):
                return parcel.pin_memory()
        return parcel

    def is_ready(self) -> bool:
        return False

    def close(self, grace: float = 0.0) -> None:
        """There is nothing to stop."""


class _Orders:
    """The inner loader's sampler. Persistent workers get a new feed through it each epoch."""

    feed: Feed
    seed: int | None

    def __iter__(self) -> Iterator[Order]:
        return (Order(task.position, task.keys, self.seed) for task in self.feed)


class WorkerPool:
    def __init__(
        self,
        dataset: Any,
        config: Config,
        device: torch.device | None,
        seed: int,
        deadline: float = math.inf,
    ) -> None:
        self._deadline = deadline
        self._orders, self._device = _Orders(), device
        self._workers = Workers(
            dataset,
            method=dataset.source.method,
            seed=seed,
            sampler=None if dataset.source.iterable else self._orders,
            worker_init_fn=dataset.enter,
            in_order=dataset.source.in_order,
            num_workers=config.num_workers,
            prefetch_factor=config.prefetch_factor,
            persistent_workers=config.persistent_workers,
            pin_memory=pins(config),
        )
        self._pins = pins(config)
        self.take = self._workers.take
        self.close = self._workers.close

    @property
    def pids(self) -> list[int]:
        return self._workers.pids

    def is_ready(self) -> bool:
        return any(parcel.failure is None for parcel in self._workers.arrived_next())

    def begin(self, feed: Feed, seed: int | None) -> None:
        self._orders.feed, self._orders.seed = feed, seed
        with devices.selected(self._device if self._pins else None):
            self._workers.start_epoch(self._deadline)
