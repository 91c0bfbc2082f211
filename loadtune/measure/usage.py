"""The CPU load and memory of this process and its children."""

import contextlib
import os
from collections.abc import Callable, Iterable

import psutil

from loadtune.records.record import Machine
from loadtune.system.clock import perf_counter, process_time
from loadtune.system.machine import allowed_cores

# The system counts its load in ticks of 10 ms, which say little about a shorter time than this.
_LEAST_LOAD_SECONDS = 0.5


def _trees(pids: Iterable[int]) -> list[psutil.Process]:
    roots = set(pids)
    found = []
    with contextlib.suppress(psutil.Error):
        # Parents come before their children in this list.
        for process in psutil.Process().children(recursive=True) if roots else ():
            with contextlib.suppress(psutil.Error):
                if process.pid in roots or process.ppid() in roots:
                    roots.add(process.pid)
                    found.append(process)
    return found


def cpu_seconds(pids: Iterable[int]) -> float:
    """CPU time of these children, and of theirs, since they started."""
    return _cpu_of(_trees(pids))


def _cpu_of(processes: Iterable[psutil.Process]) -> float:
    total = 0.0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def memory_bytes(pids: Iterable[int]) -> tuple[int | None, int | None]:
    """Memory of this process with these children, and the most that one child holds alone."""
    total = 0
    private = []
    for process in (psutil.Process(), *_trees(pids)):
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


class Load:
    """Cores in use from now on. `running` are children that have already used some."""

    def __init__(self, running: Iterable[int] = ()) -> None:
        self._began = perf_counter()
        self._all = _busy_seconds()
        self._own = process_time() + cpu_seconds(running)

    def read(self, pids: Iterable[int], machine: Machine) -> tuple[float, float | None]:
        """The cores used by this process tree, and the share of its cores that others used."""
        seconds = perf_counter() - self._began
        own = process_time() - self._own
        everything = _busy_seconds() - self._all
        own += cpu_seconds(pids)
        others = max(0.0, everything - own) / seconds / len(allowed_cores())
        # Other ranks are part of the job, and a quota's cores are not any particular ones.
        tells = machine.local_ranks == 1 and machine.cpu_quota is None
        return own / seconds, others if tells else None


class Others:
    """The load, from now on, of all but this process and its loaders.

    `workers` gives the ids of those that may be running, and the CPU time that all have reported.
    """

    def __init__(self, workers: Callable[[], tuple[list[int], float]]) -> None:
        self._workers = workers
        self._began, self._before = perf_counter(), self._counters()

    def cores(self) -> float:
        counters = zip(self._counters(), self._before, strict=True)
        everything, own, children, reported = (now - before for now, before in counters)
        # Windows keeps no time for a child that has ended, and a fork server keeps it to itself.
        others = everything - own - max(children, reported)
        return max(0.0, others) / max(perf_counter() - self._began, _LEAST_LOAD_SECONDS)

    def _counters(self) -> tuple[float, float, float, float]:
        pids, reported = self._workers()
        return _busy_seconds(), process_time(), _ended_cpu() + cpu_seconds(pids), reported


def tree_cpu_seconds() -> float:
    """Of this process and all that it has started, running or ended."""
    total = process_time() + _ended_cpu()
    with contextlib.suppress(psutil.Error):
        total += _cpu_of(psutil.Process().children(recursive=True))
    return total


def _ended_cpu() -> float:
    return sum(os.times()[2:4])


def _busy_seconds() -> float:
    cores = allowed_cores()
    times = enumerate(psutil.cpu_times(percpu=True))
    return sum(t.user + t.system + getattr(t, "nice", 0.0) for at, t in times if at in cores)
