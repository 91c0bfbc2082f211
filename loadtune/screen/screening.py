"""Runs the screen. It can be waited for, or polled from a training loop."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from loadtune.pipeline.source import Source
from loadtune.records.config import Config
from loadtune.records.errors import LoadtuneError, describe_error
from loadtune.records.findings import finding
from loadtune.screen import checks, map_checks, static_checks
from loadtune.screen.breakdown import time_stages
from loadtune.screen.copies import protected
from loadtune.screen.device_use import is_on_device
from loadtune.screen.evidence import Evidence, Verdict
from loadtune.screen.objects import array_addresses, walk
from loadtune.screen.readings import Reading, ReadingPlan
from loadtune.screen.summary import shapes_of
from loadtune.screen.tensors import plain_tensors
from loadtune.screen.worker_check import WorkerCheck
from loadtune.system import fork
from loadtune.system.failures import ReaderLost
from loadtune.system.rng import seed_rngs
from loadtune.system.workers import NOTHING, POLL_SECONDS, OutOfTime

# Half of the keys; and, as a rule of thumb, when two forked workers count as hung.
_COMPARED_KEYS, _FORKED_WORKER_SECONDS = 17, 3.0

Keys = Sequence[Any]
Task = Callable[[Source], Any]


class Screening:
    """`keys` are a few that the sampler gives. After `seconds`, the screen gives up.

    Without `spawns`, a screen that cannot fork leaves out the slow checks in workers.
    """

    def __init__(
        self, source: Source, keys: Keys, baseline: Config, seconds: float, spawns: bool = True
    ) -> None:
        self._source, self._baseline, self._seconds = source, baseline, seconds
        self._deadline = time.perf_counter() + seconds
        self._verdict = verdict = static_checks.inspect(source)
        self._evidence: Evidence | None = None
        self._child: fork.Child | None = None
        self._worker_check: WorkerCheck | None = None
        if verdict.refusal or verdict.stop:
            return
        tensors = plain_tensors(source) or ()
        if on_device := any(map(is_on_device, tensors)):
            verdict.rule_out_device_data("The dataset's tensors are not on the CPU.")
        if on_device or (tensors and source.worker_init_fn is None):
            verdict.outline = shapes_of(tensors)
            return
        if verdict.forkable:
            self._child = fork.Child(partial(_supervise, source, keys, self._deadline))
        else:
            self._look_in_process(keys, spawns)

    def poll(self, seconds: float = 0.0) -> Verdict | None:
        """The verdict, or None if it needs more than `seconds` more."""
        if self._child is not None and not self._hear_child(self._child, seconds):
            return None
        if self._worker_check is not None and self._evidence is not None:
            self._evidence.workers = self._worker_check.poll(seconds)
            if self._evidence.workers is None:
                return None
        self.close()
        evidence, self._evidence = self._evidence, None
        if evidence is not None:
            checks.judge(evidence, self._source, self._baseline, self._verdict)
        return self._verdict

    def wait(self) -> Verdict:
        try:
            while (verdict := self.poll(POLL_SECONDS)) is None:
                pass
            return verdict
        finally:
            self.close()

    def close(self) -> None:
        for running in (self._child, self._worker_check):
            if running is not None:
                running.close()
        self._child = self._worker_check = None

    def _hear_child(self, child: fork.Child, seconds: float) -> bool:
        try:
            message = child.receive(seconds)
        except ReaderLost as error:
            message = Evidence(crash=str(error))
        if message is not NOTHING:
            self._evidence = message
        elif time.perf_counter() > self._deadline + POLL_SECONDS:
            self._give_up()
        else:
            return False
        return True

    def _give_up(self) -> None:
        self._verdict.stop = finding(
            "too-slow",
            f"A few samples took over {self._seconds:.3g} s to read. Tuning needs a budget of "
            f"at least {10 * self._seconds:.0f} s.",
            budget=10 * self._seconds,
        )

    def _look_in_process(self, keys: Keys, spawns: bool) -> None:
        source, verdict = self._source, self._verdict
        verdict.stop = static_checks.no_room_for_copy(source)
        if verdict.stop:
            return

        def run(task: Task) -> Any:
            if time.perf_counter() > self._deadline:
                raise OutOfTime
            with protected(source) as twin:
                return task(twin)

        evidence = Evidence()
        try:
            plan = _read_without_workers(evidence, source, keys, run, self._deadline)
        except OutOfTime:
            self._give_up()
        except LoadtuneError as error:
            verdict.refusal = str(error)
        except Exception as error:
            verdict.refusal = (
                f"Tuning here reads a copy of the dataset, and copying it raised "
                f"{describe_error(error)}. Make it picklable."
            )
        else:
            self._evidence = evidence
            if plan is not None and spawns and not verdict.hazards:
                seconds = self._deadline - time.perf_counter()
                self._worker_check = WorkerCheck(source, plan, 2, seconds)


def _read_without_workers(
    evidence: Evidence, source: Source, keys: Keys, run: Callable[[Task], Any], deadline: float
) -> ReadingPlan | None:
    """Fills in `evidence`. Returns the plan for workers, unless they are already ruled out."""
    plan = ReadingPlan(keys[:_COMPARED_KEYS], deadline=deadline)
    evidence.first = first = run(partial(_read, plan))
    if first.uses_device:
        return None
    if first.failure is None:
        plan = replace(plan, count=len(first.first))
        evidence.second = run(partial(_read, plan))
        if map_checks.drift(first):
            evidence.backwards = run(partial(_read, replace(plan, backwards=True)))
        if not source.iterable:
            evidence.stages = run(partial(time_stages, keys=keys[_COMPARED_KEYS:] or keys))
    return None if first.effects.moved_files else replace(plan, deadline=math.inf)


def _read(plan: ReadingPlan, source: Source) -> Reading:
    seed_rngs(0)
    return plan(source)[0]


class _Tripped(Exception):
    """Reading took something from a socket or pipe of the user's."""


def _supervise(source: Source, keys: Keys, deadline: float, pipe: fork.Pipe) -> None:
    began = time.perf_counter()
    evidence = Evidence(shares_memory=fork.own_memory(array_addresses(walk(source))))
    tripwire = fork.Tripwire(pipe)

    def run(task: Task) -> Any:
        child = fork.Child(lambda back: back.send(task(source)), own_group=False)
        try:
            while (answer := child.receive(POLL_SECONDS)) is NOTHING and not tripwire.tripped:
                pass
        finally:
            child.close()
            if tripwire.tripped:
                raise _Tripped
        return answer

    try:
        if plan := _read_without_workers(evidence, source, keys, run, math.inf):
            now = time.perf_counter()
            patience = min(deadline - now, _FORKED_WORKER_SECONDS + 4 * (now - began))
            evidence.workers = WorkerCheck(source, plan, 2, patience).poll(patience + 1)
    except _Tripped:
        evidence.used_connection = True
    except ReaderLost as error:
        evidence.first, evidence.crash = None, str(error)
    pipe.send(evidence)
