"""One bound for all of a job's stores on a node, and one store for the ranks that can share it."""

import contextlib
import gc
import os
import socket
import weakref

import torch

from loadtune.cache.store.memory import LEAST_BYTES, Store
from loadtune.system import limits, torch_internals
from loadtune.system.launchers import in_process_group, ranks_on_node

# Rule of thumb: more loaders over one dataset than a job makes.
_MOST_TURNS = 1000
# This process's stores, each with the number of ranks that it is charged to.
_charged: "weakref.WeakKeyDictionary[Store, int]" = weakref.WeakKeyDictionary()


def sharers(is_sharded: bool) -> int:
    """How many ranks use one store. They must be taking turns at the same samples."""
    can_share = is_sharded and in_process_group() and hasattr(os, "memfd_create")
    return ranks_on_node() if can_share else 1


def claimed() -> int:
    """What this rank's stores take from its half of the memory that is free now. What they have
    written is no longer free, and so has lowered that half already."""
    return sum((store.size - store.used // 2) // ranks for store, ranks in _charged.items())


def _room(reserved: int) -> int:
    return max(0, (limits.memory_free() // ranks_on_node() - reserved) // 2 - claimed())


def claim(size: int, entries: int, reserved: int, shared_as: str | None = None) -> Store | None:
    """A store of at most `size`. Ranks that give the same `shared_as` get the same one."""
    ranks = sharers(shared_as is not None)
    if _charged and _room(reserved) * ranks < size:
        # A loader that has been dropped may still hold its store.
        gc.collect()
    own = _room(reserved)
    store = None
    # Such as no descriptor left, or a limit on the size of files or of the address space.
    with contextlib.suppress(OSError):
        if ranks > 1 and min(size, own * ranks) >= LEAST_BYTES:
            store = share(Store.create(min(size, own * ranks), entries), f"{shared_as}")
        if store is None and min(size, own) >= LEAST_BYTES:
            store = Store.create(min(size, own), entries)
            ranks = 1
    if store is not None:
        _charged[store] = ranks
    return store


def share(own: Store, name: str) -> Store | None:
    """The store that this node's ranks use under `name`. The first to ask offers its own, and no
    rank waits for another."""
    board = torch.distributed.PrefixStore("loadtune-store", torch_internals.default_store())
    # An earlier turn's store may have gone with its loader.
    for turn in range(_MOST_TURNS):
        key = f"{socket.gethostname()}/{name}/{turn}"
        address = board.compare_set(key, "", own.address).decode()
        if address == own.address:
            return own
        if (store := Store.attach(address)) is not None:
            return store
    return None
