"""`autotune` on real models, side by side with a grid of stock settings. Nothing is downloaded."""

import argparse
import itertools
import math
import tempfile
import time
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import torch

import loadtune
from benchmarks import levers, live, timing
from benchmarks.long_jobs import LONG_JOBS
from benchmarks.real import plan, speed
from benchmarks.real_jobs import JOBS, Job
from benchmarks.timing import Workload, print_head, print_row
from loadtune import Config
from loadtune.measure.gpu_timing import profiled_seconds
from loadtune.pipeline.device import to_device
from loadtune.records.config import label
from loadtune.records.units import percent
from loadtune.report.trial_table import rows
from loadtune.result import record_of
from loadtune.system.accelerator import devices
from loadtune.system.machine import look_at_machine

_HOPELESS = 1.15
# A bad pick would take minutes. It is stopped, and shown as inf.
_LONGEST_RUN_SECONDS = 40
_PROFILED_STEPS = 10
_PARTS = ("real", "epochs", "live", "picks")
_REAL_DATASETS = ("image-folder", "albumentations", "npz")
# The defaults. `picks` shares its seconds between its jobs, and has the rest of 8 minutes for the
# runs that no job can leave out. A live job takes over a minute, so there is one of each kind.
_WHOLE = {
    "parts": _PARTS,
    "jobs": list(JOBS),
    "long_jobs": list(LONG_JOBS),
    "live_jobs": ["small", "tiles", "remote"],
    "picks_seconds": 380,
    "live_seconds": live.JOB_SECONDS,
    "live_grid_seconds": 45,
}
_SHORT = {
    "parts": ["epochs", "live", "picks"],
    "jobs": ["small", "table"],
    "long_jobs": ["small", "photos"],
    "live_jobs": ["tiles"],
    "picks_seconds": 50,
    "live_seconds": 8,
    "live_grid_seconds": 0,
}


@dataclass
class Outcome:
    work: Workload
    result: loadtune.Result
    job_seconds: float


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS)
    parser.add_argument("--long-jobs", nargs="+", choices=LONG_JOBS)
    parser.add_argument("--live-jobs", nargs="+", choices=JOBS)
    parser.add_argument("--live-repeats", type=int, default=1, help="runs of each live job")
    parser.add_argument("--parts", nargs="+", choices=_PARTS)
    parser.add_argument("--reports", action="store_true", help="print each job's report too")
    parser.add_argument("--short", action="store_true", help="fewer jobs, about 2 minutes a part")
    parser.add_argument("--repeats", type=int, default=1, help="runs of each job on real datasets")
    plan.add_options(parser)
    parser.set_defaults(**_SHORT if parser.parse_args().short else _WHOLE)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "This DataLoader will create")
    began, device = time.perf_counter(), devices.usable_device()
    torch.backends.cudnn.benchmark = True
    machine = look_at_machine("fork")
    where = torch.cuda.get_device_name() if device.type == "cuda" else device.type
    print(f"{where}, {machine.cpu}, {machine.cores:g} cores, torch {torch.__version__}")
    if device.type == "cpu":
        print("No GPU: these are small versions of the jobs, on the CPU. GPU idle is not measured.")
    with tempfile.TemporaryDirectory() as scratch:
        if "real" in options.parts:
            real = plan.Plan.of(options, Path(scratch), str(device), machine.cores, options.repeats)
            speed.run_ten_epochs(real, _REAL_DATASETS)
        if "epochs" in options.parts:
            levers.run_long_jobs(Path(scratch), device, options.long_jobs, 1, options.short)
        if "live" in options.parts:
            _run_live(options, Path(scratch), device, machine.cores)
        if "picks" in options.parts:
            _run_picks(options, Path(scratch), device, machine.cores)
    print(f"\nThis took {time.perf_counter() - began:.0f} s.")


def _run_live(
    options: argparse.Namespace, scratch: Path, device: torch.device, cores: float
) -> None:
    works = {name: JOBS[name].make(scratch, device) for name in options.live_jobs}
    if options.short:
        # This shortens only the search for the best stock setting.
        works = {name: replace(work, epochs=1) for name, work in works.items()}

    def best(name: str) -> Config:
        _warm_up(works[name])
        until = time.perf_counter() + options.live_grid_seconds
        grid = _grid(JOBS[name], works[name], cores, until, {})
        return min(grid, key=grid.get)

    live.run(works, best, options.live_repeats, options.live_seconds)


def _warm_up(work: Workload) -> None:
    """cuDNN chooses its kernels once for each shape, which would be charged to the first run."""
    for batch in _batch_of_each_size(work):
        work.train_step(work.model, to_device(batch, work.device))


