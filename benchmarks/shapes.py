"""The live loader against torch's with the same arguments, in loops of every shape."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

from benchmarks import timing
from benchmarks.live import JOB_SECONDS
from benchmarks.timing import print_head, print_row, shown
from benchmarks.workloads import Workload
from loadtune import Config
from tests import loops

# Where tuning has the least to win: workers that already fill the cores, and a step that does.
_STARTS = (("jpeg-512", 2), ("cnn-cpu", 0))
_SHORT_STEPS = 32


class _Job:
    """What a shape of `tests.loops` needs."""

    def __init__(self, work: Workload, loader: Callable[[], Any]) -> None:
        self._work, self.loader = work, loader
        self.batches, self.idle = len(loader()), time.sleep

    def step(self, batch: Any) -> None:
        self._work.train_step(self._work.model, batch)

    def busy(self, seconds: float) -> None:
        until = time.thread_time() + seconds
        while time.thread_time() < until:
            pass


def run(workload: Callable[[str], Workload], repeats: int) -> None:
    print_head(
        "Loop shapes: the live loader against torch's with the same arguments",
        *("Loop", "Workload", "Workers", "Short: torch's, s", "Ours less torch's, s"),
        *("Long: torch's, s", "Ours ÷ torch's"),
    )
    for number, shape in enumerate(loops.SHAPES):
        # Every shape is run short on both. Long runs are dear, so they take turns.
        for place, (name, workers) in enumerate(_STARTS):
            work = workload(name)
            stock = _Job(work, timing.stock(work, Config(num_workers=workers)))
            jobs = stock, _Job(work, timing.ours(work, num_workers=workers))
            theirs, ours = _side_by_side(shape, jobs, _SHORT_STEPS, repeats)
            cells = [shown(theirs), f"{median(ours) - median(theirs):+.2f}", "not run", "not run"]
            if place == number % len(_STARTS) and shape is not loops.one_epoch_cut_short:
                steps = 4 * _SHORT_STEPS
                steps = round(steps * JOB_SECONDS / _seconds(shape, stock, steps))
                theirs, ours = _side_by_side(shape, jobs, steps, repeats)
                cells[2:] = shown(theirs), f"{median(ours) / median(theirs):.2f}"
            print_row(shape.__name__.replace("_", " "), name, workers, *cells)


def _side_by_side(shape: Any, jobs: tuple[_Job, _Job], steps: int, repeats: int) -> list[list]:
    runs: dict[_Job, list[float]] = {job: [] for job in jobs}
    for repeat in range(repeats):
        for job in jobs[:: -1 if repeat % 2 else 1]:
            runs[job].append(_seconds(shape, job, steps))
    return list(runs.values())


def _seconds(shape: Any, job: _Job, steps: int) -> float:
    timing.forget_earlier_jobs()
    began = time.perf_counter()
    shape(job, steps)
    return time.perf_counter() - began
