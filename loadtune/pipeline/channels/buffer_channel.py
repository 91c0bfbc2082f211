"""A channel that sends batches in reused buffers, with no descriptor for each tensor."""

import ctypes
import os
import pickle
import threading
import time
import uuid
import weakref
from typing import Any, Literal

import numpy as np
import torch

from loadtune.pipeline.channels.buffers import Buffer, BufferPool, FileHandle, Lease, WorkerBuffer
from loadtune.pipeline.channels.channel import (
    Channel,
    Packer,
    Parcel,
    ReceivedBatch,
    is_small_view,
    unpack,
)
from loadtune.system import limits, torch_internals
from loadtune.system.process import allocator, hangs

# Less than this goes through the pipe, whose own buffer is twice the size.
LEAST_BYTES = 32 * 2**10
# Linux allows a process 65,530 mappings. Past this many leases, the loop gets copies.
_MOST_LEASES = 4096
# Beyond the batches that a worker has queued: the loop's last few, and sizes that come and go.
_SPARE_BATCHES = 6
# The workers' heaps keep at most a sixteenth of the free memory together, and 1 GiB each.
_HEAP_SHARE = 16
_MOST_HEAP_BYTES = 2**30
# A worker that has had nothing to do for this long is not what the loop waits for.
_IDLE_SECONDS = 2.0

# A buffer's number in its worker, with a handle on its file if it is sent for the first time.
_SentBuffer = tuple[int, FileHandle | None]
_ArrayOrder = Literal["C", "F"]

# In the loop's process: the channels by name, and the leases that are alive by their ids.
_channels: "weakref.WeakValueDictionary[str, BufferChannel]" = weakref.WeakValueDictionary()
_leases: "weakref.WeakValueDictionary[int, Lease]" = weakref.WeakValueDictionary()


