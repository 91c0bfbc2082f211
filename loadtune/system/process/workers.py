"""torch's own worker processes, with a deadline on every wait and a sure way to end them."""

import contextlib
import math
import mmap
import multiprocessing
import weakref
from collections.abc import Callable
from functools import partial
from multiprocessing import connection, queues
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from types import SimpleNamespace
from typing import Any

import torch

from loadtune.system import torch_internals
from loadtune.system.clock import perf_counter
from loadtune.system.interrupts import ctrl_c_deferred
from loadtune.system.process import hangs
from loadtune.system.process.children import run_child, signals_held
from loadtune.system.process.failures import ReaderLost, death_of
from loadtune.system.process.inheritance import inherited_objects_kept

# Rule of thumb: how soon a wait notices a deadline, and how far an exit code lags a broken pipe.
POLL_SECONDS = 0.2
_DYING_SECONDS = 0.1
# What a wait gives when nothing has arrived in time.
NOTHING = object()

# Queues not yet collected. multiprocessing's helpers must outlive them.
live_channels: "weakref.WeakSet[Any]" = weakref.WeakSet()


class OutOfTime(Exception):
    """The budget's deadline has passed."""


class QuietLoader(torch.utils.data.DataLoader[Any]):
    """torch's loader, without its warning about more workers than cores: those were measured."""

    def check_worker_number_rationality(self) -> None:
        pass


class SharedFlag:
    """A flag that workers see.

    Unlike an Event, it has no lock that one could be killed holding. Unlike a RawValue, it shares
    no page with the user's values, which a worker makes private.
    """

    def __init__(self, method: str) -> None:
        if method == "fork":
            self._memory: Any = SimpleNamespace(buffer=mmap.mmap(-1, 1))
        else:
            self._memory = torch_internals.shared_memory(mmap.PAGESIZE, -1)

    def set(self) -> None:
        self._memory.buffer[0] = 1

    def clear(self) -> None:
        self._memory.buffer[0] = 0

    def is_set(self) -> bool:
        return bool(self._memory.buffer[0])


class _RecordingContext(BaseContext):
    """A multiprocessing context that remembers what a loader starts, even if that is cut short."""

    def __init__(self, inner: Any, is_hidden: bool) -> None:
        self._inner = inner
        self._is_hidden = is_hidden
        self.deadline = math.inf
        self.processes: list[BaseProcess] = []
        self.queues: list[queues.Queue[Any]] = []

    def Process(self, target: Callable[..., None], **kwargs: Any) -> BaseProcess:
        if perf_counter() > self.deadline:
            raise OutOfTime
        target = partial(run_child, self._is_hidden, target)
        self.processes.append(self._inner.Process(target=target, **kwargs))
        return self.processes[-1]

    def Queue(self, maxsize: int = 0) -> Any:
        queue = self._inner.Queue(maxsize)
        self.queues.append(queue)
        live_channels.add(queue)
        torch_internals.give_up_reading(queue, partial(_any_died, self.processes))
        return queue

    def Event(self) -> Any:
        return SharedFlag(self._inner.get_start_method())


def _any_died(processes: list[BaseProcess]) -> bool:
    return any(process.exitcode for process in processes)


def _generator_for_torch(seed: int) -> torch.Generator:
    """A generator on the default device, where torch's loader draws its workers' seed."""
    return torch.Generator(torch.get_default_device()).manual_seed(seed)


def unchanged(item: Any) -> Any:
    """A `collate_fn` that does nothing."""
    return item


