"""Reads with threads. Each batch is split between them, so the first one comes early too."""

import math
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import takewhile
from typing import Any

import torch

from loadtune.loader.tasks import Feed, Task
from loadtune.screen.source import ReadError, Source
from loadtune.system import devices
from loadtune.system.failure import Failure
from loadtune.system.parcel import Parcel
from loadtune.system.usage import Cost, Stopwatch
from loadtune.system.workers import NOTHING

_LEAST_BATCHES_AHEAD = 4


class _Batch:
    def __init__(self, task: Task, parts: int) -> None:
        self.task = task
        self.samples: list[Any] = [None] * parts
        self.failures: dict[int, Failure] = {}
        self.costs: list[Cost] = []
        self.lock = threading.Lock()
        self.ready = threading.Event()
        self.parcel: Parcel | None = None


class ThreadPool:
    def __init__(self, source: Source, threads: int, pins: bool, device: torch.device | None):
        self.pids: list[int] = []
        self._source, self._threads, self._pins = source, threads, pins
        # A new thread's current GPU is the first one, whichever the loop has chosen.
        self._device = devices.with_index(device or devices.accelerator()) if pins else None
        self._splits = source.reads_one_by_one
        self._executor = ThreadPoolExecutor(threads, "loadtune", _use_one_core, (_openmp(),))
        self._pending: deque[_Batch] = deque()
        self._parts_ahead = 0
        self._open = True

    def begin(self, feed: Feed, seed: int | None) -> None:
        """Threads share the global random streams, so `seed` cannot apply."""
        self._feed = feed
        self._fill()

    def take(self, seconds: float) -> Any:
        if not self._pending:
            raise StopIteration
        if not self._pending[0].ready.wait(seconds):
            return NOTHING
        batch = self._pending.popleft()
        self._parts_ahead -= len(batch.costs)
        self._fill()
        return batch.parcel

    def is_ready(self) -> bool:
        parcel = self._pending[0].parcel if self._pending else None
        return self._pins and parcel is not None and parcel.failure is None

    def close(self, grace: float = 0.0) -> None:
        """A thread cannot be killed. With no grace, each is left to finish its sample."""
        self._open = False
        self._executor.shutdown(wait=grace > 0, cancel_futures=True)
        self._pending.clear()

    def _fill(self) -> None:
        while len(self._pending) < _LEAST_BATCHES_AHEAD or self._parts_ahead < 3 * self._threads:
            task = next(self._feed, None)
            if task is None:
                return
            parts = [task.keys]
            if self._splits and isinstance(task.keys, list) and task.keys:
                size = math.ceil(len(task.keys) / self._threads)
                parts = [task.keys[at : at + size] for at in range(0, len(task.keys), size)]
            batch = _Batch(task, len(parts))
            self._pending.append(batch)
            self._parts_ahead += len(parts)
            for place, keys in enumerate(parts):
                self._executor.submit(self._read, batch, place, keys)

    def _read(self, batch: _Batch, place: int, keys: Any) -> None:
        stopwatch = Stopwatch(queueing=False)
        stopwatch.start()
        try:
            wanted = takewhile(lambda _: self._open, keys) if self._splits else keys
            batch.samples[place] = self._source.read(wanted)
        except BaseException as error:
            batch.failures[place] = _failure(error)
        with batch.lock:
            batch.costs.append(stopwatch.stop())
            is_last = len(batch.costs) == len(batch.samples)
        if is_last and self._open:
            batch.parcel = self._finish(batch)
            batch.ready.set()

    def _finish(self, batch: _Batch) -> Parcel:
        position, keys = batch.task
        cpu = time.thread_time()
        parcel = Parcel(position, None, batch.costs[0])
        if batch.failures:
            parcel.failure = batch.failures[min(batch.failures)]
            return parcel
        parts, batch.samples = batch.samples, []
        try:
            samples = [sample for part in parts for sample in part] if self._splits else parts[0]
            parcel.batch = self._source.collate(samples, keys)
            if self._pins:
                with devices.selected(self._device):
                    parcel = parcel.pin_memory()
        except BaseException as error:
            parcel.failure = _failure(error)
        cpu = time.thread_time() - cpu
        began, seconds, cpus, waits = zip(*batch.costs, strict=True)
        parcel.cost = Cost(min(began), sum(seconds) + cpu, sum(cpus) + cpu, sum(waits))
        return parcel


def _failure(error: BaseException) -> Failure:
    return error.failure if isinstance(error, ReadError) else Failure(error, "making a batch")


@cache
def _openmp() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="openmp")


def _use_one_core(openmp: Any) -> None:
    """As in a worker. `torch.set_num_threads` would also change the user's own threads."""
    # torch sets each thread's count on first use, which would undo the limit.
    torch.get_num_threads()
    openmp.limit(limits=1)
