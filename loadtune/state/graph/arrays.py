"""The memory of tensors, arrays, buffers and frames, as NumPy arrays with a row for each sample."""

import ctypes
import mmap
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from loadtune.state.graph.kinds import BUFFERS

_UNSIGNED = {1: "u1", 2: "u2", 4: "u4", 8: "u8", 16: "V16"}
_INDEX_TYPES = {torch.int32: "i4", torch.int64: "i8"}


def is_frame(item: Any) -> bool:
    """A pandas DataFrame or Series."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and issubclass(type(item), (pandas.DataFrame, pandas.Series))


def has_arrays(item: Any) -> bool:
    return issubclass(type(item), (np.ndarray, torch.Tensor, *BUFFERS)) or is_frame(item)


def arrays_of(item: Any) -> list[Any]:
    """Views of its memory. Do not keep them: a buffer cannot be resized or closed meanwhile."""
    if type(item) is np.ndarray and item.ndim:
        return [item]
    if isinstance(item, np.ndarray):
        return [np.atleast_1d(np.asarray(item))]
    if isinstance(item, torch.Tensor):
        return _tensor_arrays(item)
    if is_frame(item):
        return [part.T for part in _frame_columns(item) if isinstance(part, np.ndarray)]
    if isinstance(item, mmap.mmap) and item.closed:
        return []
    return [np.frombuffer(item, np.uint8)] if _is_ctypes(item) else [np.asarray(memoryview(item))]


def frame_parts(frame: Any) -> list[Any]:
    """The objects that a frame is made of. Any change but one in place replaces some of them."""
    return [*frame.axes, *_frame_columns(frame)]


def frame_restorer(frame: Any) -> Callable[[], None]:
    """A function that puts the frame back as it is now, in place."""
    saved = frame.copy(deep=True)

    def restore() -> None:
        if not frame.equals(saved):
            frame._update_inplace(saved)

    return restore


def may_overlap(one: Any, other: Any) -> bool:
    return any(np.may_share_memory(a, b) for a in arrays_of(one) for b in arrays_of(other))


def mapped_file(item: Any) -> str | None:
    """The path of the file behind a NumPy memory map, or behind a view of one."""
    while isinstance(item, np.ndarray):
        if isinstance(item, np.memmap) and item.filename:
            return str(item.filename)
        item = item.base
    return None


def is_read_only(item: Any) -> bool:
    """Whether the owner of its memory cannot write to it. A read-only view may have a base that
    can."""
    while isinstance(item, np.ndarray) and item.base is not None:
        item = item.base
    if isinstance(item, np.ndarray | torch.Tensor) or is_frame(item):
        return False
    try:
        with memoryview(item) as memory:
            return memory.readonly
    except (TypeError, ValueError):
        return False


def contiguous_bytes(array: Any) -> Any:
    """For hashing: without a copy where its memory is in one piece, in either order."""
    if array.flags.f_contiguous:
        array = array.T
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _is_ctypes(item: Any) -> bool:
    return hasattr(type(item), "from_address")


def _frame_columns(frame: Any) -> list[Any]:
    """pandas has no public way to its blocks, and asking for each column costs 10 µs or more."""
    columns = []
    for block in frame._mgr.blocks:
        if isinstance(block.values, np.ndarray):
            columns.append(block.values)
            continue
        # An extension array keeps its values and mask in NumPy's arrays, or in Arrow's.
        names = ("_ndarray", "_data", "_mask", "_pa_array", "_sparse_values")
        own = vars(block.values)
        held = [own[name] for name in names if name in own]
        columns += held or [getattr(block.values, "_ndarray", block.values)]
    return columns


def _tensor_arrays(tensor: torch.Tensor) -> list[Any]:
    """Straight from its address: after `numpy()`, a tensor can never be resized."""
    try:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            tensor = torch.Tensor.as_subclass(tensor, torch.Tensor)
        if not tensor.is_cpu or tensor.layout != torch.strided or not tensor.numel():
            return []
        size = tensor.element_size()
        shape = tuple(tensor.shape) or (1,)
        strides = [stride * size for stride in tensor.stride()] or [size]
        span = size + sum((length - 1) * step for length, step in zip(shape, strides, strict=True))
        # Its storage may have been freed under it.
        if span > tensor.untyped_storage().nbytes() - int(tensor.storage_offset()) * size:
            return []
        memory = (ctypes.c_char * span).from_address(tensor.data_ptr())
    except RuntimeError:
        # Nested tensors and some subclasses have no memory of their own.
        return []
    dtype = _INDEX_TYPES.get(tensor.dtype, _UNSIGNED[size])
    return [np.ndarray(shape, dtype, memoryview(memory), 0, strides)]
