"""The readings that the screen takes with no workers. Each one may call for the next."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from loadtune.pipeline.source import Source
from loadtune.screen import map_checks
from loadtune.screen.accumulation import Accumulation
from loadtune.screen.breakdown import time_stages
from loadtune.screen.evidence import Evidence, Writes
from loadtune.screen.readings import Reading, ReadingPlan
from loadtune.screen.state_watch import StateWatch, used_by
from loadtune.system.failures import ReaderLost
from loadtune.system.rng import seed_rngs

# Half of the keys.
_COMPARED_KEYS = 17

Keys = Sequence[Any]
Task = Callable[[Source], Any]


def read_without_workers(
    evidence: Evidence,
    source: Source,
    keys: Keys,
    run: Callable[[Task], Any],
    deadline: float,
    ignore: Sequence[str],
) -> ReadingPlan | None:
    """Fills in `evidence`; `run` gives each task a fresh copy. Returns the plan for workers,
    unless they are already ruled out."""

    def read(plan: ReadingPlan, task: Callable[[ReadingPlan, Source], Reading] = _read) -> Reading:
        """A read that fails once says nothing about the dataset."""
        with contextlib.suppress(ReaderLost):
            if (reading := run(partial(task, plan))).failure is None or reading.uses_device:
                return reading
        return run(partial(task, plan))

    def if_whole(reading: Reading) -> Reading | None:
        return None if reading.failure else reading

    plan = ReadingPlan(keys[:_COMPARED_KEYS], deadline=deadline)
    evidence.first = first = read(plan, _read_and_watch)
    if first.uses_device:
        return None
    if first.failure is None:
        plan = replace(plan, count=len(first.first))
        evidence.second = if_whole(read(plan))
        if first.wrote:
            count = min(len(first.first or first.sequence), _COMPARED_KEYS)
            evidence.writes = run(partial(_sort_writes, plan, count))
        if map_checks.drift(first):
            evidence.backwards = if_whole(read(replace(plan, backwards=True)))
            mirrored = [keys[0], *reversed(keys[1 : len(first.first) + 1])]
            evidence.mirrored = if_whole(read(replace(plan, keys=mirrored)))
        if not source.iterable:
            evidence.stages = run(partial(time_stages, keys=keys[_COMPARED_KEYS:] or keys))
    if first.effects.moved_files and "shared-file" not in ignore:
        return None
    return replace(plan, deadline=math.inf)


def _read(plan: ReadingPlan, source: Source) -> Reading:
    seed_rngs(0)
    return plan(source)[0]


def _read_and_watch(plan: ReadingPlan, source: Source) -> Reading:
    watch = StateWatch(used_by(source))
    reading = _read(plan, source)
    reading.wrote = bool(watch.changes(thorough=True))
    return reading


def _sort_writes(plan: ReadingPlan, count: int, source: Source) -> Writes:
    accumulation = Accumulation(source, set(), quick=False)
    read_first, read_all = (partial(plan.read_as_batch, source, n) for n in (1, count))
    accumulation.before()
    batch = None
    # The dataset's errors are for the other readings to report.
    with contextlib.suppress(Exception):
        batch = read_all()[1]
    piling = accumulation.after(batch, read_first, read_all)
    return Writes(piling, frozenset(accumulation.scratch), frozenset(accumulation.caches))
