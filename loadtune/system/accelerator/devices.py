"""Finding the accelerator, and what it can do."""

import contextlib
from typing import Any

import torch

from loadtune.records.errors import LoadtuneError
from loadtune.system import torch_internals

CPU = torch.device("cpu")


def accelerator() -> torch.device | None:
    """The accelerator that is really there: a CUDA build names `cuda` even with no GPU.

    Asking starts the driver, which a later fork then cannot use. So ask only in order to use it.
    """
    if torch_internals.is_forked_after(torch.device("cuda")):
        return None
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return None if device is None or torch_internals.is_forked_after(device) else device


def installed_gpu() -> str | None:
    """The kind of GPU that the machine has. Asking starts no driver."""
    if torch.cuda.device_count():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else None


def allocated_bytes(device: torch.device | int) -> int | None:
    """The bytes in tensors on a CUDA device. None if the allocator keeps no count, as RMM's."""
    try:
        return torch.cuda.memory_allocated(device)
    except RuntimeError:
        return None


def cached_bytes(device: torch.device) -> int:
    """What torch holds on a CUDA device for tensors to come."""
    allocated = allocated_bytes(device)
    return 0 if allocated is None else torch.cuda.memory_reserved(device) - allocated


def gpu_in_use() -> torch.device | None:
    """The CUDA device that holds the program's tensors. Asking starts nothing on any."""
    if not torch.cuda.is_initialized():
        return None
    indices = (torch.cuda.current_device(), *range(torch.cuda.device_count()))
    index = next((index for index in indices if allocated_bytes(index) != 0), None)
    return None if index is None else torch.device("cuda", index)


def usable_device() -> torch.device:
    """Starts the accelerator and returns it, or the CPU if this process cannot."""
    device = accelerator() or CPU
    try:
        torch.empty(1, device=device)
    except RuntimeError:
        return CPU
    return device


def is_out_of_memory(error: BaseException | None) -> bool:
    if isinstance(error, torch.OutOfMemoryError):
        return True
    # Only torch's allocator raises its own type. cuDNN, cuBLAS, the driver and MPS use words.
    words = ("out of memory", "_ALLOC_FAILED")
    return isinstance(error, RuntimeError) and any(word in str(error) for word in words)


def parse_device(name: torch.device | str | int) -> torch.device:
    """Raises LoadtuneError unless `name` is a device that this process can use."""
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError) as error:
        raise LoadtuneError(f"{name!r} is not a device. Use 'cpu' or, say, 'cuda:0'.") from error
    if device.type in ("cpu", "meta"):
        return device
    present = accelerator()
    if present is None or present.type != device.type:
        raise LoadtuneError(
            f"There is no {device.type} device that this process can use. Use device='cpu'; or, "
            "if this process was forked after its parent used the device, start it with spawn."
        )
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise LoadtuneError(f"There is no {device}: {torch.cuda.device_count()} GPUs are visible.")
    return device


def can_pin(device: torch.device | None) -> bool:
    return device is not None and device.type in ("cuda", "xpu")


def has_cuda_streams(device: torch.device | None) -> bool:
    return device is not None and device.type == "cuda"


def selected(device: torch.device | None) -> contextlib.AbstractContextManager[Any]:
    """Makes `device` current, so that pinning opens no context on another GPU."""
    return torch.cuda.device(device) if has_cuda_streams(device) else contextlib.nullcontext()


def with_index(device: torch.device | None) -> torch.device | None:
    """Adds the current index to a CUDA device that has none."""
    if device is None or device.index is not None or not has_cuda_streams(device):
        return device
    return torch.device(device.type, torch.cuda.current_device())


def synchronize(device: torch.device) -> None:
    if device.type not in ("cpu", "meta"):
        torch.accelerator.synchronize(device)
