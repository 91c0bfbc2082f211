"""The live loader's steady cost. It takes turns with torch's, epoch by epoch, so that a machine
whose speed drifts slows both alike."""

import math
import time
from collections.abc import Callable
from itertools import islice
from statistics import fmean, stdev
from typing import Any

from benchmarks import timing
from benchmarks.shapes import STARTS
from benchmarks.timing import Workload, print_head, print_row
from loadtune import Config

# The screen runs during the first of these, and would slow both loaders.
_UNTIMED_SECONDS, _SECONDS = 4, 40


def run(workload: Callable[[str], Workload]) -> None:
    print_head(
        "Epochs in turn, after the screen",
        *("Workload", "Workers", "Batches an epoch", "Epochs", "torch's, ms", "Ours ÷ torch's"),
    )
    for name, workers in STARTS:
        work = workload(name)
        for batches in (1, 8):
            timing.forget_earlier_jobs()
            stock = timing.stock(work, Config(num_workers=workers))
            loaders = stock(), timing.ours(work, num_workers=workers)()
            _in_turn(work, loaders, batches, _UNTIMED_SECONDS)
            theirs, ours = _in_turn(work, loaders, batches, _SECONDS)
            gaps = [our - their for our, their in zip(ours, theirs, strict=True)]
            error = 2 * stdev(gaps) / math.sqrt(len(gaps)) / fmean(theirs)
            ratio = f"{fmean(ours) / fmean(theirs):.3f} ±{error:.3f}"
            print_row(name, workers, batches, len(gaps), f"{1000 * fmean(theirs):.0f}", ratio)


def _in_turn(work: Workload, loaders: tuple[Any, Any], batches: int, seconds: float) -> list[list]:
    runs: list[list[float]] = [[], []]
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        for place in (1, 0) if len(runs[0]) % 2 else (0, 1):
            began = time.perf_counter()
            for batch in islice(loaders[place], batches):
                work.train_step(work.model, batch)
            runs[place].append(time.perf_counter() - began)
    return runs
