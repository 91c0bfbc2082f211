"""Runs the screen. It can be waited for, or polled from a training loop."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from loadtune.pipeline.source import Source
from loadtune.records.config import Config
from loadtune.records.findings import Hazard, finding, own_fault
from loadtune.records.log import log
from loadtune.records.record import Savings, WorkerGains
from loadtune.screen import copies
from loadtune.screen.checks import common, static
from loadtune.screen.checks.verdict import Verdict
from loadtune.screen.reading.collecting import RunOnCopy, break_down, read_without_workers
from loadtune.screen.reading.device_use import is_on_device
from loadtune.screen.reading.evidence import Abort, AbortKind, Evidence
from loadtune.screen.reading.in_workers import TwoWorkers
from loadtune.screen.reading.readings import Reading, ReadingPlan
from loadtune.screen.tensors import plain_tensors
from loadtune.state.files.guard import WriteStopped
from loadtune.state.sandbox import (
    WRITES_FILES,
    ConnectionUsed,
    ForkedCopy,
    Sandbox,
    TaskError,
    shared_memory_was_found,
)
from loadtune.state.values.summary import shapes_of
from loadtune.system.clock import perf_counter
from loadtune.system.process import fork, hangs
from loadtune.system.process.failures import ReaderLost
from loadtune.system.process.workers import POLL_SECONDS, OutOfTime

# A screen that nobody polls ends itself, this long after its deadline.
_ORPHAN_SECONDS = 1.0
# Rule of thumb: a prediction of what workers would gain is worth no more time.
_GAINS_SECONDS = 1.5


class ScreenOptions(NamedTuple):
    """The user's settings, the findings that they overrule, and what the screen may do."""

    baseline: Config
    ignore: tuple[str, ...] = ()
    # Whether a screen that cannot fork tries workers too, which takes seconds.
    spawns: bool = True
    # Whether it may read a copy in this process, for which it borrows the global generators.
    reads_here: bool = True
    # Called after the checks, so that it too runs in the background. It takes a way to run tasks
    # on copies, the keys, the first reading and the seconds left.
    cache_trial: (
        Callable[[RunOnCopy, Sequence[Any], Reading | None, float], Savings | None] | None
    ) = None
    # Whether the user's workers are torch's own, in which transforms' generators are not seeded.
    judges_stock: bool = True
    # Called last, and only in a forked child. In place of the reading, it takes a sample's seconds.
    gains_trial: Callable[[RunOnCopy, Sequence[Any], float, float], WorkerGains] | None = None


class Screening:
    """One run of the screen, on a few of the sampler's `keys`. It gives up after `seconds`.

    Where it can, it collects its evidence in a forked child, and does not block the caller.
    """

    def __init__(
        self, source: Source, keys: Sequence[Any], options: ScreenOptions, seconds: float
    ) -> None:
        self._source = source
        self._options = options
        self._seconds = seconds
        self._deadline = perf_counter() + seconds
        self._verdict = Verdict()
        # Evidence that is still to be judged.
        self._evidence: Evidence | None = None
        self._child: ForkedCopy | None = None
        self._workers: TwoWorkers | None = None
        with self._errors_as_verdict():
            self._begin(keys)

    def poll(self, seconds: float = 0.0) -> Verdict | None:
        """Returns the verdict, or None if it needs more than `seconds` more."""
        with self._errors_as_verdict():
            if self._child is not None and not self._poll_child(self._child, seconds):
                return None
            if self._workers is not None and self._evidence is not None:
                self._evidence.workers = self._workers.poll(seconds)
                if self._evidence.workers is None:
                    return None
            self.close()
            self._judge()
        return self._verdict

    def wait(self) -> Verdict:
        try:
            while (verdict := self.poll(POLL_SECONDS)) is None:
                pass
            return verdict
        finally:
            self.close()

    def close(self) -> None:
        """Ends any process that the screen has running."""
        for running in (self._child, self._workers):
            if running is not None:
                running.close()
        self._child = None
        self._workers = None

    @contextmanager
    def _errors_as_verdict(self) -> Iterator[None]:
        """Ends the screen on an exception, and makes that the verdict's `stop`."""
        try:
            yield
        except WriteStopped as stopped:
            self.close()
            self._verdict.stop = stopped.finding
            self._evidence = None
        except Exception as error:
            # The dataset's errors arrive as evidence, so this one is loadtune's own.
            log.debug("The safety check failed", exc_info=True)
            self.close()
            self._verdict = Verdict(stop=own_fault(error))
            self._evidence = None

    def _begin(self, keys: Sequence[Any]) -> None:
        source = self._source
        verdict = static.inspect(source, self._options.ignore)
        self._verdict = verdict
        if verdict.refusal or verdict.stop:
            return
        tensors = plain_tensors(source) or ()
        on_device = any(map(is_on_device, tensors))
        if on_device:
            verdict.rule_out_device_data("The dataset's tensors are not on the CPU.")
        if on_device or (tensors and source.worker_init_fn is None):
            # Reading would show nothing more.
            verdict.traits.outline = shapes_of(tensors)
        else:
            self._start_reading(keys)
        if found := static.unsendable_keys(keys):
            verdict.hazards.append(Hazard(found, max_workers=0))
            verdict.forkable = False

    def _start_reading(self, keys: Sequence[Any]) -> None:
        options = self._options
        verdict = self._verdict
        verdict.stop = copies.why_no_copy(self._source, verdict.forkable, options.reads_here)
        if verdict.stop:
            return
        sandbox = Sandbox(self._source, verdict.forkable, WRITES_FILES not in options.ignore)
        if sandbox.forks:
            work = partial(_collect_in_child, sandbox, keys, options, self._deadline)
            self._child = ForkedCopy(sandbox, work)
        else:
            self._collect_in_process(sandbox, keys)

    def _poll_child(self, child: ForkedCopy, seconds: float) -> bool:
        """Waits up to `seconds` for the child's evidence. Returns whether the waiting is over."""
        try:
            message = child.receive(seconds)
        except ReaderLost as error:
            message = Evidence(abort=Abort(AbortKind.CRASH, str(error)))
        if isinstance(message, Evidence):
            self._evidence = message
        elif perf_counter() > self._deadline + POLL_SECONDS:
            self._give_up(hangs.waiting_location(hangs.descendants(child.pid)))
        else:
            return False
        return True

    def _collect_in_process(self, sandbox: Sandbox, keys: Sequence[Any]) -> None:
        """Reads copies in this process, which blocks, and then starts the workers."""
        options = self._options
        verdict = self._verdict
        deadline = self._deadline
        copies.stop_native_writes(sandbox, keys, deadline)
        run = partial(sandbox.run, deadline=deadline)
        evidence = Evidence()
        try:
            plan = _read(evidence, self._source, keys, run, options, deadline)
            _measure(evidence, keys, run, options, deadline)
        except OutOfTime:
            self._give_up()
        except WriteStopped:
            raise
        except TaskError as error:
            verdict.stop = own_fault(error)
        except Exception as error:
            verdict.refusal = copies.describe_copy_error(error)
        else:
            self._evidence = evidence
            if plan and options.spawns and not verdict.has_hazard_beyond(options.ignore):
                self._workers = TwoWorkers(sandbox, plan, deadline - perf_counter())

    def _judge(self) -> None:
        verdict = self._verdict
        if self._evidence is not None:
            common.judge(self._evidence, self._source, self._options.baseline, verdict)
            self._evidence = None
        if not self._options.judges_stock:
            verdict.hazards = [hazard for hazard in verdict.hazards if not hazard.is_stock_only]

    def _give_up(self, location: str = "") -> None:
        self._verdict.stalled_at = location
        where = f" It stood{location}." if location else ""
        self._verdict.stop = finding(
            "too-slow",
            f"Checking a few samples took over {self._seconds:.3g} s.{where} Tuning needs a "
            f"budget of at least {10 * self._seconds:.0f} s.",
            budget=10 * self._seconds,
        )


