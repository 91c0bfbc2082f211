"""Readers for trials. None of them reads the user's own dataset object, unless it is tensors."""

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from loadtune.loader.maker import InWorker, Maker, WorkerDataset
from loadtune.loader.pools import Pool, WorkerPool, open_pool, pins
from loadtune.loader.tasks import Feed
from loadtune.probe.streams import InlineStream, StreamDataset, stream_parcels
from loadtune.records.config import Config
from loadtune.screen.copies import protected
from loadtune.screen.objects import array_addresses, walk
from loadtune.screen.source import Source
from loadtune.screen.tensors import plain_tensors
from loadtune.system import devices, fork
from loadtune.system.parcel import Parcel
from loadtune.system.workers import NOTHING

_CHUNK_SECONDS = 0.02
# An accelerator works while the next batch is read, and each chunk's end breaks that overlap.
_ACCELERATOR_CHUNK_SECONDS = 0.3
_MOST_IN_CHUNK = 32


@contextmanager
def trial_reader(
    source: Source, config: Config, device: torch.device, *, in_child: bool, deadline: float
) -> Iterator[Pool]:
    is_plain = plain_tensors(source) is not None
    with ExitStack() as stack:
        pool: Pool
        if config.num_workers:
            if source.method != "fork":
                # Spawning would move the user's tensors into shared memory.
                source = stack.enter_context(protected(source))
            dataset: InWorker = (
                StreamDataset(source, disposable=True)
                if source.iterable
                else WorkerDataset(source, use_gather=config.gather, disposable=True)
            )
            # Kept alive, so that they can be measured first and their stopping timed apart.
            alive = replace(config, persistent_workers=True)
            pool = WorkerPool(dataset, alive, device, time.perf_counter_ns() % 2**31, deadline)
        elif in_child and not is_plain and not config.threads:
            pool = LockStep(source, config, device)
        else:
            twin = source if is_plain else stack.enter_context(protected(source))
            pool = InlineStream(twin) if source.iterable else open_pool(twin, config, device, 0)
        stack.callback(pool.close)
        yield pool


class LockStep:
    """Stands in for 0 workers: a forked child reads while the loop stands still.

    `off_clock` is how far the real clock has run ahead of one that counts only the reading.
    """

    def __init__(self, source: Source, config: Config, device: torch.device) -> None:
        self._iterable, self._pins, self._device = source.iterable, pins(config), device
        self._child: fork.Child | None = fork.Child(
            partial(_serve, source, torch.get_num_threads())
        )
        self.pids = [self._child.pid]
        self.off_clock = 0.0
        self._ready: deque[Parcel] = deque()
        self._asked = False
        self._chunk = 1

    def begin(self, feed: Feed, seed: int | None) -> None:
        self._feed, self._restart = feed, True
        self._ready.clear()

    def take(self, seconds: float) -> Any:
        if not self._ready and not self._refill(seconds):
            return NOTHING
        parcel = self._ready.popleft()
        parcel.cost = parcel.cost._replace(cpu=min(parcel.cost.cpu, parcel.cost.seconds))
        if self._device.type == "cpu":
            self.off_clock -= parcel.cost.seconds
        else:
            time.sleep(parcel.cost.seconds)
        if self._pins:
            with devices.selected(self._device):
                return parcel.pin_memory()
        return parcel

    def close(self, grace: float = 0.0) -> None:
        child, self._child = self._child, None
        if child is not None:
            child.close()

    def _refill(self, seconds: float) -> bool:
        assert self._child is not None
        devices.synchronize(self._device)
        began = time.perf_counter()
        if not self._asked:
            wanted = (
                self._chunk if self._iterable else list(itertools.islice(self._feed, self._chunk))
            )
            if not wanted:
                raise StopIteration
            self._child.line.send((self._restart, wanted))
            self._asked, self._restart = True, False
        parcels = self._child.receive(seconds)
        self.off_clock += time.perf_counter() - began
        if parcels is NOTHING:
            return False
        self._asked = False
        if not parcels:
            raise StopIteration
        self._ready.extend(parcels)
        span = _CHUNK_SECONDS if self._device.type == "cpu" else _ACCELERATOR_CHUNK_SECONDS
        slowest = max(parcel.cost.seconds for parcel in self._ready)
        self._chunk = min(_MOST_IN_CHUNK, 4 * self._chunk, math.ceil(span / max(slowest, 1e-6)))
        return True


def _serve(source: Source, threads: int, line: fork.Line) -> None:
    fork.own_memory(array_addresses(walk(source)))

    def serve() -> None:
        torch.set_num_threads(threads)
        maker = Maker(source, use_gather=False, alone=True)
        stream: Iterator[Parcel] = iter(())
        while True:
            restart, wanted = line.receive()
            if source.iterable:
                stream = stream_parcels(source, alone=True) if restart else stream
                parcels = list(itertools.islice(stream, wanted))
            else:
                parcels = [maker.make(position, keys, None) for position, keys in wanted]
            line.send([_ByValue(parcel) for parcel in parcels])

    # A new thread gets new OpenMP threads, so the dataset has as many as in the main process.
    thread = threading.Thread(target=serve)
    thread.start()
    thread.join()


class _ByValue:
    """Arrives as a Parcel, without the shared memory that a worker's would use."""

    def __init__(self, parcel: Parcel) -> None:
        self._parcel = parcel

    def __reduce__(self) -> tuple[Any, ...]:
        parcel = self._parcel
        batch = devices.map_tensors(parcel.batch, _own_storage)
        return Parcel, (parcel.position, batch, parcel.cost, parcel.failure)


def _own_storage(part: Any) -> Any:
    """Pickling a slice would send all of the tensor that it is cut from."""
    is_dense = (
        isinstance(part, torch.Tensor) and part.layout == torch.strided and not part.is_nested
    )
    return part.clone() if is_dense and part.untyped_storage().nbytes() > part.nbytes else part
