"""Measures how much of a step a CUDA device spends running kernels, by repeating the step."""

import itertools
import statistics
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.autograd.profiler_util import FunctionEvent

from loadtune.measure.gpu_span import BACKLOG, GpuSpan
from loadtune.system import torch_internals
from loadtune.system.accelerator import devices
from loadtune.system.clock import perf_counter

# These are rules of thumb. Three is the fewest with a median.
_REPEATS = 3
# A step that takes longer than this in all its repeats is repeated no further.
_ENOUGH_SECONDS = 0.15
_CALIBRATION_CYCLES = 2_000_000
# The launch queue holds about a thousand kernels, which no host needs longer than this to fill.
_LONGEST_HOLD_SECONDS = 0.1


def busy_seconds(
    train: Callable[[Any], object], batches: Iterable[Any], seconds: float, device: torch.device
) -> float | None:
    """How much of a step of about `seconds` the device spends running kernels, if that can be told.

    torch's profiler is the last resort: once it has run, launches in this process can stay slower.
    """
    if not devices.has_cuda_streams(device) or torch_internals.profiler_is_running():
        return None
    endless_batches = itertools.cycle(batches)

    def step() -> None:
        train(next(endless_batches))

    repeats = max(1, min(_REPEATS, int(_ENOUGH_SECONDS / max(seconds, 1e-9))))
    with devices.selected(device):
        busy = _busy_behind_hold(step, seconds, device, repeats)
        if not busy:
            busy = _busy_in_profile(step, device, repeats)
    return None if busy is None else min(busy, seconds)


def _busy_behind_hold(
    step: Callable[[], object], seconds: float, device: torch.device, repeats: int
) -> float | None:
    """Times the step behind a kernel that holds up the device, so that its own run with no gaps.

    None for a step that waits for the device: what it launches after that has its gaps again.
    """
    hold_seconds = min(2 * seconds + 0.002, _LONGEST_HOLD_SECONDS)
    hold_cycles = int(hold_seconds * _cycles_per_second(device))
    without_gaps = []
    for _ in range(repeats):
        torch_internals.hold_cuda_stream(hold_cycles)
        span = GpuSpan(device)
        step()
        was_held = not span.has_started()
        queued_at = perf_counter()
        span.end()
        on_device = span.wait()
        if was_held or perf_counter() - queued_at > BACKLOG * on_device:
            without_gaps.append(on_device)
    return statistics.median(without_gaps) if without_gaps else None


def _cycles_per_second(device: torch.device) -> float:
    # The first hold loads its kernel, and keeps the host ahead of the second.
    torch_internals.hold_cuda_stream(_CALIBRATION_CYCLES)
    span = GpuSpan(device)
    torch_internals.hold_cuda_stream(_CALIBRATION_CYCLES)
    span.end()
    return _CALIBRATION_CYCLES / max(span.wait(), 1e-4)


def _busy_in_profile(
    step: Callable[[], object], device: torch.device, repeats: int
) -> float | None:
    cuda = torch.profiler.ProfilerActivity.CUDA
    if cuda not in torch.profiler.supported_activities():
        return None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="torch.(autograd.)?profiler")
        with torch.profiler.profile(activities=[cuda]) as profile:
            for _ in range(repeats):
                step()
            devices.synchronize(device)
        total = profiled_seconds(profile.events(), torch.cuda.current_device())
    # Without the right to use CUPTI, the profile is empty.
    return total / repeats if total else None


def profiled_seconds(events: Iterable[FunctionEvent], index: int) -> float:
    """Adds up the time in which device `index` ran any kernel or copy. Overlaps count once."""
    intervals = sorted(
        (event.time_range.start, event.time_range.end)
        for event in events
        if event.device_type == torch.autograd.DeviceType.CUDA
        and event.device_index == index
        and not event.is_user_annotation
    )
    microseconds = 0.0
    counted_until = float("-inf")
    for start, end in intervals:
        microseconds += max(0.0, end - max(start, counted_until))
        counted_until = max(counted_until, end)
    return microseconds / 1e6
