"""Prints the tables that docs/contributing.md lists. Run it on an otherwise idle machine."""

import argparse
import platform
import tempfile
import warnings
from functools import cache
from pathlib import Path

import torch

from benchmarks import (
    advice,
    cache_index,
    cache_memory,
    levers,
    live,
    picks,
    resources,
    resume,
    shapes,
    simulation,
    timing,
    turns,
    watching,
)
from benchmarks.long_jobs import LONG_JOBS
from benchmarks.real import disk, memory, plan, speed
from benchmarks.workloads import WORKLOADS
from loadtune.system.machine import look_at_machine

PARTS = ("real", "real-one-epoch", "real-memory", "second-job", "disk-limits", "disk-index")
PARTS += ("epochs", "levers", "memory", "picks", "noise", "live", "shapes", "resume")
PARTS += ("turns", "watching", "advice", "resources", "simulation")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--jobs", nargs="+", choices=LONG_JOBS, default=list(LONG_JOBS))
    parser.add_argument(
        "--repeats", "--live-repeats", type=int, help="runs of a job: 3, or 1 on real datasets"
    )
    parser.add_argument("--starts", nargs="+", type=int, default=advice.STARTS, help="for advice")
    plan.add_options(parser)
    options = parser.parse_args()
    real_repeats = options.repeats or 1
    options.repeats = options.repeats or 3
    warnings.filterwarnings("ignore", "This DataLoader will create")
    machine = look_at_machine("fork")
    print(f"{machine.cpu}, {machine.cores:g} cores, {machine.system}", end=", ")
    print(f"Python {platform.python_version()}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as scratch:
        workload = cache(lambda name: WORKLOADS[name](Path(scratch)))
        best = cache(lambda name: timing.best_of_grid(workload(name)))

        def each(function):
            return {name: function(name) for name in options.workloads}

        device = "cuda" if torch.cuda.device_count() else "cpu"
        real = plan.Plan.of(options, Path(scratch), device, machine.cores, real_repeats)
        if "real" in options.parts:
            speed.run_ten_epochs(real)
        if "real-one-epoch" in options.parts:
            speed.run_one_epoch(real)
        if "real-memory" in options.parts:
            memory.run_memory(real)
        if "second-job" in options.parts:
            disk.run_second_job(real)
        if "disk-limits" in options.parts:
            disk.run_limits(real)
        if "disk-index" in options.parts:
            cache_index.run(Path(scratch))
        if "epochs" in options.parts:
            levers.run_long_jobs(Path(scratch), torch.device("cpu"), options.jobs, options.repeats)
        if "levers" in options.parts:
            levers.run_workloads(each(workload), options.repeats)
        if "memory" in options.parts:
            cache_memory.run()
        if "picks" in options.parts:
            picks.run(each(workload), each(best))
        if "live" in options.parts:
            live.run(each(workload), best, options.repeats)
            if "wait-8ms" in options.workloads:
                live.run_pinned_threads(workload("wait-8ms"), best("wait-8ms"))
        if "shapes" in options.parts:
            shapes.run(workload, options.repeats)
        if "turns" in options.parts:
            turns.run(workload)
        if "watching" in options.parts:
            watching.run(Path(scratch))
        if "advice" in options.parts:
            advice.run(each(workload), Path(scratch), options.repeats, options.starts)
            advice.simulated()
        if "resume" in options.parts:
            resume.run()
        if "noise" in options.parts:
            picks.run_with_noise("text", workload("text"), best("text"))
        if "resources" in options.parts:
            resources.run(workload("jpeg-225").dataset)
        if "simulation" in options.parts:
            simulation.run()


if __name__ == "__main__":
    main()
