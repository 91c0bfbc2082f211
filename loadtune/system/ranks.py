"""The ranks of a `torch.distributed` job, tuning together."""

import hashlib
import pickle
import socket
import time
import uuid
from typing import TypeVar

import torch

from loadtune.records.errors import LoadtuneError, describe_error
from loadtune.system import torch_internals
from loadtune.system.launchers import in_process_group
from loadtune.system.machine import allowed_cores

T = TypeVar("T")

# Rule of thumb: short beside a trial; and ample for the others to read a last message.
_POLL_SECONDS = 0.005
_FAREWELL_SECONDS = 5.0


class Ranks:
    """The ranks that tune together. This base class is one process on its own."""

    rank = 0
    size = 1
    local_ranks: int | None = None
    # Ranks that may run on the same cores as this one. A launcher may bind each to its own.
    core_sharers: int | None = None

    def exchange(self, value: T) -> list[T]:
        """Returns every rank's value, in rank order, once all have given theirs."""
        return [value]

    def leave(self, error: BaseException | None) -> None:
        """Ends the call. An error ends it on the other ranks too."""


class DistributedRanks(Ranks):
    """Ranks that talk through the process group's store.

    Unlike a collective, a wait there can be given up, and leaves the user's collectives in step.
    """

    def __init__(self, timeout: float) -> None:
        self.rank = torch.distributed.get_rank()
        self.size = torch.distributed.get_world_size()
        self._store = self._meet(timeout)
        self._round = 0
        # From here on a rank may be compiling, which takes as long as it takes.
        self._timeout = torch.distributed.default_pg_timeout.total_seconds()
        hosts = self.exchange((socket.gethostname(), allowed_cores()))
        own_host, own_cores = hosts[self.rank]
        neighbours = [cores for host, cores in hosts if host == own_host]
        self.local_ranks = len(neighbours)
        self.core_sharers = len([cores for cores in neighbours if cores & own_cores])

    def _meet(self, timeout: float) -> "torch.distributed.Store":
        """Waits for all ranks, and returns a part of the store that is new to all of them.

        The store's keys outlive a call, and even a restart. So each rank posts a fresh token, and
        signs in under the tokens that it sees. Only under the present tokens of all can every rank
        have signed.
        """
        store = torch.distributed.PrefixStore("loadtune", torch_internals.default_store())
        ranks = range(self.size)
        signed: list[str] = []
        tokens = [f"token/{rank}" for rank in ranks]
        deadline = time.monotonic() + timeout
        store.set(tokens[self.rank], uuid.uuid4().hex)
        while time.monotonic() < deadline:
            seen = b"".join(map(store.get, tokens)) if store.check(tokens) else None
            # First, since a rank that is done with this call may have posted its next token.
            for name in signed:
                if store.check([f"{name}/{rank}" for rank in ranks]):
                    return torch.distributed.PrefixStore(name, store)
            name = hashlib.sha256(seen).hexdigest()[:32] if seen else ""
            if name and name not in signed:
                signed.append(name)
                store.set(f"{name}/{self.rank}", "")
            else:
                time.sleep(_POLL_SECONDS)
        store.set(tokens[self.rank], "gone")
        raise LoadtuneError(
            f"Rank {self.rank} called autotune, but the others did not within {timeout:.0f} s. "
            "Call it on every rank, or pass distributed=False to tune this process alone."
        )

    def exchange(self, value: T) -> list[T]:
        self._round += 1
        keys = [f"{self._round}/{rank}" for rank in range(self.size)]
        self._store.set(keys[self.rank], pickle.dumps(value))  # type: ignore[arg-type]
        deadline = time.monotonic() + self._timeout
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
        if self.rank != 0 or isinstance(error, KeyboardInterrupt):
            return
        # Rank 0 may hold the store, so it stays until the others have read the last of it.
        deadline = time.monotonic() + _FAREWELL_SECONDS
        while self._store.add("left", 0) < self.size and time.monotonic() <= deadline:
            time.sleep(_POLL_SECONDS)


def join_ranks(distributed: bool | None, timeout: float) -> Ranks:
    """Waits up to `timeout` seconds for the other ranks, if there are any to tune with."""
    if distributed and not in_process_group():
        raise LoadtuneError(
            "distributed=True needs a process group. Call "
            "torch.distributed.init_process_group first, or leave distributed out."
        )
    if distributed is False or not in_process_group() or torch.distributed.get_world_size() == 1:
        return Ranks()
    return DistributedRanks(timeout)
