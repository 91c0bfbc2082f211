"""The readings that the screen takes with no workers. Each one may call for the next."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from loadtune.pipeline.keys import Request
from loadtune.pipeline.source import Source
from loadtune.screen.breakdown import time_stages
from loadtune.screen.checks import map_style
from loadtune.screen.counting import CountPlan
from loadtune.screen.evidence import Evidence
from loadtune.screen.readings import Reading, ReadingPlan
from loadtune.state.graph.walk import Graph
from loadtune.state.reading import blind_spot, judge_batch, learn_row_rules, too_slow_to_compare
from loadtune.state.watch import StateWatch
from loadtune.system.clock import perf_counter
from loadtune.system.process.failures import ReaderLost
from loadtune.system.rng import seed_rngs

# Half of the keys.
_COMPARED_KEYS = 17
# Of a slow sample: two, and one to spare.
_BREAKDOWN_READS = 3

Keys = Sequence[Any]
Task = Callable[[Source], Any]
Run = Callable[[Task], Any]


def read_without_workers(
    evidence: Evidence, source: Source, keys: Keys, run: Run, deadline: float, ignore: Sequence[str]
) -> ReadingPlan | None:
    """Fills in `evidence`; `run` gives each task a fresh copy. Returns the plan for workers,
    unless they are already ruled out."""

    def read(plan: ReadingPlan) -> Reading:
        """A read that fails once says nothing about the dataset."""
        try:
            reading = run(partial(take_reading, plan))
            if reading.failure is None or reading.uses_device:
                return reading
        except ReaderLost as error:
            if error.cause == "hang":
                raise
        return run(partial(take_reading, plan))

    def if_whole(reading: Reading) -> Reading | None:
        return None if reading.failure else reading

    plan = ReadingPlan(keys[:_COMPARED_KEYS], deadline=deadline)
    evidence.first = first = read(plan)
    if first.uses_device:
        return None
    if first.failure is None:
        plan = replace(plan, count=len(first.first))
        if first.is_slow and map_style.drift(first):
            # Telling why takes two samples.
            plan = replace(plan, count=2)
            evidence.first = first = if_whole(read(plan)) or first
        if not first.is_slow or map_style.drift(first) or map_style.is_quicker_again(first):
            evidence.second = if_whole(read(plan))
        _look_at_state(evidence, first, source, keys, run)
        if map_style.drift(first):
            evidence.backwards = if_whole(read(replace(plan, backwards=True)))
            mirrored = [keys[0], *reversed(keys[1 : len(first.first) + 1])]
            evidence.mirrored = if_whole(read(replace(plan, keys=mirrored)))
    if first.effects.moved_files and "shared-file" not in ignore:
        return None
    return replace(plan, deadline=math.inf)


def break_down(evidence: Evidence, keys: Keys, run: Run, deadline: float) -> None:
    """Times the parts of a sample. It bears on no verdict, so it is left out if time is short."""
    first = evidence.first
    if first is None or first.failure or first.uses_device or not first.first:
        return
    if perf_counter() + _BREAKDOWN_READS * max(first.seconds) < deadline:
        evidence.stages = run(partial(time_stages, keys=keys[_COMPARED_KEYS:] or keys))


def take_reading(plan: ReadingPlan, source: Source) -> Reading:
    seed_rngs(0)
    return plan(source)[0]


def _look_at_state(
    evidence: Evidence, first: Reading, source: Source, keys: Keys, run: Run
) -> None:
    """Whether reading's writes are harmless, and whether all that it uses can be compared."""
    keys = list(keys[: len(first.first) + 1])
    if first.effects.changed and source.iterable:
        count = run(CountPlan(math.inf, 0, most=len(first.sequence), looks_at_writes=True))[0]
        evidence.left_for_loop = count.left_for_loop
        evidence.memo.scratch = count.written
    elif first.effects.changed:
        request = Request(0, keys if source.batched else keys[0], 0)
        evidence.left_for_loop, evidence.memo = run(partial(judge_batch, request, evidence.memo))
    graph = Graph.of(source, skipped=evidence.memo.scratch, shallow=evidence.memo.caches)
    evidence.memo.row_rules = {}
    if StateWatch(graph, compares_large=False).large and not source.iterable:
        items = list(map(source.item_for, keys))
        evidence.memo.row_rules = run(partial(learn_row_rules, items, evidence.memo))
    watch = StateWatch(graph, by_row=evidence.memo.row_rules.keys())
    batch_seconds = statistics.median(first.seconds) * (source.batch_size or 1)
    evidence.blind_spot = blind_spot(watch) or too_slow_to_compare(
        watch, watch.seconds, batch_seconds
    )
