"""A CUDA device's name and memory, and who holds that."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import pynvml
import torch

from loadtune.records.record import Gpu
from loadtune.system.accelerator import devices

# Of the driver's samples of utilization, each of which covers 0.2 s.
_LEAST_SAMPLES = 3


class Nvml(NamedTuple):
    """The driver's view of one GPU."""

    handle: Any

    def used_bytes(self) -> int | None:
        with contextlib.suppress(pynvml.NVMLError):
            return int(pynvml.nvmlDeviceGetMemoryInfo(self.handle).used)
        return None

    def others_bytes(self) -> int | None:
        """The memory that other processes hold. None in a container that hides which is this
        one."""
        with contextlib.suppress(pynvml.NVMLError):
            running = pynvml.nvmlDeviceGetComputeRunningProcesses(self.handle)
            others = [process.usedGpuMemory for process in running if process.pid != os.getpid()]
            if len(others) < len(running) and None not in others:
                return sum(others)
        return None

    def busy_share(self, since: float, until: float) -> float | None:
        """The share of the time that the GPU was busy, between two values of `time.time()`.

        The driver keeps samples for only the last seconds, and for the whole device. So it is None
        where others are seen to use the GPU.
        """
        with contextlib.suppress(pynvml.NVMLError):
            kind = pynvml.NVML_GPU_UTILIZATION_SAMPLES
            _, samples = pynvml.nvmlDeviceGetSamples(self.handle, kind, int(since * 1e6))
            samples = sorted(samples, key=lambda sample: sample.timeStamp)
            # The first covers time from before.
            inside = [sample for sample in samples[1:] if sample.timeStamp <= until * 1e6]
            shares = [sample.sampleValue.uiVal / 100 for sample in inside]
            if len(shares) >= _LEAST_SAMPLES and not self.others_bytes():
                return sum(shares) / len(shares)
        return None


@contextlib.contextmanager
def open_nvml(device: torch.device) -> Iterator[Nvml | None]:
    """Gives the driver's view of `device`, or None where there is no CUDA device or no driver."""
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
    """Describes a CUDA device, or returns None for any other.

    `own_bytes` is what the present model, optimizer and data hold there, if that is known.
    """
    if device.type != "cuda":
        return None
    properties = torch.cuda.get_device_properties(device)
    held = devices.allocated_bytes(device)
    return Gpu(
        name=properties.name,
        memory_bytes=properties.total_memory,
        others_bytes=nvml.others_bytes() if nvml else None,
        leftover_bytes=None if own_bytes is None or held is None else max(0, held - own_bytes),
    )
