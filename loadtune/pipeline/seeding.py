"""Keeps a seed that `worker_init_fn` gives to all of the user's workers, as torch's loader does."""

import multiprocessing
import time
from collections.abc import Iterable

from loadtune.records.findings import Finding, finding
from loadtune.system import rng
from loadtune.system.rng import GENERATOR_NAMES, RngState

SAME_SEED = "same-seed"
# Rule of thumb: a worker whose set-up takes longer than this is not waited for.
_PATIENCE_SECONDS = 10.0
_POLL_SECONDS = 0.001


def same_seed_finding(places: Iterable[int]) -> Finding:
    names = " and ".join(GENERATOR_NAMES[place] for place in sorted(places))
    message = (
        f"worker_init_fn gives {names} the same seed in every worker, so they all draw the same "
        "numbers, in every epoch."
    )
    return finding(SAME_SEED, message)


class WorkerSeeds:
    """Lets each worker compare its global generators with another's, after `worker_init_fn`."""

    def __init__(self, workers: int) -> None:
        # For each worker: whether it has written, and then a digest for each generator.
        self._table = multiprocessing.RawArray("q", workers * (1 + len(GENERATOR_NAMES)))
        self._worker = 0
        self._seeded: set[int] = set()
        self._start: RngState | None = None

    def publish(self, worker: int, before: RngState) -> None:
        """`before` holds the generators as they were before `worker_init_fn`."""
        self._worker = worker
        self._start = RngState()
        self._seeded = self._start.moved_since(before)
        first = self._row(worker)
        self._table[first + 1 : self._row(worker + 1)] = self._start.digests()
        self._table[first] = 1

    def settle(self) -> None:
        """Before the worker's first batch. Generators that two workers share keep their seed."""
        first = self._row(0 if self._worker else 1)
        deadline = time.perf_counter() + _PATIENCE_SECONDS
        while self._seeded and not self._table[first] and time.perf_counter() < deadline:
            time.sleep(_POLL_SECONDS)
        own = self._row(self._worker)
        pairs = ((p, self._table[own + 1 + p], self._table[first + 1 + p]) for p in self._seeded)
        self._seeded = {place for place, ours, theirs in pairs if ours == theirs}
        rng.leave_alone(self._seeded)

    def drawn_from(self) -> Finding | None:
        """Set once, after the first batch that has drawn from a generator with a shared seed."""
        if not self._seeded or self._start is None:
            return None
        if not (places := self._seeded & RngState().moved_since(self._start)):
            return None
        self._seeded = set()
        return same_seed_finding(places)

    def _row(self, worker: int) -> int:
        return worker * (1 + len(GENERATOR_NAMES))
