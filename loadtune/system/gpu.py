"""What a CUDA device is doing: idle time from device events, the rest from NVML."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch

from loadtune.records.record import Gpu


class IdleMeter:
    """The device reaches the event before `next()` when its work is done, and the one after it
    when it is given more. The gaps are its idle time, read afterwards with no sync per step."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._events: list[Any] = []

    def mark(self) -> None:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        self._events.append(event)

    def idle_share(self, first: int, last: int, off_clock: float = 0.0) -> float | None:
        """Over the batches from `first` up to `last`, each marked before and after its wait.

        `off_clock` seconds of that waiting were the probe's own.
        """
        events = self._events[2 * first : 2 * last + 1]
        if len(events) < 3:
            return None
        events[-1].synchronize()
        pairs = zip(events[::2], events[1::2], strict=False)
        idle = sum(before.elapsed_time(after) for before, after in pairs) - 1000 * off_clock
        total = events[0].elapsed_time(events[-1]) - 1000 * off_clock
        return min(1.0, max(0.0, idle / total)) if total > 0 else None


class Nvml:
    def __init__(self, library: Any, handle: Any) -> None:
        self._library = library
        self._handle = handle

    def utilisation(self) -> float | None:
        with contextlib.suppress(self._library.NVMLError):
            return self._library.nvmlDeviceGetUtilizationRates(self._handle).gpu / 100
        return None

    def used_bytes(self) -> int | None:
        with contextlib.suppress(self._library.NVMLError):
            return int(self._library.nvmlDeviceGetMemoryInfo(self._handle).used)
        return None

    def others_bytes(self) -> int | None:
        """None inside a container that hides which of the processes is this one."""
        with contextlib.suppress(self._library.NVMLError):
            running = self._library.nvmlDeviceGetComputeRunningProcesses(self._handle)
            others = [process.usedGpuMemory for process in running if process.pid != os.getpid()]
            if len(others) < len(running) and None not in others:
                return sum(others)
        return None


@contextlib.contextmanager
def open_nvml(device: torch.device) -> Iterator[Nvml | None]:
    """None, quietly, where there is no CUDA device or no driver."""
    if device.type != "cuda":
        yield None
        return
    import pynvml

    with contextlib.ExitStack() as stack:
        nvml = None
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            stack.callback(pynvml.nvmlShutdown)
            # NVML numbers devices differently from CUDA, so only the UUID is sure.
            uuid = torch.cuda.get_device_properties(device).uuid
            nvml = Nvml(pynvml, pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}"))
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
