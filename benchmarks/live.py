"""The live loader against the best stock setting, on long jobs whose length it is not told."""

import math
from dataclasses import replace
from statistics import geometric_mean, median

from benchmarks import timing
from benchmarks.timing import print_head, print_row, shown
from benchmarks.workloads import Workload
from loadtune import Config
from loadtune.records.config import label

_JOB_SECONDS = 20
_ALL_LEVERS = ("persistent_workers", "threads")


def run(workloads: dict[str, Workload], best: dict[str, Config], repeats: int) -> None:
    print_head(
        "Live loader: whole job, with all exploring",
        *("Workload", "Sleep stands in for", "Epochs", "Best stock, s"),
        *("From 0 ÷ stock", "From 8 ÷ stock", "From best ÷ stock"),
        *("Best stock with persistence, s", "That ÷ ours with all levers"),
    )
    gains = []
    for name, work in workloads.items():
        config = best[name]
        short = timing.train(work, timing.stock(work, config), work.epochs)
        epochs = math.ceil(1.05 * _JOB_SECONDS / short * work.epochs)
        kept = _best_persistent(work, config, epochs)
        # An iterable keeps its count, and 8 spawned workers would take minutes to start each epoch.
        plain = work.context is None and hasattr(work.dataset, "__len__")
        starts = [Config(), Config(num_workers=8), config] if plain else [None, None, config]
        loaders = {("stock", c): timing.stock(work, c) for c in (config, kept)}
        for start in filter(None, starts):
            loaders["live", start] = timing.ours(
                work, num_workers=start.num_workers, prefetch_factor=start.prefetch_factor
            )
        if hasattr(work.dataset, "__len__"):
            loaders["levers"] = timing.ours(work, allow=_ALL_LEVERS)
        runs = timing.interleaved(work, loaders, epochs, repeats)
        stock = median(runs["stock", config])
        fastest = min((config, kept), key=lambda c: median(runs["stock", c]))
        gains.append(
            median(runs["stock", fastest]) / median(runs.get("levers") or runs["live", config])
        )
        print_row(
            *(name, work.stand_ins, epochs, f"{shown(runs['stock', config])} ({label(config)})"),
            *(f"{median(runs['live', s]) / stock:.2f}" if s else "not run" for s in starts),
            f"{shown(runs['stock', fastest])} ({label(fastest)})",
            f"{gains[-1]:.2f}",
        )
    print(f"\nBest stock ÷ ours with all levers: geometric mean {geometric_mean(gains):.2f}.")


def _best_persistent(work: Workload, best: Config, epochs: int) -> Config:
    """`best`, or the persistent setting that beats it once its workers are running."""
    if not best.num_workers and work.context is None:
        counts = {1}
    else:
        counts = {best.num_workers or 2, *([24] if work.storage_is_sleep else [])}
    paces = {best: timing.train(work, timing.stock(work, best), 1)}
    for count in counts:
        config = replace(best, num_workers=count, persistent_workers=True)
        loader = timing.stock(work, config)()
        first, later = (timing.train(work, lambda kept=loader: kept, 1) for _ in range(2))
        paces[config] = later + (first - later) / epochs
    return min(paces, key=paces.get)


def run_pinned_threads(work: Workload, best: Config) -> None:
    result, _ = timing.tune(work, allow=("threads",))
    loaders = {"stock": timing.stock(work, best), "ours": timing.ours(work, config=result)}
    runs = timing.interleaved(work, loaders, work.epochs, 3)
    print(
        f"\nwait-8ms (sleep stands in for: {work.stand_ins}), short job, config given: "
        f"{shown(runs['stock'])} s with {label(best)}, {shown(runs['ours'])} s with "
        f"{label(result.config)}; ratio {median(runs['stock']) / median(runs['ours']):.2f}."
    )
