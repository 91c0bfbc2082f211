"""A forked child that can read the user's objects without changing anything that they share."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from loadtune.system import torch_internals
from loadtune.system.clock import perf_counter
from loadtune.system.interrupts import ctrl_c_deferred
from loadtune.system.process.children import run_child, signals_held
from loadtune.system.process.descriptors import own_files
from loadtune.system.process.failures import death_of
from loadtune.system.process.inheritance import inherited_objects_kept
from loadtune.system.process.workers import NOTHING, POLL_SECONDS


def can_isolate(method: str) -> bool:
    """Whether a fork can be cut off from its parent. Its own open files need Linux's /proc."""
    return method == "fork" and sys.platform == "linux"


class Child:
    """Runs `work(pipe)` in a fork. Messages are plain pickles, so no memory becomes shared."""

    def __init__(self, work: Callable[["Pipe"], None], *, own_group: bool = True) -> None:
        torch_internals.share_temp_folder()
        context = multiprocessing.get_context("fork")
        self._own_group = own_group
        ours, theirs = context.Pipe()
        self.pipe = Pipe(ours)
        arguments = (True, _run, work, theirs, own_group)
        self._process = context.Process(target=run_child, args=arguments, daemon=True)
        try:
            with ctrl_c_deferred(), inherited_objects_kept(), signals_held():
                self._process.start()
                self.pid = self._process.pid or 0
        except BaseException:
            self.close()
            raise
        finally:
            theirs.close()

    def receive(self, seconds: float) -> Any:
        """Returns the next message, or NOTHING after `seconds`. Raises ReaderLost if it has
        died."""
        deadline = perf_counter() + seconds
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                alive = self._process.is_alive()
                if self.pipe.connection.poll(max(0.0, min(POLL_SECONDS, seconds))):
                    return self.pipe.receive()
                seconds = deadline - perf_counter()
                if not alive:
                    break
                if seconds <= 0:
                    return NOTHING
        self._process.join(1)
        raise death_of("the process reading it", self._process.exitcode)

    def close(self) -> None:
        """Kills the child, and its process group if it has its own."""
        with ctrl_c_deferred():
            if self._process.pid is not None:
                if self._own_group and sys.platform != "win32":
                    with contextlib.suppress(ProcessLookupError, PermissionError):
                        os.killpg(self._process.pid, signal.SIGKILL)
                self._process.kill()
                self._process.join()
            self._process.close()
            self.pipe.connection.close()


class Pipe(NamedTuple):
    """One end of the connection between a child and its parent."""

    connection: Connection

    def send(self, message: object) -> None:
        self.connection.send_bytes(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def receive(self) -> Any:
        return pickle.loads(self.connection.recv_bytes())


def _run(work: Callable[[Pipe], None], end: Connection, own_group: bool) -> None:
    try:
        if own_group and sys.platform != "win32":
            os.setpgid(0, 0)
        multiprocessing.current_process().daemon = False
        # OpenMP's threads did not survive the fork; this thread would wait for them for ever.
        torch.set_num_threads(1)
        own_files()
        silence()
        work(Pipe(end))
    finally:
        # A normal exit would flush the user's buffered files a second time.
        os._exit(0)


def silence() -> None:
    """Discards what this process prints. A disposable child's output is not the user's."""
    nowhere = open(os.devnull, "w")  # noqa: SIM115
    sys.stdout = nowhere
    sys.stderr = nowhere
    for descriptor in (1, 2):
        os.dup2(nowhere.fileno(), descriptor)
