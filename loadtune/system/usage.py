"""CPU time, waiting and memory."""

import contextlib
import os
import threading
import time
from collections.abc import Iterable
from typing import NamedTuple

import psutil

from loadtune.records.record import Machine
from loadtune.system.machine import allowed_cores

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
    try:
        descriptor = os.open(f"/proc/self/task/{threading.get_native_id()}/schedstat", os.O_RDONLY)
    except OSError:
        return 0.0
    try:
        return int(os.read(descriptor, 100).split()[1]) / 1e9
    except (OSError, IndexError, ValueError):
        return 0.0
    finally:
        os.close(descriptor)


def _trees(pids: Iterable[int]) -> list[psutil.Process]:
    roots = set(pids)
    if not roots:
        return []
    with contextlib.suppress(psutil.Error):
        found = []
        # Parents come before their children in this list.
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if process.pid in roots or process.ppid() in roots:
                    roots.add(process.pid)
                    found.append(process)
        return found
    return []


def cpu_seconds(pids: Iterable[int]) -> float:
    """CPU time of these children, and of theirs, since they started."""
    total = 0.0
    for process in _trees(pids):
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def memory_bytes(pids: Iterable[int]) -> tuple[int | None, int | None]:
    """Memory of this process with these children, and the most that one child holds alone."""
    total, private = 0, []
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
        self._began, self._own, self._all = (
            time.perf_counter(),
            time.process_time() + cpu_seconds(running),
            _busy_seconds(),
        )

    def read(self, pids: list[int], machine: Machine) -> tuple[float, float | None]:
        """The cores used by this process tree, and the share of its cores that others used."""
        seconds, own = time.perf_counter() - self._began, time.process_time() - self._own
        everything = _busy_seconds() - self._all
        own += cpu_seconds(pids)
        others = max(0.0, everything - own) / seconds / len(allowed_cores())
        # Other ranks are part of the job, and a quota's cores are not any particular ones.
        tells = machine.local_ranks == 1 and machine.cpu_quota is None
        return own / seconds, others if tells else None


def _busy_seconds() -> float:
    cores = allowed_cores()
    times = psutil.cpu_times(percpu=True)
    return sum(
        t.user + t.system + getattr(t, "nice", 0.0) for at, t in enumerate(times) if at in cores
    )
