"""How many ranks share this node, whatever started them. No other rank need take part."""

import contextlib
import os
import re
import weakref
from typing import Any

import psutil
import torch

from loadtune.system import torch_internals

# torchrun and Accelerate; DeepSpeed; Open MPI; MPICH and Intel MPI; MVAPICH; Cray; Horovod.
_ON_THIS_NODE = (
    *("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"),
    *("MV2_COMM_WORLD_LOCAL_SIZE", "PMI_LOCAL_SIZE", "HOROVOD_LOCAL_SIZE"),
)
# By process group.
_counted: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


def in_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def own_rank() -> int:
    return torch.distributed.get_rank() if in_process_group() else 0


def ranks_on_node() -> int:
    for name in _ON_THIS_NODE:
        if count := number_in_environment(name):
            return count
    if not in_process_group():
        return slurm_tasks_on_node()
    # Lightning's launcher and `mp.spawn` set none of those.
    group = torch.distributed.group.WORLD
    if group not in _counted:
        size = torch.distributed.get_world_size()
        found = _clients_of_store()
        if not found:
            # With nothing to count: one for each GPU, or else all of them.
            found = max(slurm_tasks_on_node(), torch.cuda.device_count() or size)
        _counted[group] = min(size, found)
    return _counted[group]


def slurm_tasks_on_node() -> int:
    """How many tasks Slurm runs on this node. Without Slurm, 1."""
    # It lists them for each node, as in "4(x2),3".
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    node = number_in_environment("SLURM_NODEID") or 0
    return max(1, counts[node]) if node < len(counts) else 1


def number_in_environment(name: str) -> int | None:
    """The variable's value, if that is a whole number above 0."""
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() and int(value) > 0 else None


def _clients_of_store() -> int:
    """How many of this node's processes are connected to the group's store, as each rank is.

    0 if they cannot be listed.
    """
    store = torch_internals.default_store()
    while isinstance(store, torch.distributed.PrefixStore):
        store = store.underlying_store
    with contextlib.suppress(psutil.Error):
        if isinstance(store, torch.distributed.TCPStore):
            ends = (end for end in psutil.net_connections("tcp") if end.pid)
            return len({end.pid for end in ends if end.raddr and end.raddr.port == store.port})
    return 0
