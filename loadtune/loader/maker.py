"""Makes one batch. Workers import this, so it stays light."""

import time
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
    def __init__(self, source: Source, *, use_gather: bool, alone: bool = False) -> None:
        self.source = source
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
                batch = source.collate(source.read(keys), keys)
            except ReadError as error:
                failure = error.failure
        return Parcel(position, batch, self._stopwatch.stop(), failure)


class InWorker:
    """What a worker does around each batch. A `disposable` one shares no file position."""

    def __init__(self, source: Source, *, disposable: bool) -> None:
        self.source, self._disposable = source, disposable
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
        if mark is not None:
            parcel.cost = parcel.cost._replace(cpu=self._cpu_mark - mark)
        parcel.worker = self._worker
        return parcel


class WorkerDataset(InWorker, torch.utils.data.Dataset[Parcel]):
    def __init__(self, source: Source, *, use_gather: bool, disposable: bool) -> None:
        super().__init__(source, disposable=disposable)
        self._maker = Maker(source, use_gather=use_gather, alone=True)

    def __getitem__(self, order: Order) -> Parcel:
        return self.stamp(self._maker.make(*order))
