"""The reader that splits each batch between threads."""

import math
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from itertools import takewhile
from typing import Any

import torch

from loadtune.pipeline.keys import Request
from loadtune.pipeline.readers.reader import Plan, Reader, Seed
from loadtune.pipeline.source import failure_of
from loadtune.pipeline.stage import FetchedBatch
from loadtune.records.errors import cause_of, describe_error
from loadtune.system.accelerator import devices
from loadtune.system.clock import thread_time
from loadtune.system.process.failures import Failure, ReaderLost
from loadtune.system.process.workers import NOTHING
from loadtune.system.stopwatch import Cost, Stopwatch

# As many as two of torch's workers keep.
_LEAST_BATCHES_AHEAD = 4
# Rule of thumb: with this many parts queued for each, no thread is idle between two batches.
_PARTS_FOR_EACH_THREAD = 3


class _Batch:
    """One batch, while threads read its parts."""

    def __init__(self, request: Request, parts: int) -> None:
        self.request = request
        self.is_wanted = True
        self.samples: list[Any] = [None] * parts
        self.failures: dict[int, Failure] = {}
        self.costs: list[Cost] = []
        self.lock = threading.Lock()
        self.ready = threading.Event()
        self.fetched: FetchedBatch | None = None
        self.fault: BaseException | None = None

    def part_ended(self, task: Future[None]) -> None:
        """Passes on a task's exception, which the executor would keep to itself."""
        error = None if task.cancelled() else task.exception()
        if error is not None:
            self.fault = error
            self.ready.set()


class ThreadReader(Reader):
    """Fetches in threads. They share the global generators, so a request's seed cannot apply."""

    def __init__(self, plan: Plan, seed: Seed) -> None:
        source = plan.fetcher(plan.source, False).source_for_threads()
        threads = plan.config.threads
        self._source = source
        self._threads = threads
        # A new thread's current GPU is the first one, whichever the loop has chosen.
        device = devices.with_index(plan.device or devices.accelerator()) if plan.pins else None
        self._plan = replace(plan, device=device)
        self._splits = source.reads_one_by_one
        self._executor = ThreadPoolExecutor(threads, "loadtune", _use_one_core, (_openmp(),))
        self._pending: deque[_Batch] = deque()
        self._parts_ahead = 0

    def begin(self, requests: Iterator[Request]) -> None:
        self._drop_pending()
        self._requests = requests
        self._fill()

    def hand_out(self) -> None:
        self._fill()

    def take(self, seconds: float) -> Any:
        if not self._pending:
            raise StopIteration
        if not self._pending[0].ready.wait(seconds):
            return NOTHING
        if (fault := self._pending[0].fault) is not None:
            raise ReaderLost(
                f"a reading thread failed: {describe_error(fault)}", cause_of(fault)
            ) from fault
        batch = self._pending.popleft()
        self._parts_ahead -= len(batch.costs)
        self._fill()
        return batch.fetched

    def is_ready(self) -> bool:
        fetched = self._pending[0].fetched if self._pending else None
        return self._plan.pins and fetched is not None and fetched.failure is None

    def close(self, grace: float = 0.0) -> None:
        """Ends the threads. They cannot be killed, so with no grace they finish unattended."""
        self._drop_pending()
        self._executor.shutdown(wait=grace > 0, cancel_futures=True)

    def _drop_pending(self) -> None:
        while self._pending:
            self._pending.pop().is_wanted = False
        self._parts_ahead = 0

    def _fill(self) -> None:
        least_parts = _PARTS_FOR_EACH_THREAD * self._threads
        while len(self._pending) < _LEAST_BATCHES_AHEAD or self._parts_ahead < least_parts:
            request = next(self._requests, None)
            if request is None:
                return
            parts = [request.keys]
            if self._splits and isinstance(request.keys, list) and request.keys:
                size = math.ceil(len(request.keys) / self._threads)
                parts = [request.keys[at : at + size] for at in range(0, len(request.keys), size)]
            batch = _Batch(request, len(parts))
            self._pending.append(batch)
            self._parts_ahead += len(parts)
            for place, keys in enumerate(parts):
                task = self._executor.submit(self._read, batch, place, keys)
                task.add_done_callback(batch.part_ended)

    def _read(self, batch: _Batch, place: int, keys: Any) -> None:
        stopwatch = Stopwatch(queueing=False)
        stopwatch.start()
        try:
            wanted = takewhile(lambda _: batch.is_wanted, keys) if self._splits else keys
            batch.samples[place] = self._source.read(wanted)
        except BaseException as error:
            batch.failures[place] = failure_of(error, "making a batch")
        with batch.lock:
            batch.costs.append(stopwatch.stop())
            is_last = len(batch.costs) == len(batch.samples)
        if is_last and batch.is_wanted:
            batch.fetched = self._finish(batch)
            batch.ready.set()

    def _finish(self, batch: _Batch) -> FetchedBatch:
        number = batch.request.number
        keys = batch.request.keys
        cpu = thread_time()
        fetched = FetchedBatch(number, None, batch.costs[0])
        if batch.failures:
            fetched.failure = batch.failures[min(batch.failures)]
            return fetched
        parts = batch.samples
        batch.samples = []
        try:
            samples = [sample for part in parts for sample in part] if self._splits else parts[0]
            fetched.batch = self._source.collate(samples, keys)
            fetched = self._plan.pinned(fetched)
        except BaseException as error:
            fetched.failure = failure_of(error, "making a batch")
        cpu = thread_time() - cpu
        fetched.cost = Cost(
            began=min(cost.began for cost in batch.costs),
            seconds=sum(cost.seconds for cost in batch.costs) + cpu,
            cpu=sum(cost.cpu for cost in batch.costs) + cpu,
            waiting=sum(cost.waiting for cost in batch.costs),
        )
        return fetched


@cache
def _openmp() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="openmp")


def _use_one_core(openmp: Any) -> None:
    """Limits this thread to one core. `torch.set_num_threads` would limit the user's too."""
    # torch sets each thread's count on first use, which would undo the limit.
    torch.get_num_threads()
    openmp.limit(limits=1)