class BufferChannel(Channel):
    """Sends the batches of one set of workers in buffers that they fill again and again.

    The loop's process keeps those buffers mapped while this lives.
    """

    # Made in each worker.
    _pool: BufferPool

    def __init__(self, workers: int, prefetch_factor: int) -> None:
        super().__init__()
        self._name = uuid.uuid4().hex
        self._idle_batches = prefetch_factor + _SPARE_BATCHES
        self._heap_bytes = min(_MOST_HEAP_BYTES, limits.memory_free() // _HEAP_SHARE // workers)
        self._can_pass_buffers = True
        # By the worker's process id, and then by number.
        self._mapped: dict[int, dict[int, Buffer]] = {}
        _channels[self._name] = self

    def __getstate__(self) -> dict[str, object]:
        # The mappings belong to the loop's process.
        return {**self.__dict__, "_mapped": {}}

    def on_worker_start(self) -> None:
        self._pool = BufferPool(self._idle_batches)
        torch_internals.collate_into(self._new_storage)
        allocator.keep_freed_memory(self._heap_bytes)
        threading.Thread(target=self._free_memory_when_idle, daemon=True).start()

    def send(self, batch: Any) -> Parcel:
        if not self._can_pass_buffers:
            return super().send(batch)
        packer = _BufferPacker(self._pool)
        blob = packer.pack(batch)
        try:
            sent = [(buffer.number, buffer.send()) for buffer, _ in packer.buffers]
        except OSError:
            # A descriptor passes through a socket, which torch does not need for arrays.
            self._can_pass_buffers = False
            return super().send(batch)
        in_use = self._pool.end_batch()
        return Parcel(_receive, (self._name, os.getpid(), sent, in_use, blob))

    def receive(self, pid: int, sent: list[_SentBuffer], in_use: list[int]) -> list[Lease]:
        """Leases the buffers that a worker has `sent`, and drops those no longer `in_use`."""
        mapped = self._mapped.get(pid, {})
        for number, handle in sent:
            if handle is not None:
                mapped[number] = _map_buffer(handle)
        self._mapped[pid] = {number: mapped[number] for number in in_use if number in mapped}
        leases = [mapped[number].lease(mapped[number].give_back) for number, _ in sent]
        _leases.update({id(lease): lease for lease in leases})
        return leases

    def _new_storage(self, size: int) -> torch.UntypedStorage | None:
        """Allocates for `default_collate`, so that it writes straight into a buffer."""
        if size < LEAST_BYTES:
            return torch.UntypedStorage(size, device="cpu")
        try:
            return _storage_in(self._pool.take(size), size)
        except OSError:
            return None

    def _free_memory_when_idle(self) -> None:
        """Frees the worker's spare memory in each pause, as another loader's may need it."""
        hangs.mark_own_thread()
        batches_before = 0
        batches_when_freed = 0
        while True:
            time.sleep(_IDLE_SECONDS)
            is_idle = self._pool.batches == batches_before
            if is_idle and batches_before != batches_when_freed:
                self._pool.empty_free_buffers()
                allocator.return_freed_memory()
                batches_when_freed = batches_before
            batches_before = self._pool.batches


class _BufferPacker(Packer):
    """Pickles a batch with its large storages and arrays left in buffers.

    Above the storages it pickles as torch does, so views, strides and subclasses all hold.
    """

    def __init__(self, pool: BufferPool) -> None:
        # Each with the lease that keeps it from being taken again before it is sent.
        self.buffers: list[tuple[WorkerBuffer, object]] = []
        self._pool = pool
        self._left_to_torch: set[int] = set()
        # A local, since a callback that held `self` would keep the leases alive in a cycle.
        markers: list[pickle.PickleBuffer] = []
        self._markers = markers
        super().__init__(is_in_band=lambda marker: marker not in markers)

    def reducer_override(self, item: Any) -> Any:
        try:
            if type(item) is torch.UntypedStorage:
                return self._reduce_storage(item)
            if type(item) is np.ndarray:
                return self._reduce_array(item)
        except OSError:
            # No descriptor or address space is left for a buffer.
            return NotImplemented
        if type(item) is not torch.Tensor and is_small_view(item):
            # torch shares that storage once. A copy would be made for every batch.
            self._left_to_torch.add(item.untyped_storage().data_ptr())
        return super().reducer_override(item)

    def holds_descriptor(self, tensor: torch.Tensor) -> bool:
        return tensor.layout == torch.strided and tensor.is_shared()

    def _reduce_storage(self, storage: torch.UntypedStorage) -> Any:
        if storage.device.type != "cpu" or storage.is_shared() or not storage.nbytes():
            return NotImplemented
        address = storage.data_ptr()
        size = storage.nbytes()
        if address in self._left_to_torch:
            return NotImplemented
        if size < LEAST_BYTES:
            return _copied_storage, (ctypes.string_at(address, size), size)
        return _received_storage, (self._marker_for(address, size, storage), size)

    def _reduce_array(self, array: np.ndarray[Any, Any]) -> Any:
        is_plain = array.dtype.kind in "biufc" and array.dtype.isnative
        if array.nbytes < LEAST_BYTES or not is_plain:
            # As under the queue's own protocol, which gives a writable array.
            return array.__reduce__()
        is_fortran = array.flags.f_contiguous and not array.flags.c_contiguous
        order: _ArrayOrder = "F" if is_fortran else "C"
        lease = self._pool.take(array.nbytes)
        np.copyto(_array_in(lease, array.shape, array.dtype, order), array)
        marker = self._marker_for(ctypes.addressof(lease), array.nbytes, lease)
        return _received_array, (marker, array.shape, array.dtype, order)

    def _marker_for(self, address: int, size: int, owner: object) -> pickle.PickleBuffer:
        """Copies memory into a buffer unless it is in one, and returns its stand-in in the pickle.

        The stand-in goes out of band. On unpickling, a lease on the buffer takes its place.
        """
        if self._pool.buffer_at(address) is None:
            lease = self._pool.take(size)
            ctypes.memmove(lease, address, size)
            address = ctypes.addressof(lease)
            owner = lease
        buffer = self._pool.buffer_at(address)
        assert buffer is not None
        self.buffers.append((buffer, owner))
        self._markers.append(pickle.PickleBuffer(bytearray(1)))
        return self._markers[-1]


def _receive(
    name: str, pid: int, sent: list[_SentBuffer], in_use: list[int], blob: bytes
) -> ReceivedBatch:
    return unpack(blob, _channels[name].receive(pid, sent, in_use))


def _map_buffer(handle: FileHandle) -> Buffer:
    descriptor = handle.detach()
    try:
        return Buffer(descriptor)
    finally:
        os.close(descriptor)


def _storage_in(lease: Lease, size: int) -> torch.UntypedStorage:
    return torch.frombuffer(lease, dtype=torch.uint8, count=size).untyped_storage()


def _array_in(
    lease: Lease, shape: tuple[int, ...], dtype: np.dtype[Any], order: _ArrayOrder
) -> np.ndarray[Any, Any]:
    # NumPy's type stubs do not count a ctypes array as a buffer.
    return np.ndarray(shape, dtype, lease, order=order)  # type: ignore[arg-type]


def _copied_storage(values: bytes | Lease, size: int) -> torch.UntypedStorage:
    storage = torch.UntypedStorage(size, device="cpu")
    ctypes.memmove(storage.data_ptr(), values, size)
    return storage


def _received_storage(lease: Lease, size: int) -> torch.UntypedStorage:
    if len(_leases) > _MOST_LEASES:
        return _copied_storage(lease, size)
    return _storage_in(lease, size)


def _received_array(
    lease: Lease, shape: tuple[int, ...], dtype: np.dtype[Any], order: _ArrayOrder
) -> np.ndarray[Any, Any]:
    array = _array_in(lease, shape, dtype, order)
    return array.copy(order) if len(_leases) > _MOST_LEASES else array
