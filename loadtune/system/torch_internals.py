"""Every private name of torch and multiprocessing that loadtune uses. Each has a test."""

import atexit
import multiprocessing
import os
import select
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from queue import Empty
from types import CodeType, SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch
from torch._utils import ExceptionWrapper
from torch.utils.data._utils import fetch as _fetching
from torch.utils.data._utils import pin_memory as _pinning
from torch.utils.data._utils import signal_handling as _signal_handling
from torch.utils.data._utils.worker import _IterableDatasetStopIteration
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

T_co = TypeVar("T_co", covariant=True)
# Rule of thumb: a living writer is seldom this slow, and is then only waited for again.
_READ_POLL_MILLISECONDS = 200
# Stands in for a worker process, so that torch does not wait for it.
_NOT_WAITED_FOR = SimpleNamespace(join=lambda timeout=None: None, is_alive=lambda: False)
_stopped_at_exit: "weakref.WeakSet[Any]" = weakref.WeakSet()


def pin_batch(batch: Any) -> Any:
    """Pins a nested batch exactly as the stock loader does."""
    return _pinning.pin_memory(batch)


def set_worker_dataset(dataset: object) -> None:
    """Makes `get_worker_info().dataset` the user's dataset, not loadtune's wrapper."""
    object.__setattr__(torch.utils.data.get_worker_info(), "dataset", dataset)


def set_worker_seed(seed: int) -> None:
    """Sets `get_worker_info().seed`."""
    object.__setattr__(torch.utils.data.get_worker_info(), "seed", seed)


