"""The two ends of a job, each timed alone: making a batch, and the step."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from loadtune.probe.training import Training
from loadtune.records.errors import LoadtuneError, describe_error
from loadtune.records.record import Costs
from loadtune.screen.summary import bytes_of
from loadtune.system import devices, gpu_timing, torch_internals
from loadtune.system.parcel import Parcel
from loadtune.system.workers import OutOfTime

MOST_READY_BATCHES = 6
_MOST_READY_BYTES = 256 * 2**20
_READING_SECONDS = 0.1
_STEPPING_SECONDS = 0.15
_WARM_UP_SECONDS = 0.05
_COPYING_SECONDS = 0.02
_ENOUGH_CALLS = 500


@dataclass(frozen=True)
class Pace:
    """Seconds for one call; the process's CPU seconds; and how soon the first call returned."""

    seconds: float
    cpu: float
    launch: float


def ready_batches(parcels: Any, *, first_is_warm: bool) -> list[Parcel]:
    """A few batches. A cold first one paid for imports and set-up, so it gets the second's cost."""
    ready: list[Parcel] = []
    with closing(parcels):
        for parcel in itertools.islice(parcels, MOST_READY_BATCHES):
            ready.append(parcel)
            too_large = len(ready) * bytes_of(parcel.batch) > _MOST_READY_BYTES
            enough = too_large or sum(p.cost.seconds for p in ready) > _READING_SECONDS
            if enough and (first_is_warm or len(ready) > 1):
                break
    if len(ready) > 1 and not first_is_warm:
        ready[0].cost = ready[1].cost
    return ready


def time_calls(
    call: Callable[[Any], object], batches: Sequence[Any], training: Training, seconds: float
) -> Pace:
    """Calls for about `seconds`, and at least once. It waits for the device after each group of
    calls: a host could queue a minute's work in that time."""
    devices.synchronize(training.device)
    each: Iterator[Any] = itertools.cycle(batches)
    began, cpu, calls, group, launch = time.perf_counter(), time.process_time(), 0, 1, 0.0
    while group and calls < _ENOUGH_CALLS:
        for batch in itertools.islice(each, group):
            call(batch)
        launch = launch if calls else time.perf_counter() - began
        devices.synchronize(training.device)
        calls, took = calls + group, time.perf_counter() - began
        group = max(0, min(4 * calls, round((seconds - took) * calls / max(took, 1e-9))))
    return Pace(took / calls, (time.process_time() - cpu) / calls, launch)


def busy_seconds(training: Training, batches: Sequence[Any], step: float) -> float | None:
    each = itertools.cycle(batches)
    return gpu_timing.busy_seconds(lambda: training.train(next(each)), step, training.device)


def measure_ends(
    ready: list[Parcel], training: Training, startup: float | None, deadline: float, *, pins: bool
) -> Costs:
    batches = [parcel.batch for parcel in ready]
    # Training holds one batch on the device, so several may be what does not fit.
    for held in (batches, batches[:1]):
        try:
            figures = _time_step(held, training, deadline) | _time_copies(held, training, pins)
        except RuntimeError as error:
            if not devices.is_out_of_memory(error):
                raise
            if held is not batches:
                raise LoadtuneError(
                    f"One step does not fit in the device's memory ({describe_error(error)}). "
                    "Lower the batch size, or free the memory that other work holds."
                ) from error
        else:
            break
        training.free_memory()
    # The first batch also warms the caches and the allocator.
    costs = [parcel.cost for parcel in (ready[1:] or ready)]
    return Costs(
        batch_cpu=fmean(cost.cpu for cost in costs),
        batch_wait=fmean(cost.waiting for cost in costs),
        startup=startup,
        **figures,
    )


def _time_step(batches: list[Any], training: Training, deadline: float) -> dict[str, Any]:
    if not training.has_step:
        return {}
    moved = [devices.to_device(batch, training.device) for batch in batches]
    with training.keeping_other_modules():
        first = time_calls(training.train, moved, training, 0.0)
    if time.perf_counter() > deadline:
        raise OutOfTime
    step = time_calls(training.train, moved, training, _WARM_UP_SECONDS)
    # A long step that took as long as the first needs no third timing.
    settled = step.seconds > _STEPPING_SECONDS and first.seconds < 1.1 * step.seconds
    if not settled and time.perf_counter() + step.seconds < deadline:
        step = time_calls(training.train, moved, training, _STEPPING_SECONDS)
    has_time = time.perf_counter() + 2 * step.seconds < deadline
    busy = busy_seconds(training, moved, step.seconds) if has_time else None
    launch = None if training.device.type == "cpu" else step.launch
    return {"step": step.seconds, "step_cpu": step.cpu, "step_busy": busy, "step_launch": launch}


def _time_copies(batches: list[Any], training: Training, pins: bool) -> dict[str, Any]:
    device = training.device

    def seconds_to_copy(batch: Any) -> float:
        def move(batch: Any) -> Any:
            return devices.to_device(batch, device)

        move(batch)
        return time_calls(move, [batch], training, _COPYING_SECONDS).seconds

    figures = {} if device.type == "cpu" else {"copy": seconds_to_copy(batches[0])}
    if pins:
        with devices.selected(device):
            figures["copy_pinned"] = seconds_to_copy(torch_internals.pin_batch(batches[0]))
    return figures
