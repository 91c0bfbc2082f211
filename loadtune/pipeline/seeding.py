"""Honours the seeds that a `worker_init_fn` sets, as torch's loader does.

A global generator is known here by its index in `GENERATOR_NAMES`.
"""

import multiprocessing
import time
from collections.abc import Iterable

from loadtune.pipeline.keys import Request
from loadtune.records.findings import Finding, finding
from loadtune.system import rng
from loadtune.system.clock import perf_counter
from loadtune.system.rng import GENERATOR_NAMES, RngState

SAME_SEED = "same-seed"
# Names a batch's note: the fingerprints, in worker 0, of the generators that were seeded there.
WORKER_SEEDED = "worker-seeded"
# Rule of thumb: a worker whose set-up takes longer than this is not waited for.
_TIMEOUT_SECONDS = 10.0
_POLL_SECONDS = 0.001


def same_seed_finding(generators: Iterable[int]) -> Finding:
    names = " and ".join(GENERATOR_NAMES[generator] for generator in sorted(generators))
    message = (
        f"worker_init_fn gives {names} the same seed in every worker, so they all get the same "
        "random numbers, in every epoch."
    )
    return finding(SAME_SEED, message)


class _FingerprintTable:
    """Shared memory in which each worker writes a fingerprint of each global generator."""

    # A row holds a flag, which is set last, and then the fingerprints.
    _ROW_LENGTH = 1 + len(GENERATOR_NAMES)

    def __init__(self, workers: int) -> None:
        self._cells = multiprocessing.RawArray("q", workers * self._ROW_LENGTH)

    def write(self, worker: int, fingerprints: Iterable[int]) -> None:
        flag = worker * self._ROW_LENGTH
        self._cells[flag + 1 : flag + self._ROW_LENGTH] = list(fingerprints)
        self._cells[flag] = 1

    def read(self, worker: int, generators: set[int]) -> dict[int, int]:
        """Waits for a worker's fingerprints of `generators`. Gives none if it is too slow."""
        if not generators:
            return {}
        flag = worker * self._ROW_LENGTH
        deadline = perf_counter() + _TIMEOUT_SECONDS
        while not self._cells[flag]:
            if perf_counter() >= deadline:
                return {}
            time.sleep(_POLL_SECONDS)
        return {generator: self._cells[flag + 1 + generator] for generator in generators}


class WorkerSeeds:
    """Lets each worker see the global generators as `worker_init_fn` left them in the others.

    With `keeps_same_seed`, a generator that it seeds alike in two workers is not seeded again for
    each batch.
    """

    def __init__(self, workers: int, keeps_same_seed: bool) -> None:
        self._table = _FingerprintTable(workers)
        self._keeps_same_seed = keeps_same_seed and workers > 1
        self._worker = 0
        self._after_init: RngState | None = None
        # The generators that `worker_init_fn` seeded; and those of them with another worker's seed.
        self._seeded: set[int] = set()
        self._seeded_alike: set[int] = set()
        self._first_request: Request | None = None
        # Those of worker 0, for the generators that were seeded.
        self._fingerprints: dict[int, int] = {}
        self._has_sent_fingerprints = False

    def publish(self, worker: int, before: RngState) -> None:
        """Shows the other workers what `worker_init_fn` did to the generators, given `before`."""
        self._worker = worker
        self._after_init = RngState()
        self._seeded = self._after_init.moved_since(before)
        self._table.write(worker, self._after_init.digests())

    def applied_to(self, request: Request) -> Request:
        """Returns `request` with only those `repeats` that hold for these workers' seeds.

        A persistent worker is seeded only once, so this applies only to its first epoch.
        """
        if self._first_request is None:
            self._first_request = request
            self._compare_with_others()
        if not request.repeats or request.seed != self._first_request.seed:
            return request
        repeats = (
            repeat._replace(fingerprint=None)
            for repeat in request.repeats
            if repeat.fingerprint in (None, self._fingerprints.get(repeat.generator))
        )
        return request._replace(repeats=tuple(repeats))

    def take_notes(self) -> dict[str, object]:
        """Gives the notes to send with a batch: what the loop's process has not been told yet."""
        notes: dict[str, object] = {}
        if not self._has_sent_fingerprints:
            self._has_sent_fingerprints = True
            notes[WORKER_SEEDED] = self._fingerprints
        if self._seeded_alike and self._after_init is not None:
            drawn_from = self._seeded_alike & RngState().moved_since(self._after_init)
            if drawn_from:
                self._seeded_alike = set()
                notes[SAME_SEED] = same_seed_finding(drawn_from)
        return notes

    def _compare_with_others(self) -> None:
        self._fingerprints = self._table.read(0, self._seeded)
        if not self._keeps_same_seed:
            return
        # Worker 0 compares itself with worker 1, and each other worker with worker 0.
        theirs = self._table.read(1, self._seeded) if self._worker == 0 else self._fingerprints
        ours = self._table.read(self._worker, self._seeded)
        self._seeded_alike = {each for each in ours if ours[each] == theirs.get(each)}
        rng.leave_alone(self._seeded_alike)
