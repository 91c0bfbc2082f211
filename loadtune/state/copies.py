"""Copies to read in this process, for when no forked child can do the reading."""

import copy
import ctypes
import io
import pickle
import types
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from loadtune.pipeline.nested import PRIMITIVES, attributes
from loadtune.pipeline.source import Source
from loadtune.records.errors import LoadtuneError
from loadtune.state.graph.cells import Cell, is_same
from loadtune.state.graph.kinds import is_used_up_by_reading
from loadtune.state.graph.walk import HELD, Graph
from loadtune.system.code_owners import is_users_class
from loadtune.system.rng import rng_kept
from loadtune.system.snapshot import Snapshot

T = TypeVar("T")

_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)


def _held(place: int) -> Any:
    """Only a name: `_Unpacker` answers it from its own list."""
    raise AssertionError(place)


def _never_finalized(make: Any, *arguments: Any) -> Any:
    """Only a name, like `_held`."""
    raise AssertionError(make, arguments)


class _Packer(pickle.Pickler):
    """Like deepcopy, but fast on long lists, and it shares whatever cannot be copied."""

    def __init__(self, file: io.BytesIO, shared: Sequence[Any]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.held: list[Any] = []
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

    def _hold(self, item: Any) -> Any:
        self.held.append(item)
        return _held, (len(self.held) - 1,)


class _Unpacker(pickle.Unpickler):
    """Reads what `_Packer` wrote."""

    held: list[Any]
    immortal: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _held.__name__):
            return self.held.__getitem__
        if (module, name) == (__name__, _never_finalized.__name__):
            return partial(_make_immortal, self.immortal)
        return super().find_class(module, name)


def _make_immortal(immortal: list[Any], make: Any, *arguments: Any) -> Any:
    """Its `__del__` would delete or close what the original still uses, at exit if not sooner."""
    item = make(*arguments)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(item))
    immortal.append(item)
    return item


def _copy_array(array: Any) -> Any:
    if not array.flags.writeable:
        return array
    if isinstance(array, np.memmap) and array.filename and not isinstance(array.base, np.ndarray):
        order: Any = "C" if array.flags.c_contiguous else "F"
        return np.memmap(array.filename, array.dtype, "c", array.offset, array.shape, order)
    return np.array(array, subok=not isinstance(array, np.memmap))


@contextmanager
def disposable_copy(item: T, shared: Sequence[Any] = ()) -> Iterator[T]:
    """No finalizer of the copy ever runs."""
    buffer = io.BytesIO()
    packer = _Packer(buffer, shared)
    packer.dump(item)
    buffer.seek(0)
    unpacker = _Unpacker(buffer)
    unpacker.held = packer.held
    immortal = unpacker.immortal = []
    try:
        yield unpacker.load()
    finally:
        # Only their empty shells stay. A `__reduce__` may have given back an object that is in use.
        for each in immortal:
            if id(each) not in packer.originals:
                attributes(each).clear()


@contextmanager
def copy_in_process(source: Source) -> Iterator[Source]:
    """What the copy still shares, such as globals and open files, is put back."""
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
            if not cell.place.travels:
                snapshot.on_restore(_undo_if_changed, cell)
        try:
            with rng_kept():
                yield twin
        finally:
            snapshot.restore()


def _undo_if_changed(cell: Cell) -> None:
    if not is_same(cell.read(), cell.was):
        cell.undo()


def one_shot_error(path: str) -> LoadtuneError:
    return LoadtuneError(
        f"The data comes from {path}, which reading uses up, so a trial would take samples from "
        "your training. Open the source inside __iter__, or train with loadtune.DataLoader, "
        "which reads nothing extra."
    )
