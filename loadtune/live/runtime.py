"""What a loader keeps between epochs, and how it starts each one."""

import math
import weakref
from collections.abc import Hashable, Iterator, Mapping
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from loadtune import levers
from loadtune.cache import disk_findings
from loadtune.levers.decode_cache import DecodeCaching
from loadtune.live import fitting
from loadtune.live.dataset_memo import memo_of
from loadtune.live.environment import LiveEnvironment
from loadtune.live.guards.sampler import SamplerGuard
from loadtune.live.iterables.epoch import IterableEpoch, monitor_iterable
from loadtune.live.iterator import DeferredIterator, EpochIterators
from loadtune.live.monitors.monitor import Monitor
from loadtune.live.monitors.passive import PassiveMonitor
from loadtune.live.monitors.report import NO_SCRIPT, Report
from loadtune.live.options import Options
from loadtune.live.planner import Planner
from loadtune.live.reseeding import PassSeeding
from loadtune.live.resume.checkpoint import Checkpointer
from loadtune.live.resume.map_style import MapEpoch
from loadtune.live.resume.sampler_state import OrderSources
from loadtune.live.supervisor import Supervisor
from loadtune.live.transform_seeds import seed_of_pass
from loadtune.live.tuning_monitor import TuningMonitor, start_tuning
from loadtune.live.watching import untimed_space
from loadtune.measure.loop_stats import LoopTotals
from loadtune.pipeline.forecast import Forecast, can_guess, seed_of_epoch
from loadtune.pipeline.readers.session import PersistentReader
from loadtune.pipeline.source import Source, settings_of
from loadtune.pipeline.switching import SwitchingTransport
from loadtune.pipeline.transport import Timeouts
from loadtune.records.findings import Finding
from loadtune.records.record import Record, TuningState
from loadtune.system import torch_internals


