"""Tells CPU time from waiting, for work on one thread."""

import threading
import time
from contextlib import suppress
from typing import NamedTuple

# Below this, a batch is not worth the two reads that tell waiting from queueing for a core.
_BRIEF_SECONDS = 0.002


class Cost(NamedTuple):
    """What making something took. `waiting` leaves out time spent queueing for a core."""

    began: float
    seconds: float
    cpu: float
    waiting: float


class Stopwatch:
    """Times work on one thread. `alone` means that the process does nothing else meanwhile.

    Without `queueing`, time spent queueing for a core counts as waiting.
    """

    def __init__(self, *, alone: bool = False, queueing: bool = True) -> None:
        self._alone = alone
        self._brief = not queueing

    def start(self) -> None:
        self._queued = None if self._brief else _queued_seconds()
        self._process = time.process_time() if self._alone else 0.0
        self._thread = time.thread_time()
        self._began = time.perf_counter()

    def stop(self) -> Cost:
        seconds = time.perf_counter() - self._began
        cpu = time.thread_time() - self._thread
        if self._alone:
            cpu = max(cpu, time.process_time() - self._process)
        queued = 0.0 if self._queued is None else _queued_seconds() - self._queued
        self._brief = seconds < _BRIEF_SECONDS
        return Cost(self._began, seconds, cpu, max(0.0, seconds - cpu - queued))


def _queued_seconds() -> float:
    """How long this thread has been ready to run without a core. Only Linux tells."""
    path = f"/proc/self/task/{threading.get_native_id()}/schedstat"
    with suppress(OSError, IndexError, ValueError), open(path, "rb", buffering=0) as file:
        return int(file.read(100).split()[1]) / 1e9
    return 0.0
