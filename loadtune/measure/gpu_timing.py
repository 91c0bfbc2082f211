"""Time on a CUDA device's own clock. The host's clock sees only how long it took to queue work."""

import itertools
import statistics
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch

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
# If this much of a step was still to run when the host had finished, the device was not waiting.
BACKLOG = 0.25


def event_on(device: torch.device) -> Any:
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event


def _seconds_between(start: Any, end: Any) -> float:
    # A step may end on another stream than it began on.
    start.synchronize()
    end.synchronize()
    return max(0.0, start.elapsed_time(end) / 1000)


class StepSpans:
    """Brackets each step with two events. They are read afterwards, so the loop never waits."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._spans: list[tuple[Any, Any]] = []

    def __enter__(self) -> None:
        self._start = event_on(self._device)

    def __exit__(self, kind: Any, *_: object) -> None:
        if kind is None:
            self._spans.append((self._start, event_on(self._device)))

    def mean_seconds(self, steps: slice) -> float:
        return statistics.fmean(_seconds_between(*span) for span in self._spans[steps])


def busy_seconds(
    train: Callable[[Any], object], batches: Iterable[Any], seconds: float, device: torch.device
) -> float | None:
    """How much of a step of about `seconds` the device spends running kernels, if that can be told.

    torch's profiler is the last resort: once it has run, launches in this process can stay slower.
    """
    if not devices.has_streams(device) or torch_internals.profiler_is_running():
        return None
    each = itertools.cycle(batches)

    def step() -> None:
        train(next(each))

    repeats = max(1, min(_REPEATS, int(_ENOUGH_SECONDS / max(seconds, 1e-9))))
    with devices.selected(device):
        busy = _busy_when_held(step, seconds, device, repeats) or _profiled(step, device, repeats)
    return busy and min(busy, seconds)


def _busy_when_held(
    step: Callable[[], object], seconds: float, device: torch.device, repeats: int
) -> float | None:
    """Queued behind a hold, a step's kernels run back to back. None for a step that waits for the
    device, since what it launches after that has its gaps again."""
    cycles = min(2 * seconds + 0.002, _LONGEST_HOLD_SECONDS) * _cycles_per_second(device)
    spans = []
    for _ in range(repeats):
        torch_internals.hold_stream(int(cycles))
        start = event_on(device)
        step()
        was_held = not start.query()
        queued_at = perf_counter()
        span = _seconds_between(start, event_on(device))
        if was_held or perf_counter() - queued_at > BACKLOG * span:
            spans.append(span)
    return statistics.median(spans) if spans else None


def _cycles_per_second(device: torch.device) -> float:
    # The first hold loads its kernel, and keeps the host ahead of the second.
    torch_internals.hold_stream(_CALIBRATION_CYCLES)
    start = event_on(device)
    torch_internals.hold_stream(_CALIBRATION_CYCLES)
    return _CALIBRATION_CYCLES / max(_seconds_between(start, event_on(device)), 1e-4)


def _profiled(step: Callable[[], object], device: torch.device, repeats: int) -> float | None:
    cuda = torch.profiler.ProfilerActivity.CUDA
    if cuda not in torch.profiler.supported_activities():
        return None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="torch.(autograd.)?profiler")
        with torch.profiler.profile(activities=[cuda]) as profile:
            for _ in range(repeats):
                step()
            devices.synchronize(device)
        # Without the right to use CUPTI, the profile is empty.
        return profiled_seconds(profile.events(), torch.cuda.current_device()) / repeats or None


def profiled_seconds(events: Iterable[Any], index: int) -> float:
    """The union of a profile's kernels and copies on one device. Streams may overlap."""
    spans = sorted(
        (event.time_range.start, event.time_range.end)
        for event in events
        if event.device_type == torch.autograd.DeviceType.CUDA
        and event.device_index == index
        and not event.is_user_annotation
    )
    total = 0.0
    reached = float("-inf")
    for start, end in spans:
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total / 1e6
