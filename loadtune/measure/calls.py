"""Times a call alone, with no loader beside it."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from loadtune.system.accelerator import devices
from loadtune.system.clock import perf_counter, process_time

# More calls would not make the mean any more precise.
_ENOUGH_CALLS = 500
# A group of calls is at most this many times all those before it, in case they were too quick.
_MOST_GROWTH = 4


class CallTiming(NamedTuple):
    """What one call takes, in seconds."""

    seconds: float
    # The whole process's CPU time.
    cpu: float
    # Until the first call returned, which on an accelerator is before its work is done.
    launch: float


def time_calls(
    call: Callable[[Any], object], batches: Sequence[Any], device: torch.device, seconds: float
) -> CallTiming:
    """Calls `call` on the batches in turn for about `seconds`, and at least once.

    It waits for the device after each group of calls, or the host could queue a minute's work.
    """
    devices.synchronize(device)
    endless_batches = itertools.cycle(batches)
    began = perf_counter()
    cpu_before = process_time()
    calls = 0
    group_size = 1
    launch = 0.0
    while group_size > 0 and calls < _ENOUGH_CALLS:
        for batch in itertools.islice(endless_batches, group_size):
            call(batch)
        if not calls:
            launch = perf_counter() - began
        devices.synchronize(device)
        calls += group_size
        elapsed = perf_counter() - began
        calls_that_fit = round((seconds - elapsed) * calls / max(elapsed, 1e-9))
        group_size = min(_MOST_GROWTH * calls, calls_that_fit)
    return CallTiming(elapsed / calls, (process_time() - cpu_before) / calls, launch)
