"""The table of memory: whether a job's peak grows with its dataset, under a fixed `max_cache`."""

import contextlib
import math
import os
import re
import stat
from dataclasses import replace
from pathlib import Path

import psutil

from benchmarks.real.job import Job, run
from benchmarks.real.plan import Plan
from benchmarks.timing import print_head, print_row

_MIB = 2**20
_SAMPLES = 400
# The smaller dataset decodes to over 200 MiB, so both fill the cache.
_CACHE_MIB = 128
_EPOCHS = 4
_LOADERS = ("stock", "default", "allowed")


class Peaks:
    """The most that a process and its descendants have held together, in bytes."""

    def __init__(self) -> None:
        self.memory = 0
        self.nameless_files = 0

    def look(self, pid: int) -> None:
        memory = 0
        files: dict[tuple[int, int], int] = {}
        for member in (psutil.Process(pid), *psutil.Process(pid).children(recursive=True)):
            # A worker can end at any moment.
            with contextlib.suppress(OSError):
                memory += _anonymous_and_shared(member.pid)
                files |= _nameless_files(member.pid)
        self.memory = max(self.memory, memory)
        self.nameless_files = max(self.nameless_files, sum(files.values()))


def _anonymous_and_shared(pid: int) -> int:
    """A process's share of the pages that the system cannot take back."""
    rollup = Path(f"/proc/{pid}/smaps_rollup").read_text("ascii")
    return 1024 * sum(map(int, re.findall(r"^Pss_(?:Anon|Shmem):\s+(\d+)", rollup, re.M)))


def _nameless_files(pid: int) -> dict[tuple[int, int], int]:
    """The size of each, in memory or on disk. PSS misses whatever part of them is not mapped."""
    sizes = {}
    for descriptor in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            status = os.stat(f"/proc/{pid}/fd/{descriptor}")
            if stat.S_ISREG(status.st_mode) and not status.st_nlink:
                sizes[status.st_dev, status.st_ino] = 512 * status.st_blocks
    return sizes


def _peaks_of(job: Job) -> str:
    peaks = Peaks()
    if math.isnan(run(job, peaks.look).seconds):
        return "failed"
    return f"{peaks.memory / _MIB:.0f} ({peaks.nameless_files / _MIB:.0f})"


def run_memory(plan: Plan) -> None:
    if not Path("/proc/self/smaps_rollup").exists():
        print("\nThe table of memory is skipped: it needs Linux.")
        return
    loaders = [loader for loader in _LOADERS if loader in plan.columns]
    max_cache = round(_CACHE_MIB * plan.scale * _MIB)
    print_head(
        "ImageFolder: peak anonymous and shared memory (and nameless files), in MiB",
        *("Samples", "max_cache", *map(str.capitalize, loaders)),
    )
    for count in (_SAMPLES, 10 * _SAMPLES):
        job = replace(plan.job("image-folder", count), epochs=_EPOCHS, max_cache=max_cache)
        cells = [_peaks_of(replace(job, loader=loader)) for loader in loaders]
        print_row(f"{job.count:,}", f"{max_cache / _MIB:.0f}", *cells)
