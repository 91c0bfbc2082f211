"""Readers for trials. None of them reads the user's own dataset object, unless it is tensors."""

import enum
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from loadtune.pipeline.keys import RequestQueue
from loadtune.pipeline.readers import Plan, Reader, WorkerReader
from loadtune.pipeline.source import Halting
from loadtune.probe.trials.iterables import IterableFetcher
from loadtune.probe.trials.lock_step import LockStep
from loadtune.probe.trials.partial_batches import ExcerptFetcher
from loadtune.screen.tensors import plain_tensors
from loadtune.state.files.guard import FileGuard, GuardAddress
from loadtune.state.sandbox import Sandbox, isolate
from loadtune.system.clock import perf_counter
from loadtune.system.process.failures import ReaderLost
from loadtune.system.process.workers import SharedFlag

# What workers get to finish a sample when a trial has failed or the budget has run out.
_LAST_GRACE_SECONDS = 0.1


class Fetching(enum.Enum):
    """What a reader makes of a batch's keys."""

    BATCHES = enum.auto()
    # A batch of the real size from some of its samples, with the cost of them all.
    EXCERPTS = enum.auto()
    # That cost, and no batch.
    COSTS = enum.auto()


@contextmanager
def trial_reader(
    plan: Plan, fetching: Fetching, sandbox: Sandbox, deadline: float, interruptible: bool
) -> Iterator[Reader]:
    """An `interruptible` reader in this process checks the deadline between samples."""
    source = plan.source
    whole = fetching == Fetching.BATCHES
    if source.iterable:
        plan = replace(plan, fetcher=partial(IterableFetcher, excerpts=not whole))
    elif not whole:
        collates = fetching == Fetching.EXCERPTS
        plan = replace(plan, fetcher=partial(ExcerptFetcher, collates=collates))
    is_plain = plain_tensors(source) is not None
    with ExitStack() as stack:
        reader: Reader
        if plan.config.num_workers:
            # Spawning would move the user's tensors into shared memory.
            twin = source if source.method == "fork" else stack.enter_context(sandbox.copy())
            guard = stack.enter_context(closing(sandbox.guard_for_children()))
            halted = SharedFlag(source.method)
            flag = halted if whole or twin.iterable else None
            twin = _Disposable(**vars(twin), halted=flag, guard=guard.address)
            plan = replace(plan, source=twin, keeps_reader=True)
            reader = _TrialWorkers(plan, halted, guard, deadline)
        elif sandbox.forks and not is_plain and not plan.starts_threads:
            reader = LockStep(plan, sandbox, is_timed=whole)
        else:
            twin = source if is_plain else stack.enter_context(sandbox.copy())
            if interruptible and not plan.starts_threads:
                twin = _Disposable(**vars(twin), deadline=deadline)
            reader = plan.reader(replace(plan, source=twin), 0)
        stack.callback(reader.close, _LAST_GRACE_SECONDS if plan.config.num_workers else 0.0)
        stack.callback(reader.halt)
        yield reader


@dataclass(frozen=True)
class _Disposable(Halting):
    """It is isolated in a worker, and also gives up when it is too late."""

    deadline: float = math.inf
    guard: GuardAddress | None = None

    def is_wanted(self) -> bool:
        return perf_counter() < self.deadline and super().is_wanted()

    def enter_worker(self, worker: int) -> None:
        isolate(self, self.guard)
        super().enter_worker(worker)


class _TrialWorkers(WorkerReader):
    """They stay alive after an epoch, so that they can be measured, shared and stopped apart."""

    def __init__(self, plan: Plan, halted: SharedFlag, guard: FileGuard, deadline: float) -> None:
        super().__init__(plan, time.perf_counter_ns() % 2**31, deadline)
        self._halted: SharedFlag = halted
        self._guard = guard

    def begin(self, feed: RequestQueue) -> None:
        self._halted.clear()
        super().begin(feed)

    def take(self, seconds: float) -> Any:
        try:
            return super().take(seconds)
        except ReaderLost:
            self._guard.raise_if_stopped()
            raise

    def halt(self) -> None:
        self._halted.set()
