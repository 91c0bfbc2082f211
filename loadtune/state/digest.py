"""A digest of any value, which is the same in every process that holds an equal one."""

import pickle
import types
from collections import deque
from collections.abc import Set
from pathlib import PurePath
from typing import Any, NamedTuple

import xxhash
from PIL import Image, ImageFile

from loadtune.pipeline.nested import attributes
from loadtune.state.graph import arrays
from loadtune.state.graph.kinds import SHARED, has_native_state, is_constant, is_handle
from loadtune.system.snapshot import GENERATORS

# Measured on one core: for a byte of an array, a byte of pickle, and a call back into Python.
ARRAY_BYTE_SECONDS = 1.5e-10
_PICKLED_BYTE_SECONDS = 4e-9
_CALL_SECONDS = 2e-6
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, types.ModuleType)


class Estimate(NamedTuple):
    """How long a digest would take, and whether it would cover all of the value."""

    seconds: float
    is_complete: bool
    # Whether the value holds a file, a thread, a generator or the like.
    has_handle: bool


class _Sink:
    """Takes a pickle in place of a file."""

    def __init__(self) -> None:
        self.hash = xxhash.xxh3_64()
        self.seconds = 0.0

    def write(self, data: Any) -> None:
        self.hash.update(data)
        self.seconds += memoryview(data).nbytes * _PICKLED_BYTE_SECONDS


class _Digester(pickle.Pickler):
    """Pickles plain data at C's speed, and anything else as its name and its parts."""

    def __init__(self, sink: _Sink, passed_over: Set[int], reads_arrays: bool) -> None:
        super().__init__(sink, pickle.HIGHEST_PROTOCOL)  # type: ignore[arg-type]
        self._sink = sink
        self._passed_over = passed_over
        self._reads_arrays = reads_arrays
        self.is_complete = True
        self.has_handle = False

    def reducer_override(self, item: Any) -> Any:
        if item is tuple:
            return NotImplemented
        self._sink.seconds += _CALL_SECONDS
        parts = None if id(item) in self._passed_over else self._parts_of(item)
        # As state, and not as an argument, the parts may lead back to the item.
        return tuple, (), (type(item).__name__, parts)

    def _parts_of(self, item: Any) -> Any:
        kind = type(item)
        if issubclass(kind, PurePath):
            return str(item)
        if issubclass(kind, _CODE):
            return getattr(item, "__name__", None)
        if arrays.has_arrays(item):
            return [self._array_parts(array) for array in arrays.arrays_of(item)]
        if issubclass(kind, Image.Image):
            # A file is decoded on first use, which changes nothing.
            is_lazy = issubclass(kind, ImageFile.ImageFile)
            return item.mode, item.size, None if is_lazy else item.tobytes()
        if is_handle(kind) or issubclass(kind, SHARED):
            self.has_handle = True
            return None
        if issubclass(kind, GENERATORS):
            self.has_handle = True
        if is_constant(kind) or has_native_state(kind):
            return self._reduced(item)
        if issubclass(kind, dict):
            return list(dict.items(item)), attributes(item)
        members = list(item) if issubclass(kind, list | tuple | set | deque) else None
        return members, attributes(item)

    def _array_parts(self, array: Any) -> Any:
        if array.dtype.hasobject:
            return array.tolist()
        if arrays.is_read_only(array) and arrays.mapped_file(array):
            self.has_handle = True
            return array.shape
        self._sink.seconds += array.nbytes * ARRAY_BYTE_SECONDS
        return array.shape, array_digest(array) if self._reads_arrays else None

    def _reduced(self, item: Any) -> Any:
        try:
            reduced = item.__reduce_ex__(4)
        except Exception:
            self.is_complete = self.is_complete and is_constant(type(item))
            return None
        return reduced if isinstance(reduced, str) else reduced[1:3]


def bytes_digest(data: Any) -> int:
    return xxhash.xxh3_64_intdigest(data)


def array_digest(array: Any) -> int:
    return bytes_digest(arrays.contiguous_bytes(array))


def digest_of(item: Any, passed_over: Set[int] = frozenset()) -> int:
    """`passed_over` holds the ids of objects that count only by their class."""
    return _pickled(item, passed_over, reads_arrays=True)[0].hash.intdigest()


def estimate_digest(item: Any, passed_over: Set[int] = frozenset()) -> Estimate:
    sink, digester = _pickled(item, passed_over, reads_arrays=False)
    return Estimate(
        sink.seconds, digester.is_complete, digester.has_handle or not digester.is_complete
    )


def _pickled(item: Any, passed_over: Set[int], reads_arrays: bool) -> tuple[_Sink, _Digester]:
    # With a memo, equal values give other bytes if they share other parts. Only a cycle needs one.
    for has_memo in (False, True):
        sink = _Sink()
        digester = _Digester(sink, passed_over, reads_arrays)
        digester.fast = not has_memo
        try:
            digester.dump(item)
        except (ValueError, RecursionError):
            digester.is_complete = False
        else:
            break
    return sink, digester
