"""Sends a trial's batches as torch does, without the file guard's cost for each tensor.

torch makes a file for each tensor that it shares, and deletes it at once. The guard holds both
calls for its arbiter, which makes sharing a small tensor several times as slow as it is in
training. A file that never has a name is not held.
"""

import os
from contextlib import suppress
from typing import Any

import torch

from loadtune.pipeline.channels.channel import Channel, Packer, Parcel, is_whole_storage, unpack
from loadtune.system import torch_internals

# Where torch makes its files, so that a trial runs out of room where training would.
_SHARED_FOLDER = "/dev/shm"


class TrialChannel(Channel):
    """Shares tensors through nameless files. It needs Linux, and the `file_descriptor` strategy."""

    def on_worker_start(self) -> None:
        torch_internals.collate_into(_nameless_storage)

    def send(self, batch: Any) -> Parcel:
        return Parcel(unpack, (_SharingPacker().pack(batch),))


class _SharingPacker(Packer):
    """Moves each tensor to shared memory before torch does."""

    def reducer_override(self, item: Any) -> Any:
        if type(item) is torch.Tensor and item.is_cpu and is_whole_storage(item):
            _move_to_shared_memory(item)
        return super().reducer_override(item)


def _move_to_shared_memory(tensor: torch.Tensor) -> None:
    if tensor.is_shared() or tensor.is_inference():
        return
    if (storage := _nameless_storage(tensor.nbytes)) is not None:
        storage.copy_(tensor.untyped_storage())
        tensor.data = tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())


def _nameless_storage(size: int) -> torch.UntypedStorage | None:
    """Shared memory of `size` bytes, or None. torch then tries itself, and raises its own error."""
    with suppress(OSError, RuntimeError):
        descriptor = os.open(_SHARED_FOLDER, os.O_TMPFILE | os.O_RDWR, 0o600)
        try:
            os.posix_fallocate(descriptor, 0, size)
            return torch_internals.storage_in_file(descriptor, size)
        finally:
            os.close(descriptor)
    return None
