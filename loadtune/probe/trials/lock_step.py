"""A stand-in for 0 workers, for a dataset that this process must not read."""

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from loadtune.pipeline.channels.channel import copy_if_small_view
from loadtune.pipeline.keys import Request
from loadtune.pipeline.nested import map_tensors
from loadtune.pipeline.readers.reader import Plan, Reader
from loadtune.pipeline.stage import FetchedBatch
from loadtune.state.sandbox import ForkedCopy, Sandbox
from loadtune.system.accelerator import devices
from loadtune.system.clock import perf_counter
from loadtune.system.process import fork
from loadtune.system.process.workers import NOTHING
from loadtune.system.stopwatch import Stopwatch

# Rule of thumb: long enough to hide a round trip to the child.
_CHUNK_SECONDS = 0.02
_MOST_IN_CHUNK = 32
# An accelerator works while the next batch is read, and each chunk's end breaks that overlap.
_ACCELERATOR_CHUNK_SECONDS = 0.3


class LockStep(Reader):
    """Reads in a forked child while the loop stands still. Its `clock` counts only the reading."""

    def __init__(self, plan: Plan, sandbox: Sandbox, *, is_timed: bool) -> None:
        self._plan = plan
        self._device = plan.device or devices.CPU
        self._is_timed = is_timed
        serve = partial(_serve, plan, torch.get_num_threads())
        self._child: ForkedCopy | None = ForkedCopy(sandbox, serve)
        self.pids = [self._child.pid]
        self._ready: deque[FetchedBatch] = deque()
        self._off_clock = 0.0
        self._asked = False
        self._chunk = 1

    def clock(self) -> float:
        return perf_counter() - self._off_clock

    def begin(self, requests: Iterator[Request]) -> None:
        self._requests = requests
        self._ready.clear()

    def take(self, seconds: float) -> Any:
        if not self._ready and not self._refill(seconds):
            return NOTHING
        fetched = self._ready.popleft()
        if self._device.type == "cpu":
            self._off_clock -= fetched.cost.seconds
        elif self._is_timed:
            # The device works on through this, as it would while the batch was read.
            time.sleep(fetched.cost.seconds)
        return self._plan.pinned(fetched)

    def close(self, grace: float = 0.0) -> None:
        child = self._child
        self._child = None
        if child is not None:
            child.close()

    def _refill(self, seconds: float) -> bool:
        assert self._child is not None
        devices.synchronize(self._device)
        began = perf_counter()
        if not self._asked:
            requests = list(itertools.islice(self._requests, self._chunk))
            if not requests:
                raise StopIteration
            self._child.pipe.send(requests)
            self._asked = True
        answers = self._child.receive(seconds)
        self._off_clock += perf_counter() - began
        if answers is NOTHING:
            return False
        self._asked = False
        if not answers:
            raise StopIteration
        self._ready.extend(FetchedBatch(*answer) for answer in answers)
        span = _CHUNK_SECONDS if self._device.type == "cpu" else _ACCELERATOR_CHUNK_SECONDS
        slowest = max(fetched.cost.seconds for fetched in self._ready)
        self._chunk = min(_MOST_IN_CHUNK, 4 * self._chunk, math.ceil(span / max(slowest, 1e-6)))
        return True


def _serve(plan: Plan, threads: int, pipe: fork.Pipe) -> None:
    def serve() -> None:
        torch.set_num_threads(threads)
        fetcher = plan.fetcher(plan.source, True)
        # Timed as in the main process: torch's other threads spin while this one waits.
        fetcher.stopwatch = Stopwatch(alone=False)
        while True:
            # As plain tuples, they travel without the shared memory that a worker's would use.
            made = map(fetcher.fetch, pipe.receive())
            pipe.send(
                [
                    (f.number, map_tensors(f.batch, copy_if_small_view), f.cost, f.failure)
                    for f in made
                ]
            )

    # A new thread gets new OpenMP threads, so the dataset has as many as in the main process.
    thread = threading.Thread(target=serve)
    thread.start()
    thread.join()
