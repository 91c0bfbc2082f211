"""`threads`: each batch is split between threads, so the first one comes early too."""

import math
import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from itertools import takewhile
from typing import Any

import torch

from loadtune.levers.lever import BatchCosts, CostModel, Job, Lever, Space
from loadtune.pipeline.keys import Request, RequestQueue
from loadtune.pipeline.readers import Plan, Reader
from loadtune.pipeline.source import failure_of
from loadtune.pipeline.stage import FetchedBatch
from loadtune.records.config import Config, kind_of
from loadtune.records.errors import describe_error
from loadtune.system.accelerator import devices
from loadtune.system.clock import thread_time
from loadtune.system.process.failures import Failure, ReaderLost
from loadtune.system.process.workers import NOTHING
from loadtune.system.stopwatch import Cost, Stopwatch

# Steps of a half or less: a thread too many costs little.
_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
# Round figures for CPython's executor: handing a thread a task, and starting one.
_TASK_SECONDS = 3e-5
_START_SECONDS = 2e-4
# As many as two of torch's workers keep.
_LEAST_BATCHES_AHEAD = 4


class Threads(Lever):
    """They cost almost nothing to start or to send from, but share the GIL and the random state."""

    field = "threads"
    hint = "threads-would-help"

    def fits(self, job: Job) -> bool:
        return not job.source.iterable

    def install(self, plan: Plan) -> Plan:
        return replace(plan, reader=_ThreadReader, starts_threads=True)

    def values(self, base: Config, space: Space) -> tuple[int, ...]:
        return () if kind_of(base) else _COUNTS

    def predict(self, parts: BatchCosts, config: Config, model: CostModel) -> BatchCosts:
        count = config.threads
        tasks = min(count, model.work.batch_size or 1) * _TASK_SECONDS
        parts = parts._replace(readers=count, threaded=True, send=tasks, receive=tasks)
        return parts._replace(startup=count * _START_SECONDS, storage=model.storage_pace(count))

    def is_predictable(self, model: CostModel) -> bool:
        """Whether CPU work gains depends on the GIL, which only a trial can tell."""
        return model.costs.batch_wait > model.costs.batch_cpu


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
        """An executor keeps a task's exception to itself, and the loop would wait for ever."""
        if not task.cancelled() and (error := task.exception()) is not None:
            self.fault = error
            self.ready.set()


class _ThreadReader(Reader):
    """Threads share the global random generators, so a request's seed cannot apply."""

    def __init__(self, plan: Plan, seed: int) -> None:
        source = self._source = plan.fetcher(plan.source, False).source_for_threads()
        threads = self._threads = plan.config.threads
        # A new thread's current GPU is the first one, whichever the loop has chosen.
        device = devices.with_index(plan.device or devices.accelerator()) if plan.pins else None
        self._plan = replace(plan, device=device)
        self._splits = source.reads_one_by_one
        self._executor = ThreadPoolExecutor(threads, "loadtune", _use_one_core, (_openmp(),))
        self._pending: deque[_Batch] = deque()
        self._parts_ahead = 0

    def begin(self, feed: RequestQueue) -> None:
        self._drop_pending()
        self._feed = feed
        self._fill()

    def hand_out(self) -> None:
        self._fill()

    def take(self, seconds: float) -> Any:
        if not self._pending:
            raise StopIteration
        if not self._pending[0].ready.wait(seconds):
            return NOTHING
        if (fault := self._pending[0].fault) is not None:
            raise ReaderLost(f"a reading thread failed: {describe_error(fault)}") from fault
        batch = self._pending.popleft()
        self._parts_ahead -= len(batch.costs)
        self._fill()
        return batch.fetched

    def is_ready(self) -> bool:
        fetched = self._pending[0].fetched if self._pending else None
        return self._plan.pins and fetched is not None and fetched.failure is None

    def close(self, grace: float = 0.0) -> None:
        """A thread cannot be killed. With no grace, each is left to finish its sample."""
        self._drop_pending()
        self._executor.shutdown(wait=grace > 0, cancel_futures=True)

    def _drop_pending(self) -> None:
        while self._pending:
            self._pending.pop().is_wanted = False
        self._parts_ahead = 0

    def _fill(self) -> None:
        while len(self._pending) < _LEAST_BATCHES_AHEAD or self._parts_ahead < 3 * self._threads:
            request = next(self._feed, None)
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
    """As in a worker. `torch.set_num_threads` would also change the user's own threads."""
    # torch sets each thread's count on first use, which would undo the limit.
    torch.get_num_threads()
    openmp.limit(limits=1)
