"""The memory of tensors, arrays, buffers and frames, as NumPy arrays with a row for each sample."""

import contextlib
import ctypes
import mmap
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from loadtune.state.values.kinds import BUFFERS

# NumPy's type for raw values, by their size in bytes.
_UNSIGNED = {1: "u1", 2: "u2", 4: "u4", 8: "u8", 16: "V16"}
# These keep their own type, since their values may be another store's rows.
_INDEX_TYPES = {torch.int32: "i4", torch.int64: "i8"}


def is_frame(item: object) -> bool:
    """Whether it is a pandas DataFrame or Series."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and issubclass(type(item), (pandas.DataFrame, pandas.Series))


def has_arrays(item: object) -> bool:
    return issubclass(type(item), (np.ndarray, torch.Tensor, *BUFFERS)) or is_frame(item)


def arrays_of(item: Any) -> list[np.ndarray]:
    """Returns views of its memory. While they live, a buffer cannot be resized or closed."""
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
    if _is_ctypes(item):
        return [np.frombuffer(item, np.uint8)]
    return [np.asarray(memoryview(item))]


def frame_parts(frame: Any) -> list[object]:
    """The objects that a frame is made of. Any change but one in place replaces some of them."""
    return [*frame.axes, *_frame_columns(frame)]


def frame_restorer(frame: Any) -> Callable[[], None]:
    """A function that puts the frame back as it is now, in place."""
    saved = frame.copy(deep=True)

    def restore() -> None:
        if not frame.equals(saved):
            frame._update_inplace(saved)

    return restore


def may_overlap(one: object, other: object) -> bool:
    return any(np.may_share_memory(a, b) for a in arrays_of(one) for b in arrays_of(other))


def mapped_file(item: object) -> str | None:
    """The path of the file behind a NumPy memory map, or behind a view of one."""
    while isinstance(item, np.ndarray):
        if isinstance(item, np.memmap) and item.filename:
            return str(item.filename)
        item = item.base
    return None


def is_read_only(item: Any) -> bool:
    """Whether its memory cannot be written to. A read-only view may have a writable base."""
    while isinstance(item, np.ndarray) and item.base is not None:
        item = item.base
    if isinstance(item, np.ndarray | torch.Tensor) or is_frame(item):
        return False
    try:
        with memoryview(item) as memory:
            return memory.readonly
    except (TypeError, ValueError):
        return False


def contiguous_bytes(array: np.ndarray) -> np.ndarray:
    """The array's bytes. They are not copied if they lie in one piece, in either order."""
    if array.flags.f_contiguous:
        array = array.T
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def dense_values(tensor: torch.Tensor) -> torch.Tensor:
    """The values that a sparse, quantized or nested tensor stores, or a plain tensor itself."""
    with contextlib.suppress(RuntimeError):
        if tensor.is_sparse:
            return tensor.coalesce().values()
        if tensor.is_quantized:
            return tensor.int_repr()
        if tensor.layout != torch.strided or tensor.is_nested:
            return tensor.values()
        return tensor
    return torch.zeros(0)


def _is_ctypes(item: object) -> bool:
    return hasattr(type(item), "from_address")


def _frame_columns(frame: Any) -> list[object]:
    """The arrays in which a frame keeps its values."""
    columns: list[object] = []
    # pandas has no public way to its blocks, and asking for each column costs 10 µs or more.
    for block in frame._mgr.blocks:
        if isinstance(block.values, np.ndarray):
            columns.append(block.values)
            continue
        # An extension array keeps its values and mask in NumPy's arrays, or in Arrow's.
        names = ("_ndarray", "_data", "_mask", "_pa_array", "_sparse_values")
        own = vars(block.values)
        held = [own[name] for name in names if name in own]
        if held:
            columns += held
        else:
            columns.append(getattr(block.values, "_ndarray", block.values))
    return columns


def _tensor_arrays(tensor: torch.Tensor) -> list[np.ndarray]:
    """Views a CPU tensor by its address. After `numpy()`, it could never be resized."""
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
