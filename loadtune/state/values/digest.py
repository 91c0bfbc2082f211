"""Digests of values, exact or sampled. Equal values have the same one in every process.

`digest_of` is exact, and covers any object. The checksums read at most about a million values of an
array. A loader's saved state holds checksums, so what they give must never change.
"""

import contextlib
import hashlib
import pickle
import types
import zlib
from collections import deque
from collections.abc import Mapping, Set
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from PIL import Image, ImageFile

from loadtune.pipeline.nested import PRIMITIVES, attributes, flatten, is_array, is_flat
from loadtune.state.values import arrays
from loadtune.state.values.kinds import SHARED, has_native_state, is_constant, is_handle
from loadtune.system.generators import GENERATORS

# Measured on one core: for a byte of an array, a byte of pickle, and a call back into Python.
ARRAY_BYTE_SECONDS = 1.5e-10
_PICKLED_BYTE_SECONDS = 4e-9
_CALL_SECONDS = 2e-6
# What a checksum reads of an array of numbers, in about a millisecond, and of an array of objects.
_MOST_VALUES = 2**20
_MOST_OBJECTS = 64
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, types.ModuleType)


class DigestEstimate(NamedTuple):
    """How long a digest would take, and whether it would cover all of the value."""

    seconds: float
    is_complete: bool
    # Whether the value holds a file, a thread, a generator or the like.
    has_handle: bool


class _Sink:
    """A file that hashes what is written to it, and adds up how long that should take."""

    def __init__(self) -> None:
        self.hash = xxhash.xxh3_64()
        self.seconds = 0.0

    def write(self, data: bytes) -> None:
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

    def reducer_override(self, item: object) -> Any:
        # Every other object is pickled as a call of this class.
        if item is tuple:
            return NotImplemented
        self._sink.seconds += _CALL_SECONDS
        parts = None if id(item) in self._passed_over else self._parts_of(item)
        # As state, and not as an argument, the parts may lead back to the item.
        return tuple, (), (type(item).__name__, parts)

    def _parts_of(self, item: Any) -> object:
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

    def _array_parts(self, array: np.ndarray) -> object:
        if array.dtype.hasobject:
            return array.tolist()
        if arrays.is_read_only(array) and arrays.mapped_file(array):
            self.has_handle = True
            return array.shape
        self._sink.seconds += array.nbytes * ARRAY_BYTE_SECONDS
        return array.shape, array_digest(array) if self._reads_arrays else None

    def _reduced(self, item: object) -> object:
        """The arguments and the state from which pickle would make the item again."""
        try:
            reduced = item.__reduce_ex__(4)
        except Exception:
            self.is_complete = self.is_complete and is_constant(type(item))
            return None
        return reduced if isinstance(reduced, str) else reduced[1:3]


def bytes_digest(data: Any) -> int:
    return xxhash.xxh3_64_intdigest(data)


def array_digest(array: np.ndarray) -> int:
    return bytes_digest(arrays.contiguous_bytes(array))


def digest_of(item: object, passed_over: Set[int] = frozenset()) -> int:
    """An exact digest. Objects whose ids are in `passed_over` count only by their class."""
    sink, _ = _pickled(item, passed_over, reads_arrays=True)
    return sink.hash.intdigest()


def estimate_digest(item: object, passed_over: Set[int] = frozenset()) -> DigestEstimate:
    """Tells what `digest_of` would cost and cover, without reading any array."""
    sink, digester = _pickled(item, passed_over, reads_arrays=False)
    has_handle = digester.has_handle or not digester.is_complete
    return DigestEstimate(sink.seconds, digester.is_complete, has_handle)


def _pickled(item: object, passed_over: Set[int], reads_arrays: bool) -> tuple[_Sink, _Digester]:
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


def part_checksum(part: object) -> int:
    """A checksum of one leaf of a sample. A container counts by its length, and the rest as 0."""
    if is_array(part):
        return values_checksum(sampled_values(part))
    if isinstance(part, bytes):
        return zlib.crc32(part)
    if isinstance(part, PRIMITIVES) or is_flat(part):
        return zlib.crc32(ascii(part).encode())
    return len(part) if isinstance(part, Mapping | list | tuple) else 0


def values_checksum(values: np.ndarray) -> int:
    """A checksum of what `sampled_values` has given."""
    if values.dtype.hasobject:
        return zlib.crc32(repr(list(map(part_checksum, values[:_MOST_OBJECTS]))).encode())
    return zlib.crc32(np.ascontiguousarray(values).view(np.uint8).data)


def sampled_values(array: object) -> np.ndarray:
    """The values of a tensor, array or image, flat; of a large one, those of evenly spaced rows.

    It is empty where they cannot be read.
    """
    with contextlib.suppress(Exception):
        if not isinstance(array, torch.Tensor):
            values = np.asarray(array)
            return _thinned(values, values.size).reshape(-1)
        # Reading a device's memory could abort a forked child.
        if array.is_cpu:
            tensor = _thinned(arrays.dense_values(array.detach()), array.numel())
            if tensor.dtype == torch.bfloat16:
                tensor = tensor.float()
            return tensor.numpy().reshape(-1)
    return np.zeros(0)


def _thinned(array: Any, size: int) -> Any:
    return array[:: size // _MOST_VALUES + 1] if size > _MOST_VALUES else array


def checksums_by_path(item: object) -> dict[str, int]:
    """A checksum for each leaf of a sample or a batch, by its path."""
    return {path: part_checksum(part) for path, part in flatten(item)}


def checksum(item: object) -> int:
    """One checksum for a whole sample or batch."""
    return joined_checksum(checksums_by_path(item))


def joined_checksum(parts: dict[str, int]) -> int:
    """Joins the leaves' checksums into 64 bits, so that no two of an epoch's samples share one."""
    text = repr(sorted(parts.items()))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")
