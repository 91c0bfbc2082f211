"""The tables of the disk cache: a second job, data beyond memory, slow storage and a cold start."""

import contextlib
import os
import resource
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean, median

from benchmarks.real import catalog, slow_mount
from benchmarks.real.job import EPOCHS, Job, run
from benchmarks.real.plan import Plan
from benchmarks.real.speed import with_best_workers
from benchmarks.timing import print_head, print_row, shown

_PHOTOS = "image-folder"
# As many photographs as ten epochs of the usual table read, and what each takes when decoded.
_LONG_EPOCH = 10 * catalog.KINDS[_PHOTOS].count
_MANY_PHOTOS = 3 * catalog.KINDS[_PHOTOS].count
_DECODED_BYTES = 600_000
_FEW_EPOCHS = 3
_SLOW_DATASETS = (_PHOTOS,)
_BLOCK_BYTES = 512


@contextlib.contextmanager
def _with_empty_cache(job: Job) -> Iterator[Job]:
    with tempfile.TemporaryDirectory(dir=job.folder) as folder:
        yield replace(job, loader="default", cache_dir=folder)


def run_second_job(plan: Plan) -> None:
    headings = ("Stock ÷ first job", "Stock ÷ second job", "Second job: first epoch ÷ later ones")
    title = f"A second job with cache_dir, {EPOCHS} epochs"
    print_head(title, "Dataset", "Stock, s (workers)", *headings)
    rows = []
    for job in plan.jobs(tuple(catalog.KINDS)):
        stock_job = with_best_workers(plan, job)
        stock, firsts, seconds = [], [], []
        for _ in range(plan.repeats):
            with _with_empty_cache(job) as ours:
                firsts.append(run(ours).seconds)
                stock.append(run(stock_job).seconds)
                seconds.append(run(ours))
        rows.append(
            (
                median(stock) / median(firsts),
                median(stock) / median(each.seconds for each in seconds),
                median(each.first_over_later for each in seconds),
            )
        )
        cells = (f"{ratio:.2f}" for ratio in rows[-1])
        print_row(job.dataset, f"{shown(stock)} ({stock_job.workers})", *cells)
    means = (f"{geometric_mean(column):.2f}" for column in zip(*rows, strict=True))
    print_row("**Geometric mean**", "", *means)


def run_limits(plan: Plan) -> None:
    print_head("The disk cache at its limits", "Job", "Samples", "Rival, s", "Ours, s", "Ratio")
    _beyond_memory(plan)
    _empty_cache(plan)
    _long_epochs(plan)
    if why := slow_mount.why_unavailable():
        print_row("Slow storage", f"skipped: {why}")
        return
    for name in plan.datasets or _SLOW_DATASETS:
        _slow_storage(plan, name)


def _beyond_memory(plan: Plan) -> None:
    """The cache's pages are dropped ten times a second. The photographs stay in memory."""
    job = plan.job(_PHOTOS, _MANY_PHOTOS)
    job = replace(job, max_cache=job.count * _DECODED_BYTES // 10)
    stock_job = with_best_workers(plan, job)
    stock, ours, read = [], [], []
    for _ in range(plan.repeats):
        stock.append(run(stock_job).seconds)
        with _with_empty_cache(job) as cached:
            before = _bytes_read_from_disk()
            ours.append(run(cached, lambda _: _drop_pages(cached.cache_dir)).seconds)
            read.append(_bytes_read_from_disk() - before)
    title = f"Stock ÷ ours at 10 times max_cache, which read {median(read) / 1e9:.1f} GB from disk"
    _print_ratio(title, job, stock, ours, median(stock) / median(ours))


def _empty_cache(plan: Plan) -> None:
    job = replace(plan.job(_PHOTOS, _LONG_EPOCH), loader="one-epoch", epochs=1)
    without, ours, stored = [], [], []
    for _ in range(plan.repeats):
        without.append(run(job).seconds)
        with _with_empty_cache(job) as cached:
            ours.append(run(replace(cached, loader="one-epoch")).seconds)
            stored.append(sum(path.stat().st_size for path in _segments(cached.cache_dir)))
    title = f"One epoch: an empty cache, which took {median(stored) / 1e9:.1f} GB, ÷ none"
    _print_ratio(title, job, without, ours, median(ours) / median(without))


def _long_epochs(plan: Plan) -> None:
    """A job's start takes the same second however long its epochs are."""
    job = replace(plan.job(_PHOTOS, _LONG_EPOCH), epochs=_FEW_EPOCHS)
    with _with_empty_cache(job) as cached:
        run(replace(cached, epochs=2))
        ratios = [run(cached).first_over_later for _ in range(plan.repeats)]
    title = "A second job: its first epoch ÷ its later ones"
    print_row(title, f"{job.count:,}", "", "", f"{median(ratios):.2f}")


def _slow_storage(plan: Plan, name: str) -> None:
    job = replace(plan.job(name, 3 * catalog.KINDS[name].count), epochs=_FEW_EPOCHS)
    catalog.write_data(name, Path(job.folder), job.count)
    stock, firsts, seconds = [], [], []
    with slow_mount.mounted(Path(job.folder)) as point:
        for _ in range(plan.repeats):
            with _with_empty_cache(job) as cached:
                firsts.append(run(replace(cached, folder=str(point))).seconds)
                stock.append(run(replace(job, folder=str(point))).seconds)
                seconds.append(run(replace(cached, folder=str(point))).seconds)
    for which, ours in (("first", firsts), ("second", seconds)):
        title = f"Slow storage, {name}: stock ÷ {which} job"
        _print_ratio(title, job, stock, ours, median(stock) / median(ours))


def _print_ratio(title: str, job: Job, rival: list[float], ours: list[float], ratio: float) -> None:
    print_row(title, f"{job.count:,}", shown(rival), shown(ours), f"{ratio:.2f}")


def _bytes_read_from_disk() -> int:
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock * _BLOCK_BYTES


def _segments(folder: str) -> Iterator[Path]:
    return Path(folder).rglob("*.segment")


def _drop_pages(folder: str) -> None:
    for path in _segments(folder):
        with contextlib.suppress(OSError), path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