def wrap_fetching(around: Callable[[Callable[[], Any]], Any]) -> None:
    """For a worker only: from now on, torch makes each batch inside `around`."""

    def wrapped(fetch: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: around(lambda: fetch(*args, **kwargs))

    for name in ("_MapDatasetFetcher", "_IterableDatasetFetcher"):
        fetcher = getattr(_fetching, name)
        fetcher.fetch = wrapped(fetcher.fetch)


def collate_into(allocate: Callable[[int], torch.UntypedStorage | None]) -> None:
    """For a worker only: collating gets its memory from `allocate`, unless that gives None."""
    own = torch.UntypedStorage._new_shared

    def new_shared(size: int, *, device: torch.device | str = "cpu") -> torch.UntypedStorage:
        storage = allocate(size) if torch.device(device).type == "cpu" else None
        return own(size, device=device) if storage is None else storage

    torch.UntypedStorage._new_shared = staticmethod(new_shared)  # type: ignore[assignment, method-assign]


def storage_in_file(descriptor: int, size: int) -> torch.UntypedStorage:
    """Maps an open file as a storage in shared memory. The caller still closes `descriptor`."""
    kind: Any = torch.UntypedStorage
    return kind._new_shared_fd_cpu(descriptor, size)


def set_timeout(iterator: Any, seconds: float) -> None:
    """Sets how long the next `next()` waits for a worker. With 0, it waits for ever."""
    iterator._timeout = seconds


def is_compiler_module(module: str) -> bool:
    """Whether a module of that name is a part of `torch.compile`."""
    return module.startswith(("torch._inductor", "torch._dynamo"))


def is_timeout(error: BaseException) -> bool:
    """Whether `next()` gave up waiting, and can be called again. Only torch's words tell."""
    return type(error) is RuntimeError and str(error).startswith("DataLoader timed out")


def pinning_thread_died(iterator: Any) -> bool:
    """Whether the thread that pins batches has died. With a time-out, torch never checks."""
    thread = getattr(iterator, "_pin_memory_thread", None)
    return thread is not None and not thread.is_alive()


def arrived_next(iterator: Any) -> list[Any]:
    """The item that `next()` would give without waiting, in a list; or an empty list."""
    if not hasattr(iterator, "_pin_memory_thread") or iterator._shutdown:
        return []
    wanted = iterator._rcvd_idx
    queue = iterator._data_queue
    with queue.mutex:
        queued = [item for index, item in queue.queue if index == wanted or not iterator._in_order]
    # An item that came before its turn is kept with its task, after the worker's number.
    early = iterator._task_info.get(wanted, ())[1:]
    first = [*early, *queued][:1]
    if first and isinstance(first[0], ExceptionWrapper | _IterableDatasetStopIteration):
        return []
    return first


def report_deaths_in_next(iterator: Any) -> None:
    """Makes a worker's death raise only from `next()`.

    By default it raises from a signal handler, anywhere in the user's step.
    """
    if iterator._worker_pids_set:
        _signal_handling._remove_worker_pids(id(iterator))
        iterator._worker_pids_set = False


def ask_workers_to_stop(iterator: Any) -> None:
    """Runs torch's own shutdown, without its wait of 5 s for each worker that is busy."""
    iterator._workers = [_NOT_WAITED_FOR] * len(iterator._workers)
    iterator._shutdown_workers()


def stop_workers_at_exit(iterator: Any) -> None:
    """Stops pinned, persistent workers at exit, before torch 2.11 would wait 5 s for each."""
    _stopped_at_exit.add(iterator)
    # The hook that was registered last runs first, and torch has just registered its own.
    atexit.unregister(_stop_workers)
    atexit.register(_stop_workers)


def _stop_workers() -> None:
    for iterator in list(_stopped_at_exit):
        iterator._shutdown_workers()


def release_worker(process: Any) -> None:
    """Closes the pipes of a worker that has ended. torch 2.11 keeps it until exit, to join it."""
    process._popen.close()
    process.join = _NOT_WAITED_FOR.join
    process.is_alive = _NOT_WAITED_FOR.is_alive


def disarm_half_built_iterator(error: BaseException) -> None:
    """Turns off the finalizer of the iterator whose constructor raised `error`.

    It would fail on the attributes that the constructor never reached.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        iterator = frame.f_locals.get("self")
        if isinstance(iterator, _MultiProcessingDataLoaderIter):
            iterator._shutdown = True


def fill_queues(iterator: Any) -> None:
    """Hands keys to the workers, until they hold as many batches as they may prefetch."""
    # torch's own count leaves out what has arrived before its turn.
    early = [task for task in iterator._task_info.values() if len(task) == 2]
    held = iterator._tasks_outstanding + len(early)
    for _ in range(iterator._prefetch_factor * iterator._num_workers - held):
        iterator._try_put_index()


def give_up_reading(queue: Any, has_died: Callable[[], bool]) -> None:
    """Makes the queue's `get` raise Empty once a writer `has_died`.

    One that is killed in mid-message would otherwise leave it waiting for ever for the rest.
    """
    if sys.platform == "win32":
        return
    poller = select.poll()
    is_broken = False
    poller.register(queue._reader.fileno(), select.POLLIN)

    def read(handle: int, size: int) -> bytes:
        nonlocal is_broken
        while not is_broken and not poller.poll(_READ_POLL_MILLISECONDS):
            is_broken = has_died()
        if is_broken:
            raise Empty
        return os.read(handle, size)

    reader: Any = weakref.proxy(queue._reader)
    receive = type(queue._reader)._recv
    parent = os.getpid()
    # A forked worker inherits this, and cannot ask after its siblings.
    reader._recv = lambda size: receive(reader, size, read if os.getpid() == parent else os.read)


class CustomIteratorLoader(torch.utils.data.DataLoader[T_co]):
    """A loader that supplies its own iterator, where subclasses expect to find and wrap torch's."""

    def _loadtune_iterator(self) -> Any:
        raise NotImplementedError

    def _get_iterator(self) -> Any:
        return self._loadtune_iterator()

    def __iter__(self) -> Any:
        if self._iterator is None and self.persistent_workers:
            iterator = self._get_iterator()
            # A subclass may have made one of torch's by itself.
            if isinstance(iterator, _MultiProcessingDataLoaderIter):
                self._iterator = iterator
            return iterator
        if isinstance(self._iterator, _MultiProcessingDataLoaderIter):
            self._iterator._reset(self)
            return self._iterator
        return self._get_iterator()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_iterator": None}


class PersistentSlot:
    """Takes the place of a loader's persistent iterator, which frameworks shut down."""

    def clear(self) -> None:
        raise NotImplementedError

    def _shutdown_workers(self) -> None:
        self.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def persistent_slot(loader: Any, make: Callable[[], PersistentSlot]) -> Any:
    """The loader's slot, from `make` if it has none yet."""
    if not isinstance(loader._iterator, PersistentSlot):
        loader._iterator = make()
    return loader._iterator


def stock_iterator(loader: Any, held: list[Any]) -> Any:
    """What torch's `iter()` gives, past any subclass. `held` keeps it if its workers persist."""
    if held:
        held[0]._reset(loader)
        return held[0]
    iterator = torch.utils.data.DataLoader._get_iterator(loader)
    if loader.persistent_workers and loader.num_workers:
        held.append(iterator)
    return iterator


def index_sampler(loader: Any) -> Any:
    """The sampler that gives one item for each batch."""
    return loader._index_sampler


def tensor_version(tensor: torch.Tensor) -> int:
    """A count that rises with each change in place, but for one through `data` or NumPy."""
    return 0 if tensor.is_inference() else tensor._version


def twister_words(state: torch.Tensor) -> np.ndarray:
    """A view of the 624 words in a CPU generator's state, which follow its seed and position."""
    return state.numpy()[24 : 24 + 624 * 8].view("u8")


def gradient_hooks(tensor: torch.Tensor) -> list[Callable[..., Any]]:
    """The functions that a backward pass calls for this tensor."""
    tables = (tensor._backward_hooks, tensor._post_accumulate_grad_hooks)
    return [hook for table in tables if table for hook in table.values()]


@cache
def module_table_names() -> tuple[str, ...]:
    """The attributes in which a module keeps its parameters, buffers, layers and hooks."""
    own = vars(torch.nn.Module()).items()
    return tuple(name for name, value in own if isinstance(value, dict | set))


def resource_tracker_descriptor() -> int | None:
    """The pipe to multiprocessing's resource tracker, if that has started."""
    from multiprocessing import resource_tracker

    return getattr(resource_tracker._resource_tracker, "_fd", None)


def worker_pids(iterator: Any) -> list[int]:
    return [worker.pid for worker in getattr(iterator, "_workers", ())]


def is_forked_after(device: torch.device) -> bool:
    """Whether the parent of this process had started the device, which a fork cannot inherit."""
    check = getattr(torch.get_device_module(device), "_is_in_bad_fork", None)
    return check is not None and bool(check())


def hold_cuda_stream(cycles: int) -> None:
    """Keeps the current CUDA stream busy, so that work queues up behind it."""
    torch.cuda._sleep(cycles)


def is_in_backward() -> bool:
    """Whether this thread is running a backward pass, its hooks included."""
    return torch._C._current_graph_task_id() != -1


def empty_host_cache() -> None:
    """Frees the pinned memory that torch keeps for reuse. Only newer versions have a public way."""
    if hasattr(torch.accelerator, "empty_host_cache"):
        torch.accelerator.empty_host_cache()
    elif hasattr(torch._C, "_host_emptyCache"):
        torch._C._host_emptyCache()


def profiler_is_running() -> bool:
    return torch.autograd.profiler._is_profiler_enabled or torch.autograd._profiler_enabled()


def compiled_call(module: torch.nn.Module) -> Callable[..., Any] | None:
    return module._compiled_call_impl


def set_compiled_call(module: torch.nn.Module, call: Callable[..., Any] | None) -> None:
    """Sets what calling the module runs. None undoes `compile()`, as nothing public does."""
    if call is None:
        vars(module).pop("_compiled_call_impl", None)
    else:
        module._compiled_call_impl = call


def call_eagerly(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Calls the module, hooks included, as if it were not compiled."""
    return module._call_impl(*args, **kwargs)


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether the user compiled this module, in any of the three ways."""
    return (
        compiled_call(module) is not None
        or "_orig_mod" in module._modules
        or hasattr(module.forward, "_torchdynamo_orig_callable")
    )


def compile_counts() -> tuple[int, int]:
    """Graphs compiled and graph breaks met, in this process so far."""
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())


def graphs_held(code: CodeType) -> int:
    """How many versions of this code dynamo has kept that call a graph."""
    from torch._dynamo.eval_frame import _debug_get_cache_entry_list

    versions = (entry.code.co_names for entry in _debug_get_cache_entry_list(code))
    return sum(any(name.startswith("__compiled_fn") for name in names) for names in versions)


def shut_down_compile_workers() -> None:
    pool = sys.modules.get("torch._inductor.async_compile")
    if pool is not None:
        pool.shutdown_compile_workers()


def default_store() -> Any:
    """The key-value store of the default process group."""
    return torch.distributed.distributed_c10d._get_default_store()


def running_helpers() -> list[Any]:
    """The helper processes that `spawn` and `forkserver` start and leave running."""
    if sys.platform == "win32":
        return []
    from multiprocessing import forkserver, resource_tracker

    server: Any = forkserver._forkserver
    tracker: Any = resource_tracker._resource_tracker
    pairs = ((server, server._forkserver_pid), (tracker, tracker._pid))
    return [helper for helper, pid in pairs if pid is not None]


def stop_helper(helper: Any) -> None:
    """Ends one of `running_helpers`. multiprocessing starts it again when it is next needed."""
    helper._stop()


def share_temp_folder() -> str:
    """Makes multiprocessing's temporary folder now, and returns its path.

    Children then use this one, and leave none of their own behind when they are killed.
    """
    from multiprocessing import util

    return str(util.get_temp_dir())


def is_event_set(event: Any) -> bool:
    """Reads multiprocessing's Event without its lock, which a killed worker may hold."""
    return not event._flag._semlock._is_zero()


def finish_child() -> None:
    """Does what multiprocessing does as a child ends, such as waiting for its queues' threads."""
    from multiprocessing import util

    util._exit_function()  # type: ignore[attr-defined]


def start_sharing_manager() -> None:
    """Starts the process that torch's `file_system` strategy would start for the first tensor."""
    if torch.multiprocessing.get_sharing_strategy() == "file_system":
        torch.empty(1, device="cpu").share_memory_()


@contextmanager
def saves_announced(before_save: Callable[[str], None]) -> Iterator[None]:
    """Tells `before_save` each path that `torch.save` opens, since it does that in C++."""
    writer: Any = torch.serialization._open_zipfile_writer_file
    initialize = writer.__init__

    def announce(self: object, name: str | os.PathLike[str]) -> None:
        before_save(os.fspath(name))
        initialize(self, name)

    writer.__init__ = announce
    try:
        yield
    finally:
        writer.__init__ = initialize


def mode_depth() -> int:
    """How many function modes are on, such as that of `with torch.device(...)`."""
    return torch._C._len_torch_function_stack()


def shared_memory(size: int, descriptor: int) -> Any:
    """Returns an object whose `buffer` reaches a child under any start method.

    It closes `descriptor` when it is freed. With -1, it makes its own file, which has no name.
    """
    from multiprocessing import heap

    if sys.platform == "win32":
        return heap.Arena(size)
    memory = heap.Arena(size, descriptor)
    if descriptor != -1:
        weakref.finalize(memory, os.close, descriptor)
    return memory


def is_importing_main() -> bool:
    """Whether this is a spawned child, still running the top level of the user's script."""
    return getattr(multiprocessing.current_process(), "_inheriting", False)
