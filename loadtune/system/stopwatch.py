"""Tells CPU time from waiting, for work on one thread."""

from typing import NamedTuple

from loadtune.system.clock import perf_counter, process_time, queued_time, thread_time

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
    first = thread_time()
    steps = (thread_time() - first for _ in range(_MOST_READS))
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
            self._queued = queued_time() or 0.0
        self._process = process_time() if self._alone else 0.0
        self._thread = thread_time()
        self._began = perf_counter()

    def stop(self) -> Cost:
        seconds = perf_counter() - self._began
        own = thread_time() - self._thread
        cpu = own
        if self._alone:
            cpu = max(cpu, process_time() - self._process)
        queued = 0.0
        was_brief = self._was_brief
        self._was_brief = seconds < _BRIEF_SECONDS
        if self._queueing and not (was_brief and self._was_brief):
            # After brief work this covers more than its own time, so it errs towards no waiting.
            before = self._queued
            self._queued = queued_time() or 0.0
            queued = max(0.0, self._queued - before)
        waiting = max(0.0, seconds - cpu - queued - _TICK)
        helped = cpu - own
        if _TICK:
            # What a coarse clock may have missed is taken for work.
            cpu = seconds - waiting
        return Cost(self._began, seconds, cpu, waiting, helped)


def sees_queueing() -> bool:
    """Whether this system tells how long a thread has queued for a core."""
    return queued_time() is not None
