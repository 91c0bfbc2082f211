"""The two ends of a job, each timed alone: making a batch, and the step."""

import itertools
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from loadtune.probe.training import Training
from loadtune.records.record import Costs
from loadtune.screen.summary import bytes_of
from loadtune.system import devices, torch_internals
from loadtune.system.parcel import Parcel
from loadtune.system.workers import OutOfTime

MOST_READY_BATCHES = 6
_MOST_READY_BYTES = 256 * 2**20
_READING_SECONDS = 0.1
_STEPPING_SECONDS = 0.15
_WARM_UP_SECONDS = 0.05


@dataclass(frozen=True)
class Pace:
    seconds: float
    cpu: float


def ready_batches(parcels: Any) -> list[Parcel]:
    ready: list[Parcel] = []
    with closing(parcels):
        for parcel in itertools.islice(parcels, MOST_READY_BATCHES):
            ready.append(parcel)
            too_large = len(ready) * bytes_of(parcel.batch) > _MOST_READY_BYTES
            if too_large or sum(p.cost.seconds for p in ready) > _READING_SECONDS:
                break
    return ready


def time_calls(
    call: Callable[[Any], object], batches: Sequence[Any], training: Training, seconds: float
) -> Pace:
    """Calls for about `seconds`, and at least once."""
    devices.synchronize(training.device)
    began, cpu, calls = time.perf_counter(), time.process_time(), 0
    while not calls or time.perf_counter() - began < seconds:
        call(batches[calls % len(batches)])
        calls += 1
    devices.synchronize(training.device)
    return Pace((time.perf_counter() - began) / calls, (time.process_time() - cpu) / calls)


def measure_ends(
    ready: list[Parcel], training: Training, startup: float | None, deadline: float, *, pins: bool
) -> Costs:
    # The first batch pays for imports and cold caches.
    costs = [parcel.cost for parcel in (ready[1:] or ready)]
    batches, device = [parcel.batch for parcel in ready], training.device
    step = copy = pinned = None

    def move(batch: Any) -> Any:
        return devices.to_device(batch, device)

    if training.has_step:
        moved = list(map(move, batches))
        with training.keeping_other_modules():
            training.train(moved[0])
        for seconds in (_WARM_UP_SECONDS, _STEPPING_SECONDS):
            if time.perf_counter() > deadline:
                raise OutOfTime
            step = time_calls(training.train, moved, training, seconds)
    if device.type != "cpu":
        move(batches[0])
        copy = time_calls(move, batches, training, _WARM_UP_SECONDS).seconds
    if pins:
        with devices.selected(device):
            batches = list(map(torch_internals.pin_batch, batches))
        pinned = time_calls(move, batches, training, _WARM_UP_SECONDS).seconds
    return Costs(
        batch_cpu=fmean(cost.cpu for cost in costs),
        batch_wait=fmean(cost.waiting for cost in costs),
        step=step.seconds if step else None,
        step_cpu=step.cpu if step else None,
        startup=startup,
        copy=copy,
        copy_pinned=pinned,
    )
