"""The live loader against torch's with the same arguments, in loops of every shape."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any, NamedTuple

from benchmarks import timing
from benchmarks.live import JOB_SECONDS
from benchmarks.timing import Workload, print_head, print_row, shown
from loadtune import Config
from simulation import loops

# Where tuning has the least to win: workers that already fill the cores, and a step that does.
STARTS = (("jpeg-512", 2), ("cnn-cpu", 0))
_SHORT_STEPS = 32


class _Runs(NamedTuple):
    """Seconds of each run: all of it, and the part that was not in a step."""

    whole: list[float]
    outside: list[float]


class _Job:
    """What a shape of `simulation.loops` needs."""

    def __init__(self, work: Workload, loader: Callable[[], Any]) -> None:
        self._work, self.loader = work, loader
        self.batches, self.idle = len(loader()), time.sleep
        self.stepping = 0.0

    def step(self, batch: Any) -> None:
        began = time.perf_counter()
        self._work.train_step(self._work.model, batch)
        self.stepping += time.perf_counter() - began

    def busy(self, seconds: float) -> None:
        until = time.thread_time() + seconds
        while time.thread_time() < until:
            pass


def run(workload: Callable[[str], Workload], repeats: int) -> None:
    print_head(
        "Loop shapes: the live loader against torch's with the same arguments",
        *("Loop", "Workload", "Workers", "Short: torch's, s", "Ours less torch's, s"),
        *("Long: torch's, s", "Ours ÷ torch's", "Added outside the step"),
    )
    for number, shape in enumerate(loops.SHAPES):
        # Every shape is run short on both. Long runs are dear, so they take turns.
        for place, (name, workers) in enumerate(STARTS):
            work = workload(name)
            stock = _Job(work, timing.stock(work, Config(num_workers=workers)))
            jobs = stock, _Job(work, timing.ours(work, num_workers=workers))
            theirs, ours = _side_by_side(shape, jobs, _SHORT_STEPS, repeats)
            cells = [shown(theirs.whole), f"{median(ours.whole) - median(theirs.whole):+.2f}"]
            cells += ["not run"] * 3
            if place == number % len(STARTS) and shape is not loops.one_epoch_cut_short:
                steps = 4 * _SHORT_STEPS
                steps = round(steps * JOB_SECONDS / _seconds(shape, stock, steps))
                theirs, ours = _side_by_side(shape, jobs, steps, repeats)
                ratio = median(ours.whole) / median(theirs.whole)
                added = (median(ours.outside) - median(theirs.outside)) / median(theirs.whole)
                cells[2:] = shown(theirs.whole), f"{ratio:.2f}", f"{added:+.1%}"
            print_row(shape.__name__.replace("_", " "), name, workers, *cells)


def _side_by_side(shape: Any, jobs: tuple[_Job, _Job], steps: int, repeats: int) -> list[_Runs]:
    runs = {job: _Runs([], []) for job in jobs}
    for repeat in range(repeats):
        for job in jobs[:: -1 if repeat % 2 else 1]:
            runs[job].whole.append(seconds := _seconds(shape, job, steps))
            runs[job].outside.append(seconds - job.stepping)
    return list(runs.values())


def _seconds(shape: Any, job: _Job, steps: int) -> float:
    timing.forget_earlier_jobs()
    job.stepping, began = 0.0, time.perf_counter()
    shape(job, steps)
    return time.perf_counter() - began
