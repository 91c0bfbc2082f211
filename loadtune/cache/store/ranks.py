"""Lets the ranks of a node find each other's store, through their process group."""

import socket

import torch

from loadtune.cache.store.memory import MemoryStore
from loadtune.system import torch_internals

# Rule of thumb: more loaders over one dataset than a job makes.
_MOST_OFFERS = 1000


def share_on_node(own: MemoryStore, name: str) -> MemoryStore | None:
    """Returns the store that this node's ranks use under `name`.

    The first to ask offers its `own`, and no rank waits for another.
    """
    offers = torch.distributed.PrefixStore("loadtune-store", torch_internals.default_store())
    # The store of an earlier offer may have gone with its loader.
    for number in range(_MOST_OFFERS):
        key = f"{socket.gethostname()}/{name}/{number}"
        address = offers.compare_set(key, "", own.address).decode()
        if address == own.address:
            return own
        if (store := MemoryStore.attach(address)) is not None:
            return store
    return None
