"""Runs the screen. It can be waited for, or polled from a training loop."""

import math
import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from loadtune.pipeline.source import Source
from loadtune.records.config import Config
from loadtune.records.errors import LoadtuneError, describe_error
from loadtune.records.findings import Hazard, finding, own_fault
from loadtune.records.log import log
from loadtune.records.record import Savings
from loadtune.screen.checks import common, static
from loadtune.screen.collecting import Keys, Run, break_down, read_without_workers, take_reading
from loadtune.screen.device_use import is_on_device
from loadtune.screen.evidence import Evidence, Verdict
from loadtune.screen.in_workers import TwoWorkers
from loadtune.screen.readings import ReadingPlan
from loadtune.screen.tensors import plain_tensors
from loadtune.state.files import seccomp
from loadtune.state.files.guard import WriteStopped
from loadtune.state.sandbox import (
    WRITES_FILES,
    ConnectionUsed,
    ForkedCopy,
    Sandbox,
    TaskError,
    shared_memory_was_found,
)
from loadtune.state.summary import shapes_of
from loadtune.system.clock import perf_counter
from loadtune.system.process import fork, hangs
from loadtune.system.process.failures import ReaderLost
from loadtune.system.process.workers import POLL_SECONDS, OutOfTime

# Rule of thumb: when two forked workers count as hung.
_FORKED_WORKER_SECONDS = 3.0
# A screen that nobody polls ends itself, this long after whoever does poll would have ended it.
_ORPHAN_SECONDS = 1.0


class ScreenOptions(NamedTuple):
    """The user's settings, the findings that they overrule, and what the screen may do."""

    baseline: Config
    ignore: tuple[str, ...] = ()
    # Whether a screen that cannot fork makes the slow checks in workers.
    spawns: bool = True
    # Whether it may read a copy in this process, for which it borrows the global generators.
    reads_here: bool = True
    # Tries the levers that rewire a sample, on the screen's copies; and whether that is all to do.
    cache_trial: Callable[..., Savings | None] | None = None
    only_rehearses: bool = False
    # Whether the user's workers are torch's own, in which transforms' generators are not seeded.
    judges_stock: bool = True

    def read(
        self, evidence: Evidence, source: Source, keys: Keys, run: Run, deadline: float
    ) -> ReadingPlan | None:
        if self.only_rehearses:
            return None
        plan = read_without_workers(evidence, source, keys, run, deadline, self.ignore)
        seeds_transforms = not (self.judges_stock or source.worker_init_fn)
        return plan and replace(plan, seeds_transforms=seeds_transforms)

    def measure(self, evidence: Evidence, keys: Keys, run: Run, deadline: float) -> None:
        """What comes after the checks, in the time that they leave."""
        first = evidence.first
        is_readable = first is not None and not (first.failure or first.uses_device)
        if self.cache_trial is not None and (is_readable or self.only_rehearses):
            evidence.savings = self.cache_trial(run, keys, first, deadline - perf_counter())
        break_down(evidence, keys, run, deadline)


