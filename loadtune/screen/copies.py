"""Copies to read in this process, for when no forked child can do the reading."""

import copy
import io
import pickle
import types
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch

from loadtune.pipeline.nested import PRIMITIVES, attributes
from loadtune.pipeline.source import Source
from loadtune.records.errors import LoadtuneError
from loadtune.screen.cells import Binding
from loadtune.screen.device_use import reaches_device
from loadtune.screen.objects import array_bytes, is_users_class, python_bytes, walk
from loadtune.screen.state_watch import StateWatch, used_by
from loadtune.system.rng import rng_kept
from loadtune.system.snapshot import Snapshot

T = TypeVar("T")

# Rule of thumb, so that a copy for each trial takes less time than the trial.
_CHEAP_PYTHON_BYTES, _CHEAP_ARRAY_BYTES = 8 * 2**20, 128 * 2**20
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)


def _held(place: int) -> Any:
    """Only a name: `_Unpacker` answers it from its own list."""
    raise AssertionError(place)


class _Packer(pickle.Pickler):
    """Like deepcopy, but fast on long lists, and it shares whatever cannot be copied."""

    def __init__(self, file: io.BytesIO, shared: Sequence[Any]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.held: list[Any] = []
        self._shared = set(map(id, shared))

    def reducer_override(self, item: Any) -> Any:
        if item is _held:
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
        return self._hold(item) if isinstance(reduced, str) else reduced

    def _hold(self, item: Any) -> Any:
        self.held.append(item)
        return _held, (len(self.held) - 1,)


class _Unpacker(pickle.Unpickler):
    """Reads what `_Packer` wrote."""

    held: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _held.__name__):
            return self.held.__getitem__
        return super().find_class(module, name)


def _copy_array(array: Any) -> Any:
    if not array.flags.writeable:
        return array
    if isinstance(array, np.memmap) and array.filename and not isinstance(array.base, np.ndarray):
        order: Any = "C" if array.flags.c_contiguous else "F"
        return np.memmap(array.filename, array.dtype, "c", array.offset, array.shape, order)
    return np.array(array, subok=not isinstance(array, np.memmap))


def disposable_copy(item: T, shared: Sequence[Any] = ()) -> T:
    buffer = io.BytesIO()
    packer = _Packer(buffer, shared)
    packer.dump(item)
    buffer.seek(0)
    unpacker = _Unpacker(buffer)
    unpacker.held = packer.held
    return unpacker.load()


def is_cheap_to_copy(source: Source) -> bool:
    nodes = walk(source)
    small = python_bytes(nodes) < _CHEAP_PYTHON_BYTES and array_bytes(nodes) < _CHEAP_ARRAY_BYTES
    return small and not reaches_device(nodes)


def is_used_up_by_reading(item: Any) -> bool:
    if isinstance(item, io.IOBase):
        return not item.closed and item.readable() and not item.seekable()
    if isinstance(item, types.GeneratorType):
        return item.gi_frame is not None
    return hasattr(type(item), "__next__")


@contextmanager
def protected(source: Source) -> Iterator[Source]:
    """A copy of `source`. What it still shares, such as globals and open files, is put back."""
    twin = disposable_copy(source)
    originals = walk(source)
    original_ids = {id(node.item) for node in originals}
    snapshot = Snapshot()
    for path, item, _ in walk(twin):
        if id(item) not in original_ids or isinstance(item, (*PRIMITIVES, *_CODE)):
            continue
        if is_used_up_by_reading(item):
            raise one_shot_error(path)
        if not isinstance(item, np.memmap):
            snapshot.keep(item)
        if is_users_class(type(item)):
            snapshot.keep(attributes(item))
    for cell in StateWatch(used_by(twin), quick=True).cells:
        if isinstance(cell, Binding) and not cell.place.travels:
            snapshot.on_restore(lambda c: c.has_changed() and c.put(c.was), cell)
    try:
        with rng_kept():
            yield twin
    finally:
        snapshot.restore()


def one_shot_error(path: str) -> LoadtuneError:
    return LoadtuneError(
        f"The data comes from {path}, which reading uses up, so a trial would take samples from "
        "your training. Open the source inside __iter__, or train with loadtune.DataLoader, "
        "which reads nothing extra."
    )
