"""Runs work on copies of a dataset that the screen has not read, once it is safe to make them."""

import multiprocessing
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from loadtune.pipeline.source import Source
from loadtune.records.errors import LoadtuneError, describe_error
from loadtune.records.findings import Finding, finding, own_fault
from loadtune.screen.checks import static
from loadtune.screen.reading.collecting import RunOnCopy
from loadtune.screen.reading.readings import ReadingPlan, take_reading
from loadtune.state.files import seccomp
from loadtune.state.files.guard import WriteStopped
from loadtune.state.sandbox import WRITES_FILES, ConnectionUsed, Sandbox, TaskError
from loadtune.system.clock import perf_counter
from loadtune.system.process.failures import ReaderLost
from loadtune.system.process.workers import OutOfTime
from loadtune.system.rng import may_borrow_rngs

T = TypeVar("T")

# Rule of thumb: a fork that takes longer over a few samples counts as hung.
FORKED_READING_SECONDS = 3.0


def run_on_copies(
    work: Callable[[RunOnCopy], T],
    source: Source,
    keys: Sequence[Any],
    ignore: tuple[str, ...],
    seconds: float,
) -> T:
    """Returns `work(run)`, where `run(task)` calls `task` with a fresh copy of `source`.

    If no copy can be read safely within `seconds`, raises LoadtuneError with the reason.
    """
    deadline = perf_counter() + seconds
    verdict = static.inspect(source, ignore)
    if verdict.refusal:
        raise LoadtuneError(verdict.refusal)
    obstacle = verdict.stop or why_no_copy(source, verdict.forkable, may_borrow_rngs())
    if obstacle is not None:
        raise LoadtuneError(obstacle.message)
    sandbox = Sandbox(source, verdict.forkable, WRITES_FILES not in ignore)
    try:
        if not sandbox.forks:
            stop_native_writes(sandbox, keys, deadline)
        return work(partial(sandbox.run, deadline=deadline))
    except WriteStopped as stopped:
        why = stopped.finding.message
    except OutOfTime:
        why = f"a few samples took over {seconds:.3g} s"
    except (ConnectionUsed, ReaderLost):
        why = "its reading cannot be isolated"
    except TaskError as error:
        why = own_fault(error).message
    except Exception as error:
        why = own_fault(error).message if sandbox.forks else describe_copy_error(error)
    raise LoadtuneError(why)


def why_no_copy(source: Source, forks: bool, reads_here: bool) -> Finding | None:
    """Why no copy can be made: in a fork if it `forks`, or else in this process."""
    shortage = static.no_room_for_children()
    if shortage is not None or forks:
        return shortage
    if reads_here:
        return static.no_room_for_copy(source)
    message = "The safety check would have to read in this process, which a thread cannot do."
    return finding("not-screened", message)


def stop_native_writes(sandbox: Sandbox, keys: Sequence[Any], deadline: float) -> None:
    """Reads once in a fork, and raises WriteStopped if that would change a file.

    Call it before reading a copy in this process, where C libraries and commands cannot be stopped.
    """
    can_fork = not multiprocessing.current_process().daemon
    if not (sandbox.guards_files and seccomp.is_available() and can_fork):
        return
    deadline = min(deadline, perf_counter() + FORKED_READING_SECONDS)
    # Whatever else befalls the fork says nothing of the dataset.
    with suppress(OutOfTime, ReaderLost, ConnectionUsed, TaskError):
        Sandbox(sandbox.source, forks=True).run(partial(take_reading, ReadingPlan(keys)), deadline)


def describe_copy_error(error: Exception) -> str:
    """Tells the user why the dataset could not be copied in this process."""
    if isinstance(error, LoadtuneError):
        return str(error)
    return (
        f"Tuning here reads a copy of the dataset, and copying it raised "
        f"{describe_error(error)}. Make it picklable."
    )