class Screening:
    """`keys` are a few that the sampler gives. After `seconds`, the screen gives up."""

    def __init__(self, source: Source, keys: Keys, terms: ScreenOptions, seconds: float) -> None:
        self._source = source
        self._terms = terms
        self._seconds = seconds
        self._deadline = perf_counter() + seconds
        self._sandbox = Sandbox(source, forks=True, guards_files=WRITES_FILES not in terms.ignore)
        self._verdict = Verdict()
        self._evidence: Evidence | None = None
        self._child: ForkedCopy | None = None
        self._worker_check: TwoWorkers | None = None
        with self._faults_owned():
            self._begin(keys)

    def poll(self, seconds: float = 0.0) -> Verdict | None:
        """The verdict, or None if it needs more than `seconds` more."""
        with self._faults_owned():
            if self._child is not None and not self._hear_child(self._child, seconds):
                return None
            if self._worker_check is not None and self._evidence is not None:
                self._evidence.workers = self._worker_check.poll(seconds)
                if self._evidence.workers is None:
                    return None
            self.close()
            evidence = self._evidence
            self._evidence = None
            if evidence is not None and self._terms.only_rehearses:
                self._verdict.savings = evidence.savings
            elif evidence is not None:
                common.judge(evidence, self._source, self._terms.baseline, self._verdict)
            if not self._terms.judges_stock:
                self._verdict.hazards = [h for h in self._verdict.hazards if not h.is_stock_only]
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

    @contextmanager
    def _faults_owned(self) -> Iterator[None]:
        """The dataset's errors arrive as evidence. Any that is raised here is loadtune's own."""
        try:
            yield
        except WriteStopped as stopped:
            self.close()
            self._verdict.stop = stopped.finding
            self._evidence = None
        except Exception as error:
            log.debug("The screen failed", exc_info=True)
            self.close()
            self._verdict = Verdict(stop=own_fault(error))
            self._evidence = None

    def _begin(self, keys: Keys) -> None:
        source = self._source
        ignore = self._terms.ignore
        self._verdict = verdict = static.inspect(source, ignore)
        if verdict.refusal or verdict.stop:
            return
        tensors = plain_tensors(source) or ()
        if on_device := any(map(is_on_device, tensors)):
            verdict.rule_out_device_data("The dataset's tensors are not on the CPU.")
        if on_device or (tensors and source.worker_init_fn is None):
            verdict.outline = shapes_of(tensors)
        elif cause := static.no_room_for_children():
            verdict.stop = cause
        elif verdict.forkable:
            work = partial(_supervise, self._sandbox, keys, self._deadline, self._terms)
            self._child = ForkedCopy(self._sandbox, work)
        elif self._terms.reads_here:
            self._look_in_process(keys)
        else:
            message = (
                "The screen would have to read in this process, which is not safe from a thread."
            )
            verdict.stop = finding("not-screened", message)
        if cause := static.unsendable_keys(keys):
            verdict.hazards.append(Hazard(cause, max_workers=0))
            verdict.forkable = False

    def _hear_child(self, child: ForkedCopy, seconds: float) -> bool:
        try:
            message = child.receive(seconds)
        except ReaderLost as error:
            message = Evidence(crash=str(error))
        if isinstance(message, Evidence):
            self._evidence = message
        elif perf_counter() > self._deadline + POLL_SECONDS:
            self._give_up(hangs.waiting_location(hangs.descendants(child.pid)))
        else:
            return False
        return True

    def _give_up(self, location: str = "") -> None:
        self._verdict.stalled_at = location
        standing = f" It stood{location}." if location else ""
        self._verdict.stop = finding(
            "too-slow",
            f"Checking a few samples took over {self._seconds:.3g} s.{standing} Tuning needs a "
            f"budget of at least {10 * self._seconds:.0f} s.",
            budget=10 * self._seconds,
        )

    def _look_in_process(self, keys: Keys) -> None:
        source = self._source
        verdict = self._verdict
        ignore = self._terms.ignore
        verdict.stop = static.no_room_for_copy(source)
        if verdict.stop:
            return
        self._look_for_native_writes(keys)
        sandbox = replace(self._sandbox, forks=False)
        run = partial(sandbox.run, deadline=self._deadline)
        evidence = Evidence()
        try:
            plan = self._terms.read(evidence, source, keys, run, self._deadline)
            self._terms.measure(evidence, keys, run, self._deadline)
        except OutOfTime:
            self._give_up()
        except WriteStopped:
            raise
        except TaskError as error:
            verdict.stop = own_fault(str(error))
        except LoadtuneError as error:
            verdict.refusal = str(error)
        except Exception as error:
            verdict.refusal = (
                f"Tuning here reads a copy of the dataset, and copying it raised "
                f"{describe_error(error)}. Make it picklable."
            )
        else:
            self._evidence = evidence
            is_open = all(hazard.finding.code in ignore for hazard in verdict.hazards)
            if plan is not None and self._terms.spawns and is_open:
                self._worker_check = TwoWorkers(sandbox, plan, self._deadline - perf_counter())

    def _look_for_native_writes(self, keys: Keys) -> None:
        """In this process, C libraries and commands cannot be stopped. In a fork they can, so one
        reads first. Whatever else befalls it says nothing of the dataset."""
        can_fork = not multiprocessing.current_process().daemon
        if self._sandbox.guards_files and seccomp.is_available() and can_fork:
            deadline = min(self._deadline, perf_counter() + _FORKED_WORKER_SECONDS)
            with suppress(OutOfTime, ReaderLost, ConnectionUsed, TaskError):
                self._sandbox.run(partial(take_reading, ReadingPlan(keys)), deadline)


def _supervise(
    sandbox: Sandbox, keys: Keys, deadline: float, terms: ScreenOptions, pipe: fork.Pipe
) -> None:
    began = perf_counter()
    evidence = Evidence(shares_memory=shared_memory_was_found())
    run = partial(sandbox.run, deadline=deadline + _ORPHAN_SECONDS)
    try:
        if plan := terms.read(evidence, sandbox.source, keys, run, math.inf):
            now = perf_counter()
            patience = min(deadline - now, _FORKED_WORKER_SECONDS + 4 * (now - began))
            evidence.workers = TwoWorkers(sandbox, plan, patience).poll(patience + 1)
        terms.measure(evidence, keys, run, deadline)
    except OutOfTime:
        return pipe.send(None)
    except ConnectionUsed:
        evidence.used_connection = True
    except ReaderLost as error:
        evidence.first = None
        if error.cause == "hang":
            evidence.hang = str(error)
        else:
            evidence.crash = str(error)
    except Exception as error:
        evidence.own_error = str(error) if isinstance(error, TaskError) else describe_error(error)
    pipe.send(evidence)
