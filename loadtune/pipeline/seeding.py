"""Makes the seeds that `worker_init_fn` gives count, as they do under torch's loader."""

import multiprocessing
import time
from collections.abc import Iterable
from typing import Any

from loadtune.pipeline.keys import Request
from loadtune.records.findings import Finding, finding
from loadtune.system import rng
from loadtune.system.clock import perf_counter
from loadtune.system.rng import GENERATOR_NAMES, RngState

SAME_SEED = "same-seed"
# A note: the fingerprints, in worker 0, of the generators that `worker_init_fn` seeded.
WORKER_SEEDED = "worker-seeded"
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
    """Lets each worker see the global generators as `worker_init_fn` left them in the others.

    With `keeps_same_seed`, a generator that two workers then share is not seeded for each batch.
    """

    def __init__(self, workers: int, keeps_same_seed: bool) -> None:
        # For each worker: whether it has written, and then a digest for each generator.
        self._table = multiprocessing.RawArray("q", workers * (1 + len(GENERATOR_NAMES)))
        self._keeps_same_seed = keeps_same_seed and workers > 1
        self._worker = 0
        self._start: RngState | None = None
        self._seeded: set[int] = set()
        self._shared: set[int] = set()
        self._first_request: Request | None = None
        # Worker 0's digests of the generators that were seeded.
        self._fingerprints: dict[int, int] = {}
        self._has_told = False

    def publish(self, worker: int, before: RngState) -> None:
        """`before` holds the generators as they were before `worker_init_fn`."""
        self._worker = worker
        self._start = RngState()
        self._seeded = self._start.moved_since(before)
        first = self._row(worker)
        self._table[first + 1 : self._row(worker + 1)] = self._start.digests()
        self._table[first] = 1

    def applied_to(self, request: Request) -> Request:
        """`request`, with the repeats that hold. A persistent worker is seeded only once."""
        if self._first_request is None:
            self._first_request = request
            self._settle()
        if not request.repeats or request.seed != self._first_request.seed:
            return request
        repeats = (
            repeat._replace(fingerprint=None)
            for repeat in request.repeats
            if repeat.fingerprint in (None, self._fingerprints.get(repeat.generator))
        )
        return request._replace(repeats=tuple(repeats))

    def take_notes(self) -> dict[str, Any]:
        """After a batch: what the loop's process has not been told yet."""
        notes: dict[str, Any] = {} if self._has_told else {WORKER_SEEDED: self._fingerprints}
        self._has_told = True
        if self._shared and self._start is not None:
            drawn_from = self._shared & RngState().moved_since(self._start)
            if drawn_from:
                self._shared = set()
                notes[SAME_SEED] = same_seed_finding(drawn_from)
        return notes

    def _settle(self) -> None:
        self._fingerprints = self._digests_of(0)
        if self._keeps_same_seed:
            theirs = self._fingerprints if self._worker else self._digests_of(1)
            ours = self._digests_of(self._worker)
            self._shared = {place for place in ours if ours[place] == theirs.get(place)}
            rng.leave_alone(self._shared)

    def _digests_of(self, worker: int) -> dict[int, int]:
        """Of the generators that were seeded here. None, if that worker is too slow to start."""
        first = self._row(worker)
        deadline = perf_counter() + _PATIENCE_SECONDS
        while self._seeded and not self._table[first] and perf_counter() < deadline:
            time.sleep(_POLL_SECONDS)
        return {p: self._table[first + 1 + p] for p in self._seeded if self._table[first]}

    def _row(self, worker: int) -> int:
        return worker * (1 + len(GENERATOR_NAMES))
