"""How a batch crosses from a worker to the loop's process."""

import contextlib
import ctypes
import io
import pickle
import weakref
from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from loadtune.system.workers import unchanged

# Copying this much takes less time than receiving a tensor's descriptor.
SMALL_BYTES = 256 * 2**10
# Up to this size, a pipe is quicker than waiting for a busy worker to hand over a descriptor.
PIPED_BYTES = 2**20
# The batch in hand, the one before it, and one for a second loader.
_MOST_BATCHES_SHARED = 3
# For each delivered batch, its storages in shared memory. The limits are the whole process's.
_still_shared: list[list[StorageWeakRef]] = []


class _Packer(ForkingPickler):
    """Notes the tensors that it sends, and sends no more of a view than the view."""

    def __init__(self, file: io.BytesIO, piped_bytes: int) -> None:
        super().__init__(file)
        self._piped_bytes = piped_bytes
        self.tensors: list[torch.Tensor] = []

    def reducer_override(self, item: Any) -> Any:
        if type(item) is torch.Tensor and item.is_cpu:
            if (small := trimmed(item)) is not item:
                return unchanged, (small,)
            if _fits_a_pipe(item, self._piped_bytes):
                values = item.view(-1).view(torch.uint8).numpy().tobytes()
                return _from_bytes, (values, tuple(item.shape), item.stride(), item.dtype)
            self.tensors.append(item)
        return NotImplemented


def _fits_a_pipe(tensor: torch.Tensor, most: int) -> bool:
    if not (_is_plain_bytes(tensor) and 0 < tensor.nbytes <= most and not vars(tensor)):
        return False
    return tensor.untyped_storage().nbytes() == tensor.nbytes


def _is_plain_bytes(tensor: torch.Tensor) -> bool:
    is_odd = tensor.requires_grad or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return _is_dense(tensor) and not is_odd and tensor.is_contiguous()


def _from_bytes(values: bytes, shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    tensor.view(-1).view(torch.uint8).numpy().data[:] = values
    return tensor


def pack(batch: Any, piped_bytes: int = 0) -> bytes:
    """Tensors of up to `piped_bytes` go as bytes, and not through shared memory."""
    packer = _Packer(buffer := io.BytesIO(), piped_bytes)
    packer.dump(batch)
    packer.dump(list(packer.tensors))
    return buffer.getvalue()


def unpack(blob: bytes) -> tuple[Any, list["weakref.ref[torch.Tensor]"]]:
    """The batch, whatever its class, and the tensors in it."""
    unpacker = pickle.Unpickler(io.BytesIO(blob))
    return unpacker.load(), list(map(weakref.ref, unpacker.load()))


def trimmed(part: Any) -> Any:
    """Pickling a slice would send all of the tensor that it is cut from."""
    if not _is_dense(part) or part.requires_grad or part.is_shared():
        return part
    return part.clone() if part.untyped_storage().nbytes() > 2 * part.nbytes else part


def unshare(tensors: Sequence["weakref.ref[torch.Tensor]"]) -> None:
    """A worker's tensor holds a descriptor and shared memory for as long as the loop keeps it.

    Small ones are copied out at once. Large ones are, once the loop is seen to keep them.
    """
    _still_shared[:] = [held for held in _still_shared if not all(s.expired() for s in held)]
    has_room, large = len(_still_shared) < _MOST_BATCHES_SHARED, []
    for tensor in (alive for ref in tensors if (alive := ref()) is not None):
        if has_room and _is_dense(tensor) and tensor.nbytes > SMALL_BYTES:
            large.append(StorageWeakRef(tensor.untyped_storage()))
        else:
            # Some layouts cannot be given other memory.
            with contextlib.suppress(RuntimeError):
                tensor.data = _copied(tensor.data)
    _still_shared.extend([large] if large else [])


def _copied(tensor: torch.Tensor) -> torch.Tensor:
    """On one thread. `clone` would wait for a team of them, on cores that workers have filled."""
    if not _is_plain_bytes(tensor):
        return tensor.clone()
    copy = torch.empty_like(tensor)
    ctypes.memmove(copy.data_ptr(), tensor.data_ptr(), tensor.nbytes)
    return copy


def _is_dense(part: Any) -> bool:
    return isinstance(part, torch.Tensor) and part.layout == torch.strided and not part.is_nested
