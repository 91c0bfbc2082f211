"""How a child process keeps out of the user's job: its signals, its memory and its end."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from loadtune.system import torch_internals
from loadtune.system.process import hangs

# Rule of thumb: soon enough that nobody sees an orphan.
_POLL_SECONDS = 0.2
# Terminals and schedulers send these to a whole job. A handler set from C does not show in Python.
_TO_THE_JOB = ("SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGBREAK")
# A child must still end when its parent says so, or when a read's own time-out fires.
_ENDING = ("SIGTERM", "SIGALRM", "SIGVTALRM", "SIGPROF")


def _named(names: Iterable[str]) -> set[int]:
    """The signals' numbers, leaving out any that this system lacks."""
    return {getattr(signal, name) for name in names if hasattr(signal, name)}


def _handled() -> set[int]:
    """The signals that have a handler in Python, or that may be sent to the whole job."""
    handled = {number for number in signal.valid_signals() if callable(signal.getsignal(number))}
    return handled | _named(_TO_THE_JOB)


@contextlib.contextmanager
def signals_held() -> Iterator[None]:
    """Blocks signals, so that a child forked in the block gets none before it is prepared."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _handled())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def run_child(is_hidden: bool, work: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """Runs `work` as a child process's target, and ends if the parent does.

    A hidden child, which the user did not ask for, also ignores the job's signals.
    """
    if is_hidden:
        _drop_handlers()
        hangs.offer_stack()
        # When memory runs out, the system should take this and not the job.
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    work(*args, **kwargs)
    if is_hidden:
        _exit_without_finalizers()


def _exit_without_finalizers() -> NoReturn:
    """Ends this child at once. A finalizer in its dataset may delete the user's files."""
    # A queue's thread may hold the lock that the other workers need.
    torch_internals.finish_child()
    for output in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            output.flush()
    os._exit(0)


def _drop_handlers() -> None:
    """Keeps the parent's signal handlers from running in this child."""
    # asyncio hears of signals through a socket, and the parent reads the other end.
    signal.set_wakeup_fd(-1)
    numbers = _handled()
    ending = _named(_ENDING)
    for number in numbers:
        # Unlike SIG_IGN, a handler is not passed on to the programs that a dataset runs.
        signal.signal(number, signal.SIG_DFL if number in ending else lambda *_: None)
    if sys.platform != "win32":
        for number in numbers - ending:
            signal.siginterrupt(number, False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)


def _end_with_parent(adopter: int) -> None:
    """Waits for the parent to end, and then ends this process.

    torch's workers check only between batches, and then wait for ever on a full pipe.
    """
    hangs.mark_own_thread()
    parent = multiprocessing.parent_process()
    assert parent is not None
    # Each test misses one case: a sibling that holds the parent's pipe, or a fork server.
    while parent.is_alive() and os.getppid() == adopter:
        parent.join(_POLL_SECONDS)
    os._exit(1)
