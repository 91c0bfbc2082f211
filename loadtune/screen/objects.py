"""A bounded walk over what a dataset can reach. Its cost does not grow with the dataset."""

import contextlib
import functools
import io
import logging
import sys
import sysconfig
import threading
import types
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from multiprocessing.managers import BaseProxy
from typing import Any, NamedTuple

import numpy as np
import torch

from loadtune.screen.source import Source
from loadtune.system.snapshot import GENERATORS

PRIMITIVES = (type(None), bool, int, float, complex, str, bytes, range)
_MAX_NODES = 3000
_MEMBERS = 12
_MAX_SMALL = 64
_LEAVES = (
    *PRIMITIVES,
    *GENERATORS,
    torch.Tensor,
    np.ndarray,
    np.generic,
    io.IOBase,
    types.ModuleType,
    logging.Logger,
    threading.Thread,
    BaseProxy,
)
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_GLOBAL_STREAMS = (
    torch.default_generator,
    getattr(np.random.rand, "__self__", None),
    getattr(sys.modules["random"].random, "__self__", None),
)


class Node(NamedTuple):
    path: str
    item: Any
    # How many like it the walk passed over, counting this one.
    weight: float


def walk(source: Source, keys: Sequence[Any] = ()) -> list[Node]:
    """Attributes, closures and globals, nearest first. Large containers are sampled at `keys`."""
    keys = [key for key in keys if isinstance(key, int | str)]
    queue = deque([Node("dataset", source.dataset, 1), Node("collate_fn", source.collate_fn, 1)])
    seen = set(map(id, _GLOBAL_STREAMS))
    nodes: list[Node] = []
    while queue and len(nodes) < _MAX_NODES:
        node = queue.popleft()
        if not isinstance(node.item, PRIMITIVES):
            if id(node.item) in seen:
                continue
            seen.add(id(node.item))
        nodes.append(node)
        if not isinstance(node.item, _LEAVES):
            queue.extend(_members(node, keys))
            queue.extend(Node(path, item, node.weight) for path, item in _parts(node))
    return nodes


def python_bytes(nodes: list[Node]) -> int:
    """An estimate of the memory in Python objects, which each forked worker comes to copy."""
    arrays = (torch.Tensor, np.ndarray)
    return int(
        sum(
            node.weight * (100 if isinstance(node.item, arrays) else sys.getsizeof(node.item, 0))
            for node in nodes
            if node.weight > 1 and not _is_interned(node.item)
        )
    )


def array_bytes(nodes: list[Node]) -> int:
    """An estimate of the memory in tensors and arrays that a copy of the dataset would need."""
    total = 0.0
    for _, item, weight in nodes:
        if isinstance(item, torch.Tensor) and item.layout == torch.strided and item.is_cpu:
            total += weight * min(item.nbytes, item.untyped_storage().nbytes())
        elif type(item) is np.ndarray and item.flags.writeable:
            total += weight * item.nbytes
    return int(total)


def array_addresses(nodes: list[Node]) -> list[int]:
    addresses = []
    for _, item, _ in nodes:
        if isinstance(item, torch.Tensor) and item.layout == torch.strided and item.is_cpu:
            # Some subclasses have no memory of their own.
            with contextlib.suppress(RuntimeError):
                addresses.append(item.data_ptr())
        elif isinstance(item, np.ndarray):
            addresses.append(item.ctypes.data)
    return addresses


def _is_interned(item: Any) -> bool:
    return item is None or (type(item) in (int, bool) and -5 <= item <= 256)


def _members(node: Node, keys: list[Any]) -> Iterator[Node]:
    item = node.item
    if not isinstance(item, dict | list | tuple) or not item:
        return
    limit = _MAX_SMALL if len(item) <= _MAX_SMALL else _MEMBERS
    pairs: list[tuple[Any, Any]]
    # Through the base class, so that no code of the user's runs.
    if isinstance(item, dict):
        pairs = list(islice(dict.items(item), limit))
        pairs += [(key, dict.get(item, key)) for key in keys if dict.__contains__(item, key)]
    else:
        base: Any = list if isinstance(item, list) else tuple
        size = base.__len__(item)
        places = [*range(min(limit, size)), *(k for k in keys if type(k) is int and 0 <= k < size)]
        pairs = [(place, base.__getitem__(item, place)) for place in places]
    chosen = dict(pairs)
    for key, value in chosen.items():
        name = repr(key)[:60] if isinstance(key, PRIMITIVES) else f"<{type(key).__name__}>"
        yield Node(f"{node.path}[{name}]", value, node.weight * len(item) / len(chosen))


def _parts(node: Node) -> Iterator[tuple[str, Any]]:
    path, item, _ = node
    if isinstance(item, types.FunctionType):
        yield from _function_parts(item)
    elif isinstance(item, types.MethodType | types.BuiltinMethodType):
        yield f"{path}.__self__", item.__self__
        yield f"{path}.__func__", getattr(item, "__func__", None)
    elif isinstance(item, functools.partial):
        yield from (
            (f"{path}.{name}", getattr(item, name)) for name in ("func", "args", "keywords")
        )
    elif isinstance(item, staticmethod | classmethod | property):
        yield path, item.fget if isinstance(item, property) else item.__func__
    elif isinstance(item, type):
        for base in filter(is_users_class, item.__mro__):
            for name, value in vars(base).items():
                if name not in ("__init__", "__del__") and (callable(value) or name[:2] != "__"):
                    yield f"{base.__name__}.{name}", value
    else:
        for name, value in list(attributes(item).items()):
            yield f"{path}.{name}", value
        if is_users_class(type(item)):
            yield type(item).__name__, type(item)


def attributes(item: Any) -> dict[str, Any]:
    """The instance's own dict where it has one; otherwise a copy of its slots."""
    try:
        own = object.__getattribute__(item, "__dict__")
        return own if isinstance(own, dict) else {}
    except AttributeError:
        slots = [name for base in type(item).__mro__ for name in vars(base).get("__slots__", ())]
        return {name: getattr(item, name) for name in slots if hasattr(item, name)}


def _function_parts(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    if _is_library(code.co_filename):
        return
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:
            continue
    yield f"{function.__name__}.__defaults__", function.__defaults__
    names = _names_used(code)
    for name in names:
        value = function.__globals__.get(name)
        if isinstance(value, types.ModuleType):
            for inner in names:
                if inner in vars(value) and _is_module_state(value, inner):
                    yield f"{name}.{inner}", vars(value)[inner]
        elif name in function.__globals__:
            yield name, value


def _is_module_state(module: types.ModuleType, name: str) -> bool:
    if module is sys:
        return name == "stdin"
    return not _is_library(vars(module).get("__file__") or _LIBRARIES[0])


def _names_used(code: types.CodeType) -> list[str]:
    inner = [part for part in code.co_consts if isinstance(part, types.CodeType)]
    return [*code.co_names, *(name for part in inner for name in _names_used(part))]


def _is_library(path: str) -> bool:
    return path.startswith((*_LIBRARIES, "<frozen")) or "-packages" in path


@functools.lru_cache(maxsize=512)
def _is_users_module(name: str) -> bool:
    module = sys.modules.get(name)
    if name == "__main__" or module is None:
        return True
    return not _is_library(getattr(module, "__file__", None) or _LIBRARIES[0])


def is_users_class(kind: type) -> bool:
    return _is_users_module(str(kind.__module__))
