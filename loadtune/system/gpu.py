"""A CUDA device's name and memory, and who holds that."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import pynvml
import torch

from loadtune.records.record import Gpu


class Nvml(NamedTuple):
    """The driver's view of one GPU."""

    handle: Any

    def used_bytes(self) -> int | None:
        with contextlib.suppress(pynvml.NVMLError):
            return int(pynvml.nvmlDeviceGetMemoryInfo(self.handle).used)
        return None

    def others_bytes(self) -> int | None:
        """None inside a container that hides which of the processes is this one."""
        with contextlib.suppress(pynvml.NVMLError):
            running = pynvml.nvmlDeviceGetComputeRunningProcesses(self.handle)
            others = [process.usedGpuMemory for process in running if process.pid != os.getpid()]
            if len(others) < len(running) and None not in others:
                return sum(others)
        return None


@contextlib.contextmanager
def open_nvml(device: torch.device) -> Iterator[Nvml | None]:
    """None, quietly, where there is no CUDA device or no driver."""
    with contextlib.ExitStack() as stack:
        nvml = None
        with contextlib.suppress(pynvml.NVMLError):
            if device.type == "cuda":
                pynvml.nvmlInit()
                stack.callback(pynvml.nvmlShutdown)
                # NVML numbers devices differently from CUDA, so only the UUID is sure.
                uuid = torch.cuda.get_device_properties(device).uuid
                nvml = Nvml(pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}"))
        yield nvml


def look_at_gpu(device: torch.device, nvml: Nvml | None, own_bytes: int | None) -> Gpu | None:
    """`own_bytes` is what the present model, optimizer and data hold there, if that is known."""
    if device.type != "cuda":
        return None
    properties = torch.cuda.get_device_properties(device)
    held = torch.cuda.memory_allocated(device)
    return Gpu(
        name=properties.name,
        memory_bytes=properties.total_memory,
        others_bytes=nvml.others_bytes() if nvml else None,
        leftover_bytes=None if own_bytes is None else max(0, held - own_bytes),
    )
