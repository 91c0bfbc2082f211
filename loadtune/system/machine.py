"""Describes the cores and memory that this process may use."""

import contextlib
import mmap
import os
import platform
from functools import cache
from pathlib import Path

import psutil
import torch

from loadtune.records.record import Gpu, Machine
from loadtune.system import limits
from loadtune.system.clock import perf_counter
from loadtune.system.launchers import number_in_environment, ranks_on_node, slurm_tasks_on_node

# Many pages, in a few milliseconds.
_PROBED_BYTES = 2**22


def allowed_cores() -> frozenset[int]:
    if hasattr(psutil.Process, "cpu_affinity"):
        return frozenset(psutil.Process().cpu_affinity())
    return frozenset(range(os.cpu_count() or 1))


def look_at_machine(
    start_method: str,
    *,
    local_ranks: int | None = None,
    core_sharers: int | None = None,
    gpu: Gpu | None = None,
) -> Machine:
    """Describes this rank's share of the machine. Ranks on one node divide it equally."""
    ranks = local_ranks or ranks_on_node()
    host = os.cpu_count() or 1
    quota = limits.cpu_quota()
    cores = len(allowed_cores()) / (core_sharers or _core_sharers(ranks, host))
    if quota:
        cores = min(cores, quota / ranks)
    if per_task := number_in_environment("SLURM_CPUS_PER_TASK"):
        # torchrun starts several ranks inside one task; srun starts one in each.
        cores = min(cores, per_task / max(1, ranks // slurm_tasks_on_node()))
    elif on_node := number_in_environment("SLURM_CPUS_ON_NODE"):
        cores = min(cores, on_node / ranks)
    shm = limits.shm_free()
    return Machine(
        cores=cores,
        host_cores=host,
        start_method=start_method,
        cpu_quota=quota,
        local_ranks=ranks,
        memory_free_bytes=limits.memory_free() // ranks,
        shm_free_bytes=None if shm is None else shm // ranks,
        descriptors_free=limits.descriptors_free(),
        cpu=cpu_name(),
        system=platform.system(),
        python=platform.python_version(),
        torch=str(torch.__version__),
        gpu=gpu,
    )


def _core_sharers(ranks: int, host_cores: int) -> int:
    """How many ranks share this one's cores. srun and mpirun may bind each to its own."""
    binds = slurm_tasks_on_node() > 1 or "OMPI_COMM_WORLD_LOCAL_SIZE" in os.environ
    return 1 if binds and len(allowed_cores()) * ranks <= host_cores else ranks


@cache
def seconds_per_shared_byte() -> float:
    """Measures the time to fill new shared memory, as a worker does for each batch."""
    content = b"x" * _PROBED_BYTES
    times = []
    for _ in range(3):
        began = perf_counter()
        with mmap.mmap(-1, len(content)) as memory:
            memory.write(content)
        times.append(perf_counter() - began)
    return min(times) / len(content)


@cache
def cpu_name() -> str:
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as file:
        for line in file:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
