"""A channel that sends batches in reused buffers, with no descriptor for each tensor."""

import ctypes
import os
import pickle
import threading
import time
import uuid
import weakref
from typing import Any

import numpy as np
import torch

from loadtune.pipeline.channels.buffers import Buffer, BufferPool, WorkerBuffer
from loadtune.pipeline.channels.channel import (
    Channel,
    Packer,
    Parcel,
    Received,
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
# All workers together keep at most this share of the free memory in their heaps, and each the cap.
_HEAP_SHARE = 16
_MOST_HEAP_BYTES = 2**30
# A worker that has had nothing to do for this long is not what the loop waits for.
_IDLE_SECONDS = 2.0

_channels: "weakref.WeakValueDictionary[str, BufferChannel]" = weakref.WeakValueDictionary()
_leases: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


class BufferChannel(Channel):
    """For one set of workers. The loop's process keeps their buffers mapped while this lives."""

    def __init__(self, workers: int, prefetch_factor: int) -> None:
        super().__init__()
        self._name = uuid.uuid4().hex
        self._timeouts = prefetch_factor + _SPARE_BATCHES
        self._heap_bytes = min(_MOST_HEAP_BYTES, limits.memory_free() // _HEAP_SHARE // workers)
        self._can_pass_buffers = True
        # By the worker's process id, and then by number.
        self._mapped: dict[int, dict[int, Buffer]] = {}
        _channels[self._name] = self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_mapped": {}}

    def on_worker_start(self) -> None:
        self._pool = BufferPool(self._timeouts)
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
        return Parcel(_receive, (self._name, os.getpid(), sent, self._pool.end_batch(), blob))

    def leases(self, worker: int, sent: list[tuple[int, Any]], in_use: list[int]) -> list[Any]:
        """In the loop's process: the memory of each buffer that `worker` has `sent`."""
        mapped = self._mapped.get(worker, {})
        for number, handle in sent:
            if handle is not None:
                mapped[number] = _mapped(handle)
        self._mapped[worker] = {number: mapped[number] for number in in_use if number in mapped}
        leases = [mapped[number].lease(mapped[number].give_back) for number, _ in sent]
        _leases.update({id(lease): lease for lease in leases})
        return leases

    def _new_storage(self, size: int) -> torch.UntypedStorage | None:
        if size < LEAST_BYTES:
            return torch.UntypedStorage(size, device="cpu")
        try:
            return _storage_in(self._pool.take(size), size)
        except OSError:
            return None

    def _free_memory_when_idle(self) -> None:
        """Between epochs the memory may be needed, as by another loader's workers."""
        hangs.mark_own_thread()
        seen = freed_at = 0
        while True:
            time.sleep(_IDLE_SECONDS)
            if self._pool.batches == seen != freed_at:
                self._pool.empty_free_buffers()
                allocator.return_freed_memory()
                freed_at = seen
            seen = self._pool.batches


class _BufferPacker(Packer):
    """Pickles as torch does, down to each storage. So views, strides and subclasses all hold."""

    def __init__(self, pool: BufferPool) -> None:
        # Each with the lease that keeps it from being taken again before it is sent.
        self.buffers: list[tuple[WorkerBuffer, Any]] = []
        self._pool = pool
        self._left_to_torch: set[int] = set()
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
            return _storage_of, (ctypes.string_at(address, size),)
        return _received_storage, (self._marker_for(address, size, storage), size)

    def _reduce_array(self, array: np.ndarray[Any, Any]) -> Any:
        is_plain = array.dtype.kind in "biufc" and array.dtype.isnative
        if array.nbytes < LEAST_BYTES or not is_plain:
            # As under the queue's own protocol, which gives a writable array.
            return array.__reduce__()
        order: Any = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
        lease = self._pool.take(array.nbytes)
        np.copyto(np.ndarray(array.shape, array.dtype, lease, order=order), array)
        marker = self._marker_for(ctypes.addressof(lease), array.nbytes, lease)
        return _received_array, (marker, array.shape, array.dtype, order)

    def _marker_for(self, address: int, size: int, owner: Any) -> pickle.PickleBuffer:
        """What stands in the pickle for this memory, which is copied unless it is in a buffer."""
        if self._pool.buffer_at(address) is None:
            owner = self._pool.take(size)
            ctypes.memmove(owner, address, size)
            address = ctypes.addressof(owner)
        buffer = self._pool.buffer_at(address)
        assert buffer is not None
        self.buffers.append((buffer, owner))
        self._markers.append(pickle.PickleBuffer(bytearray(1)))
        return self._markers[-1]


def _receive(name: str, worker: int, sent: Any, in_use: list[int], blob: bytes) -> Received:
    return unpack(blob, _channels[name].leases(worker, sent, in_use))


def _mapped(handle: Any) -> Buffer:
    descriptor = handle.detach()
    try:
        return Buffer(descriptor)
    finally:
        os.close(descriptor)


def _storage_in(lease: Any, size: int) -> torch.UntypedStorage:
    return torch.frombuffer(lease, dtype=torch.uint8, count=size).untyped_storage()


def _storage_of(values: Any, size: int | None = None) -> torch.UntypedStorage:
    storage = torch.UntypedStorage(len(values) if size is None else size, device="cpu")
    ctypes.memmove(storage.data_ptr(), values, storage.nbytes())
    return storage


def _received_storage(lease: Any, size: int) -> torch.UntypedStorage:
    return _storage_of(lease, size) if len(_leases) > _MOST_LEASES else _storage_in(lease, size)


def _received_array(lease: Any, shape: tuple[int, ...], dtype: Any, order: Any) -> Any:
    array: Any = np.ndarray(shape, dtype, lease, order=order)
    return array.copy(order) if len(_leases) > _MOST_LEASES else array
