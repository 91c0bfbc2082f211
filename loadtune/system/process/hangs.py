"""Tells a child that hangs from one that is slow, and where it stands. It needs Linux's /proc."""

import ctypes
import faulthandler
import os
import re
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from loadtune.system.clock import perf_counter
from loadtune.system.code_owners import is_loadtune, is_users_file

_STACK_FILE = "loadtune-stack"
_OWN_THREAD = "loadtune"
_SET_THREAD_NAME = 15
# The number of `futex` on x86-64 and AArch64, and its flag for a lock within one process.
_FUTEX = {"x86_64": "202", "aarch64": "98"}
_PRIVATE_FUTEX = 128
# Rules of thumb: how often to look; how long a child takes to write its stack; and the share of a
# core that polling takes.
_LOOK_SECONDS = 0.15
_DUMP_SECONDS = 0.3
_IDLE_SHARE = 0.05
# CPU time is counted in hundredths of a second.
_CPU_LOOK_SECONDS = 0.5
_READING = ("__getitem__", "__getitems__", "__iter__", "collate")
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')


def offer_stack() -> None:
    """In a child: lets its parent ask where it stands, even while it holds the GIL."""
    if sys.platform == "linux" and hasattr(os, "memfd_create"):
        faulthandler.register(signal.SIGRTMAX, os.memfd_create(f"{_STACK_FILE}-{os.getpid()}"))


def mark_own_thread() -> None:
    """Marks this thread of a child as one that takes no part in reading."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_THREAD_NAME, _OWN_THREAD.encode())


def location(pid: int) -> str:
    """Where the child stands, such as " at data.py:12, in load", or "" if that cannot be had.

    It prefers the innermost line of the user's own code.
    """
    return _location_in(_FRAME.findall(_stack_of(pid)))


def waiting_location(pids: Sequence[int]) -> str:
    """The `location` of the first of these children that is reading."""
    for pid in pids:
        frames = _FRAME.findall(_stack_of(pid))
        if any(function in _READING or is_users_file(path) for path, _, function in frames):
            return _location_in(frames)
    return ""


def descendants(pid: int) -> list[int]:
    with suppress(psutil.Error):
        return [child.pid for child in psutil.Process(pid).children(recursive=True)]
    return []


class DeadlockWatch:
    """Finds a deadlock in children while their parent waits for them."""

    def __init__(self, pids: Sequence[int]) -> None:
        self._pids = pids
        self._looked = perf_counter()
        self._locks: dict[int, list[str] | None] = {}

    def deadlocked(self) -> int | None:
        """A child whose threads all wait for each other with no time-out, if there is one."""
        now = perf_counter()
        if now - self._looked < _LOOK_SECONDS:
            return None
        self._looked = now
        earlier = self._locks
        self._locks = {pid: _locks_awaited(pid) for pid in self._pids}
        stuck = (pid for pid, locks in self._locks.items() if locks and locks == earlier.get(pid))
        return next(stuck, None)


class IdleWatch:
    """Tells for how long children have been idle. Make one for each wait."""

    def __init__(self, pids: Sequence[int]) -> None:
        self._pids = pids
        self._looked = perf_counter()
        self._busy_at = self._looked
        self._cpu_seconds: float | None = None

    def idle_seconds(self) -> float:
        """For how long they have used next to no CPU."""
        now = perf_counter()
        if now - self._looked >= _CPU_LOOK_SECONDS:
            before = self._cpu_seconds
            self._cpu_seconds = _cpu_seconds(self._pids)
            most = _IDLE_SHARE * (now - self._looked)
            if before is not None and self._cpu_seconds - before > most:
                self._busy_at = now
            self._looked = now
        return self._looked - self._busy_at


def _location_in(frames: list[tuple[str, str, str]]) -> str:
    candidates = [frame for frame in frames if is_users_file(frame[0])]
    if not candidates:
        candidates = [frame for frame in frames if not is_loadtune(frame[0])]
    if not candidates:
        return ""
    path, line, function = candidates[0]
    return f" at {os.path.basename(path)}:{line}, in {function}"


def _cpu_seconds(pids: Sequence[int]) -> float:
    """The CPU time of these processes, and of the commands that they run."""
    total = 0.0
    for pid in pids:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            total += sum(sum(each.cpu_times()[:4]) for each in (process, *process.children(True)))
    return total


def _locks_awaited(pid: int) -> list[str] | None:
    """What each thread waits for, with how often it has run. None if any could go on by itself."""
    if sys.platform != "linux":
        return None
    locks = []
    try:
        for thread in Path(f"/proc/{pid}/task").iterdir():
            if (thread / "comm").read_text().strip() == _OWN_THREAD:
                continue
            call, *arguments = (thread / "syscall").read_text().split()
            if call != _FUTEX.get(os.uname().machine):
                return None
            address, operation, _, timeout = (int(value, 16) for value in arguments[:4])
            if timeout or not operation & _PRIVATE_FUTEX:
                return None
            switches = re.findall(r"ctxt_switches:\s*(\d+)", (thread / "status").read_text())
            locks.append(f"{address} {switches}")
    except OSError:
        return None
    return locks


def _stack_of(pid: int) -> str:
    """The child's threads, as `faulthandler` writes them. Nothing if it offers none."""
    with suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            if os.readlink(link).startswith(f"/memfd:{_STACK_FILE}-{pid} "):
                return _dump(pid, link)
    return ""


def _dump(pid: int, link: Path) -> str:
    """Signals the child to write its stack to the file at `link`, and reads that."""
    with link.open(errors="replace") as file:
        file.seek(0, os.SEEK_END)
        os.kill(pid, signal.SIGRTMAX)
        deadline = perf_counter() + _DUMP_SECONDS
        text = ""
        while perf_counter() < deadline:
            time.sleep(0.01)
            more = file.read()
            if text and not more:
                break
            text += more
    # The frames from before the fork say nothing of the hang.
    threads = text.split("(most recent call first)")
    return "".join(thread.partition(" in run_child")[0] for thread in reversed(threads))
