"""What a loader keeps between epochs, and how it starts each one."""

import math
import os
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from loadtune import levers
from loadtune.levers.lever import Job
from loadtune.live import fitting
from loadtune.live.added import job_plan
from loadtune.live.dataset_memo import memo_of
from loadtune.live.guards.sampler import watched_items
from loadtune.live.iterables.epoch import StreamEpoch
from loadtune.live.iterator import DeferredIterator, EpochIterator
from loadtune.live.monitors.monitor import Monitor, Survey, TimedEpoch, warn_of_lapse
from loadtune.live.monitors.passive import PassiveMonitor
from loadtune.live.pinned import Fallback, Pinned
from loadtune.live.reseeding import PassSeeding
from loadtune.live.resume.checkpoint import Checkpointer
from loadtune.live.resume.map_style import MapEpoch
from loadtune.live.resume.progress import EpochProgress
from loadtune.live.resume.sampler_state import OrderSources
from loadtune.live.transform_seeds import seed_of_pass
from loadtune.live.tuning.tuner import LiveTuner
from loadtune.pipeline.build import build, stages_after
from loadtune.pipeline.device import CopyStream
from loadtune.pipeline.forecast import Forecast, can_guess, seed_of_epoch
from loadtune.pipeline.readers import Plan
from loadtune.pipeline.resources import LoaderResources
from loadtune.pipeline.samplers import is_well_known, layers_of
from loadtune.pipeline.seeding import SAME_SEED
from loadtune.pipeline.source import Source, describe_work, sampler_length, settings_of
from loadtune.pipeline.stage import Stage
from loadtune.pipeline.switching import Switch
from loadtune.pipeline.transport import PersistentReader, StockTransport, Timeouts
from loadtune.records.config import Config, readers
from loadtune.records.findings import finding
from loadtune.records.record import Record, Savings
from loadtune.screen.keys import TrialKeys, spread_keys
from loadtune.state.sandbox import WRITES_FILES
from loadtune.system import torch_internals
from loadtune.system.accelerator import devices
from loadtune.system.accelerator.gpu import look_at_gpu
from loadtune.system.machine import look_at_machine
from loadtune.system.process import fork
from loadtune.system.process.workers import QuietLoader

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
    max_workers: int | None = None
    # Set where `pinned` comes from a result, and not from the user.
    fallback: Fallback | None = None
    # Set where that result has rehearsed this very dataset.
    savings: Savings | None = None


