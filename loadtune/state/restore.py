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

from loadtune.state.graph.cells import MISSING
from loadtune.state.graph.namespaces import Namespace, Node
from loadtune.state.graph.walk import Graph
from loadtune.state.values import arrays, kinds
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
    """Saves the graph's state in `snapshot`. What that holds already is left as it has it."""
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
    for namespace in graph.namespaces:
        if type(namespace.values) is dict and not issubclass(type(namespace.owner.item), _CODE):
            snapshot.keep(namespace.values)
    snapshot.on_restore(_undo_variables, graph)


def stop_lasting_changes(snapshot: Snapshot, graph: Graph, stop: Stop) -> None:
    """Calls `stop` before the step uses up an iterator or changes a queue.

    That lasts until `snapshot` is restored.
    """
    thread = threading.get_ident()
    stack = ExitStack()
    snapshot.on_restore(stack.close)

    def stop_here(effect: str) -> None:
        if runs_step_of(thread):
            stop(effect)

    for node in graph.nodes:
        if isinstance(node.item, (queue.Queue, *kinds.SHARED)) and not node.location.in_library:
            stop_shared_changes(node, stop_here, stack)
    for node in graph.iterators:
        if not node.location.in_library:
            graph.replace(node.item, _stand_in(node, stop_here), stack)


def stop_shared_changes(node: Node, stop: Callable[[str], None], stack: ExitStack) -> None:
    """Calls `stop` before each change to a queue or a manager's proxy, until `stack` is closed."""
    item = node.item
    is_proxy = hasattr(type(item), "_callmethod")

    def checked(method: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        if not (is_proxy and args[0] in _PROXY_READS):
            stop(f"change {node.path}, which other threads or processes share")
        return method(*args, **kwargs)

    names = ("_callmethod",) if is_proxy else _QUEUE_CHANGES
    for name in names:
        if hasattr(type(item), name):
            # In the instance's own dict, past any `__setattr__` of a proxy.
            vars(item)[name] = partial(checked, getattr(item, name))
            stack.callback(vars(item).pop, name, None)


class _IteratorGuard:
    """Stands in for an iterator, and calls `stop` before an item is taken."""

    def __init__(self, node: Node, stop: Callable[[str], None]) -> None:
        self._node = node
        self._stop = stop

    def __iter__(self) -> "_IteratorGuard":
        return self

    def __next__(self) -> Any:
        self._stop(f"use up items of the iterator {self._node.path}")
        return next(self._node.item)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._node.item, name)


def _stand_in(node: Node, stop: Callable[[str], None]) -> object:
    """A copy of the iterator where one can be made, and otherwise a guard for it."""
    iterator = node.item
    if type(iterator) is itertools.count:
        # Python is removing its support for `copy`, and its text is the other way to its state.
        numbers = repr(iterator).removeprefix("count(").removesuffix(")").split(", ")
        return itertools.count(*map(_parse_number, numbers))
    if type(iterator) in _SEQUENCE_ITERATORS:
        return copy.copy(iterator)
    return _IteratorGuard(node, stop)


def _parse_number(text: str) -> float:
    return int(text) if text.lstrip("-").isdigit() else float(text)


def _is_too_large(array: np.ndarray) -> bool:
    return array.nbytes > _ALWAYS_COPIED_BYTES and array.nbytes > _MOST_SHARE * limits.memory_free()


def _undo_variables(graph: Graph) -> None:
    for cell in graph.variables:
        cell.undo_if_changed()
    for namespace in graph.namespaces:
        _delete_new_names(namespace)


def _delete_new_names(namespace: Namespace) -> None:
    for name in namespace.unbound():
        if name not in namespace.original_names:
            namespace.cell(name).put(MISSING)


def _refill_buffer(buffer: Any, copies: list[np.ndarray]) -> None:
    if isinstance(buffer, bytearray):
        buffer[:] = copies[0].tobytes()
        return
    if hasattr(buffer, "typecode"):
        # An `array.array` may have grown.
        del buffer[len(copies[0]) :]
    for array, values in zip(arrays.arrays_of(buffer), copies, strict=False):
        if array.shape == values.shape and not np.array_equal(array, values):
            array[...] = values


def set_gradients_aside(snapshot: Snapshot, graph: Graph) -> int:
    """Removes gradients until `snapshot` is restored, so that steps add nothing to them.

    It passes over tensors that `snapshot` holds already. Returns the others' bytes on a GPU.
    """
    on_gpu = {}
    for node in graph.nodes:
        tensor = node.item
        if not isinstance(tensor, torch.Tensor) or tensor in snapshot:
            continue
        gradient = None
        if tensor.is_leaf and tensor.requires_grad:
            gradient = tensor.grad
            snapshot.on_restore(setattr, tensor, "grad", gradient)
            tensor.grad = None
        for part in (tensor, gradient):
            if part is not None and part.is_cuda and part.layout == torch.strided:
                on_gpu[part.untyped_storage().data_ptr()] = part.untyped_storage().nbytes()
    return sum(on_gpu.values())
