"""Reads batches for trials from a disposable copy of the data."""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from loadtune import levers
from loadtune.pipeline.build import build
from loadtune.pipeline.device import CopyStream
from loadtune.pipeline.keys import Keys
from loadtune.pipeline.readers.reader import Plan, Reader
from loadtune.pipeline.resources import LoaderResources
from loadtune.pipeline.stage import FetchedBatch, Stage
from loadtune.pipeline.transport import Timeouts
from loadtune.probe.trials.budget import Budget
from loadtune.probe.trials.environment import ProbeEnvironment
from loadtune.probe.trials.errors import BatchFailed, unreadable_error
from loadtune.probe.trials.readers import FetchMode
from loadtune.records.config import Config
from loadtune.records.errors import LoadtuneError
from loadtune.records.findings import Finding
from loadtune.records.options import DiskOptions
from loadtune.records.record import WorkerGains
from loadtune.screen.checks.verdict import Verdict
from loadtune.screen.keys import TrialKeys
from loadtune.screen.tensors import plain_tensors
from loadtune.search.model.cost_model import CostModel
from loadtune.search.model.statistics import EXCERPT_SECONDS
from loadtune.state.files.guard import WriteStopped
from loadtune.state.sandbox import Sandbox
from loadtune.system.clock import perf_counter
from loadtune.system.process.workers import OutOfTime

# Rule of thumb: a hang costs a tenth of the default budget, and a busy machine is not one.
_LEAST_TIMEOUT_SECONDS = 3.0
_TIMEOUT_IN_BATCHES = 8
# Spawned workers get this many times their measured start-up, or else the assumed one.
_TIMEOUT_IN_STARTUPS = 4
_ASSUMED_STARTUP_SECONDS = 5


class TrialLoader:
    """Opens readers on a copy of the data, in the ways that the screen's verdict allows."""

    def __init__(
        self,
        environment: ProbeEnvironment,
        budget: Budget,
        device: torch.device,
        *,
        sandbox: Sandbox,
        keys: TrialKeys | None,
        verdict: Verdict,
        gains: WorkerGains | None,
        disk: DiskOptions | None = None,
    ) -> None:
        self.environment = environment
        self.budget = budget
        self.source = sandbox.source
        # None for an iterable dataset.
        self.keys = keys
        self.verdict = verdict
        # Set once a copy has been stopped from changing a file. No more trials are run then.
        self.stopped: Finding | None = None
        self._device = device
        self._sandbox = sandbox
        self._fresh_resources = partial(LoaderResources, is_trial=True, gains=gains, disk=disk)
        self.drop_resources()

    @property
    def simplest(self) -> Config:
        """The settings with the fewest workers that the dataset can be read with."""
        needs_workers = any(hazard.min_workers for hazard in self.verdict.hazards)
        return Config(num_workers=1 if needs_workers else 0)

    def quickest_fetch_mode(self) -> FetchMode:
        """Whether a batch's cost is learnt sooner from an excerpt, or from the whole batch."""
        source = self.source
        if not source.batched or source.batch_size == 1 or plain_tensors(source) is not None:
            return FetchMode.BATCHES
        batch_seconds = (self.verdict.costs.sample_seconds or 0.0) * (source.batch_size or 1)
        # An excerpt of a light batch is all of it. Reading in chunks pays only for a heavy one.
        if source.reads_one_by_one or batch_seconds > EXCERPT_SECONDS:
            return FetchMode.EXCERPTS
        return FetchMode.BATCHES

    def items(self, count: int) -> Iterator[Any]:
        """The keys of the next `count` batches. An iterable dataset gets None without end."""
        return itertools.repeat(None) if self.keys is None else self.keys.take(count)

    def plan(self, config: Config) -> Plan:
        return levers.plan_for(self.source, self._device, config, self._resources)

    def open(
        self, config: Config, fetch_mode: FetchMode, *, interruptible: bool = False
    ) -> AbstractContextManager[Reader]:
        return self.environment.open_reader(
            self.plan(config), fetch_mode, self._sandbox, self.budget.deadline, interruptible
        )

    def read(
        self, items: Iterable[Any], fetch_mode: FetchMode
    ) -> Generator[FetchedBatch, None, None]:
        """Reads batches with the simplest settings. The second failure is the dataset's own."""
        timeouts = Timeouts(deadline=self.budget.deadline)
        items = iter(items)
        for _ in range(2):
            try:
                with self.open(self.simplest, fetch_mode) as reader:
                    stage = pipeline_on(reader, self.plan(self.simplest), Keys(items), timeouts)
                    yield from good_batches(stage, timeouts.deadline)
                    return
            except BatchFailed as error:
                failure = error.failure
                items = itertools.chain([error.keys], items)
            except (LoadtuneError, OutOfTime, WriteStopped):
                raise
            except Exception as error:
                raise unreadable_error(error) from error
        raise failure.as_loadtune_error()

    def timeouts(self, config: Config, model: CostModel) -> Timeouts:
        """How long readers may take before they count as hung."""
        if not config.num_workers:
            return Timeouts(deadline=self.budget.deadline)
        seconds = max(_LEAST_TIMEOUT_SECONDS, _TIMEOUT_IN_BATCHES * model.shape(config).latency)
        starting = 0.0
        if self.source.method != "fork":
            startup = model.costs.startup or _ASSUMED_STARTUP_SECONDS
            crowding = max(1.0, config.num_workers / model.machine.cores)
            starting = _TIMEOUT_IN_STARTUPS * startup * crowding
        return Timeouts(seconds, starting, self.budget.deadline)

    @contextmanager
    def stopping_at_a_write(self) -> Iterator[None]:
        """Ends the block, and all later trials, if reading is about to change a file."""
        try:
            yield
        except WriteStopped as stopped:
            self.stop(stopped)

    def stop(self, write: WriteStopped) -> None:
        self.stopped = write.finding

    def drop_resources(self) -> None:
        """Frees the caches and buffers of the last trial, so that the next starts cold."""
        self._resources = self._fresh_resources(self.verdict.savings)


def pipeline_on(
    reader: Reader,
    plan: Plan,
    keys: Keys,
    timeouts: Timeouts,
    meter: Callable[[Stage], Stage] | None = None,
    cuda_stream: CopyStream | None = None,
) -> Stage:
    """Starts an epoch on a reader that is open already, and that its owner will close."""
    return build(keys, replace(plan, reader=lambda *_: reader), timeouts, meter, cuda_stream)


def good_batches(stage: Stage, deadline: float) -> Iterator[FetchedBatch]:
    """Yields the batches of `stage`. Raises at one that failed, and after the deadline."""
    for fetched in stage:
        if fetched.failure is not None:
            raise BatchFailed(fetched.failure, fetched.keys)
        if perf_counter() > deadline:
            # A reader in this process gives up its batch at the deadline.
            raise OutOfTime
        yield fetched
