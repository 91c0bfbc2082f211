"""Times a call alone, with no loader beside it."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from loadtune.system.accelerator import devices
from loadtune.system.clock import perf_counter, process_time

# More would sharpen nothing.
_ENOUGH_CALLS = 500


class Pace(NamedTuple):
    """Seconds for one call; the process's CPU seconds; and how soon the first call returned."""

    seconds: float
    cpu: float
    launch: float


def time_calls(
    call: Callable[[Any], object], batches: Sequence[Any], device: torch.device, seconds: float
) -> Pace:
    """Calls for about `seconds`, and at least once. It waits for the device after each group of
    calls: a host could queue a minute's work in that time."""
    devices.synchronize(device)
    each = itertools.cycle(batches)
    began = perf_counter()
    cpu = process_time()
    calls = 0
    group = 1
    launch = 0.0
    while group and calls < _ENOUGH_CALLS:
        for batch in itertools.islice(each, group):
            call(batch)
        launch = launch if calls else perf_counter() - began
        devices.synchronize(device)
        calls = calls + group
        took = perf_counter() - began
        group = max(0, min(4 * calls, round((seconds - took) * calls / max(took, 1e-9))))
    return Pace(took / calls, (process_time() - cpu) / calls, launch)
