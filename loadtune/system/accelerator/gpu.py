"""A CUDA device's name and memory, and who holds that."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import pynvml
import torch

from loadtune.records.record import Gpu
from loadtune.system.accelerator import devices

# Each covers 0.2 s.
_LEAST_SAMPLES = 3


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

    def busy_share(self, since: float, until: float) -> float | None:
        """Between two times by the calendar, from the last seconds' samples that the driver keeps.
        They are for the whole device, so None where others are seen to use it."""
        with contextlib.suppress(pynvml.NVMLError):
            kind = pynvml.NVML_GPU_UTILIZATION_SAMPLES
            _, samples = pynvml.nvmlDeviceGetSamples(self.handle, kind, int(since * 1e6))
            samples = sorted(samples, key=lambda sample: sample.timeStamp)
            # The first covers time from before.
            shares = [s.sampleValue.uiVal / 100 for s in samples[1:] if s.timeStamp <= until * 1e6]
            if len(shares) >= _LEAST_SAMPLES and not self.others_bytes():
                return sum(shares) / len(shares)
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
    held = devices.allocated_bytes(device)
    return Gpu(
        name=properties.name,
        memory_bytes=properties.total_memory,
        others_bytes=nvml.others_bytes() if nvml else None,
        leftover_bytes=None if own_bytes is None or held is None else max(0, held - own_bytes),
    )
