"""Collects the screen's evidence without workers. What one reading shows decides the next."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from loadtune.pipeline.keys import Request
from loadtune.pipeline.source import Source
from loadtune.screen.reading.breakdown import Breakdown, time_stages
from loadtune.screen.reading.counting import CountPlan
from loadtune.screen.reading.evidence import Evidence, StateEvidence
from loadtune.screen.reading.readings import Reading, ReadingPlan, take_reading
from loadtune.state.graph.walk import Graph
from loadtune.state.reading import blind_spot, judge_batch, learn_row_rules, too_slow_to_compare
from loadtune.state.watch import StateWatch
from loadtune.system.clock import perf_counter
from loadtune.system.process.failures import ReaderLost

# The first half of the keys are compared, and the rest are timed.
_COMPARED_KEYS = 17
# Timing the parts of a slow sample takes two reads; one more is to spare.
_BREAKDOWN_READS = 3
# A repeated read that takes less than this share of the first may have come from a cache.
_QUICKER_SHARE = 0.5

# Calls a task with a fresh copy of the source, and returns its result, as `Sandbox.run` does.
RunOnCopy = Callable[[Callable[[Source], Any]], Any]


def read_without_workers(
    evidence: Evidence,
    source: Source,
    keys: Sequence[Any],
    run: RunOnCopy,
    deadline: float,
    ignore: Sequence[str],
) -> ReadingPlan | None:
    """Fills in `evidence`. Returns the plan for workers, unless they are already ruled out."""
    plan = ReadingPlan(keys[:_COMPARED_KEYS], deadline=deadline)
    first = _read(run, plan)
    if first.failure is None and not first.uses_device:
        plan = replace(plan, count=len(first.keyed.samples))
        if first.keyed.is_slow and first.keyed.drift():
            # Telling why takes two samples.
            plan = replace(plan, count=2)
            first = _read_whole(run, plan) or first
        if _needs_second(first):
            evidence.second = _read_whole(run, plan)
        keys_read = list(keys[: len(first.keyed.samples) + 1])
        _judge_writes(evidence.state, first, source, keys_read, run)
        _find_blind_spot(evidence.state, first, source, keys_read, run)
        if first.keyed.drift():
            evidence.backwards = _read_whole(run, replace(plan, backwards=True))
            mirrored = [keys_read[0], *reversed(keys_read[1:])]
            evidence.mirrored = _read_whole(run, replace(plan, keys=mirrored))
    evidence.first = first
    if first.uses_device or (first.effects.moved_files and "shared-file" not in ignore):
        return None
    return replace(plan, deadline=math.inf)


def break_down(first: Reading, keys: Sequence[Any], run: RunOnCopy, deadline: float) -> Breakdown:
    """Times the parts of a map-style sample. No hazard depends on it, so short of time it is left
    out."""
    if not first.keyed.samples or perf_counter() + _BREAKDOWN_READS * max(first.seconds) > deadline:
        return Breakdown()
    return run(partial(time_stages, keys=keys[_COMPARED_KEYS:] or keys))


def _read(run: RunOnCopy, plan: ReadingPlan) -> Reading:
    """Takes a reading, with one retry: a read that fails once says nothing about the dataset."""
    task = partial(take_reading, plan)
    try:
        reading = run(task)
        if reading.failure is None or reading.uses_device:
            return reading
    except ReaderLost as error:
        if error.cause == "hang":
            raise
    return run(task)


def _read_whole(run: RunOnCopy, plan: ReadingPlan) -> Reading | None:
    """Takes a reading, or returns None if it fails."""
    reading = _read(run, plan)
    return None if reading.failure else reading


def _needs_second(first: Reading) -> bool:
    """Slow samples get a second reading only if they drift, or a cache may be at work."""
    keyed = first.keyed
    if not keyed.is_slow or keyed.drift():
        return True
    return min(keyed.repeat_seconds) < _QUICKER_SHARE * min(first.seconds)


def _judge_writes(
    state: StateEvidence, first: Reading, source: Source, keys: list[Any], run: RunOnCopy
) -> None:
    """Finds out which of reading's writes are harmless."""
    if not first.effects.changed:
        return
    if source.iterable:
        most = len(first.iterated.samples)
        count = run(CountPlan(math.inf, seed=0, most=most, looks_at_writes=True).read)
        state.left_for_loop = count.left_for_loop
        state.memo.scratch = count.written
    else:
        request = Request(0, keys if source.batched else keys[0], 0)
        state.left_for_loop, state.memo = run(partial(judge_batch, request, state.memo))


def _find_blind_spot(
    state: StateEvidence, first: Reading, source: Source, keys: list[Any], run: RunOnCopy
) -> None:
    """Finds out whether all the state that reading uses can be compared for each batch."""
    memo = state.memo
    graph = Graph.of(source, skipped=memo.scratch, shallow=memo.caches)
    memo.row_rules = {}
    if StateWatch(graph, compares_large=False).large and not source.iterable:
        items = list(map(source.item_for, keys))
        memo.row_rules = run(partial(learn_row_rules, items, memo))
    watch = StateWatch(graph, by_row=memo.row_rules.keys())
    batch_seconds = statistics.median(first.seconds) * (source.batch_size or 1)
    state.blind_spot = blind_spot(watch) or too_slow_to_compare(watch, watch.seconds, batch_seconds)
