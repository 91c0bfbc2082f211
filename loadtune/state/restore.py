"""Saves all that some code can reach, so that what it changes can be put back."""

import copy
import itertools
import queue
import threading
import types
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch

from loadtune.state.graph import arrays, kinds
from loadtune.state.graph.cells import MISSING, is_same
from loadtune.state.graph.tables import Node, Table
from loadtune.state.graph.walk import Graph
from loadtune.system import limits
from loadtune.system.model.step_threads import runs_step_of
from loadtune.system.snapshot import Snapshot

# An array that takes more than this share of the free memory is not copied, unless it is small.
_MOST_SHARE = 0.25
_ALWAYS_COPIED_BYTES = 2**24
_CODE = (type, types.FunctionType, types.ModuleType)
_QUEUE_CHANGES = ("put", "put_nowait", "get", "get_nowait")
# What a manager's dict, list, value or namespace can be asked without changing it.
_PROXY_READS = frozenset(
    {"__getitem__", "__len__", "__contains__", "__iter__", "__next__", "__getattribute__"}
    | {"get", "keys", "values", "items", "copy", "count", "index", "is_set", "qsize", "#GETVALUE"}
)
_SEQUENCE_ITERATORS = (type(iter([0])), type(iter((0,))), type(iter(range(1))))

# Takes the words for a change that cannot be undone, and raises.
Stop = Callable[[str], NoReturn]


def keep_graph(snapshot: Snapshot, graph: Graph) -> None:
    """Whatever `snapshot` holds already is left as it has it."""
    for node in graph.nodes:
        item = node.item
        if item in snapshot or kinds.is_handle(type(item)):
            continue
        if isinstance(item, np.ndarray) and _is_too_large(item):
            # A write then raises, before it happens.
            snapshot.on_restore(setattr, item.flags, "writeable", item.flags.writeable)
            item.flags.writeable = False
        elif arrays.is_frame(item):
            snapshot.on_restore(arrays.frame_restorer(item))
        elif isinstance(item, kinds.BUFFERS) and not arrays.is_read_only(item):
            copies = [array.copy() for array in arrays.arrays_of(item)]
            snapshot.on_restore(_refill_buffer, item, copies)
        else:
            snapshot.keep(item)
    for table in graph.tables:
        if type(table.values) is dict and not issubclass(type(table.owner.item), _CODE):
            snapshot.keep(table.values)
    snapshot.on_restore(_undo_variables, graph)


def stop_lasting_changes(snapshot: Snapshot, graph: Graph, stop: Stop) -> None:
    """Until `snapshot` is restored, the step cannot use up an iterator or use a queue."""
    thread = threading.get_ident()
    stack = ExitStack()
    snapshot.on_restore(stack.close)

    def stop_here(effect: str) -> None:
        if runs_step_of(thread):
            stop(effect)

    for node in graph.nodes:
        if isinstance(node.item, (queue.Queue, *kinds.SHARED)) and not node.place.in_library:
            stop_shared_changes(node, stop_here, stack)
    for node in graph.iterators:
        if not node.place.in_library:
            graph.replace(node.item, _stand_in(node, stop_here), stack)


def stop_shared_changes(node: Node, stop: Callable[[str], None], stack: ExitStack) -> None:
    """For a queue or a manager's proxy: calls `stop` before each change to what it holds."""

    def checked(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not (is_proxy and args[0] in _PROXY_READS):
            stop(f"change {node.path}, which other threads or processes share")
        return method(*args, **kwargs)

    item = node.item
    is_proxy = hasattr(type(item), "_callmethod")
    for name in ("_callmethod",) if is_proxy else _QUEUE_CHANGES:
        if hasattr(type(item), name):
            vars(item)[name] = partial(checked, getattr(item, name))
            stack.callback(vars(item).pop, name, None)


class _StoppedIterator:
    """Stands in for an iterator, and calls `stop` before an item is taken."""

    def __init__(self, node: Node, stop: Callable[[str], None]) -> None:
        self._node = node
        self._stop = stop

    def __iter__(self) -> "_StoppedIterator":
        return self

    def __next__(self) -> Any:
        self._stop(f"use up items of the iterator {self._node.path}")
        return next(self._node.item)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._node.item, name)


def _stand_in(node: Node, stop: Callable[[str], None]) -> Any:
    iterator = node.item
    if type(iterator) is itertools.count:
        # It is about to lose `copy`, and its text is the only other way to its state.
        numbers = repr(iterator).removeprefix("count(").removesuffix(")").split(", ")
        return itertools.count(*(int(n) if n.lstrip("-").isdigit() else float(n) for n in numbers))
    if type(iterator) in _SEQUENCE_ITERATORS:
        return copy.copy(iterator)
    return _StoppedIterator(node, stop)


def _is_too_large(array: Any) -> bool:
    return array.nbytes > _ALWAYS_COPIED_BYTES and array.nbytes > _MOST_SHARE * limits.memory_free()


def _undo_variables(graph: Graph) -> None:
    for cell in graph.variables:
        if not is_same(cell.read(), cell.was):
            cell.undo()
    for table in graph.tables:
        _delete_new_names(table)


def _delete_new_names(table: Table) -> None:
    for name in table.unbound():
        if name not in table.original:
            table.cell(name).put(MISSING)


def _refill_buffer(buffer: Any, copies: list[Any]) -> None:
    if isinstance(buffer, bytearray):
        buffer[:] = copies[0].tobytes()
        return
    if hasattr(buffer, "typecode"):
        del buffer[len(copies[0]) :]
    for array, values in zip(arrays.arrays_of(buffer), copies, strict=False):
        if array.shape == values.shape and not np.array_equal(array, values):
            array[...] = values


def set_gradients_aside(snapshot: Snapshot, graph: Graph) -> int:
    """Of the tensors that `snapshot` does not hold yet, so that steps add nothing to them. Returns
    their bytes on a CUDA device."""
    on_gpu = {}
    tensors = (node.item for node in graph.nodes if isinstance(node.item, torch.Tensor))
    for tensor in (tensor for tensor in tensors if tensor not in snapshot):
        gradient = None
        if tensor.is_leaf and tensor.requires_grad:
            gradient = tensor.grad
            snapshot.on_restore(setattr, tensor, "grad", gradient)
            tensor.grad = None
        for part in (tensor, gradient):
            if part is not None and part.is_cuda and part.layout == torch.strided:
                on_gpu[part.untyped_storage().data_ptr()] = part.untyped_storage().nbytes()
    return sum(on_gpu.values())