class WorkerPool:
    """The worker processes of a stock loader over `dataset`, which does no batching of its own.

    Unless the user `asked` for them, they take no notice of the job's signals.
    """

    def __init__(
        self,
        dataset: Any,
        *,
        method: str,
        seed: int | torch.Generator,
        asked: bool = False,
        **loader_arguments: Any,
    ) -> None:
        self._method = method
        self._asked = asked
        self._context = _RecordingContext(multiprocessing.get_context(method), not asked)
        # A pool in a cycle is closed by the collector, which must not end its queues first: the
        # workers would never hear that they are to stop.
        weakref.finalize(self, unchanged, self._context.queues).atexit = False
        self._iterator: Any = None
        self._deadlocks: hangs.DeadlockWatch | None = None
        self._loader: Any = QuietLoader(
            dataset,
            batch_size=None,
            collate_fn=unchanged,
            multiprocessing_context=self._context,
            # Its own generator keeps the loader's seed out of the global one.
            generator=_generator_for_torch(seed) if isinstance(seed, int) else seed,
            **loader_arguments,
        )

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._context.processes if process.pid]

    def start_epoch(self, deadline: float = math.inf) -> None:
        """Starts the workers, or resumes persistent ones.

        Raises OutOfTime rather than start another worker after `deadline`.
        """
        self._context.deadline = deadline
        torch_internals.share_temp_folder()
        if self._iterator is not None:
            # Resuming persistent workers cannot be retried after a time-out.
            torch_internals.set_timeout(self._iterator, 0)
        starts_workers = self._iterator is None
        forks = self._method == "fork" and starts_workers
        held = signals_held() if forks and not self._asked else contextlib.nullcontext()
        deferred = ctrl_c_deferred() if self._method == "fork" else contextlib.nullcontext()
        with deferred:
            try:
                with inherited_objects_kept(), held:
                    self._iterator = iter(self._loader)
            except BaseException as error:
                torch_internals.disarm_half_built_iterator(error)
                raise
            torch_internals.report_deaths_in_next(self._iterator)
        if starts_workers and self._loader.persistent_workers and self._loader.pin_memory:
            torch_internals.stop_workers_at_exit(self._iterator)

    def hand_out(self) -> None:
        """Gives keys to workers that were started before their sampler had any."""
        torch_internals.fill_queues(self._iterator)

    def take(self, seconds: float) -> Any:
        """Returns the next item, or NOTHING after `seconds`. Raises StopIteration at the end."""
        deadline = perf_counter() + seconds
        while True:
            torch_internals.set_timeout(self._iterator, max(1e-4, min(POLL_SECONDS, seconds)))
            try:
                item = next(self._iterator)
            except StopIteration:
                raise
            except Exception as error:
                if not torch_internals.is_timeout(error):
                    self.raise_if_one_died()
                    raise
                if torch_internals.pinning_thread_died(self._iterator):
                    self.raise_if_one_died()
                    raise ReaderLost("the thread that pins batches died", "pinning") from None
            else:
                self._deadlocks = None
                return item
            if not self._asked:
                self._raise_if_one_hangs()
            seconds = deadline - perf_counter()
            if seconds <= 0:
                return NOTHING

    def arrived_next(self) -> list[Any]:
        """The item that `take` would give at once, in a list; or an empty list."""
        return torch_internals.arrived_next(self._iterator)

    def raise_if_one_died(self) -> None:
        """Raises ReaderLost if a worker has died, or dies within a tenth of a second.

        A dying worker first shows as a broken connection, or takes the pinning thread along.
        """
        processes = self._context.processes
        ended = connection.wait([process.sentinel for process in processes], _DYING_SECONDS)
        dead = [process for process in processes if process.sentinel in ended]
        for process in dead:
            process.join(_DYING_SECONDS)
        # A worker whose share of an iterable is done leaves with 0.
        if dead := [process for process in dead if process.exitcode]:
            raise death_of("a DataLoader worker", dead[0].exitcode)

    def _raise_if_one_hangs(self) -> None:
        if self._deadlocks is None:
            self._deadlocks = hangs.DeadlockWatch(self.pids)
        if pid := self._deadlocks.deadlocked():
            raise ReaderLost(f"a worker hangs{hangs.location(pid)}", "hang")

    def close(self, grace: float = 0.0) -> None:
        """Ends the workers. They get `grace` seconds in all to finish the batch in hand."""
        iterator = self._iterator
        self._iterator = None
        self._loader = None
        processes = [process for process in self._context.processes if process.pid]
        try:
            if iterator is not None:
                torch_internals.ask_workers_to_stop(iterator)
                deadline = perf_counter() + grace
                for process in processes:
                    process.join(max(0.0, deadline - perf_counter()))
        finally:
            with ctrl_c_deferred():
                for process in processes:
                    process.kill()
                for process in processes:
                    process.join()
                    torch_internals.release_worker(process)
                for queue in self._context.queues:
                    queue.cancel_join_thread()
                    queue.close()
                self._context.processes = []
                self._context.queues.clear()
