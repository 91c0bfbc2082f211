"""The live loader against the best stock setting, on long jobs whose length it is not told."""

import math
from collections.abc import Callable
from statistics import geometric_mean, median

from benchmarks import timing
from benchmarks.timing import print_head, print_row, shown
from benchmarks.workloads import Workload
from loadtune import Config
from loadtune.records.config import label

JOB_SECONDS = 21
_STARTS = (0, 8)


def run(workloads: dict[str, Workload], best: Callable[[str], Config], repeats: int) -> None:
    print_head(
        "Live loader: whole job, with all exploring",
        *("Workload", "Sleep stands in for", "Epochs", "Best stock, s"),
        *(f"From {start} ÷ stock" for start in _STARTS),
    )
    # An iterable keeps its count, and 8 spawned workers would take minutes to start each epoch.
    ratios = [
        _row(name, work, best(name), repeats)
        for name, work in workloads.items()
        if work.context is None and hasattr(work.dataset, "__len__")
    ]
    means = (f"{geometric_mean(column):.2f}" for column in zip(*ratios, strict=True))
    print_row("Geometric mean", "", "", "", *means)


def _row(name: str, work: Workload, best: Config, repeats: int) -> list[float]:
    short = min(timing.train(work, timing.stock(work, best), work.epochs) for _ in range(2))
    epochs = math.ceil(JOB_SECONDS / short * work.epochs)
    loaders = {start: timing.ours(work, num_workers=start) for start in _STARTS}
    runs = timing.interleaved(work, {best: timing.stock(work, best)} | loaders, epochs, repeats)
    ratios = [median(runs[start]) / median(runs[best]) for start in _STARTS]
    stock = f"{shown(runs[best])} ({label(best)})"
    print_row(name, work.stand_ins, epochs, stock, *(f"{ratio:.2f}" for ratio in ratios))
    return ratios


def run_pinned_threads(work: Workload, best: Config) -> None:
    result, _ = timing.tune(work, allow=("threads",))
    loaders = {"stock": timing.stock(work, best), "ours": timing.ours(work, config=result)}
    runs = timing.interleaved(work, loaders, work.epochs, 3)
    print(
        f"\nwait-8ms (sleep stands in for: {work.stand_ins}), short job, config given: "
        f"{shown(runs['stock'])} s with {label(best)}, {shown(runs['ours'])} s with "
        f"{label(result.config)}; ratio {median(runs['stock']) / median(runs['ours']):.2f}."
    )
