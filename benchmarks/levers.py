"""The tuned `config` against the best stock loader, over whole jobs of many epochs."""

import copy
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean, median

import torch

from benchmarks import rivals, timing
from benchmarks.long_jobs import LONG_JOBS
from benchmarks.timing import Workload, print_head, print_row, shown
from loadtune.records.config import label

ALL_LEVERS = ("sample_cache", "threads", "channels_last", "cuda_graphs")
_HEADINGS = (
    *("Sleep stands in for", "Epochs", "Best stock, s", "torchdata.nodes, s", "Ours, s"),
    *("Step alone, s", "Tuning, s", "Best stock ÷ ours"),
)
# A job that takes longer than this is run once.
_LONG_SECONDS = 60.0
_SHORT_BUDGET = 15


def run_long_jobs(
    scratch: Path, device: torch.device, names: Sequence[str], repeats: int, is_short: bool = False
) -> None:
    """If it `is_short`, tuning has less time and `torchdata.nodes` is left out."""
    print_head("Many epochs, with the same batches", "Job", *_HEADINGS, "Target")
    for name in names:
        job = LONG_JOBS[name]
        if target := job.cpu_target if device.type == "cpu" else job.gpu_target:
            cells, _ = _compare(job.make(scratch, device), job.allow, repeats, is_short)
            print_row(name, *cells, target)


def run_workloads(workloads: Mapping[str, Workload], repeats: int) -> None:
    print_head("Every workload, with all levers allowed", "Workload", *_HEADINGS)
    gains = []
    for name, work in workloads.items():
        cells, gain = _compare(replace(work, epochs=10), ALL_LEVERS, repeats)
        print_row(name, *cells)
        gains.append(gain)
    print(
        f"\nBest stock ÷ ours: geometric mean {geometric_mean(gains):.2f}, least {min(gains):.2f}."
    )


def _compare(
    work: Workload, allow: tuple[str, ...], repeats: int, is_short: bool = False
) -> tuple[list[object], float]:
    best = rivals.best_stock(work)
    try_compile = None if "cuda_graphs" in allow else False
    budget = {"budget": _SHORT_BUDGET} if is_short else {}
    result, tuning = timing.tune(work, allow=allow, try_compile=try_compile, **budget)

    def ours() -> float:
        """On a new model and a new loader, so that compiling and a cold cache both count."""
        if result.config.compile:
            torch.compiler.reset()
        changed = replace(work, model=work.model and result.apply(copy.deepcopy(work.model)))
        device = None if work.device.type == "cpu" else work.device
        return timing.train(changed, timing.ours(work, config=result, device=device), work.epochs)

    jobs: dict[str, Callable[[], float]] = {
        "stock": lambda: timing.train(work, timing.stock(work, best), work.epochs),
        "ours": ours,
    }
    runs: dict[str, list[float]] = {name: [] for name in jobs}
    for repeat in range(repeats):
        if not repeat or runs["stock"][0] < _LONG_SECONDS:
            for name in list(jobs)[:: -1 if repeat % 2 else 1]:
                runs[name].append(jobs[name]())
    gain = median(runs["stock"]) / median(runs["ours"])
    alone = timing.train(work, timing.step_alone(work), work.epochs)
    nodes = "not run" if is_short else _nodes(work)
    cells = [
        *(work.stand_ins, work.epochs, f"{shown(runs['stock'])} ({label(best)})", nodes),
        *(f"{shown(runs['ours'])} ({label(result.config)})", f"{alone:.2f}"),
        *(f"{tuning:.1f}", f"{gain:.2f}"),
    ]
    return cells, gain


def _nodes(work: Workload) -> str:
    if importlib.util.find_spec("torchdata") is None or not hasattr(work.dataset, "__len__"):
        return "not run"
    threads, make = rivals.best_nodes(work)
    return f"{timing.train(work, make, work.epochs):.2f} (threads: {threads})"
