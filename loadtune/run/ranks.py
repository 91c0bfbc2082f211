"""Passes figures between the ranks of a launched job, each under its own `loadtune run`."""

import os
import sys
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import TYPE_CHECKING

import msgspec

from loadtune.records.log import log
from loadtune.records.run import RankTime

if TYPE_CHECKING:
    from torch.distributed import Store

# The rank and the world size: by torchrun, Accelerate and DeepSpeed; Open MPI; MPICH; srun.
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
# Rule of thumb: ranks end together, and a launcher's grace is 10 s or more.
_TIMEOUT_SECONDS = 3.0
_POLL_SECONDS = 0.02


class RankExchange:
    """Knows this process's rank, and sends its figures to the first rank.

    It uses the store of torchrun's agent, which outlives the script's process group. No rank makes
    a collective call, and only the first ever waits.
    """

    def __init__(self) -> None:
        # A copy, since the script may change them.
        self._environment = dict(os.environ)
        self.rank, self.world_size = _rank_and_world_size(self._environment)
        has_store = self._environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        self.is_available = has_store and self.world_size > 1
        self._store: Store | None = None

    def exchange(self, own: RankTime) -> tuple[RankTime, ...]:
        """Publishes this rank's figures. On the first rank, returns the latest from each rank.

        Once its own run is over, the first rank waits briefly for the others to end too.
        """
        # A rank that is ended while it imports torch has nothing to tell.
        if not self.is_available or not hasattr(sys.modules.get("torch.distributed"), "TCPStore"):
            return ()
        try:
            if self._store is None:
                self._store = self._connect()
            self._store.set(str(self.rank), msgspec.json.encode(own).decode())
            if self.rank != 0:
                return ()
            return self._gather(self._store, _TIMEOUT_SECONDS if own.is_over else 0.0)
        except (RuntimeError, OSError, ValueError, KeyError, msgspec.MsgspecError):
            log.debug("The ranks could not be compared", exc_info=True)
            self.is_available = False
            return ()

    def _connect(self) -> "Store":
        from torch.distributed import PrefixStore, TCPStore

        environment = self._environment
        store = TCPStore(
            environment["MASTER_ADDR"],
            int(environment["MASTER_PORT"]),
            timeout=timedelta(seconds=_TIMEOUT_SECONDS),
        )
        # The store's keys outlive a restart.
        run_id = environment.get("TORCHELASTIC_RUN_ID")
        restarts = environment.get("TORCHELASTIC_RESTART_COUNT")
        return PrefixStore(f"loadtune/run/{run_id}/{restarts}", store)

    def _gather(self, store: "Store", timeout: float) -> tuple[RankTime, ...]:
        """Reads each rank's figures until all are over, or the time is up."""
        latest = dict[int, RankTime]()
        running = set(range(self.world_size))
        deadline = time.monotonic() + timeout
        while True:
            for rank in sorted(running):
                if store.check([str(rank)]):
                    latest[rank] = msgspec.json.decode(store.get(str(rank)), type=RankTime)
                    if latest[rank].is_over:
                        running.remove(rank)
            if not running or time.monotonic() >= deadline:
                return tuple(latest[rank] for rank in sorted(latest))
            time.sleep(_POLL_SECONDS)


def _rank_and_world_size(environment: Mapping[str, str]) -> tuple[int, int]:
    for rank_name, size_name in _RANK_VARIABLES:
        rank = environment.get(rank_name, "")
        size = environment.get(size_name, "")
        if rank.isdecimal() and size.isdecimal() and int(rank) < int(size):
            return int(rank), int(size)
    return 0, 1
