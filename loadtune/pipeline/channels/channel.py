"""The default channel: a batch is pickled as torch pickles it, and copied out of shared memory."""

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


class ReceivedBatch(NamedTuple):
    """A batch, with weak references to those of its tensors that hold a descriptor."""

    batch: Any
    tensors: list["weakref.ref[torch.Tensor]"]


class Parcel(NamedTuple):
    """A batch on its way through a worker's queue."""

    receive: Callable[..., ReceivedBatch]
    arguments: tuple[Any, ...]

    def open(self) -> ReceivedBatch:
        """Unpacks the batch. Call it only once, in the loop's process."""
        return self.receive(*self.arguments)


class Channel:
    """Sends batches from a worker as torch does, but tensors of up to `piped_bytes` by the pipe."""

    def __init__(self, piped_bytes: int = 0) -> None:
        self._piped_bytes = piped_bytes

    def on_worker_start(self) -> None:
        """Prepares a worker for sending. It runs before the user's `worker_init_fn`."""

    def send(self, batch: Any) -> Parcel:
        blob = Packer(self._piped_bytes).pack(batch)
        return Parcel(unpack, (blob,))


class TorchChannel(Channel):
    """Leaves a batch to torch's own pickling, so that its views keep their strides and storage."""

    def send(self, batch: Any) -> Parcel:
        return Parcel(ReceivedBatch, (batch, []))


class Packer(ForkingPickler):
    """Pickles one batch, and then the list of its tensors that will hold a descriptor.

    A small view is sent without the tensor that it is cut from. `is_in_band` is pickle's
    `buffer_callback`: it says which buffers go into the pickle itself.
    """

    def __init__(
        self, piped_bytes: int = 0, is_in_band: Callable[[pickle.PickleBuffer], bool] | None = None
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
        if type(item) is not torch.Tensor or not item.is_cpu:
            return NotImplemented
        small = copy_if_small_view(item)
        if small is not item:
            return unchanged, (small,)
        if is_whole_storage(item) and item.nbytes <= self._piped_bytes:
            values = item.view(-1).view(torch.uint8).numpy().tobytes()
            return _from_bytes, (values, tuple(item.shape), item.stride(), item.dtype)
        if self.holds_descriptor(item):
            self._tensors.append(item)
        return NotImplemented

    def holds_descriptor(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor will arrive in torch's shared memory, with a file descriptor."""
        return True


def is_whole_storage(tensor: torch.Tensor) -> bool:
    """Whether the tensor is all the bytes of its storage, in order, and nothing besides."""
    if not _is_plain_bytes(tensor) or not tensor.nbytes:
        return False
    has_attributes = bool(vars(tensor))
    return not has_attributes and tensor.untyped_storage().nbytes() == tensor.nbytes


def _is_plain_bytes(tensor: torch.Tensor) -> bool:
    """Whether a copy of its bytes, in order, is a faithful copy of the tensor."""
    is_odd = tensor.requires_grad or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return _is_dense(tensor) and not is_odd and tensor.is_contiguous()


def _from_bytes(
    values: bytes, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    tensor.view(-1).view(torch.uint8).numpy().data[:] = values
    return tensor


def unpack(blob: bytes, buffers: Sequence[Any] = ()) -> ReceivedBatch:
    """Reads what `Packer.pack` wrote. `buffers` stand for those that it left out of band."""
    unpickler = pickle.Unpickler(io.BytesIO(blob), buffers=buffers)
    batch = unpickler.load()
    tensors = unpickler.load()
    return ReceivedBatch(batch, list(map(weakref.ref, tensors)))


def is_small_view(part: Any) -> bool:
    """Whether pickling it would send much more: all of the tensor that it is cut from."""
    if not _is_dense(part) or part.is_shared():
        return False
    return part.untyped_storage().nbytes() > 2 * part.nbytes


def copy_if_small_view(part: Any) -> Any:
    """Copies a small view out of its tensor. Anything else is returned as it is."""
    return part.clone() if is_small_view(part) and not part.requires_grad else part


def unshare(tensors: Sequence["weakref.ref[torch.Tensor]"]) -> None:
    """Copies a batch's tensors out of shared memory, where each holds a descriptor while it lives.

    Small ones are copied at once. Large ones are, once the loop is seen to keep its batches.
    """
    _still_shared[:] = [held for held in _still_shared if not all(s.expired() for s in held)]
    has_room = len(_still_shared) < _MOST_BATCHES_SHARED
    left_shared = []
    for reference in tensors:
        tensor = reference()
        if tensor is None:
            continue
        if has_room and _is_dense(tensor) and tensor.nbytes > SMALL_BYTES:
            left_shared.append(StorageWeakRef(tensor.untyped_storage()))
        else:
            # Some layouts cannot be given other memory.
            with contextlib.suppress(RuntimeError):
                tensor.data = _copy_on_one_thread(tensor.data)
    if left_shared:
        _still_shared.append(left_shared)


def _copy_on_one_thread(tensor: torch.Tensor) -> torch.Tensor:
    if not _is_plain_bytes(tensor):
        return tensor.clone()
    # `clone` would wait for a team of threads, on cores that workers have filled.
    copy = torch.empty_like(tensor)
    ctypes.memmove(copy.data_ptr(), tensor.data_ptr(), tensor.nbytes)
    return copy


def _is_dense(part: object) -> bool:
    return isinstance(part, torch.Tensor) and part.layout == torch.strided and not part.is_nested
