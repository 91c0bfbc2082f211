"""Limits that psutil and torch do not see: cgroups, shared memory and descriptors."""

import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

ROOT = Path("/")
# Room for the script's next files.
SPARE_DESCRIPTORS = 16
# The pipes of a worker and of its queue; and what stopping a worker that runs can take.
_DESCRIPTORS_TO_START = 5
_DESCRIPTORS_TO_STOP = 2


def cpu_quota(root: Path = ROOT) -> float | None:
    """The tightest cgroup quota on this process, in cores."""
    quotas = []
    for folder in _cgroup_folders(root, "cpu"):
        quota = _number(folder / "cpu.max")
        period = _number(folder / "cpu.max", 1)
        if quota is None:
            quota = _number(folder / "cpu.cfs_quota_us")
            period = _number(folder / "cpu.cfs_period_us")
        if quota and quota > 0 and period:
            quotas.append(quota / period)
    return min(quotas, default=None)


def memory_free(root: Path = ROOT) -> int:
    free = [psutil.virtual_memory().available]
    for folder in _cgroup_folders(root, "memory"):
        for limit_file, used_file, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            limit = _number(folder / limit_file)
            used = _number(folder / used_file)
            if limit is not None:
                # Cached files count as used, but the kernel drops them on demand.
                stat = _words(folder / "memory.stat")
                values = dict(zip(stat[::2], stat[1::2], strict=False))
                cached = sum(int(values.get(f"{prefix}{k}active_file", 0)) for k in ("", "in"))
                free.append(max(0, limit - max(0, (used or 0) - cached)))
    return min(free)


def shm_free() -> int | None:
    if sys.platform != "linux":
        return None
    try:
        return shutil.disk_usage("/dev/shm").free
    except OSError:
        return 0


def descriptors_free() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if limit == resource.RLIM_INFINITY:
        return None
    try:
        return max(0, limit - len(os.listdir("/dev/fd")))
    except OSError:
        return 0


def descriptors_needed(workers: int, tensors: int = 0, *, are_running: bool = False) -> int:
    """The file descriptors that must be free for `workers`, and for `tensors` that hold one."""
    each = _DESCRIPTORS_TO_STOP if are_running else _DESCRIPTORS_TO_START
    return SPARE_DESCRIPTORS + each * workers + tensors


def tensors_hold_descriptors() -> bool:
    return torch.multiprocessing.get_sharing_strategy() == "file_descriptor"


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, under v1 and v2."""
    base = root / "sys/fs/cgroup"
    yield from (base, base / controller)
    for line in _words(root / "proc/self/cgroup"):
        fields = line.split(":", 2)
        if len(fields) == 3 and (not fields[1] or controller in fields[1].split(",")):
            own = Path(fields[2].lstrip("/"))
            yield from (base / fields[1] / part for part in (own, *own.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _number(path: Path, position: int = 0) -> int | None:
    try:
        return int(_words(path)[position])
    except (IndexError, ValueError):
        return None
