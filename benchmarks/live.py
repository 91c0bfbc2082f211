"""The live loader against the best stock setting, on long jobs whose length it is not told."""

import math
from collections.abc import Callable
from statistics import geometric_mean, median

from benchmarks import timing
from benchmarks.timing import Workload, print_head, print_row, shown
from loadtune import Config
from loadtune.records.config import label

JOB_SECONDS = 21
_STARTS = (0, 8)


def run(
    workloads: dict[str, Workload],
    best: Callable[[str], Config],
    repeats: int,
    seconds: float = JOB_SECONDS,
) -> None:
    """On a GPU it also runs with `device`, without which it does not pin."""
    on_gpu = any(work.device.type == "cuda" for work in workloads.values())
    ways = {f"From {start}": {"num_workers": start} for start in _STARTS}
    if on_gpu:
        ways["From 0, with device"] = {"device": "cuda"}
    print_head(
        "Live loader: whole job, with all exploring",
        *("Workload", "Sleep stands in for", "Epochs", "Best stock, s"),
        *(f"{way} ÷ stock" for way in ways),
    )
    # An iterable keeps its count, and 8 spawned workers would take minutes to start each epoch.
    ratios = [
        _row(name, work, best(name), ways, repeats, seconds)
        for name, work in workloads.items()
        if work.context is None and hasattr(work.dataset, "__len__")
    ]
    means = (f"{geometric_mean(column):.2f}" for column in zip(*ratios, strict=True))
    print_row("Geometric mean", "", "", "", *means)


def _row(
    name: str, work: Workload, best: Config, ways: dict[str, dict], repeats: int, seconds: float
) -> list[float]:
    short = min(timing.train(work, timing.stock(work, best), work.epochs) for _ in range(2))
    epochs = math.ceil(seconds / short * work.epochs)
    loaders = {way: timing.ours(work, **arguments) for way, arguments in ways.items()}
    runs = timing.interleaved(work, {best: timing.stock(work, best)} | loaders, epochs, repeats)
    ratios = [median(runs[way]) / median(runs[best]) for way in ways]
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
