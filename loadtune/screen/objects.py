"""A bounded walk over what a dataset can reach. Its cost does not grow with the dataset."""

import contextlib
import dis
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

from loadtune.pipeline.nested import PRIMITIVES, attributes
from loadtune.pipeline.source import Source
from loadtune.system.snapshot import GENERATORS

# Rule of thumb, to keep a walk to milliseconds: of a container over the small size, a few members.
MAX_NODES, MAX_SMALL, _MEMBERS = 3000, 64, 12
LEAVES = (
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
GLOBAL_RNGS = (
    torch.default_generator,
    getattr(np.random.rand, "__self__", None),
    getattr(sys.modules["random"].random, "__self__", None),
)


class Node(NamedTuple):
    """One object that the dataset can reach, and by what path."""

    path: str
    item: Any
    # How many like it the walk passed over, counting this one.
    weight: float


def walk(source: Source, keys: Sequence[Any] = ()) -> list[Node]:
    """Attributes, closures and globals, nearest first. Large containers are sampled at `keys`."""
    keys = [key for key in keys if isinstance(key, int | str)]
    queue = deque([Node("dataset", source.dataset, 1), Node("collate_fn", source.collate_fn, 1)])
    seen = set(map(id, GLOBAL_RNGS))
    nodes: list[Node] = []
    while queue and len(nodes) < MAX_NODES:
        node = queue.popleft()
        if type(node.item) not in PRIMITIVES:
            if id(node.item) in seen:
                continue
            seen.add(id(node.item))
        # A dead proxy, say, raises at any question.
        with contextlib.suppress(Exception):
            is_leaf = isinstance(node.item, LEAVES)
            nodes.append(node)
            if not is_leaf:
                members = members_of(node.item, keys)
                weight = node.weight * len(node.item) / len(members) if members else 0
                queue.extend(Node(node.path + step, item, weight) for step, item in members)
                queue.extend(Node(path, item, node.weight) for path, item in _parts(node))
    return nodes


def python_bytes(nodes: list[Node]) -> int:
    """An estimate of the memory in Python objects, which each forked worker comes to copy."""
    arrays = (torch.Tensor, np.ndarray)
    many = ((item, weight) for _, item, weight in nodes if weight > 1 and not _is_interned(item))
    return int(sum(n * (100 if isinstance(i, arrays) else sys.getsizeof(i, 0)) for i, n in many))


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


def members_of(item: Any, keys: Sequence[Any] = ()) -> list[tuple[str, Any]]:
    """All of a small container's, or a few and those at `keys`; each with its subscript."""
    if not isinstance(item, dict | list | tuple):
        return []
    limit = MAX_SMALL if len(item) <= MAX_SMALL else _MEMBERS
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
    return [(subscript(key), value) for key, value in dict(pairs).items()]


def subscript(key: Any) -> str:
    return f"[{repr(key)[:60]}]" if isinstance(key, PRIMITIVES) else f"[<{type(key).__name__}>]"


def _parts(node: Node) -> Iterator[tuple[str, Any]]:
    path, item, _ = node
    if isinstance(item, types.FunctionType):
        yield from _function_parts(item)
    elif isinstance(item, types.MethodType | types.BuiltinMethodType):
        yield f"{path}.__self__", item.__self__
        yield f"{path}.__func__", getattr(item, "__func__", None)
    elif isinstance(item, functools.partial):
        for name in ("func", "args", "keywords"):
            yield f"{path}.{name}", getattr(item, name)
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
        else:
            # A library's transforms may all draw from one that their base class holds.
            shared = _class_generators(type(item)).items()  # type: ignore[arg-type]
            yield from ((f"{path}.{n}", each) for n, each in shared if n not in attributes(item))


@functools.lru_cache(maxsize=1024)
def _class_generators(kind: type) -> dict[str, Any]:
    values = (
        (name, value) for base in reversed(kind.__mro__) for name, value in vars(base).items()
    )
    return {name: value for name, value in values if isinstance(value, GENERATORS)}


def _function_parts(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    if is_library(code.co_filename):
        return
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            yield name, cell.cell_contents
    yield f"{function.__name__}.__defaults__", function.__defaults__
    names = sorted(named_in(code))
    for name in sorted(globals_named_in(code)):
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
    return is_users_module(module)


def is_users_module(module: types.ModuleType) -> bool:
    return not is_library(vars(module).get("__file__") or _LIBRARIES[0])


@functools.lru_cache(maxsize=4096)
def named_in(code: types.CodeType) -> frozenset[str]:
    """Attributes and globals; and words, which `getattr` and dicts take as names."""
    words = (part for part in code.co_consts if isinstance(part, str) and part.isidentifier())
    return frozenset(code.co_names).union(words, *map(named_in, _inner_code(code)))


@functools.lru_cache(maxsize=4096)
def globals_named_in(code: types.CodeType) -> frozenset[str]:
    """`self.labels` is not the script's global `labels`, though `co_names` holds both alike."""
    own = (each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL"))
    return frozenset(own).union(*map(globals_named_in, _inner_code(code)))


def _inner_code(code: types.CodeType) -> list[types.CodeType]:
    return [part for part in code.co_consts if isinstance(part, types.CodeType)]


def is_library(path: str) -> bool:
    return path.startswith((*_LIBRARIES, "<frozen")) or "-packages" in path


def is_users_class(kind: type) -> bool:
    module = sys.modules.get(name := str(kind.__module__))
    if name == "__main__" or module is None:
        return True
    return not is_library(getattr(module, "__file__", None) or _LIBRARIES[0])
