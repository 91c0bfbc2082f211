"""Starts an iterable dataset's epoch. Its samples depend on the worker count, which stays."""

import itertools
import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader

from loadtune import levers
from loadtune.levers import in_workers
from loadtune.levers.lever import Job
from loadtune.live.environment import LiveEnvironment
from loadtune.live.iterables.added_workers import AddedWorkersTransport
from loadtune.live.iterator import EpochIterator, EpochIterators
from loadtune.live.monitors.background_screen import BackgroundScreen
from loadtune.live.monitors.job import JobState
from loadtune.live.monitors.monitor import EpochTimer
from loadtune.live.monitors.passive import PassiveMonitor, advice_space
from loadtune.live.options import Options
from loadtune.live.resume.checkpoint import Checkpointer
from loadtune.live.resume.iterable.marks import MarkTransport
from loadtune.live.resume.iterable.progress import IterableProgress
from loadtune.live.resume.iterable.start import (
    StockEpoch,
    resume_iterable,
    start_iterable,
    warn_of_resuming,
)
from loadtune.live.resume.sampler_state import OrderSources, SamplerState
from loadtune.live.supervisor import Supervisor
from loadtune.pipeline.readers.reader import Plan
from loadtune.pipeline.readers.session import PersistentReader
from loadtune.pipeline.resources import LoaderResources
from loadtune.pipeline.source import Source
from loadtune.pipeline.transport import StockTransport, Timeouts
from loadtune.records.config import Config
from loadtune.records.loader_state import SavedIterable
from loadtune.screen.screening import ScreenOptions
from loadtune.system import torch_internals
from loadtune.system.accelerator import devices
from loadtune.system.process.inheritance import inherited_objects_kept


@dataclass
class IterableEpoch:
    """Starts one epoch. torch's own iterator runs the user's workers, and ours any added ones."""

    loader: DataLoader[Any]
    source: Source
    options: Options
    supervisor: Supervisor
    monitor: PassiveMonitor | None
    checkpointer: Checkpointer
    iterators: EpochIterators

    def start(self) -> Iterator[Any]:
        """Carries on with a loaded epoch if any of that is left, and otherwise starts a new one."""
        order_sources = OrderSources(self.loader)
        saved = self.checkpointer.loaded_iterable
        self.checkpointer.loaded_iterable = None
        is_in_saved_pass = self.checkpointer.is_in_saved_pass(order_sources)
        with inherited_objects_kept(), devices.selected(self.options.device):
            if saved is None or saved["is_over"]:
                return self._start_afresh(saved)
            if not order_sources.are_past(SamplerState.load(saved["opened"])):
                if rest := self._resume(saved):
                    return rest
                if is_in_saved_pass:
                    return iter(())
            return self._start_afresh(None)

    @property
    def _kept(self) -> PersistentReader:
        return torch_internals.persistent_slot(self.loader, PersistentReader)

    def _resume(self, saved: SavedIterable) -> Iterator[Any] | None:
        """The batches that were still to come. None if there were none."""
        plan = self._plan()
        most = self.options.max_workers
        throttle = self.checkpointer.throttle
        started = resume_iterable(self.loader, plan, self._kept.stock, saved, most, throttle)
        rest = self._iterator(started, plan.config, None)
        first = list(islice(rest, 1))
        if not first:
            return None
        warn_of_resuming(saved, started, self.loader)
        return itertools.chain(first, rest)

    def _start_afresh(self, ended: SavedIterable | None) -> Iterator[Any]:
        """Starts a new epoch. `ended` is the saved end of the one before."""
        loader = self.loader
        monitor = self.monitor
        if monitor is not None:
            monitor.poll_screen()
        workers = self.supervisor.settings().config.num_workers
        if workers > self.supervisor.planner.context.asked.num_workers:
            return self._start_added_workers(workers)
        # With a `Config` of their own, the user may still set the attribute, as on torch's loader.
        is_users_count = self.options.fixed is not None and self.options.fallback is None
        if workers != loader.num_workers and not is_users_count:
            self._kept.clear()
            loader.num_workers = workers
            loader.timeout = loader.timeout if workers else 0
        timer = None if monitor is None else EpochTimer(monitor, self.source)
        held = self._kept.stock
        earlier = self.checkpointer.current_epoch if held else None
        plan = self._plan()
        with monitor.costs.starting(loader, self.source.method) if monitor else nullcontext():
            started = start_iterable(loader, plan, held, ended, self.checkpointer.throttle)
        if isinstance(earlier, IterableProgress):
            started.progress.follow(earlier)
        iterator = self._iterator(started, plan.config, timer)
        if monitor is not None and timer is not None:
            monitor.epoch_started(timer, plan.config, torch_internals.worker_pids(started.iterator))
        return iterator

    def _start_added_workers(self, workers: int) -> Iterator[Any]:
        loader = self.loader
        order_sources = OrderSources(loader)
        opened = order_sources.snapshot(with_globals=True)
        progress = IterableProgress(opened, workers, self.source.dataset, has_marks=True)
        self._kept.stock.clear()
        timeouts = Timeouts(loader.timeout or math.inf)
        transport = AddedWorkersTransport(
            self.supervisor, self.source, loader.generator, timeouts, self._kept
        )
        begin = self.checkpointer.forget_ending
        return self.iterators.make(transport, order_sources.sampler, None, progress, begin)

    def _iterator(
        self, started: StockEpoch, config: Config, timer: EpochTimer | None
    ) -> EpochIterator:
        stock, progress, is_marked = started
        transport = StockTransport(stock, config)
        if is_marked:
            transport = MarkTransport(stock, config, progress)
        begin = self.checkpointer.forget_ending
        return self.iterators.make(transport, stock, timer, progress, begin)

    def _plan(self) -> Plan:
        return self.supervisor.plan(self.source, self.supervisor.settings().config)


def monitor_iterable(
    loader: DataLoader[Any],
    options: Options,
    environment: LiveEnvironment,
    resources: LoaderResources,
) -> PassiveMonitor:
    """Makes the monitor for a live loader over an iterable dataset, and turns on worker levers."""
    source = Source.of(loader)
    survey = options.survey(loader, source, environment)
    work, machine, baseline = survey
    if not (work.epochs or work.steps):
        # A cache needs a second epoch to be of use.
        work = replace(work, epochs=2)
    with_levers = levers.space_for(Job(source), work, machine, baseline)
    in_workers.put_beneath(with_levers)
    space = advice_space(source, survey)
    space.set_beneath(with_levers.beneath)
    screen_options = ScreenOptions(baseline, options.ignore, judges_stock=False)
    job = JobState(source, space, BackgroundScreen(environment, screen_options, ()), resources)
    # With no workers, it is read as the stock loader would, and nothing can go wrong.
    return PassiveMonitor("live", job, screens=baseline.num_workers > 0)
