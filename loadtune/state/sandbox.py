"""Runs tasks on throwaway copies of the dataset, which can change nothing outside themselves."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing import parent_process
from typing import Any, TypeVar

from loadtune.pipeline.source import Source
from loadtune.records.errors import DescribedError, cause_of, describe_error
from loadtune.state.copies import copy_in_process
from loadtune.state.files import seccomp
from loadtune.state.files.guard import (
    EnteredGuard,
    FileGuard,
    GuardAddress,
    enter_guard,
    entered_guard,
)
from loadtune.state.files.policy import WritePolicy, is_system_path
from loadtune.state.files.threads import ThreadGuard
from loadtune.state.graph.walk import HELD, Graph
from loadtune.state.restore import stop_shared_changes
from loadtune.state.values import arrays, kinds
from loadtune.system import torch_internals
from loadtune.system.clock import perf_counter
from loadtune.system.process import descriptors, fork, hangs, shared_memory
from loadtune.system.process.descriptors import Tripwire
from loadtune.system.process.failures import ReaderLost
from loadtune.system.process.workers import NOTHING, POLL_SECONDS, OutOfTime

T = TypeVar("T")

# The finding that, when it is ignored, lets copies and added workers write.
WRITES_FILES = "writes-files"


class ConnectionUsed(Exception):
    """The copy tried to take something from a socket or pipe of the user's."""


class TaskError(DescribedError):
    """A task raised. Tasks return the dataset's errors, so this one is loadtune's own."""


@dataclass(frozen=True)
class Sandbox:
    """Makes copies of `source`: by a fork if it `forks`, and otherwise in this process.

    If it `guards_files`, a copy that is about to change one is stopped, with WriteStopped.
    """

    source: Source
    forks: bool
    guards_files: bool = True

    def run(self, task: Callable[[Source], T], deadline: float = math.inf) -> T:
        """Calls `task` with a fresh copy, and returns its answer.

        Raises OutOfTime and TaskError; for a fork, also ReaderLost and ConnectionUsed.
        """
        if perf_counter() > deadline:
            raise OutOfTime
        if self.forks:
            return self._run_in_fork(task, deadline)
        with self.copy() as source:
            return _answer(task, source)

    def _run_in_fork(self, task: Callable[[Source], T], deadline: float) -> T:
        child = ForkedCopy(self, partial(_send_answer, task, self.source))
        try:
            while True:
                answer = child.receive(POLL_SECONDS)
                if answer is not NOTHING or child.used_connection:
                    break
                if perf_counter() > deadline:
                    raise OutOfTime
        finally:
            used_connection = child.used_connection
            child.close()
            if used_connection:
                raise ConnectionUsed
        if isinstance(answer, TaskError):
            raise answer
        return answer

    @contextmanager
    def copy(self) -> Iterator[Source]:
        """Gives a copy in this process, whether or not the sandbox `forks`."""
        with self.files_guarded(), copy_in_process(self.source) as source:
            yield source

    @contextmanager
    def files_guarded(self) -> Iterator[None]:
        """Stops this thread, and those that it starts, before they change a file."""
        if not self.guards_files:
            yield
            return
        policy = WritePolicy(torch_internals.share_temp_folder())
        # Where commands can be followed, the screen has done so in a fork.
        guard = ThreadGuard(policy, allows_commands=seccomp.is_available(), covers_new_threads=True)
        with guard.installed(), guard:
            yield

    def guard_for_children(self) -> FileGuard:
        """Makes a guard for child processes. Each passes its `address` to `isolate`."""
        return FileGuard(is_on=self.guards_files, deletes_made=True)


