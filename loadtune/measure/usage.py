"""The CPU load and memory of this process and its children."""

import contextlib
import os
from collections.abc import Callable, Iterable
from typing import NamedTuple

import psutil

from loadtune.records.record import Machine
from loadtune.system.clock import perf_counter, process_time
from loadtune.system.machine import allowed_cores

# The system counts its load in ticks of 10 ms, which say little about a shorter time than this.
_LEAST_LOAD_SECONDS = 0.5


def cpu_seconds(pids: Iterable[int]) -> float:
    """Returns the CPU time of these children, and of theirs, since they started."""
    return _total_cpu_seconds(_with_descendants(pids))


def tree_cpu_seconds() -> float:
    """Returns the CPU time of this process and of all that it has started, running or ended."""
    total = process_time() + _ended_children_cpu_seconds()
    with contextlib.suppress(psutil.Error):
        total += _total_cpu_seconds(psutil.Process().children(recursive=True))
    return total


def memory_bytes(pids: Iterable[int]) -> tuple[int | None, int | None]:
    """Returns the memory of this process with these children, and the most that one holds alone."""
    total = 0
    private = []
    for process in (psutil.Process(), *_with_descendants(pids)):
        try:
            info = process.memory_full_info()
        except psutil.NoSuchProcess:
            continue
        except psutil.Error:
            return None, None
        is_child = process.pid != os.getpid()
        # Summed RSS would count each shared page once for every worker.
        total += getattr(info, "pss", info.uss if is_child else info.rss)
        if is_child:
            private.append(info.uss)
    return total, max(private, default=None)


class TrialLoad:
    """Measures the cores that a trial uses, from now on.

    `running` are children that have started already, whose CPU time so far is left out.
    """

    def __init__(self, running: Iterable[int] = ()) -> None:
        self._began = perf_counter()
        self._system_before = _system_cpu_seconds()
        self._own_before = process_time() + cpu_seconds(running)

    def read(self, pids: Iterable[int], machine: Machine) -> tuple[float, float | None]:
        """Returns the cores used by this process and `pids`, and the share that others used."""
        seconds = perf_counter() - self._began
        own = process_time() - self._own_before
        system = _system_cpu_seconds() - self._system_before
        # Last, since listing the children takes CPU time that is not the trial's.
        own += cpu_seconds(pids)
        if machine.local_ranks != 1 or machine.cpu_quota is not None:
            # Other ranks are part of the job, and a quota's cores are not any particular ones.
            return own / seconds, None
        return own / seconds, max(0.0, system - own) / seconds / len(allowed_cores())


class _CpuCounters(NamedTuple):
    """CPU seconds so far. The workers' are as the system has them, and as they have reported."""

    system: float
    own: float
    workers: float
    reported: float


class ForeignLoad:
    """Measures the cores that other programs use, from now on, beside workers that come and go.

    `workers` gives the ids of those that may be running, and the CPU time that all have reported.
    """

    def __init__(self, workers: Callable[[], tuple[list[int], float]]) -> None:
        self._workers = workers
        self._began = perf_counter()
        self._before = self._read_counters()

    def cores(self) -> float:
        now = self._read_counters()
        before = self._before
        # Windows keeps no time for a child that has ended, and a fork server keeps it to itself.
        workers = max(now.workers - before.workers, now.reported - before.reported)
        others = (now.system - before.system) - (now.own - before.own) - workers
        return max(0.0, others) / max(perf_counter() - self._began, _LEAST_LOAD_SECONDS)

    def _read_counters(self) -> _CpuCounters:
        pids, reported = self._workers()
        return _CpuCounters(
            system=_system_cpu_seconds(),
            own=process_time(),
            workers=_ended_children_cpu_seconds() + cpu_seconds(pids),
            reported=reported,
        )


def _with_descendants(pids: Iterable[int]) -> list[psutil.Process]:
    """Finds those of these children that are still there, and all that they have started."""
    family = set(pids)
    found: list[psutil.Process] = []
    if not family:
        return found
    with contextlib.suppress(psutil.Error):
        # Parents come before their children in this list.
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if process.pid in family or process.ppid() in family:
                    family.add(process.pid)
                    found.append(process)
    return found


def _total_cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    total = 0.0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def _ended_children_cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _system_cpu_seconds() -> float:
    """Returns the CPU time of all programs on the cores that this one may use."""
    cores = allowed_cores()
    return sum(
        times.user + times.system + getattr(times, "nice", 0.0)
        for core, times in enumerate(psutil.cpu_times(percpu=True))
        if core in cores
    )
