"""The ranks of a launched job, each under its own `loadtune run`."""

import os
import sys
import time
from datetime import timedelta
from typing import Any

import msgspec

from loadtune.records.log import log
from loadtune.records.run import RankTime

# The rank and their number: by torchrun, Accelerate and DeepSpeed; Open MPI; MPICH; srun.
_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
# Rule of thumb: ranks end together, and a launcher's grace is 10 s or more.
_PATIENCE_SECONDS = 3.0
_POLL_SECONDS = 0.02


class Peers:
    """They talk through the store of torchrun's agent, which outlives the script's process group.
    No rank makes a collective call, and only the first ever waits."""

    def __init__(self) -> None:
        # The script may change them.
        self._variables = dict(os.environ)
        pairs = ([self._variables.get(name, "") for name in pair] for pair in _VARIABLES)
        told = (tuple(map(int, pair)) for pair in pairs if all(map(str.isdecimal, pair)))
        self.rank, self.size = next((pair for pair in told if pair[0] < pair[1]), (0, 1))
        has_store = self._variables.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        self.can_talk = has_store and self.size > 1
        self._store: Any = None

    def exchange(self, own: RankTime, waits: bool) -> tuple[RankTime, ...]:
        """The latest from each rank that has told any. Only the first rank hears the others."""
        # A rank that is ended while it imports torch has nothing to tell.
        if not self.can_talk or not hasattr(sys.modules.get("torch.distributed"), "TCPStore"):
            return ()
        try:
            self._store = self._store or self._connect()
            self._store.set(str(self.rank), msgspec.json.encode(own))
            return () if self.rank else self._hear(_PATIENCE_SECONDS * waits)
        except (RuntimeError, OSError, ValueError, KeyError, msgspec.MsgspecError):
            log.debug("The ranks could not be compared", exc_info=True)
            self.can_talk = False
            return ()

    def _connect(self) -> Any:
        from torch.distributed import PrefixStore, TCPStore

        told = self._variables
        timeout = timedelta(seconds=_PATIENCE_SECONDS)
        store = TCPStore(told["MASTER_ADDR"], int(told["MASTER_PORT"]), timeout=timeout)
        # Its keys outlive a restart.
        attempt = (told.get(f"TORCHELASTIC_{name}") for name in ("RUN_ID", "RESTART_COUNT"))
        return PrefixStore("loadtune/run/{}/{}".format(*attempt), store)

    def _hear(self, seconds: float) -> tuple[RankTime, ...]:
        heard = dict[int, RankTime]()
        deadline = time.monotonic() + seconds
        while True:
            for rank in range(self.size):
                is_final = rank in heard and heard[rank].is_over
                if not is_final and self._store.check([str(rank)]):
                    heard[rank] = msgspec.json.decode(self._store.get(str(rank)), type=RankTime)
            are_over = sum(peer.is_over for peer in heard.values()) == self.size
            if are_over or time.monotonic() >= deadline:
                return tuple(heard[rank] for rank in sorted(heard))
            time.sleep(_POLL_SECONDS)
