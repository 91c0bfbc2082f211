"""How good `autotune`'s pick is, and how long it takes."""

import contextlib
import os
from statistics import geometric_mean, median

from lightning.fabric.utilities.data import suggested_max_num_workers

from benchmarks import timing
from benchmarks.advice import busy_process
from benchmarks.timing import Workload, print_head, print_row, shown
from loadtune import Config, Result
from loadtune.records.config import label

_REPEATS = 3


def _pick(result: Result) -> Config:
    """The pick for the stock loader, since the grid has only stock configs."""
    return Config(**result.loader_kwargs)


def run(workloads: dict[str, Workload], best: dict[str, Config]) -> None:
    print_head(
        "autotune: seconds for the whole job",
        *("Workload", "Sleep stands in for", "Defaults", "cpu_count", "Lightning"),
        *("Grid's best", "Pick", "Step alone", "Tuning"),
        *("Pick ÷ best", "Pick ÷ defaults", "Speed-up: reported, measured"),
        "budget=5: pick ÷ best, tuning",
    )
    ratios = []
    for name, work in workloads.items():
        result, tuning = timing.tune(work)
        hurried, brief = timing.tune(work, budget=5)
        rivals = [Config(num_workers=n) for n in (0, os.cpu_count(), suggested_max_num_workers(1))]
        columns = [*rivals, best[name], _pick(result)]
        loaders = {config: timing.stock(work, config) for config in (*columns, _pick(hurried))}
        runs = timing.interleaved(work, loaders, work.epochs, _REPEATS)
        floor = timing.train(work, timing.step_alone(work), work.epochs)
        defaults, *_, grid, pick = (median(runs[config]) for config in columns)
        ratios.append(pick / grid)
        print_row(
            *(name, work.stand_ins, *(shown(runs[config]) for config in rivals)),
            *(f"{shown(runs[config])} ({label(config)})" for config in columns[-2:]),
            *(f"{floor:.2f}", f"{tuning:.1f}", f"{pick / grid:.2f}", f"{pick / defaults:.2f}"),
            f"{result.to_dict()['stock']['speedup'] or float('nan'):.2f}, {defaults / pick:.2f}",
            f"{median(runs[_pick(hurried)]) / grid:.2f}, {brief:.1f}",
        )
    print(f"\nPick ÷ best: geometric mean {geometric_mean(ratios):.3f}, worst {max(ratios):.2f}.")


def run_with_noise(name: str, work: Workload, best: Config) -> None:
    """Makes ten calls, every other one beside a busy process. The picks are then timed in quiet."""
    calls = []
    for is_busy in [False, True] * 5:
        with busy_process() if is_busy else contextlib.nullcontext():
            result, _ = timing.tune(work)
        is_noisy = any(finding.code == "noisy" for finding in result.findings)
        calls.append((_pick(result), is_busy, is_noisy))
    loaders = {config: timing.stock(work, config) for config in (best, *(c[0] for c in calls))}
    runs = timing.interleaved(work, loaders, work.epochs, _REPEATS)
    print_head(
        f"Ten repeats on {name} (sleep stands in for: {work.stand_ins})",
        *("Pick", "Busy process", "Noise reported", "Calls", "Pick ÷ best"),
    )
    for call in dict.fromkeys(calls):
        config, *flags = call
        ratio = median(runs[config]) / median(runs[best])
        answers = ("yes" if flag else "no" for flag in flags)
        print_row(label(config), *answers, calls.count(call), f"{ratio:.2f}")
