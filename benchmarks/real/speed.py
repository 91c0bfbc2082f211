"""The tables of speed: jobs of ten epochs, and of one."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from statistics import geometric_mean, median

from benchmarks.real.catalog import KINDS
from benchmarks.real.job import EPOCHS, Job, Outcome, run
from benchmarks.real.plan import Plan
from benchmarks.timing import print_head, print_row, shown

_ONE_EPOCH_DATASETS = ("image-folder", "timm", "hf-images", "albumentations", "inline-pairs")
# Threads have next to no start-up, so a few epochs predict the rest.
_NODES_EPOCHS = 2
# Reading in the loop's own process can win only where a sample takes about a millisecond or less.
_CHEAP_FROM_COUNT = 4000
_CLOSE = 0.15
# Each heading, with the two columns whose times it divides.
_RATIOS = {
    "Stock ÷ same": ("stock", "same"),
    "Stock ÷ default": ("stock", "default"),
    "Stock ÷ allowed": ("stock", "allowed"),
    "Stock ÷ autotune": ("stock", "autotune"),
    "Stock ÷ nodes (projected)": ("stock", "nodes"),
    "Stock ÷ ours": ("stock", "one-epoch"),
    "Default ÷ same": ("default", "same"),
}
_SETTINGS = {
    "default": "Default ends on",
    "allowed": "Allowed ends on",
    "one-epoch": "Ours ends on",
}

Runs = Mapping[str, Sequence[Outcome]]


class Table:
    """Prints a row of times and ratios for each dataset, and then their summary."""

    def __init__(self, title: str, columns: Sequence[str]) -> None:
        self.ratios: dict[str, list[float]] = {
            heading: [] for heading, pair in _RATIOS.items() if set(pair) <= set(columns)
        }
        # With no stock time to divide, each column shows its own.
        self.timed = ["stock"] if "stock" in columns else list(columns)
        self.tuned = [column for column in columns if column in _SETTINGS]
        times = [f"{column.capitalize()}, s (workers)" for column in self.timed]
        settings = [_SETTINGS[column] for column in self.tuned]
        print_head(title, "Dataset", "Samples", *times, *self.ratios, *settings)

    def print_dataset(self, name: str, samples: int, runs: Runs) -> None:
        seconds = {column: [each.seconds for each in runs[column]] for column in runs}
        cells = []
        for column in self.timed:
            has_run = column in runs
            cells.append(f"{shown(seconds[column])} ({runs[column][0].workers})" if has_run else "")
        for heading, ratios in self.ratios.items():
            over, under = _RATIOS[heading]
            if under not in runs:
                cells.append("")
            elif math.isnan(sum(seconds[over] + seconds[under])):
                cells.append("failed")
            else:
                ratios.append(median(seconds[over]) / median(seconds[under]))
                cells.append(f"{ratios[-1]:.2f}")
        settings = [runs[column][-1].settings for column in self.tuned]
        print_row(name, f"{samples:,}", *cells, *settings)

    def print_summary(self) -> None:
        for name, summarise in (("Geometric mean", geometric_mean), ("Least", min), ("Most", max)):
            cells = [f"{summarise(each):.2f}" if each else "" for each in self.ratios.values()]
            print_row(f"**{name}**", "", *[""] * len(self.timed), *cells, *[""] * len(self.tuned))


def run_ten_epochs(plan: Plan, usual_datasets: Sequence[str] = tuple(KINDS)) -> None:
    columns = list(plan.columns)
    if "nodes" in columns and find_spec("torchdata") is None:
        print("\nThe column of nodes is skipped: torchdata is not installed.")
        columns.remove("nodes")
    table = Table(f"Real datasets, {EPOCHS} epochs", columns)
    runs: dict[str, Runs] = {}
    for job in plan.jobs(usual_datasets):
        jobs = {
            column: with_best_workers(plan, replace(job, loader=column))
            for column in columns
            if column != "nodes" or not KINDS[job.dataset].is_stream
        }
        if {"stock", "autotune"} <= jobs.keys():
            # It reports its speed-up over the loader that it is given.
            jobs["autotune"] = replace(jobs["stock"], loader="autotune")
        runs[job.dataset] = _interleaved(jobs, plan.repeats)
        table.print_dataset(job.dataset, job.count, runs[job.dataset])
    table.print_summary()
    if {"stock", "autotune"} <= set(columns):
        print_reported(runs)


def print_reported(runs: Mapping[str, Runs]) -> None:
    """Sets the speed-up that `autotune` reported beside the one that training then showed."""
    print_head(
        "What autotune reported",
        "Dataset",
        "Reported",
        "Measured",
        "Reported ÷ measured",
        "Tuning, s",
    )
    close = 0
    for name, each in runs.items():
        tuned = each["autotune"]
        reported = median(outcome.reported for outcome in tuned)
        stock = median(outcome.seconds for outcome in each["stock"])
        measured = stock / median(outcome.seconds for outcome in tuned)
        tuning = median(outcome.tuning_seconds for outcome in tuned)
        if abs(reported / measured - 1) <= _CLOSE:
            close += 1
        ratios = (reported, measured, reported / measured)
        cells = ("none" if math.isnan(ratio) else f"{ratio:.2f}" for ratio in ratios)
        print_row(name, *cells, f"{tuning:.0f}")
    print(f"\nWithin {_CLOSE:.0%}: {close} of {len(runs)}.")


def run_one_epoch(plan: Plan) -> None:
    """The epoch goes over the files ten times, so a row counts only if ours ends with no cache."""
    table = Table("Real datasets, one epoch", ("stock", "one-epoch"))
    for job in plan.jobs(_ONE_EPOCH_DATASETS):
        if KINDS[job.dataset].is_stream:
            print_row(job.dataset, "skipped: a stream has no list of indices to lengthen")
            continue
        rows = {"stock": with_best_workers(plan, job), "one-epoch": job}
        jobs = {
            column: replace(each, loader=column, epochs=1, passes=EPOCHS)
            for column, each in rows.items()
        }
        table.print_dataset(job.dataset, job.count * EPOCHS, _interleaved(jobs, plan.repeats))
    table.print_summary()


def with_best_workers(plan: Plan, job: Job) -> Job:
    """The job with its fastest count of workers, if its loader is a rival that may choose."""
    if not plan.searches or job.loader not in ("stock", "nodes"):
        return job
    candidates = [plan.cores, plan.cores + 1]
    is_cheap = KINDS[job.dataset].count >= _CHEAP_FROM_COUNT
    if is_cheap or plan.cores == 1:
        candidates.append(0 if job.loader == "stock" else 1)
    return replace(job, workers=run(replace(job, candidates=tuple(candidates))).workers)


def _interleaved(jobs: Mapping[str, Job], repeats: int) -> Runs:
    """Every other round runs backwards, so that a drift in the machine's speed favours none."""
    runs: dict[str, list[Outcome]] = {column: [] for column in jobs}
    for repeat in range(repeats):
        for column in reversed(list(jobs)) if repeat % 2 else jobs:
            runs[column].append(_timed(jobs[column]))
    return runs


def _timed(job: Job) -> Outcome:
    if job.loader != "nodes":
        return run(job)
    outcome = run(replace(job, epochs=_NODES_EPOCHS))
    return outcome._replace(seconds=outcome.seconds * job.epochs / _NODES_EPOCHS)
