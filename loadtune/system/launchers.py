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
_counted: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


def in_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def own_rank() -> int:
    return torch.distributed.get_rank() if in_process_group() else 0


def ranks_on_node() -> int:
    if told := next(filter(None, map(number_in_environment, _ON_THIS_NODE)), None):
        return told
    if not in_process_group():
        return slurm_tasks_on_node()
    # Lightning's launcher and `mp.spawn` set none of those.
    if (group := torch.distributed.group.WORLD) not in _counted:
        size = torch.distributed.get_world_size()
        # With nothing to count: one for each GPU, or else all of them.
        found = _clients_of_store() or max(slurm_tasks_on_node(), torch.cuda.device_count() or size)
        _counted[group] = min(size, found)
    return _counted[group]


def slurm_tasks_on_node() -> int:
    """Slurm lists them for each node, as in "4(x2),3"."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    return max(counts[number_in_environment("SLURM_NODEID") or 0 :][:1] + [1])


def number_in_environment(name: str) -> int | None:
    value = os.environ.get(name, "")
    return int(value) or None if value.isdecimal() else None


def _clients_of_store() -> int:
    """Every rank keeps a connection to the group's store, and this node's can be listed."""
    store = torch_internals.default_store()
    while isinstance(store, torch.distributed.PrefixStore):
        store = store.underlying_store
    with contextlib.suppress(psutil.Error):
        if isinstance(store, torch.distributed.TCPStore):
            ends = psutil.net_connections("tcp")
            return len({e.pid for e in ends if e.pid and e.raddr and e.raddr.port == store.port})
    return 0
