"""What a loader keeps between epochs, and how it starts each one."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from loadtune import levers
from loadtune.levers.lever import Job
from loadtune.live import fitting
from loadtune.live.guard import watched_keys
from loadtune.live.iterator import EpochIterator, Order
from loadtune.live.monitor import Monitor, Survey, TimedEpoch, warn_of_lapse
from loadtune.live.pinned import Fallback, Pinned
from loadtune.live.streams import AddedStream
from loadtune.live.tuner import LiveTuner
from loadtune.live.watcher import Watcher
from loadtune.pipeline.build import build
from loadtune.pipeline.device import CopyStream
from loadtune.pipeline.forecast import Forecast, can_guess, draw_seed, seed_of_epoch
from loadtune.pipeline.holdings import Holdings
from loadtune.pipeline.keys import Keys
from loadtune.pipeline.readers import Plan
from loadtune.pipeline.samplers import SamplerEpoch, is_plain, layers_of
from loadtune.pipeline.source import Source, describe_work, sampler_length, settings_of
from loadtune.pipeline.switching import Switch
from loadtune.pipeline.transport import Patience, PersistentReader
from loadtune.records.config import Config, readers
from loadtune.records.findings import finding
from loadtune.records.record import Record, Savings
from loadtune.screen.keys import spread_keys
from loadtune.system import devices, fork, torch_internals
from loadtune.system.gpu import look_at_gpu
from loadtune.system.inheritance import inherited_objects_kept
from loadtune.system.machine import look_at_machine

StockLoader = torch.utils.data.DataLoader[Any]
# Old and new workers together then stay well within one epoch of the loop.
_AHEAD_IN_AN_EPOCH = 4


@dataclass(frozen=True)
class Options:
    """A loader's arguments beyond torch's. `pinned` holds the settings of one that never tunes."""

    pinned: Config | None = None
    allow: tuple[str, ...] = ()
    device: torch.device | None = None
    epochs: int | None = None
    steps: int | None = None
    ignore: tuple[str, ...] = ()
    max_cache: int | None = None
    # Set where `pinned` comes from a result, and not from the user.
    fallback: Fallback | None = None
    # Set where that result has rehearsed this very dataset.
    savings: Savings | None = None
    max_workers: int | None = None


class Epochs:
    """Holds no reference to its loader, so the loader's workers end as soon as it is dropped."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.monitor: Monitor | None = None
        self.pinned: Pinned | None = None
        # The pinned settings, less the levers that do not fit. Known from the first epoch on.
        self._config: Config | None = None
        self._holdings = Holdings(options.savings, False, options.max_cache, on_lapse=warn_of_lapse)
        self.forecast = Forecast(options.epochs)
        self._count = 0
        self._tuned_for: object = None
        self._stream = None if options.device is None else CopyStream(options.device)

    def start(self, loader: StockLoader) -> Iterator[Any]:
        source = Source.of(loader)
        if self.options.pinned is not None and self._config is None:
            self._fit(loader, source, self.options.pinned)
        kept = torch_internals.persistent_slot(loader, PersistentReader)
        patience = Patience(loader.timeout or math.inf)
        if source.iterable:
            with inherited_objects_kept(), devices.selected(self.options.device):
                return self._start_iterable(loader, source, patience, kept)
        sampler, self._count = torch_internals.index_sampler(loader), self._count + 1
        # The same calls, in the same order, as the stock loader's.
        epoch = SamplerEpoch(sampler, self._count)
        seed = draw_seed(loader.generator)
        plan, timed = self._plan(loader, source)
        keys = Keys(self._watched(epoch.items, sampler, source), seed_of_epoch(seed))
        if can_guess(sampler, loader.generator):
            keys.forecast = self.forecast
            self.forecast.epoch_begins(sampler, loader.generator, epoch, seed)
        keys.is_held, meter = True, timed.meter.around if timed else None
        stage = build(keys, plan, patience, kept, meter, self._stream)
        return EpochIterator(stage, sampler, timed, Order(epoch, keys))

    def watch(self, loader: StockLoader, stock_iter: Callable[[], Any]) -> Iterator[Any]:
        """For a loader that must run exactly as it is."""
        source = Source.of(loader)
        if not isinstance(self.monitor, Watcher):
            keys = spread_keys(loader)
            # A spawned screen would import the script again, and repeat whatever that prints.
            screens = fork.can_isolate(source.method) and (source.iterable or bool(keys))
            self.monitor = Watcher("watch", source, self._survey(loader, source), screens, keys)
        return self._start_stock(Plan(source, settings_of(loader)), stock_iter)

    def record(self, loader: StockLoader) -> Record:
        if self.monitor is not None:
            self.monitor.look_in()
            return self.monitor.record()
        source = Source.of(loader)
        space = levers.space_for(Job(source), *self._survey(loader, source))
        return Monitor("live", source, space).record()

    def _fit(self, loader: StockLoader, source: Source, config: Config) -> None:
        options, holdings = self.options, self._holdings
        job = levers.job_of(loader, source, options.device, options.device)
        holdings.savings = holdings.savings or fitting.rehearse(loader, job, config)
        holdings.is_sharded = job.is_sharded
        config = self._config = fitting.fitted(config, job, holdings.savings, options.fallback)
        if options.fallback and (readers(config) or config.sample_cache):
            self.pinned = Pinned(config, options.fallback, options.device, options.ignore, holdings)

    @property
    def _steering(self) -> Pinned | LiveTuner | None:
        """Whichever may read further ahead than the user would, if it is to mind the sampler."""
        steering = self.monitor if isinstance(self.monitor, LiveTuner) else self.pinned
        return steering if steering and steering.added.is_watched else None

    def _watched(self, items: Iterator[Any], sampler: Any, source: Source) -> Iterator[Any]:
        if self._steering is None or is_plain(sampler):
            return items
        return watched_keys(items, sampler, source.dataset, self._steering.sampler_is_fed)

    def _mind_endless_sampler(self, loader: StockLoader) -> None:
        """A subclass may cut its epochs from one endless pass, which hears of each only late."""
        sampler = torch_internals.index_sampler(loader)
        if self._steering and any(hasattr(layer, "set_epoch") for layer in layers_of(sampler)):
            length = None if sampler_length(sampler) else sampler_length(loader)
            if length:
                cause = finding("shared-state", "The loop's set_epoch reaches an endless sampler.")
                self._steering.sampler_is_fed(cause, length // _AHEAD_IN_AN_EPOCH)

    def _plan(self, loader: StockLoader, source: Source) -> tuple[Plan | Switch, TimedEpoch | None]:
        device, pinned = self.options.device, self._config
        if self.pinned is not None:
            if self._count == 1:
                self._mind_endless_sampler(loader)
            return self.pinned.start_epoch(source), None
        if pinned is not None:
            plan = levers.plan_for(source, device, pinned, self._holdings)
            return replace(plan, is_asked_for=True), None
        # As on the stock loader, these attributes may be set after construction.
        settings = settings_of(loader)
        tuned_for = (settings, id(source.collate_fn), id(source.worker_init_fn), source.method)
        if not isinstance(self.monitor, LiveTuner) or tuned_for != self._tuned_for:
            self._tuned_for = tuned_for
            torch_internals.persistent_slot(loader, PersistentReader).clear()
            trains_on = device or (devices.accelerator() if settings.pin_memory else None)
            job = levers.job_of(loader, source, trains_on, device)
            survey, keys = self._survey(loader, source), spread_keys(loader)
            self.monitor = LiveTuner(job, survey, keys, has_timeout=loader.timeout > 0)
            self._mind_endless_sampler(loader)
        return self.monitor.start_epoch(source)

    def _start_iterable(
        self, loader: StockLoader, source: Source, patience: Patience, kept: PersistentReader
    ) -> Iterator[Any]:
        """Its samples depend on the worker count, so torch's own iterator runs the user's."""
        device, config = self.options.device, self._config
        if (pinned := self.pinned) is not None:
            if (config := pinned.config).num_workers > pinned.asked.num_workers:
                stream = AddedStream(pinned, source, loader.generator, patience, kept)
                sized = torch_internals.index_sampler(loader)
                return EpochIterator(build(stream, None, stream=self._stream), sized, None)
            if loader.num_workers != config.num_workers:
                _set_workers(loader, config.num_workers, kept)
        if config is None and not isinstance(self.monitor, Watcher):
            # With no workers, it is read as the stock loader would, and nothing can go wrong.
            screens = loader.num_workers > 0
            self.monitor = Watcher("live", source, self._survey(loader, source), screens)
        if self.monitor is not None:
            self.monitor.look_in()
        if isinstance(self.monitor, Watcher) and self.monitor.most_workers is not None:
            _set_workers(loader, self.monitor.most_workers, kept)
            self.monitor.most_workers = None
        stock_iter = partial(torch_internals.stock_iterator, loader, kept.stock)
        if config is not None and device is None:
            return stock_iter()
        plan = levers.plan_for(source, device, config or settings_of(loader))
        return self._start_stock(plan, stock_iter)

    def _start_stock(self, plan: Plan, stock_iter: Callable[[], Any]) -> Iterator[Any]:
        watcher = self.monitor if isinstance(self.monitor, Watcher) else None
        timed, stock = TimedEpoch(watcher, plan.source) if watcher else None, stock_iter()
        stage = build(stock, plan, meter=timed.meter.around if timed else None, stream=self._stream)
        if watcher and timed:
            watcher.epoch_started(timed, plan.config, torch_internals.worker_pids(stock))
        return EpochIterator(stage, stock, timed)

    def _survey(self, loader: StockLoader, source: Source) -> Survey:
        options = self.options
        work = describe_work(
            loader,
            source,
            epochs=options.epochs,
            steps=options.steps,
            allow=options.allow,
            ignore=options.ignore,
            max_cache=options.max_cache,
            max_workers=options.max_workers,
            device=str(options.device or devices.CPU),
            has_step=True,
        )
        # Naming a GPU starts CUDA, so it is named only once the program has done that itself.
        gpu = None
        if torch.cuda.is_initialized():
            gpu = look_at_gpu(options.device or torch.device("cuda"), None, None)
        return work, look_at_machine(source.method, gpu=gpu), options.pinned or settings_of(loader)


def _set_workers(loader: StockLoader, count: int, kept: PersistentReader) -> None:
    kept.clear()
    loader.num_workers, loader.timeout = count, loader.timeout if count else 0
