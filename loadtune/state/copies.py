"""Copies a dataset within this process, for when no forked child can do the reading."""

import copy
import ctypes
import io
import pickle
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, NoReturn, TypeVar

import numpy as np
import torch

from loadtune.pipeline.nested import PRIMITIVES, attributes
from loadtune.pipeline.source import Source
from loadtune.records.errors import LoadtuneError
from loadtune.state.graph.walk import HELD, Graph
from loadtune.state.values.kinds import is_used_up_by_reading
from loadtune.system.code_owners import is_users_class
from loadtune.system.rng import rng_kept
from loadtune.system.snapshot import Snapshot

T = TypeVar("T")

_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)


def _held(index: int) -> NoReturn:
    """Stands in a pickle for an object that is passed beside it. `_CopyUnpickler` replaces it."""
    raise AssertionError(index)


def _never_finalized(make: Callable[..., object], *arguments: object) -> NoReturn:
    """Stands in a pickle for making an object with a finalizer. `_CopyUnpickler` replaces it."""
    raise AssertionError(make, arguments)


class _CopyPickler(pickle.Pickler):
    """The first half of a deep copy that is fast on long lists, and shares what it cannot copy."""

    def __init__(self, file: io.BytesIO, shared: Sequence[object]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        # The objects that pass beside the pickle: shared ones, and copies made by other means.
        self.held: list[object] = []
        self._shared = set(map(id, shared))
        # The ids of the objects with a finalizer that were copied.
        self.originals: set[int] = set()

    def reducer_override(self, item: Any) -> Any:
        if item is _held or item is _never_finalized:
            return NotImplemented
        if id(item) in self._shared or isinstance(item, _CODE):
            return self._hold(item)
        if isinstance(item, torch.Tensor):
            is_plain = type(item) is torch.Tensor or not item.is_leaf
            return self._hold(item.detach().clone() if is_plain else copy.deepcopy(item))
        if isinstance(item, np.ndarray) and not item.dtype.hasobject:
            return self._hold(_copy_array(item))
        if isinstance(item, torch.Generator):
            return self._hold(torch.Generator(item.device).set_state(item.get_state()))
        try:
            reduced = item.__reduce_ex__(4)
        except Exception:
            return self._hold(item)
        if isinstance(reduced, str):
            return self._hold(item)
        if hasattr(type(item), "__del__"):
            self.originals.add(id(item))
            make, arguments, *state = reduced
            return _never_finalized, (make, *arguments), *state
        return reduced

    def _hold(self, item: object) -> tuple[Callable[[int], object], tuple[int]]:
        self.held.append(item)
        return _held, (len(self.held) - 1,)


class _CopyUnpickler(pickle.Unpickler):
    """Reads what `_CopyPickler` wrote. `immortal` gains the copies that have a finalizer."""

    def __init__(self, file: io.BytesIO, held: list[object], immortal: list[object]) -> None:
        super().__init__(file)
        self._held = held
        self._immortal = immortal

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _held.__name__):
            return self._held.__getitem__
        if (module, name) == (__name__, _never_finalized.__name__):
            return partial(_make_immortal, self._immortal)
        return super().find_class(module, name)


def _make_immortal(immortal: list[object], make: Callable[..., T], *arguments: object) -> T:
    """Makes an object that is never freed.

    Its `__del__` would delete or close what the original still uses, at exit if not sooner.
    """
    item = make(*arguments)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(item))
    immortal.append(item)
    return item


def _copy_array(array: np.ndarray) -> np.ndarray:
    """Shares a read-only array, maps a file again for copy on write, and copies any other."""
    if not array.flags.writeable:
        return array
    if isinstance(array, np.memmap) and array.filename and not isinstance(array.base, np.ndarray):
        order: Literal["C", "F"] = "C" if array.flags.c_contiguous else "F"
        return np.memmap(array.filename, array.dtype, "c", array.offset, array.shape, order)
    return np.array(array, subok=not isinstance(array, np.memmap))


@contextmanager
def disposable_copy(item: T, shared: Sequence[object] = ()) -> Iterator[T]:
    """Gives a deep copy of all but the objects in `shared`. No finalizer of the copy ever runs."""
    buffer = io.BytesIO()
    pickler = _CopyPickler(buffer, shared)
    pickler.dump(item)
    buffer.seek(0)
    immortal: list[object] = []
    unpickler = _CopyUnpickler(buffer, pickler.held, immortal)
    try:
        yield unpickler.load()
    finally:
        # Only their empty shells stay. A `__reduce__` may have given back an object that is in use.
        for each in immortal:
            if id(each) not in pickler.originals:
                attributes(each).clear()


@contextmanager
def copy_in_process(source: Source) -> Iterator[Source]:
    """Gives a copy of `source`. What it still shares, such as globals, is put back after."""
    originals = {id(node.item) for node in Graph.of(source, HELD).nodes}
    snapshot = Snapshot()
    with disposable_copy(source) as twin:
        graph = Graph.of(twin, HELD)
        for node in graph.nodes:
            item = node.item
            if id(item) not in originals or isinstance(item, (*PRIMITIVES, *_CODE)):
                continue
            if is_used_up_by_reading(item):
                raise one_shot_error(node.path)
            if not isinstance(item, np.memmap):
                snapshot.keep(item)
            if is_users_class(type(item)):
                snapshot.keep(attributes(item))
        for cell in graph.variables:
            if not cell.location.travels:
                snapshot.on_restore(cell.undo_if_changed)
        try:
            with rng_kept():
                yield twin
        finally:
            snapshot.restore()


def one_shot_error(path: str) -> LoadtuneError:
    """The error for data that can be read only once."""
    return LoadtuneError(
        f"The data comes from {path}, which reading uses up, so a trial would take samples from "
        "your training. Open the source inside __iter__, or train with loadtune.DataLoader, "
        "which reads nothing extra."
    )
