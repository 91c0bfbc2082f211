"""torch's own worker processes, with a deadline on every wait and a sure way to end them."""

import contextlib
import math
import mmap
import multiprocessing
import weakref
from functools import partial
from multiprocessing import connection
from multiprocessing.context import BaseContext
from types import SimpleNamespace
from typing import Any

import torch

from loadtune.system import torch_internals
from loadtune.system.clock import perf_counter
from loadtune.system.process import hangs
from loadtune.system.process.children import run_child, signals_held
from loadtune.system.process.failures import ReaderLost, death_of
from loadtune.system.process.inheritance import inherited_objects_kept
from loadtune.system.process.interrupts import ctrl_c_deferred

# Rule of thumb: how soon a wait notices a deadline, and how far an exit code lags a broken pipe.
POLL_SECONDS = 0.2
_DYING_SECONDS = 0.1
NOTHING = object()

# Queues not yet collected. multiprocessing's helpers must outlive them.
live_channels: "weakref.WeakSet[Any]" = weakref.WeakSet()


class OutOfTime(Exception):
    """The budget's deadline has passed."""


class QuietLoader(torch.utils.data.DataLoader[Any]):
    """torch's loader. More workers than cores is a measured choice, so its warning is not due."""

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
    """Remembers what a loader starts, even if starting is cut short."""

    def __init__(self, inner: Any, is_hidden: bool) -> None:
        self._inner = inner
        self._is_hidden = is_hidden
        self.deadline = math.inf
        self.processes: list[Any] = []
        self.queues: list[Any] = []

    def Process(self, target: Any, **kwargs: Any) -> Any:
        if perf_counter() > self.deadline:
            raise OutOfTime
        target = partial(run_child, self._is_hidden, target)
        self.processes.append(self._inner.Process(target=target, **kwargs))
        return self.processes[-1]

    def Queue(self, maxsize: int = 0) -> Any:
        self.queues.append(self._inner.Queue(maxsize))
        live_channels.add(self.queues[-1])
        torch_internals.give_up_reading(self.queues[-1], partial(_any_died, self.processes))
        return self.queues[-1]

    def Event(self) -> Any:
        return SharedFlag(self._inner.get_start_method())


def _any_died(processes: list[Any]) -> bool:
    return any(process.exitcode for process in processes)


def _generator_for_torch(seed: int) -> torch.Generator:
    """torch's loader draws its workers' seed on the default device."""
    return torch.Generator(torch.get_default_device()).manual_seed(seed)


def unchanged(item: Any) -> Any:
    return item


class Workers:
    """A stock loader over `dataset`, with no batching of its own.

    Unless the user `asked` for them, its workers take no notice of the job's signals.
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
        """Raises OutOfTime rather than start another worker after `deadline`."""
        self._context.deadline = deadline
        torch_internals.share_temp_folder()
        if self._iterator is not None:
            # Resuming persistent workers cannot be retried after a time-out.
            torch_internals.set_timeout(self._iterator, 0)
        starts_workers = self._iterator is None
        forks = self._method == "fork" and starts_workers
        held = signals_held() if forks and not self._asked else contextlib.nullcontext()
        with ctrl_c_deferred() if self._method == "fork" else contextlib.nullcontext():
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
        """For workers that were started before their sampler had anything to give."""
        torch_internals.fill_queues(self._iterator)

    def take(self, seconds: float) -> Any:
        """The next item, or NOTHING after `seconds`. Raises StopIteration at the epoch's end."""
        deadline = perf_counter() + seconds
        while True:
            torch_internals.set_timeout(self._iterator, max(1e-4, min(POLL_SECONDS, seconds)))
            try:
                item = next(self._iterator)
            except StopIteration:
                raise
            except Exception as error:
                timed_out = torch_internals.is_timeout(error)
                pinning_died = timed_out and torch_internals.pinning_thread_died(self._iterator)
                if pinning_died or not timed_out:
                    self.raise_if_one_died()
                    if pinning_died:
                        raise ReaderLost("the thread that pins batches died", "pinning") from None
                    raise
            else:
                self._deadlocks = None
                return item
            if not self._asked:
                self._raise_if_one_hangs()
            seconds = deadline - perf_counter()
            if seconds <= 0:
                return NOTHING

    def arrived_next(self) -> list[Any]:
        return torch_internals.arrived_next(self._iterator)

    def raise_if_one_died(self) -> None:
        """A dying worker first shows as a broken connection, or takes the pinning thread along."""
        processes = self._context.processes
        ended = connection.wait([process.sentinel for process in processes], _DYING_SECONDS)
        dead = [process for process in processes if process.sentinel in ended]
        for process in dead:
            process.join(_DYING_SECONDS)
        # A worker whose share of an iterable is done leaves with 0.
        if dead := [process for process in dead if process.exitcode]:
            raise death_of("a DataLoader worker", dead[0].exitcode)

    def _raise_if_one_hangs(self) -> None:
        self._deadlocks = self._deadlocks or hangs.DeadlockWatch(self.pids)
        if pid := self._deadlocks.deadlocked():
            raise ReaderLost(f"a worker hangs{hangs.location(pid)}", "hang")

    def close(self, grace: float = 0.0) -> None:
        """Workers get `grace` seconds in all to finish the batch in hand, and are then killed."""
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
                self._context.queues = []
