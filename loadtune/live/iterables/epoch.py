"""Starts an iterable dataset's epoch. Its samples depend on the worker count, which stays."""

import itertools
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from loadtune.live.added import job_plan
from loadtune.live.iterables.added_workers import AddedStream
from loadtune.live.monitors.monitor import TimedEpoch
from loadtune.live.monitors.passive import PassiveMonitor
from loadtune.live.pinned import Pinned
from loadtune.live.resume.sampler_state import OrderSources, SamplerState
from loadtune.live.resume.stream_marks import MarkedTransport, StreamPlace
from loadtune.live.resume.stream_start import Started, resume_stream, start_stream, warn_of_resuming
from loadtune.pipeline.readers import Plan
from loadtune.pipeline.source import Source, settings_of
from loadtune.pipeline.transport import PersistentReader, StockTransport, Timeouts
from loadtune.records.loader_state import SavedStream
from loadtune.system import torch_internals
from loadtune.system.accelerator import devices
from loadtune.system.process.inheritance import inherited_objects_kept

if TYPE_CHECKING:
    from loadtune.live.runtime import LoaderRuntime


@dataclass
class StreamEpoch:
    """torch's own iterator runs the user's workers."""

    epochs: "LoaderRuntime"
    loader: Any
    source: Source
    timeouts: Timeouts
    kept: PersistentReader

    def start(self) -> Iterator[Any]:
        """Carries on with a loaded epoch, if any of that is left."""
        checkpointer = self.epochs.checkpointer
        options = self.epochs.options
        loader = self.loader
        saved = checkpointer.stream
        checkpointer.stream = None
        is_back = checkpointer.is_back(OrderSources(loader))
        with inherited_objects_kept(), devices.selected(options.device):
            if saved is None or saved["is_over"]:
                return self._afresh(saved)
            if not OrderSources(loader).are_past(SamplerState.load(saved["opened"])):
                plan = self._plan()
                most = options.max_workers
                started = resume_stream(
                    loader, plan, self.kept.stock, saved, most, checkpointer.throttle
                )
                rest = self._iterator(started, None)
                if first := list(itertools.islice(rest, 1)):
                    warn_of_resuming(saved, started, loader)
                    return itertools.chain(first, rest)
                if is_back:
                    return iter(())
            return self._afresh(None)

    def _afresh(self, ended: SavedStream | None) -> Iterator[Any]:
        epochs = self.epochs
        held = self.kept.stock
        if (pinned := epochs.pinned) is not None:
            if pinned.config.num_workers > pinned.asked.num_workers:
                return self._with_added_workers(pinned)
            if self.loader.num_workers != pinned.config.num_workers:
                self._set_workers(pinned.config.num_workers)
        watcher = self._watcher() if epochs.is_live else None
        timed = TimedEpoch(watcher, self.source) if watcher else None
        earlier = epochs.checkpointer.place if held else None
        with watcher.starting(self.loader) if watcher else nullcontext():
            started = start_stream(
                self.loader, self._plan(), held, ended, epochs.checkpointer.throttle
            )
        if isinstance(earlier, StreamPlace):
            started.place.follow(earlier)
        return self._iterator(started, timed)

    def _with_added_workers(self, pinned: Pinned) -> Iterator[Any]:
        order_sources = OrderSources(self.loader)
        dataset = self.source.dataset
        opened = order_sources.moment(with_globals=True)
        workers = pinned.config.num_workers
        place = StreamPlace(opened, workers, dataset, has_marks=True)
        self.kept.stock.clear()
        stream = AddedStream(pinned, self.source, self.loader.generator, self.timeouts, self.kept)
        return self.epochs.around(stream, order_sources.sampler, None, place)

    def _watcher(self) -> PassiveMonitor:
        epochs = self.epochs
        source = self.source
        if not isinstance(watcher := epochs.monitor, PassiveMonitor):
            # With no workers, it is read as the stock loader would, and nothing can go wrong.
            survey = epochs.survey(self.loader, source)
            screens = self.loader.num_workers > 0
            watcher = epochs.monitor = PassiveMonitor("live", source, survey, screens)
            watcher.use_worker_levers(epochs.resources)
        watcher.look_in()
        if watcher.most_workers is not None:
            self._set_workers(watcher.most_workers)
            watcher.most_workers = None
        return watcher

    def _iterator(self, started: Started, timed: TimedEpoch | None) -> Iterator[Any]:
        epochs = self.epochs
        stock, place, is_marked = started
        plan = self._plan()
        stage = MarkedTransport(stock, plan, place) if is_marked else StockTransport(stock, plan)
        iterator = epochs.around(stage, stock, timed, place)
        if timed and isinstance(watcher := timed.monitor, PassiveMonitor):
            watcher.epoch_started(timed, plan.config, torch_internals.worker_pids(stock))
        return iterator

    def _plan(self) -> Plan:
        epochs = self.epochs
        config = epochs.pinned.config if epochs.pinned else epochs.fitted
        config = config or settings_of(self.loader)
        as_run = epochs.monitor.space.as_run(config) if epochs.monitor else config
        plan = job_plan(self.source, epochs.options.device, as_run, epochs.resources)
        return replace(plan, config=config)

    def _set_workers(self, count: int) -> None:
        self.kept.clear()
        self.loader.num_workers = count
        self.loader.timeout = self.loader.timeout if count else 0
