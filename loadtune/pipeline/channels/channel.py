"""How a batch crosses from a worker to the loop's process."""

import contextlib
import ctypes
import io
import pickle
import weakref
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from loadtune.system.process.workers import unchanged

# Copying this much takes less time than receiving a tensor's descriptor.
SMALL_BYTES = 256 * 2**10
# Up to this size, a pipe is quicker than waiting for a busy worker to hand over a descriptor.
PIPED_BYTES = 2**20
# The batch in hand, the one before it, and one for a second loader.
_MOST_BATCHES_SHARED = 3
# For each delivered batch, its storages in shared memory. The limits are the whole process's.
_still_shared: list[list[StorageWeakRef]] = []


class Received(NamedTuple):
    """A batch, with weak references to those of its tensors that hold a descriptor."""

    batch: Any
    tensors: list["weakref.ref[torch.Tensor]"]


class Parcel(NamedTuple):
    """A batch on its way through a worker's queue."""

    receive: Callable[..., Received]
    arguments: tuple[Any, ...]

    def open(self) -> Received:
        """In the loop's process, and only once."""
        return self.receive(*self.arguments)


class Channel:
    """Sends as torch does, but for tensors of up to `piped_bytes`, which skip shared memory."""

    def __init__(self, piped_bytes: int = 0) -> None:
        self._piped_bytes = piped_bytes

    def on_worker_start(self) -> None:
        """Before the user's `worker_init_fn`."""

    def send(self, batch: Any) -> Parcel:
        return Parcel(unpack, (Packer(self._piped_bytes).pack(batch),))


class Packer(ForkingPickler):
    """Pickles one batch. It notes the tensors, and sends no more of a view than the view.

    With `is_in_band`, that says which of pickle's buffers go into the pickle itself.
    """

    def __init__(
        self, piped_bytes: int = 0, is_in_band: Callable[[Any], bool] | None = None
    ) -> None:
        self._file = io.BytesIO()
        protocol = None if is_in_band is None else 5
        super().__init__(self._file, protocol, True, is_in_band)  # type: ignore[call-arg]
        self._piped_bytes = piped_bytes
        self._tensors: list[torch.Tensor] = []

    def pack(self, batch: Any) -> bytes:
        self.dump(batch)
        self.dump(list(self._tensors))
        return self._file.getvalue()

    def reducer_override(self, item: Any) -> Any:
        if type(item) is torch.Tensor and item.is_cpu:
            if (small := trimmed(item)) is not item:
                return unchanged, (small,)
            if _fits_a_pipe(item, self._piped_bytes):
                values = item.view(-1).view(torch.uint8).numpy().tobytes()
                return _from_bytes, (values, tuple(item.shape), item.stride(), item.dtype)
            if self.holds_descriptor(item):
                self._tensors.append(item)
        return NotImplemented

    def holds_descriptor(self, tensor: torch.Tensor) -> bool:
        return True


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


def unpack(blob: bytes, buffers: Sequence[Any] = ()) -> Received:
    unpacker = pickle.Unpickler(io.BytesIO(blob), buffers=buffers)
    return Received(unpacker.load(), list(map(weakref.ref, unpacker.load())))


def is_small_view(part: Any) -> bool:
    """Whether pickling it would send much more: all of the tensor that it is cut from."""
    if not _is_dense(part) or part.is_shared():
        return False
    return part.untyped_storage().nbytes() > 2 * part.nbytes


def trimmed(part: Any) -> Any:
    return part.clone() if is_small_view(part) and not part.requires_grad else part


def unshare(tensors: Sequence["weakref.ref[torch.Tensor]"]) -> None:
    """A worker's tensor holds a descriptor and shared memory for as long as the loop keeps it.

    Small ones are copied out at once. Large ones are, once the loop is seen to keep them.
    """
    _still_shared[:] = [held for held in _still_shared if not all(s.expired() for s in held)]
    has_room = len(_still_shared) < _MOST_BATCHES_SHARED
    large = []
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
