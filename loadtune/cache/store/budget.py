"""Keeps the memory stores of all of a job's loaders and ranks within half of the free memory."""

import contextlib
import gc
import os
import weakref

from loadtune.cache.store.memory import LEAST_BYTES, MemoryStore
from loadtune.cache.store.ranks import share_on_node
from loadtune.system import limits
from loadtune.system.launchers import in_process_group, ranks_on_node

# This process's stores, each with the number of ranks that it is charged to.
_charged: "weakref.WeakKeyDictionary[MemoryStore, int]" = weakref.WeakKeyDictionary()


def sharers(is_sharded: bool) -> int:
    """How many ranks use one store. They share it only if they split one dataset between them."""
    can_share = is_sharded and in_process_group() and hasattr(os, "memfd_create")
    return ranks_on_node() if can_share else 1


def claimed() -> int:
    """The bytes that this rank's stores take from its half of the memory that is free now."""
    # What they have written is no longer free, and so has lowered that half already.
    return sum((store.size - store.used // 2) // ranks for store, ranks in _charged.items())


def claim(
    size: int, entries: int, reserved: int, shared_as: str | None = None
) -> MemoryStore | None:
    """Makes a store of at most `size` bytes, or returns None if there is no room.

    `reserved` bytes are left for workers. Ranks that give the same `shared_as` get the same store.
    """
    ranks = sharers(shared_as is not None)
    if _charged and _room(reserved) * ranks < size:
        # A loader that has been dropped may still hold its store.
        gc.collect()
    room = _room(reserved)
    shared_size = min(size, room * ranks)
    own_size = min(size, room)
    store = None
    # Such as no descriptor left, or a limit on the size of files or of the address space.
    with contextlib.suppress(OSError):
        if shared_as is not None and ranks > 1 and shared_size >= LEAST_BYTES:
            store = share_on_node(MemoryStore.create(shared_size, entries), shared_as)
        if store is None and own_size >= LEAST_BYTES:
            store = MemoryStore.create(own_size, entries)
            ranks = 1
    if store is not None:
        _charged[store] = ranks
    return store


def _room(reserved: int) -> int:
    return max(0, (limits.memory_free() // ranks_on_node() - reserved) // 2 - claimed())
