"""Makes one batch. Workers import this, so it stays light."""

import time
from collections.abc import Callable
from itertools import takewhile
from typing import Any, NamedTuple

import torch

from loadtune.screen.source import ReadError, Source
from loadtune.screen.tensors import gather, plain_tensors
from loadtune.system import fork
from loadtune.system.parcel import Parcel
from loadtune.system.random_streams import derive_seed, seed_streams
from loadtune.system.usage import Stopwatch


class Order(NamedTuple):
    """`seed` stands for the epoch and the rank. None leaves the random streams alone."""

    position: int
    keys: Any
    seed: int | None


class Maker:
    """Once `wanted()` is false, it gives up between two samples and makes empty parcels."""

    def __init__(
        self,
        source: Source,
        *,
        use_gather: bool,
        alone: bool = False,
        wanted: Callable[[], bool] | None = None,
    ) -> None:
        self.source = source
        self._wanted = wanted
        self.gathers = use_gather and plain_tensors(source) is not None
        self._stopwatch = Stopwatch(alone=alone)

    def make(self, position: int, keys: Any, seed: int | None) -> Parcel:
        source, batch, failure = self.source, None, None
        self._stopwatch.start()
        if self.gathers:
            batch = gather(source.dataset, keys)
        if batch is None:
            if seed is not None:
                seed_streams(derive_seed(seed, position))
            try:
                batch = self._read_and_collate(keys)
            except ReadError as error:
                failure = error.failure
        return Parcel(position, batch, self._stopwatch.stop(), failure)

    def _read_and_collate(self, keys: Any) -> Any:
        source, wanted = self.source, self._wanted
        if wanted is None or not source.reads_one_by_one:
            return source.collate(source.read(keys), keys) if not wanted or wanted() else None
        samples = source.read(takewhile(lambda _: wanted(), keys))
        return source.collate(samples, keys) if wanted() else None


class InWorker:
    """What a worker does around each batch. A `disposable` one shares no file position."""

    def __init__(self, source: Source, *, disposable: bool, counts_sending: bool = True) -> None:
        self.source, self._disposable, self._counts_sending = source, disposable, counts_sending
        self._worker = 0
        self._cpu_mark: float | None = None

    def enter(self, worker: int) -> None:
        self._worker = worker
        if self._disposable:
            fork.own_files()
        self.source.enter_worker(worker)

    def stamp(self, parcel: Parcel) -> Parcel:
        """Counts all CPU time since the last batch, which takes in the cost of sending it."""
        mark, self._cpu_mark = self._cpu_mark, time.process_time()
        if mark is not None and self._counts_sending:
            parcel.cost = parcel.cost._replace(cpu=self._cpu_mark - mark)
        parcel.worker = self._worker
        return parcel


class WorkerDataset(InWorker, torch.utils.data.Dataset[Parcel]):
    def __init__(self, maker: Maker, *, disposable: bool, counts_sending: bool = True) -> None:
        super().__init__(maker.source, disposable=disposable, counts_sending=counts_sending)
        self._maker = maker

    def __getitem__(self, order: Order) -> Parcel:
        return self.stamp(self._maker.make(*order))