class LoaderRuntime:
    """Runs a loader's epochs. It holds no reference to the loader, so that dropping that ends the
    workers at once."""

    def __init__(self, options: Options, environment: LiveEnvironment | None = None) -> None:
        self.options = options
        self.resources = options.resources()
        self.forecast = Forecast(options.epochs)
        # Both are made by the first epoch. A loader whose settings are fixed has no monitor.
        self.supervisor: Supervisor | None = None
        self.monitor: Monitor | None = None
        self._environment = environment or LiveEnvironment()
        self._checkpointer = Checkpointer()
        self._iterators = EpochIterators(self._checkpointer, options.device)
        self._sampler_guard: SamplerGuard | None = None
        self._earlier_screens: list[object] = []
        # The loader's attributes when the supervisor was made.
        self._supervised: Hashable = None
        self._disk_note: Finding | None = None

    def loader_made(self, loader: DataLoader[Any]) -> None:
        self._checkpointer.initial_epochs = OrderSources(loader).epochs()
        # `loader = DataLoader(...)` drops the last epoch's loader, but must not end its screen.
        self._earlier_screens = list(memo_of(loader.dataset).screens.values())

    def start(self, loader: DataLoader[Any]) -> Iterator[Any]:
        """Does what `iter(loader)` does."""
        checkpointer = self._checkpointer
        if checkpointer.is_between_passes and checkpointer.is_in_saved_pass(OrderSources(loader)):
            # A framework may call `iter()` before it sets the epoch.
            return DeferredIterator(partial(self._start_unless_pass_is_done, loader))
        return self._start(loader)

    def save(self, loader: DataLoader[Any]) -> dict[str, Any]:
        return self._checkpointer.save(loader, self._tuning_state)

    def load(self, loader: DataLoader[Any], state: Mapping[str, Any]) -> None:
        self._checkpointer.load(loader, state)
        # Kept workers have their own copies of the dataset, from before.
        _kept_reader(loader).clear()

    def close(self, loader: DataLoader[Any]) -> None:
        self._iterators.stop_all()
        _kept_reader(loader).clear()
        self._earlier_screens = []
        if self.monitor is not None:
            self.monitor.close()
        # The counts go with the resources, and `result` may be asked for later.
        self._update_disk_note()
        self.resources.clear()
        memo_of(loader.dataset).decoded = None

    def record(self, loader: DataLoader[Any]) -> Record:
        if self.monitor is not None:
            self.monitor.prepare_report(self._iterators.has_open_epoch)
            return self.monitor.record()
        space = untimed_space(loader, self.options, self._environment)
        report = Report.untimed(space.baseline)
        report.findings += self._disk_notes()
        return report.record("live", space, space.work, NO_SCRIPT)

    def totals(self) -> LoopTotals:
        return self._iterators.counter.totals(*levers.cache_lookups(self.resources))

    def take_stats(self) -> dict[str, float]:
        return self._iterators.counter.take_stats(self.totals())

    def notes(self) -> list[Finding]:
        """Why the loader has had to leave its settings, and what its disk cache has done."""
        if self.supervisor is None:
            return []
        self.supervisor.settings()
        return [*self.supervisor.notes, *self._disk_notes()]

    def _disk_notes(self) -> list[Finding]:
        self._update_disk_note()
        return [] if self._disk_note is None else [self._disk_note]

    def _update_disk_note(self) -> None:
        """Notes what the disk cache has done, for a loader that has no monitor to tell of it."""
        if self.resources.disk is None or self.supervisor is None or self.monitor is not None:
            return
        usage = DecodeCaching().usage(self.resources)
        self._disk_note = usage or self._disk_note or disk_findings.unused_finding()

    def _tuning_state(self) -> TuningState | None:
        return self.monitor.state() if isinstance(self.monitor, TuningMonitor) else None

    def _start_unless_pass_is_done(self, loader: DataLoader[Any]) -> Iterator[Any]:
        """Gives no batch if the loop is still in the pass that the loaded state had finished."""
        if not self._checkpointer.is_in_saved_pass(OrderSources(loader)):
            return self._start(loader)
        self._checkpointer.forget_ending()
        return iter(())

    def _start(self, loader: DataLoader[Any]) -> Iterator[Any]:
        source = Source.of(loader)
        counter = self._iterators.counter
        counter.batch_size = source.batch_size or 1
        counter.begin("waiting")
        try:
            if source.iterable:
                return self._start_iterable(loader, source)
            return self._start_map_style(loader, source)
        finally:
            counter.begin(None)

    def _start_iterable(self, loader: DataLoader[Any], source: Source) -> Iterator[Any]:
        supervisor = self._supervisor_for(loader, source)
        monitor = self.monitor if self.options.is_live else None
        assert monitor is None or isinstance(monitor, PassiveMonitor)
        epoch = IterableEpoch(
            loader, source, self.options, supervisor, monitor, self._checkpointer, self._iterators
        )
        return (
            epoch.start()
            if self._checkpointer.loaded_iterable is None
            else DeferredIterator(epoch.start)
        )

    def _start_map_style(self, loader: DataLoader[Any], source: Source) -> Iterator[Any]:
        checkpointer = self._checkpointer
        if self.options.fixed is not None:
            # Its cache trial reads the sampler, which must not be in the middle of a pass.
            self._supervisor_for(loader, source)
        epoch = MapEpoch(OrderSources(loader))
        if checkpointer.loaded_order is None:
            checkpointer.open(epoch)
        else:
            epoch.keys.seed = seed_of_epoch(checkpointer.loaded_order["seed"])
        supervisor = self._supervisor_for(loader, source)
        self._guard_sampler(loader, supervisor)
        timer = None
        if isinstance(self.monitor, TuningMonitor):
            timer = self.monitor.start_epoch(source, checkpointer.loaded_tuning)
            checkpointer.loaded_tuning = None
            self._earlier_screens = []
        timeouts = Timeouts(loader.timeout or math.inf)
        control = supervisor.start_epoch(source)
        transport = SwitchingTransport(epoch.keys, control, timeouts, _kept_reader(loader))
        fallback = self.options.fallback
        own_workers = loader.num_workers if fallback is None else fallback.asked.num_workers
        begin = partial(self._begin, epoch, source, own_workers)
        return self._iterators.make(transport, epoch.order_sources.sampler, timer, epoch, begin)

    def _begin(self, epoch: MapEpoch, source: Source, own_workers: int) -> None:
        """Lets the sampler be read, at the first `next()`. torch's would run `own_workers`."""
        if not epoch.is_opened:
            self._checkpointer.resume(epoch)
        self._checkpointer.forget_ending()
        sampler = epoch.order_sources.sampler
        generator = epoch.order_sources.generator
        if can_guess(sampler, generator):
            epoch.keys.forecast = self.forecast
            self.forecast.epoch_begins(sampler, generator, epoch.sampler_pass, epoch.seed)
        seed = seed_of_epoch(epoch.seed)
        seeding = PassSeeding(
            source.dataset,
            seed,
            epoch.number,
            has_generator=generator is not None,
            has_own_workers=own_workers > 0,
            is_resumed=not epoch.is_unused,
        )
        epoch.keys.transform_seed = seed_of_pass(source, seed, generator)
        epoch.begin(partial(self._watch_sampler, epoch, source), seeding)

    def _watch_sampler(
        self, epoch: MapEpoch, source: Source, items: Iterator[Any]
    ) -> Iterator[Any]:
        if self._sampler_guard is None:
            return items
        # The epoch holds these items, and must not be in a cycle.
        counts = weakref.proxy(epoch)
        return self._sampler_guard.watch(items, epoch.order_sources.sampler, source.dataset, counts)

    def _guard_sampler(self, loader: DataLoader[Any], supervisor: Supervisor) -> None:
        """Makes the sampler's guard, if the loader may read further ahead than the user would."""
        context = supervisor.planner.context
        if self._sampler_guard is not None or not context.watches_state:
            return
        settings = supervisor.settings()
        if supervisor.tuner is not None:
            self._sampler_guard = SamplerGuard(context, loader, settings.fallback)
        elif settings.config != context.asked:
            self._sampler_guard = SamplerGuard(context, loader, settings.fallback)
            # Its workers are there from the first batch.
            self._sampler_guard.try_sampler()

    def _supervisor_for(self, loader: DataLoader[Any], source: Source) -> Supervisor:
        """The supervisor, which is made anew if the user has set the loader's attributes since."""
        supervised = None
        if self.options.fixed is None:
            functions = id(source.collate_fn), id(source.worker_init_fn)
            supervised = settings_of(loader), functions, source.method, self.options.is_live
        if self.supervisor is None or supervised != self._supervised:
            self._supervised = supervised
            self._sampler_guard = None
            self.supervisor = self._new_supervisor(loader, source)
        return self.supervisor

    def _new_supervisor(self, loader: DataLoader[Any], source: Source) -> Supervisor:
        options = self.options
        environment = self._environment
        if options.fixed is not None:
            return fitting.supervise_fixed(loader, options, environment, self.resources)
        if options.is_live and not source.iterable:
            _kept_reader(loader).clear()
            self.monitor = start_tuning(loader, source, options, environment)
            self.resources = self.monitor.supervisor.planner.resources
            return self.monitor.supervisor
        config = settings_of(loader)
        planner = Planner(environment, options, config, self.resources)
        if not options.is_live:
            self.monitor = None
            return Supervisor(config, config, planner)
        if self.monitor is None:
            self.monitor = monitor_iterable(loader, options, environment, self.resources)
        planner.space = self.monitor.job.space
        return Supervisor(config, config, planner)


def _kept_reader(loader: DataLoader[Any]) -> PersistentReader:
    return torch_internals.persistent_slot(loader, PersistentReader)