def _collect_in_child(
    sandbox: Sandbox, keys: Sequence[Any], options: ScreenOptions, deadline: float, pipe: fork.Pipe
) -> None:
    """Sends the evidence, or None if time ran out. It forks again for each reading."""
    began = perf_counter()
    evidence = Evidence()
    evidence.state.shares_memory = shared_memory_was_found()
    run = partial(sandbox.run, deadline=deadline + _ORPHAN_SECONDS)
    try:
        # A fork can be killed, so its reading needs no deadline of its own.
        if plan := _read(evidence, sandbox.source, keys, run, options, math.inf):
            now = perf_counter()
            timeout = min(deadline - now, copies.FORKED_READING_SECONDS + 4 * (now - began))
            evidence.workers = TwoWorkers(sandbox, plan, timeout).poll(timeout + 1)
        _measure(evidence, keys, run, options, deadline)
        _measure_gains(evidence, keys, run, options, deadline)
    except OutOfTime:
        pipe.send(None)
        return
    except ConnectionUsed:
        evidence.abort = Abort(AbortKind.CONNECTION)
    except ReaderLost as error:
        kind = AbortKind.HANG if error.cause == "hang" else AbortKind.CRASH
        evidence.abort = Abort(kind, str(error))
    except Exception as error:
        evidence.own_error = own_fault(error)
    pipe.send(evidence)


def _read(
    evidence: Evidence,
    source: Source,
    keys: Sequence[Any],
    run: RunOnCopy,
    options: ScreenOptions,
    deadline: float,
) -> ReadingPlan | None:
    """Takes the readings without workers. Returns the plan for workers, if they are to be tried."""
    plan = read_without_workers(evidence, source, keys, run, deadline, options.ignore)
    if plan is None:
        return None
    return replace(plan, seeds_transforms=not (options.judges_stock or source.worker_init_fn))


def _measure(
    evidence: Evidence, keys: Sequence[Any], run: RunOnCopy, options: ScreenOptions, deadline: float
) -> None:
    """Runs the cache trial and times a sample's parts, in the time that the checks have left."""
    first = evidence.first
    if first is None or first.failure or first.uses_device:
        return
    if options.cache_trial is not None:
        evidence.savings = options.cache_trial(run, keys, first, deadline - perf_counter())
    evidence.breakdown = break_down(first, keys, run, deadline)


def _measure_gains(
    evidence: Evidence, keys: Sequence[Any], run: RunOnCopy, options: ScreenOptions, deadline: float
) -> None:
    first = evidence.first
    if options.gains_trial is None or first is None or first.failure or first.uses_device:
        return
    seconds = min(_GAINS_SECONDS, (deadline - perf_counter()) / 2)
    evidence.gains = options.gains_trial(run, keys, statistics.median(first.seconds), seconds)
