"""Tells CPU time from waiting, for work on one thread."""

import threading
import time
from contextlib import suppress
from typing import NamedTuple

# Below this, a batch is not worth the two reads that tell waiting from queueing for a core.
_BRIEF_SECONDS = 0.002
# A fine CPU clock moves within microseconds. Windows' moves every 15.6 ms, some sandboxes' 10 ms.
_FINE_SECONDS = 0.001
_MOST_READS = 10**6


class Cost(NamedTuple):
    """What making something took. `waiting` leaves out time spent queueing for a core."""

    began: float
    seconds: float
    cpu: float
    waiting: float
    # The part of `cpu` that was the process's other threads'.
    helped: float = 0.0


def cpu_tick() -> float:
    """The step of a coarse CPU clock, or 0. Python's own figure for it is wrong on Windows."""
    first = time.thread_time()
    steps = (time.thread_time() - first for _ in range(_MOST_READS))
    step = next(filter(None, steps), 0.0)
    return step if step > _FINE_SECONDS else 0.0


_TICK = min(cpu_tick(), cpu_tick())


class Stopwatch:
    """Times work on one thread. `alone` means that the process does nothing else meanwhile.

    Without `queueing`, time spent queueing for a core counts as waiting.
    """

    def __init__(self, *, alone: bool = False, queueing: bool = True) -> None:
        self._alone = alone
        self._queueing = queueing
        self._was_brief = False
        self._queued = 0.0

    def start(self) -> None:
        if self._queueing and not self._was_brief:
            self._queued = _queued_seconds() or 0.0
        self._process = time.process_time() if self._alone else 0.0
        self._thread = time.thread_time()
        self._began = time.perf_counter()

    def stop(self) -> Cost:
        seconds = time.perf_counter() - self._began
        cpu = own = time.thread_time() - self._thread
        if self._alone:
            cpu = max(cpu, time.process_time() - self._process)
        queued = 0.0
        was_brief = self._was_brief
        self._was_brief = seconds < _BRIEF_SECONDS
        if self._queueing and not (was_brief and self._was_brief):
            # After brief work this covers more than its own time, so it errs towards no waiting.
            before = self._queued
            self._queued = _queued_seconds() or 0.0
            queued = max(0.0, self._queued - before)
        waiting = max(0.0, seconds - cpu - queued - _TICK)
        # What a coarse clock may have missed is taken for work.
        return Cost(self._began, seconds, seconds - waiting if _TICK else cpu, waiting, cpu - own)


def sees_queueing() -> bool:
    return _queued_seconds() is not None


def _queued_seconds() -> float | None:
    """How long this thread has been ready to run without a core. Only Linux tells."""
    path = f"/proc/self/task/{threading.get_native_id()}/schedstat"
    with suppress(OSError, IndexError, ValueError), open(path, "rb", buffering=0) as file:
        return int(file.read(100).split()[1]) / 1e9
    return None
