"""Runs one job in a fresh process, so that no cache, kernel or import passes to the next."""

import json
import math
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

import loadtune
from benchmarks import rivals, timing
from benchmarks.real import catalog
from benchmarks.timing import Workload
from loadtune.records.config import label

EPOCHS = 10
_STEP_SECONDS = 0.002
_WATCH_SECONDS = 0.1
_ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Job:
    """A dataset and the loader to time on it, as plain data for another process."""

    dataset: str
    folder: str
    count: int
    device: str
    workers: int
    # "stock", "same", "nodes", "default", "allowed", "autotune" or "one-epoch".
    loader: str = "stock"
    epochs: int = EPOCHS
    # How many times an epoch goes over the files.
    passes: int = 1
    max_cache: int | None = None
    cache_dir: str | None = None
    # If there are any, short runs choose among these counts of workers, and no whole job is run.
    candidates: tuple[int, ...] = ()


class Outcome(NamedTuple):
    """What a job reports. A job that failed took `nan` seconds."""

    seconds: float
    workers: int
    settings: str = ""
    # The first epoch, from the making of the loader, over the mean of the later ones.
    first_over_later: float = math.nan
    # The speed-up over the stock loader that `autotune` reported, and the seconds that it took.
    reported: float = math.nan
    tuning_seconds: float = math.nan


def run(job: Job, watch: Callable[[int], None] | None = None) -> Outcome:
    """Runs the job in a new process. `watch` is called with its id, ten times a second."""
    catalog.write_data(job.dataset, Path(job.folder), job.count)
    with tempfile.TemporaryDirectory() as scratch:
        answer = Path(scratch, "outcome.json")
        command = [sys.executable, "-m", __name__, json.dumps(asdict(job)), str(answer)]
        with subprocess.Popen(command, cwd=_ROOT) as process:
            while watch is not None and process.poll() is None:
                watch(process.pid)
                time.sleep(_WATCH_SECONDS)
        if process.returncode:
            print(f"{job.loader} failed on {job.dataset}.", file=sys.stderr)
            return Outcome(math.nan, job.workers, "failed")
        return Outcome(*json.loads(answer.read_text("utf-8")))


def _workload(job: Job) -> Workload:
    dataset, arguments = catalog.build(job.dataset, Path(job.folder), job.count)
    if job.passes > 1:
        dataset = torch.utils.data.Subset(dataset, list(range(job.count)) * job.passes)
    work = Workload(dataset, job.epochs, sleep=_STEP_SECONDS, arguments=arguments)
    work.device = torch.device(job.device)
    # Starting a GPU takes seconds, which no loader is to be charged.
    torch.empty(1, device=work.device)
    return work


def _rival(work: Workload, loader: str, workers: int) -> Callable[[], Any]:
    if loader == "nodes":
        return rivals.threaded_nodes(work, workers)
    if loader == "same":
        return timing.stock(work, loadtune.Config(num_workers=workers))
    return timing.stock(work, rivals.well_set(work, workers))


def _time_ours(job: Job, work: Workload) -> Outcome:
    options = {
        "default": {},
        "allowed": {"allow": "sample_cache", "device": job.device, "epochs": job.epochs},
        "one-epoch": {"epochs": 1},
    }[job.loader]
    # A script imports the class at its top, as it does torch's, so that is not timed.
    from loadtune import DataLoader

    options |= {"num_workers": job.workers, "max_cache": job.max_cache, "cache_dir": job.cache_dir}
    make = partial(DataLoader, work.dataset, **work.arguments, **options)
    closed = []

    def close(loader: Any) -> None:
        loader.close()
        closed.append(loader)

    ends: list[float] = []
    seconds = timing.train(work, make, job.epochs, close=close, epoch_ends=ends)
    later = (ends[-1] - ends[0]) / (job.epochs - 1) if job.epochs > 1 else math.nan
    return Outcome(seconds, job.workers, label(closed[0].result.config), ends[0] / later)


def _time_autotuned(job: Job, work: Workload) -> Outcome:
    """Tunes the stock loader, and times the job with the result. Tuning is timed apart."""
    stock = _rival(work, "stock", job.workers)()
    began = time.perf_counter()
    result = loadtune.autotune(
        stock, train_step=work.train_step, device=work.device, epochs=job.epochs, progress=False
    )
    tuning_seconds = time.perf_counter() - began
    seconds = timing.train(work, partial(result.apply, stock, device=work.device), job.epochs)
    return Outcome(
        seconds,
        job.workers,
        label(result.config),
        reported=result.speedup or math.nan,
        tuning_seconds=tuning_seconds,
    )


def _run_here(job: Job) -> Outcome:
    warnings.filterwarnings("ignore", "This DataLoader will create")
    work = _workload(job)
    if job.candidates:
        loaders = {count: _rival(work, job.loader, count) for count in job.candidates}
        return Outcome(0.0, rivals.fastest(work, loaders))
    if job.loader in ("stock", "same", "nodes"):
        seconds = timing.train(work, _rival(work, job.loader, job.workers), job.epochs)
        return Outcome(seconds, job.workers)
    if job.loader == "autotune":
        return _time_autotuned(job, work)
    return _time_ours(job, work)


if __name__ == "__main__":
    outcome = _run_here(Job(**json.loads(sys.argv[1])))
    Path(sys.argv[2]).write_text(json.dumps(outcome), "utf-8")
