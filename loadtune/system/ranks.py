"""The ranks of a `torch.distributed` job, tuning together."""

import pickle
import socket
import time
import weakref
from typing import Any, TypeVar

import torch

from loadtune.records.errors import LoadtuneError, describe_error
from loadtune.system import torch_internals
from loadtune.system.machine import allowed_cores

T = TypeVar("T")

# Rule of thumb: short beside a trial; and ample for the others to read a last message.
_POLL_SECONDS, _FAREWELL_SECONDS = 0.005, 5.0
_calls: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


def in_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def own_rank() -> int:
    return torch.distributed.get_rank() if in_process_group() else 0


class Ranks:
    """One process on its own."""

    rank = 0
    size = 1
    local_ranks: int | None = None
    # Ranks that may run on the same cores as this one. A launcher may bind each to its own.
    core_sharers: int | None = None

    def exchange(self, value: T) -> list[T]:
        """Every rank's value, in rank order. No rank goes on until all have given theirs."""
        return [value]

    def leave(self, error: BaseException | None) -> None:
        """Ends the call. An error ends it on the other ranks too."""


class DistributedRanks(Ranks):
    """Talks through the process group's store: unlike a collective, a wait there can be given up,
    and leaves the user's own collectives in step."""

    def __init__(self, patience: float) -> None:
        self.rank = torch.distributed.get_rank()
        self.size = torch.distributed.get_world_size()
        group = torch.distributed.group.WORLD
        call = _calls.get(group, 0)
        store = torch_internals.default_store()
        self._store = torch.distributed.PrefixStore(f"loadtune/{call}", store)
        self._round, self._patience = 0, patience
        try:
            places = self.exchange((socket.gethostname(), allowed_cores()))
        except TimeoutError:
            self._store.delete_key(f"1/{self.rank}")
            raise LoadtuneError(
                f"Rank {self.rank} called autotune, but the others did not within "
                f"{patience:.0f} s. Call it on every rank, or pass distributed=False to tune "
                "this process alone."
            ) from None
        _calls[group] = call + 1
        own_host, own_cores = places[self.rank]
        neighbours = [cores for host, cores in places if host == own_host]
        self.local_ranks = len(neighbours)
        self.core_sharers = sum(bool(cores & own_cores) for cores in neighbours)
        # From here on a rank may be compiling, which takes as long as it takes.
        self._patience = torch.distributed.default_pg_timeout.total_seconds()

    def exchange(self, value: T) -> list[T]:
        self._round += 1
        keys = [f"{self._round}/{rank}" for rank in range(self.size)]
        self._store.set(keys[self.rank], pickle.dumps(value))  # type: ignore[arg-type]
        deadline = time.monotonic() + self._patience
        while not self._store.check(keys):
            if self._store.check(["failure"]):
                raise LoadtuneError(self._store.get("failure").decode())
            if time.monotonic() > deadline:
                raise TimeoutError("a rank stopped answering")
            time.sleep(_POLL_SECONDS)
        return [pickle.loads(self._store.get(key)) for key in keys]

    def leave(self, error: BaseException | None) -> None:
        if error is not None and not self._store.check(["failure"]):
            cause = str(error) if isinstance(error, LoadtuneError) else describe_error(error)
            self._store.set("failure", f"Rank {self.rank} failed: {cause}")
        self._store.add("left", 1)
        # Rank 0 may hold the store, so it stays until the others have read the last of it.
        deadline = time.monotonic() + _FAREWELL_SECONDS
        while self.rank == 0 and not isinstance(error, KeyboardInterrupt):
            if self._store.add("left", 0) >= self.size or time.monotonic() > deadline:
                break
            time.sleep(_POLL_SECONDS)


def join_ranks(distributed: bool | None, patience: float) -> Ranks:
    if distributed and not in_process_group():
        raise LoadtuneError(
            "distributed=True needs a process group. Call "
            "torch.distributed.init_process_group first, or leave distributed out."
        )
    if distributed is False or not in_process_group() or torch.distributed.get_world_size() == 1:
        return Ranks()
    return DistributedRanks(patience)