class LoaderRuntime:
    """Holds no reference to its loader, so the loader's workers end as soon as it is dropped."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.monitor: Monitor | None = None
        self.pinned: Pinned | None = None
        # The pinned settings, less the levers that do not fit. Known from the first epoch on.
        self.fitted: Config | None = None
        self.resources = LoaderResources(
            options.savings, False, options.max_cache, on_lapse=warn_of_lapse
        )
        self.forecast = Forecast(options.epochs)
        self.checkpointer = Checkpointer()
        self._iterators = weakref.WeakSet[EpochIterator]()
        self._has_minded_sampler = False
        # A plain loader with the same sampler, until that has been tried.
        self._untried: StockLoader | None = None
        self._earlier_screens: list[Any] = []
        self._tuned_for: object = None
        self._stream = None if options.device is None else CopyStream(options.device)

    @property
    def is_live(self) -> bool:
        is_off = os.environ.get("LOADTUNE_OFF", "").strip().lower() not in ("", "0", "false", "no")
        return self.options.pinned is None and not is_off

    def start(self, loader: StockLoader) -> Iterator[Any]:
        if self.checkpointer.is_between_passes and self.checkpointer.is_back(OrderSources(loader)):
            # A framework may call `iter()` before it sets the epoch.
            return DeferredIterator(partial(self._after_last_batch, loader))
        return self._start(loader)

    def _after_last_batch(self, loader: StockLoader) -> Iterator[Any]:
        if not self.checkpointer.is_back(OrderSources(loader)):
            return self._start(loader)
        self.checkpointer.forget_ending()
        return iter(())

    def _start(self, loader: StockLoader) -> Iterator[Any]:
        source = Source.of(loader)
        if self.options.pinned is not None and self.fitted is None:
            self._fit(loader, source, self.options.pinned)
        kept = torch_internals.persistent_slot(loader, PersistentReader)
        timeouts = Timeouts(loader.timeout or math.inf)
        if source.iterable:
            start = StreamEpoch(self, loader, source, timeouts, kept).start
            return start() if self.checkpointer.stream is None else DeferredIterator(start)
        order = MapEpoch(OrderSources(loader))
        if (saved := self.checkpointer.order) is None:
            self.checkpointer.open(order)
        else:
            order.keys.seed = seed_of_epoch(saved["seed"])
        plan, timed = self._plan(loader, source)
        meter = timed.meter.around if timed else None
        stage = build(order.keys, plan, timeouts, kept, meter, self._stream)
        on_first = partial(self._begin, order, source, self._own_workers(loader))
        return self._kept(
            EpochIterator(stage, order.order_sources.sampler, timed, order, on_first), order
        )

    def watch(self, loader: StockLoader, stock_iter: Callable[[], Any]) -> Iterator[Any]:
        """For a loader that must run exactly as it is."""
        source = Source.of(loader)
        if not isinstance(self.monitor, PassiveMonitor):
            keys = spread_keys(loader)
            # A spawned screen would import the script again, and repeat whatever that prints.
            screens = fork.can_isolate(source.method) and (source.iterable or bool(keys))
            self.monitor = PassiveMonitor(
                "watch", source, self.survey(loader, source), screens, keys
            )
            self.monitor.attempt(self.monitor.screen_first)
        timed = TimedEpoch(self.monitor, source)
        with self.monitor.starting(loader):
            stock = stock_iter()
        plan = Plan(source, settings_of(loader))
        iterator = self.around(StockTransport(stock, plan), stock, timed, EpochProgress())
        self.monitor.epoch_started(timed, plan.config, torch_internals.worker_pids(stock))
        return iterator

    def around(
        self, source: Stage, sized: Any, timed: TimedEpoch | None, place: EpochProgress
    ) -> Any:
        stage = stages_after(source, timed.meter.around if timed else None, self._stream)
        iterator = EpochIterator(stage, sized, timed, place, self.checkpointer.forget_ending)
        return self._kept(iterator, place)

    def loader_made(self, loader: StockLoader) -> None:
        self.checkpointer.initial_epochs = OrderSources(loader).epochs()
        # `loader = DataLoader(...)` drops the last epoch's loader, but must not end its screen.
        self._earlier_screens = list(memo_of(loader.dataset).screens.values())

    def save(self, loader: StockLoader) -> dict[str, Any]:
        tuner = self.monitor if isinstance(self.monitor, LiveTuner) else None
        return self.checkpointer.save(loader, tuner.learnt if tuner else lambda: None)

    def load(self, loader: StockLoader, state: Any) -> None:
        self.checkpointer.load(loader, state)
        # Kept workers have their own copies of the dataset, from before.
        torch_internals.persistent_slot(loader, PersistentReader).clear()

    def close(self, loader: StockLoader) -> None:
        for iterator in list(self._iterators):
            iterator._loadtune_stop()
        torch_internals.persistent_slot(loader, PersistentReader).clear()
        self._earlier_screens = []
        if self.monitor is not None:
            self.monitor.close()
        self.resources.clear()
        memo_of(loader.dataset).decoded = None

    def record(self, loader: StockLoader) -> Record:
        if self.monitor is not None:
            if not any(each._loadtune_is_open for each in self._iterators):
                self.monitor.prepare_report()
            self.monitor.look_in()
            return self.monitor.record()
        source = Source.of(loader)
        space = levers.space_for(Job(source), *self.survey(loader, source))
        return Monitor("live", source, space).record()

    def _kept(self, iterator: EpochIterator, place: EpochProgress) -> EpochIterator:
        self._iterators.add(iterator)
        self.checkpointer.add(place)
        return iterator

    def _own_workers(self, loader: StockLoader) -> int:
        """How many torch's loader would have run."""
        fallback = self.options.fallback
        return fallback.asked.num_workers if fallback else loader.num_workers

    def _begin(self, order: MapEpoch, source: Source, own_workers: int) -> None:
        if not order.is_opened:
            self.checkpointer.resume(order)
        self.checkpointer.forget_ending()
        sampler = order.order_sources.sampler
        generator = order.order_sources.generator
        if can_guess(sampler, generator):
            order.keys.forecast = self.forecast
            self.forecast.epoch_begins(sampler, generator, order.epoch, order.seed)
        seeding = PassSeeding(
            source.dataset,
            seed_of_epoch(order.seed),
            order.number,
            has_generator=generator is not None,
            has_own_workers=own_workers > 0,
            is_resumed=not order.is_unused,
        )
        order.keys.transform_seed = seed_of_pass(source, seed_of_epoch(order.seed), generator)
        order.begin(partial(self._watched, order=order, source=source), seeding)

    def _fit(self, loader: StockLoader, source: Source, config: Config) -> None:
        options = self.options
        resources = self.resources
        job = levers.job_of(loader, source, options.device, options.device)
        resources.savings = resources.savings or fitting.rehearse(
            loader, job, config, options.ignore
        )
        resources.is_sharded = job.is_sharded
        config = self.fitted = fitting.fitted(config, job, resources.savings, options.fallback)
        drops_workers = (
            options.fallback and options.fallback.asked.num_workers and not source.iterable
        )
        if options.fallback and (readers(config) or config.sample_cache or drops_workers):
            self.pinned = Pinned(
                config, options.fallback, options.device, options.ignore, resources
            )

    @property
    def _steering(self) -> Pinned | LiveTuner | None:
        """Whichever may read further ahead than the user would, if it is to mind the sampler."""
        steering = self.monitor if isinstance(self.monitor, LiveTuner) else self.pinned
        return steering if steering and steering.added.terms.watches_state else None

    def _watched(self, items: Iterator[Any], order: MapEpoch, source: Source) -> Iterator[Any]:
        steering = self._steering
        sampler = order.order_sources.sampler
        if steering is None or is_well_known(sampler):
            return items
        # The user's own workers miss what their sampler writes, as torch's do.
        progress = None if steering.added.terms.own_workers else weakref.proxy(order)
        on_shared = steering.sampler_is_fed
        return watched_items(items, sampler, source.dataset, progress, on_shared, self._try_sampler)

    def _try_sampler(self) -> None:
        """Once: a sampler that carries its place over is read no further ahead than the user's."""
        twin = self._untried
        self._untried = None
        if twin is not None and self._steering is not None:
            keys = TrialKeys(twin, WRITES_FILES not in self.options.ignore)
            if cause := keys.carries_over():
                self._steering.sampler_is_fed(cause)

    def _mind_sampler(self, loader: StockLoader) -> None:
        sampler = torch_internals.index_sampler(loader)
        self._has_minded_sampler = True
        if not is_well_known(sampler):
            self._untried = QuietLoader(loader.dataset, batch_sampler=sampler)
        # A subclass may cut its epochs from one endless pass, which hears of each only late.
        if self._steering and any(hasattr(layer, "set_epoch") for layer in layers_of(sampler)):
            length = None if sampler_length(sampler) else sampler_length(loader)
            if length:
                cause = finding("shared-state", "The loop's set_epoch reaches an endless sampler.")
                self._steering.sampler_is_fed(cause, length // _AHEAD_IN_AN_EPOCH)

    def _plan(self, loader: StockLoader, source: Source) -> tuple[Plan | Switch, TimedEpoch | None]:
        device = self.options.device
        pinned = self.fitted
        if self.pinned is not None:
            if not self._has_minded_sampler:
                self._mind_sampler(loader)
                # Its workers are there from the first batch.
                self._try_sampler()
            return self.pinned.start_epoch(source), None
        if not self.is_live:
            plan = job_plan(source, device, pinned or settings_of(loader), self.resources)
            warns = SAME_SEED not in self.options.ignore
            return replace(plan, is_asked_for=True, warns_of_seed=warns), None
        # As on the stock loader, these attributes may be set after construction.
        settings = settings_of(loader)
        tuned_for = (settings, id(source.collate_fn), id(source.worker_init_fn), source.method)
        if not isinstance(self.monitor, LiveTuner) or tuned_for != self._tuned_for:
            self._tuned_for = tuned_for
            torch_internals.persistent_slot(loader, PersistentReader).clear()
            trains_on = device or (devices.accelerator() if settings.pin_memory else None)
            job = levers.job_of(loader, source, trains_on, device)
            survey = self.survey(loader, source)
            keys = spread_keys(loader)
            self.monitor = LiveTuner(job, survey, keys, has_timeout=loader.timeout > 0)
            self._mind_sampler(loader)
        self.monitor.recall(self.checkpointer.learnt)
        started = self.monitor.start_epoch(source)
        self.checkpointer.learnt = None
        self._earlier_screens = []
        return started

    def survey(self, loader: StockLoader, source: Source) -> Survey:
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
