"""Readers for trials. None of them reads the user's own dataset object, unless it is tensors."""

import enum
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from loadtune.pipeline.hooks import Fetch, FetchHook
from loadtune.pipeline.keys import Request
from loadtune.pipeline.readers.reader import Plan, Reader
from loadtune.pipeline.readers.workers import WorkerReader
from loadtune.pipeline.source import Source
from loadtune.pipeline.stage import FetchedBatch
from loadtune.probe.trials.channel import TrialChannel
from loadtune.probe.trials.iterables import TrialIterableFetcher
from loadtune.probe.trials.lock_step import LockStep
from loadtune.probe.trials.partial_batches import ExcerptFetcher
from loadtune.screen.tensors import plain_tensors
from loadtune.state.files.guard import FileGuard, GuardAddress
from loadtune.state.sandbox import Sandbox, isolate
from loadtune.system import limits
from loadtune.system.clock import perf_counter, thread_time
from loadtune.system.process.failures import ReaderLost

# What workers get to finish a sample when a trial has failed or the budget has run out.
_LAST_GRACE_SECONDS = 0.1
# The name of a note on a worker's first batch: the CPU seconds that isolating its copy took.
ISOLATING = "isolating"


class FetchMode(enum.Enum):
    """What a reader makes of a batch's keys."""

    BATCHES = enum.auto()
    # A batch of the real size from some of its samples, with the cost of them all.
    EXCERPTS = enum.auto()
    # That cost, and no batch.
    COSTS = enum.auto()


@contextmanager
def trial_reader(
    plan: Plan, fetch_mode: FetchMode, sandbox: Sandbox, deadline: float, interruptible: bool
) -> Iterator[Reader]:
    """Opens a reader on a copy. An `interruptible` one in this process stops at the deadline."""
    plan = _with_fetcher(plan, fetch_mode)
    source = plan.source
    config = plan.config
    is_plain = plain_tensors(source) is not None
    with ExitStack() as stack:
        reader: Reader
        if config.num_workers:
            # Spawning would move the user's tensors into shared memory.
            twin = source if source.method == "fork" else stack.enter_context(sandbox.copy())
            guard = stack.enter_context(closing(sandbox.guard_for_children()))
            plan = replace(plan, source=twin, keeps_reader=True)
            reader = _TrialWorkers(plan, guard, deadline)
        elif sandbox.forks and not is_plain and not config.threads:
            reader = LockStep(plan, sandbox, is_timed=fetch_mode is FetchMode.BATCHES)
        else:
            twin = source if is_plain else stack.enter_context(sandbox.copy())
            if interruptible and not config.threads:
                twin = replace(twin, is_cancelled=lambda: perf_counter() >= deadline)
            reader = plan.reader(replace(plan, source=twin), 0)
        stack.callback(reader.close, _LAST_GRACE_SECONDS if config.num_workers else 0.0)
        yield reader


def _with_fetcher(plan: Plan, fetch_mode: FetchMode) -> Plan:
    is_whole = fetch_mode is FetchMode.BATCHES
    if plan.source.iterable:
        return replace(plan, fetcher=partial(TrialIterableFetcher, excerpts=not is_whole))
    if is_whole:
        return plan
    return replace(plan, fetcher=partial(ExcerptFetcher, collates=fetch_mode is FetchMode.EXCERPTS))


class _IsolateCopy(FetchHook):
    """Cuts a worker's copy of the dataset off from all that it shares with the user's."""

    def __init__(self, guard: GuardAddress | None) -> None:
        self._guard = guard
        self._seconds = 0.0

    def on_worker_start(self, source: Source) -> None:
        began = thread_time()
        isolate(source, self._guard)
        self._seconds = thread_time() - began

    def around_fetch(self, source: Source, request: Request, fetch: Fetch) -> FetchedBatch:
        fetched = fetch(request)
        if self._seconds:
            fetched.notes[ISOLATING] = self._seconds
            self._seconds = 0.0
        return fetched


class _TrialWorkers(WorkerReader):
    """A trial's workers. They outlive an epoch, to be measured, shared and stopped apart."""

    def __init__(self, plan: Plan, guard: FileGuard, deadline: float) -> None:
        plan = plan.with_fetch_hooks(_IsolateCopy(guard.address))
        has_arbiter = guard.address is not None and guard.address.arbiter
        if plan.channel is None and has_arbiter and limits.tensors_hold_descriptors():
            plan = replace(plan, channel=TrialChannel)
        super().__init__(plan, time.perf_counter_ns() % 2**31, deadline)
        self._guard = guard

    def take(self, seconds: float) -> Any:
        try:
            return super().take(seconds)
        except ReaderLost:
            self._guard.raise_if_stopped()
            raise
