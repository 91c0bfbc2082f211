"""Times one step of a transform, and tests whether it gives the same output every time."""

from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

from loadtune.cache.samples.codec import Packed, pack, strict_digest, unpack
from loadtune.cache.samples.transforms.chains import Step
from loadtune.cache.samples.transforms.cuts import TransformCuts
from loadtune.state.graph.walk import Graph
from loadtune.state.watch import StateWatch
from loadtune.system.clock import perf_counter, thread_time

# Rules of thumb: how long a step that keeps a count is called, to see whether it ever draws.
_MOST_REPEATS = 1024
_REPEATING_SECONDS = 0.25


class StepRun(NamedTuple):
    """One call of a step, with its CPU time."""

    output: Any
    seconds: float
    is_random: bool = False


def run_step(step: Step, value: Any) -> StepRun:
    began = thread_time()
    output = step(value)
    return StepRun(output, thread_time() - began)


def watch_of(item: object) -> StateWatch:
    """A watch that tells whether anything that `item` holds has changed."""
    return StateWatch(Graph({"item": item}), compares_large=False)


class StepTester:
    """Runs steps to see whether they are random. If it `is_brief`, it repeats as few as it can."""

    def __init__(self, cuts: TransformCuts, is_brief: bool) -> None:
        self._cuts = cuts
        self._is_brief = is_brief
        # The ids of the steps that have been seen to change their own state.
        self._stateful: set[int] = set()

    def run(self, step: Step, value: Any) -> StepRun:
        packed = None
        # If this fails, a recording will say so, should the cut fall here.
        with suppress(Exception):
            packed = pack(value)
        draws = self._cuts.draws
        watch = watch_of(step)
        mark = draws.mark()
        # Watching closely slows a step, so a thorough test leaves it to the untimed repeats.
        with draws.tracing_calls() if self._is_brief else nullcontext():
            run = run_step(step, value)
        if draws.mark() != mark:
            return run._replace(is_random=True)
        repeats = 0 if self._is_brief else 1
        if watch.changes() and id(step) not in self._stateful:
            self._stateful.add(id(step))
            # A count cannot be run up in time on a step that is slow itself.
            if run.seconds < _REPEATING_SECONDS / 4:
                repeats = _MOST_REPEATS
        if packed is None or repeats == 0:
            return run
        return run._replace(is_random=not self._is_repeatable(step, packed, repeats))

    def _is_repeatable(self, step: Step, packed: Packed, repeats: int) -> bool:
        """Whether it draws nothing, and gives the same output for copies of the same input."""
        try:
            first = unpack(iter(packed))
        except Exception:
            return True
        draws = self._cuts.draws
        mark = draws.mark()
        with draws.tracing_calls():
            expected = strict_digest(step(first))
        until = perf_counter() + _REPEATING_SECONDS
        for _ in range(repeats):
            if draws.mark() != mark or strict_digest(step(unpack(iter(packed)))) != expected:
                return False
            if perf_counter() > until:
                break
        return draws.mark() == mark