class ForkedCopy:
    """Runs `work(pipe)` in an isolated fork."""

    def __init__(self, sandbox: Sandbox, work: Callable[[fork.Pipe], None]) -> None:
        with ExitStack() as stack:
            self._guard = sandbox.guard_for_children()
            stack.callback(self._guard.close)
            self._tripwire = Tripwire()
            stack.callback(self._tripwire.close)
            prepare = partial(self._work_in_isolation, sandbox.source, work)
            # What a copy forks in turn must end with that copy's group.
            self._child = fork.Child(prepare, own_group=_shares_memory is None)
            stack.callback(self._child.close)
            self._cleanup = stack.pop_all()
        self.pid = self._child.pid
        self.pipe = self._child.pipe
        self._hangs = hangs.DeadlockWatch([self.pid])

    @property
    def used_connection(self) -> bool:
        return self._tripwire.tripped

    def receive(self, seconds: float) -> Any:
        """Returns its next message, or NOTHING after `seconds`.

        Raises ReaderLost or WriteStopped.
        """
        try:
            message = self._child.receive(seconds)
        finally:
            self._guard.raise_if_stopped()
        if message is NOTHING and self._hangs.deadlocked():
            raise ReaderLost(f"reading hangs{hangs.location(self.pid)}", "hang")
        return message

    def close(self) -> None:
        self._cleanup.close()

    def _work_in_isolation(
        self, source: Source, work: Callable[[fork.Pipe], None], pipe: fork.Pipe
    ) -> None:
        guard = isolate(source, self._guard.address)
        parent = parent_process()
        assert parent is not None
        own = [pipe.connection.fileno(), parent.sentinel]
        if guard is not None:
            own += guard.descriptors
        self._tripwire.arm(own)
        work(pipe)


# Whether the dataset held shared memory. None until this process, or one that it was forked from,
# has been isolated.
_shares_memory: bool | None = None
# A child holds its copies until it ends, which it does without finalizers.
_copies: list[Source] = []
# The files that it has mapped privately, and that no array of the dataset's was seen to use.
_unheld_maps: list[shared_memory.SharedMapping] = []


def isolate(source: Source, address: GuardAddress | None) -> EnteredGuard | None:
    """In a child: cuts its copy of `source` off from all that it shares with its parent."""
    global _shares_memory
    _copies.append(source)
    descriptors.own_files()
    guard = None if address is None else enter_guard(address)
    if _shares_memory is None:
        _shares_memory = False
        # If the walk fails, the same fault is met again where it can be reported.
        with suppress(Exception):
            graph = Graph.of(source, HELD)
            _shares_memory = unshare_memory(graph)
            for node in graph.nodes:
                if guard is not None and isinstance(node.item, kinds.SHARED):
                    stop_shared_changes(node, guard.stop, ExitStack())
    return guard


def shared_memory_was_found() -> bool:
    """In an isolated child: whether the dataset holds memory that its parent shares."""
    return bool(_shares_memory)


def unshare_memory(graph: Graph) -> bool:
    """In a child: keeps its writes to memory maps and shared tensors to itself.

    Returns whether `graph` holds any.
    """
    stores = (node.item for node in graph.nodes if arrays.has_arrays(node.item))
    addresses = [array.ctypes.data for store in stores for array in arrays.arrays_of(store)]
    was_found = False
    for mapping in shared_memory.shared_mappings():
        if any(0 <= address - mapping.start < mapping.length for address in addresses):
            shared_memory.make_private(mapping)
            was_found = True
        elif _is_data_file(mapping.path):
            # Of many memory maps, a walk meets only a few.
            shared_memory.make_private(mapping)
            _unheld_maps.append(mapping)
    return was_found


def _is_data_file(path: str) -> bool:
    is_named = path.startswith("/") and not path.endswith((" (deleted)", "-shm", "lock.mdb"))
    return is_named and not is_system_path(path)


def _answer(task: Callable[[Source], T], source: Source) -> T:
    try:
        return task(source)
    except OutOfTime:
        raise
    except Exception as error:
        raise TaskError(describe_error(error), cause_of(error)) from error


def _stop_if_map_was_written() -> None:
    """Stops the child if a library, such as LMDB, wrote through its own map of a file.

    That did no harm here, but would in a copy in the user's process.
    """
    if (guard := entered_guard()) is None:
        return
    if (mapping := shared_memory.first_written(_unheld_maps)) is not None:
        guard.stop(f"write {mapping.path}")


def _send_answer(task: Callable[[Source], object], source: Source, pipe: fork.Pipe) -> None:
    try:
        answer = _answer(task, source)
        _stop_if_map_was_written()
        # An answer that cannot be pickled is a TaskError too.
        _answer(lambda _: pipe.send(answer), source)
    except TaskError as error:
        pipe.send(error)