def _run_picks(
    options: argparse.Namespace, scratch: Path, device: torch.device, cores: float
) -> None:
    print_head(
        "Whole jobs, in seconds",
        *("Job", "Grid's best", "Pick", "loader_kwargs", "Pick ÷ best", "loader_kwargs ÷ best"),
        *("Tuning", "budget=5: loader_kwargs ÷ best", "Its tuning", "Grid points", "Diagnosis"),
    )
    outcomes, began = {}, time.perf_counter()
    for done, name in enumerate(options.jobs):
        now = time.perf_counter()
        until = now + (began + options.picks_seconds - now) / (len(options.jobs) - done)
        outcomes[name] = _run(name, JOBS[name], JOBS[name].make(scratch, device), cores, until)
    # Last, since launches can stay slower once the profiler has run.
    _compare_idle_time(outcomes)
    for name, outcome in outcomes.items() if options.reports else ():
        print(f"\n## {name}\n\n{outcome.result}")


def _run(name: str, job: Job, work: Workload, cores: float, until: float) -> Outcome:
    _warm_up(work)
    (result, tuning), (hurried, brief) = timing.tune(work), timing.tune(work, budget=5)
    stock, quick = (Config(**r.loader_kwargs) for r in (result, hurried))
    loaders = {config: timing.stock(work, config) for config in (stock, quick)}
    if result.config != stock:
        loaders[result.config] = timing.ours(work, config=result, device=work.device)
    runs = timing.interleaved(work, loaders, work.epochs, 1, _LONGEST_RUN_SECONDS)
    grid = _grid(job, work, cores, until, runs)
    best = min(grid, key=grid.get)
    runs.setdefault(best, [grid[best]])
    loaders[best] = timing.stock(work, best)
    for _ in range(2):
        if time.perf_counter() + sum(map(median, runs.values())) < until:
            for config, more in timing.interleaved(work, loaders, work.epochs, 1).items():
                runs[config] += more

    def ratio(config: Config) -> str:
        return f"{median(runs[config]) / median(runs[best]):.2f}"

    print_row(
        name,
        *(f"{timing.shown(runs[c])} ({label(c)})" for c in (best, result.config, stock)),
        *(ratio(result.config), ratio(stock), f"{tuning:.1f}", ratio(quick), f"{brief:.1f}"),
        len(grid),
        next((f.code for f in result.findings if f.code.startswith("limit-")), "none"),
    )
    return Outcome(work, result, median(runs[result.config]))


def _batch_of_each_size(work: Workload) -> list:
    size = work.arguments["batch_size"]
    sizes = filter(None, (size, len(work.dataset) % size))
    return [torch.utils.data.default_collate([work.dataset[0]] * count) for count in sizes]


def _grid(
    job: Job, work: Workload, cores: float, until: float, known: dict[Config, list[float]]
) -> dict[Config, float]:
    """One run of each point, the middle first. Past three, only while the job has time left."""
    pins = work.device.type == "cuda"
    counts = {math.ceil(count * cores / 16) for count in job.counts} | (
        set() if pins else {0, 2, 3}
    )
    counts = sorted(counts, key=lambda count: abs(count - median(counts)))
    seconds: dict[Config, float] = {}

    def run(config: Config) -> None:
        fastest = min(seconds.values(), default=math.inf)
        if math.isfinite(known.get(config, [math.inf])[0]):
            seconds[config] = known[config][0]
        elif len(seconds) < 3 or time.perf_counter() + fastest < until:
            limit = _HOPELESS * fastest
            seconds[config] = timing.train(work, timing.stock(work, config), work.epochs, limit)

    for pinned, count in itertools.product({pins, pins and job.heavy}, counts):
        run(Config(num_workers=count, pin_memory=pinned))
    if pins and job.heavy:
        run(replace(min(seconds, key=seconds.get), pin_memory=False))
    return seconds


def _compare_idle_time(outcomes: dict[str, Outcome]) -> None:
    print_head(
        "GPU idle time with the pick, as a share of the whole job",
        *("Job", "loadtune", "For data", "For launches", "torch's profiler", "Points apart"),
    )
    for name, outcome in outcomes.items():
        record = record_of(outcome.result)
        row = next((row for row in rows(record) if row.config == record.best.config), None)
        ours = [row and row.median(n) for n in ("gpu_idle", "gpu_data_wait", "gpu_launch_wait")]
        true = None
        if outcome.work.device.type == "cuda":
            true = 1 - _busy_seconds(outcome) * record.work.total_batches / outcome.job_seconds
        apart = "not measured" if None in (true, ours[0]) else f"{100 * abs(ours[0] - true):.1f}"
        print_row(name, *map(percent, (*ours, true)), apart)


def _busy_seconds(outcome: Outcome) -> float:
    """For each batch, its copy included. The job was timed unprofiled: profiling slows the host."""
    work = outcome.work
    batch = _batch_of_each_size(work)[0]
    batch = [part.pin_memory() if outcome.result.config.pin_memory else part for part in batch]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(_PROFILED_STEPS):
            work.train_step(work.model, to_device(batch, work.device))
        devices.synchronize(work.device)
    return profiled_seconds(profile.events(), torch.cuda.current_device()) / _PROFILED_STEPS


if __name__ == "__main__":
    main()
