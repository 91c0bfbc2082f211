"""Takes the screen's reading in two real workers, and records what `worker_init_fn` does there."""

import contextlib
from functools import partial
from typing import Any, NamedTuple

from loadtune.pipeline.source import Source
from loadtune.records.errors import DescribedError
from loadtune.screen.reading.readings import Reading, ReadingPlan, WorkerSetup
from loadtune.screen.reading.side_effects import generator_digests
from loadtune.screen.reading.worker_check import (
    OTHER_SEED,
    WorkerCheck,
    WorkerReport,
    describe_failure,
    init_worker,
)
from loadtune.state.graph.walk import HELD, Graph
from loadtune.state.sandbox import Sandbox
from loadtune.state.transforms import transform_generators
from loadtune.state.watch import StateWatch
from loadtune.system import torch_internals
from loadtune.system.rng import RngState, seed_rngs


class WorkerEvidence(NamedTuple):
    """What reading in two workers showed."""

    report: WorkerReport[Reading]
    # The paths of the dataset's generators that reach the same state under any base seed.
    replayed: tuple[str, ...] = ()


def first_trouble(report: WorkerReport[Reading]) -> DescribedError | None:
    """The first failure of a worker, or of a read in one."""
    failures = (describe_failure(reading.failure) for reading in report.results if reading.failure)
    return report.trouble or next(failures, None)


class TwoWorkers:
    """Reads in two workers. It starts another pair after a failure, which may have been chance,
    and under another base seed if that alone can tell whether generators repeat each epoch."""

    def __init__(self, sandbox: Sandbox, plan: ReadingPlan, seconds: float) -> None:
        self._start = partial(WorkerCheck, sandbox, partial(_read_in_worker, plan), 2, seconds)
        self._check: WorkerCheck[Reading] = self._start()
        self._may_retry = True
        # Set while the pair with the other base seed is running.
        self._first: WorkerReport[Reading] | None = None

    def poll(self, seconds: float) -> WorkerEvidence | None:
        """Returns the evidence, or None if it needs more than `seconds` more."""
        while (report := self._check.poll(seconds)) is not None:
            if self._first is not None:
                return WorkerEvidence(self._first, _same_in_both(self._first, report))
            if trouble := first_trouble(report):
                if not self._may_retry or trouble.cause == "hang":
                    return WorkerEvidence(report)
                self._check = self._start()
                self._may_retry = False
                continue
            replayed = _replayed_by_init(report)
            if replayed is not None:
                return WorkerEvidence(report, replayed)
            self._check = self._start(OTHER_SEED)
            self._first = report
        return None

    def close(self) -> None:
        self._check.close()


def _replayed_by_init(report: WorkerReport[Reading]) -> tuple[str, ...] | None:
    """The generators that `worker_init_fn` seeds alike in every epoch. None if something else
    seeds one, so that only workers with another base seed can tell."""
    if len(report.results) != 2:
        return ()
    one, other = report.results
    drawn = one.effects.generators
    # Generators that both workers copied are a hazard of their own.
    if not drawn or drawn == other.effects.generators:
        return ()
    is_alike = one.setup.is_reseeded_alike
    if not drawn.keys() <= is_alike.keys():
        return None
    return tuple(path for path in drawn if is_alike[path])


def _same_in_both(first: WorkerReport[Reading], second: WorkerReport[Reading]) -> tuple[str, ...]:
    """The generators that worker 0 brought to the same state both times."""
    if not second.results:
        return ()
    was = first.results[0].effects.generators
    now = second.results[0].effects.generators
    return tuple(path for path in was if now.get(path) == was[path])


def _read_in_worker(plan: ReadingPlan, source: Source, worker: int) -> tuple[Reading, Any]:
    setup = WorkerSetup()
    seeded: dict[str, int] = {}
    if source.worker_init_fn is None:
        init_worker(source, worker)
    else:
        setup.changed_dataset, seeded = _watch_init(source, worker)
    setup.rng_digests = RngState().digests()
    reading, batch = plan.read(source)
    reading.setup = setup
    if reading.has_transform_generators:
        setup.unseeded_transforms = _transform_paths(source) - seeded.keys()
    if worker == 0:
        _repeat_init(source, setup, seeded)
    return reading, batch


def _watch_init(source: Source, worker: int) -> tuple[bool, dict[str, int]]:
    """Calls `worker_init_fn`. Returns whether it changed the dataset, and the digests of the
    dataset's generators that it seeded."""
    watch = StateWatch(Graph.of(source))
    before = generator_digests(source)
    init_worker(source, worker)
    # It may have replaced a generator, so they have to be found again.
    after = generator_digests(source)
    return bool(watch.changes()) or after != before, _changed(before, after)


def _repeat_init(source: Source, setup: WorkerSetup, seeded: dict[str, int]) -> None:
    """Calls `worker_init_fn` under another base seed, as the next epoch would, and notes in `setup`
    which states come out the same. `seeded` is from the first call."""
    if source.worker_init_fn is None:
        return
    before = generator_digests(source) if seeded else {}
    seed_rngs(OTHER_SEED)
    torch_internals.set_worker_seed(OTHER_SEED)
    with contextlib.suppress(Exception):
        source.worker_init_fn(0)
    pairs = zip(RngState().digests(), setup.rng_digests, strict=True)
    setup.has_fixed_seed = any(now == was for now, was in pairs)
    if seeded:
        again = _changed(before, generator_digests(source))
        both = again.keys() & seeded.keys()
        setup.is_reseeded_alike = {path: again[path] == seeded[path] for path in both}


def _changed(before: dict[str, int], after: dict[str, int]) -> dict[str, int]:
    return {path: digest for path, digest in after.items() if digest != before.get(path)}


def _transform_paths(source: Source) -> set[str]:
    own = set(map(id, transform_generators(source)))
    return {node.path for node in Graph.of(source, HELD).nodes if id(node.item) in own}
