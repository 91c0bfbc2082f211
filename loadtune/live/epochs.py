"""What a loader keeps between epochs, and how it starts each one."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from loadtune import levers
from loadtune.levers.lever import Job
from loadtune.live.iterator import EpochIterator
from loadtune.live.monitor import Monitor, Survey, TimedEpoch
from loadtune.live.tuner import LiveTuner
from loadtune.live.watcher import Watcher
from loadtune.pipeline.build import build
from loadtune.pipeline.device import CopyStream
from loadtune.pipeline.keys import Keys, sampler_items
from loadtune.pipeline.readers import Plan
from loadtune.pipeline.source import Source, describe_work, index_sampler, length_of, settings_of
from loadtune.pipeline.switching import Switch
from loadtune.pipeline.transport import Patience, PersistentReader
from loadtune.records.config import Config
from loadtune.records.record import Record
from loadtune.screen.keys import spread_keys
from loadtune.system import devices, fork, torch_internals
from loadtune.system.gpu import look_at_gpu
from loadtune.system.inheritance import inherited_objects_kept
from loadtune.system.machine import look_at_machine
from loadtune.system.ranks import own_rank
from loadtune.system.rng import derive_seed

StockLoader = torch.utils.data.DataLoader[Any]


@dataclass(frozen=True)
class Options:
    """A loader's arguments beyond torch's. `pinned` holds the settings of one that never tunes."""

    pinned: Config | None = None
    allow: tuple[str, ...] = ()
    device: torch.device | None = None
    epochs: int | None = None
    steps: int | None = None


class Epochs:
    """Holds no reference to its loader, so the loader's workers end as soon as it is dropped."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.monitor: Monitor | None = None
        self._kept, self._count = PersistentReader(), 0
        self._tuned_for: object = None
        self._stream = None if options.device is None else CopyStream(options.device)

    def start(self, loader: StockLoader, stock_iter: Callable[[], Any]) -> Iterator[Any]:
        source = Source.of(loader)
        if source.iterable:
            with inherited_objects_kept(), devices.selected(self.options.device):
                return self._start_iterable(loader, source, stock_iter)
        # The same draw, at the same moment, as the stock loader's.
        seed = int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
        sampler, self._count = index_sampler(loader), self._count + 1
        keys = Keys(sampler_items(sampler, self._count), derive_seed(seed, own_rank()) >> 1)
        plan, timed = self._plan(loader, source)
        meter = timed.meter.around if timed else None
        stage = build(
            keys, plan, Patience(loader.timeout or math.inf), self._kept, meter, self._stream
        )
        return EpochIterator(stage, keys, length_of(sampler), timed)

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
            return self.monitor.record()
        source = Source.of(loader)
        space = levers.space_for(Job(source), *self._survey(loader, source))
        return Monitor("live", space).record()

    def _plan(self, loader: StockLoader, source: Source) -> tuple[Plan | Switch, TimedEpoch | None]:
        device, pinned = self.options.device, self.options.pinned
        if pinned is not None:
            return levers.plan_for(source, device, pinned), None
        # As on the stock loader, these attributes may be set after construction.
        settings = settings_of(loader)
        tuned_for = (settings, id(source.collate_fn), id(source.worker_init_fn), source.method)
        if not isinstance(self.monitor, LiveTuner) or tuned_for != self._tuned_for:
            self._tuned_for = tuned_for
            self._kept.clear()
            in_use = torch.cuda.is_initialized() or settings.pin_memory
            job = Job(source, device or (devices.accelerator() if in_use else None), device)
            survey, keys = self._survey(loader, source), spread_keys(loader)
            self.monitor = LiveTuner(job, survey, keys, has_timeout=loader.timeout > 0)
        return self.monitor.start_epoch(source)

    def _start_iterable(
        self, loader: StockLoader, source: Source, stock_iter: Callable[[], Any]
    ) -> Iterator[Any]:
        """Its samples depend on the worker count, so torch's own iterator runs the user's."""
        device, pinned = self.options.device, self.options.pinned
        if pinned is not None and device is None:
            return stock_iter()
        if pinned is None and not isinstance(self.monitor, Watcher):
            # With no workers, it is read as the stock loader would, and nothing can go wrong.
            screens = loader.num_workers > 0
            self.monitor = Watcher("live", source, self._survey(loader, source), screens)
        if isinstance(self.monitor, Watcher) and self.monitor.most_workers is not None:
            torch_internals.drop_persistent_workers(loader)
            loader.num_workers, self.monitor.most_workers = self.monitor.most_workers, None
            loader.timeout = loader.timeout if loader.num_workers else 0
        plan = levers.plan_for(source, device, pinned or settings_of(loader))
        return self._start_stock(plan, stock_iter)

    def _start_stock(self, plan: Plan, stock_iter: Callable[[], Any]) -> Iterator[Any]:
        watcher = self.monitor if isinstance(self.monitor, Watcher) else None
        timed, stock = TimedEpoch(watcher, plan.source) if watcher else None, stock_iter()
        stage = build(stock, plan, meter=timed.meter.around if timed else None, stream=self._stream)
        if watcher and timed:
            watcher.epoch_started(timed, plan.config, torch_internals.worker_pids(stock))
        return EpochIterator(stage, stock, None, timed)

    def _survey(self, loader: StockLoader, source: Source) -> Survey:
        options = self.options
        work = describe_work(
            loader,
            source,
            epochs=options.epochs,
            steps=options.steps,
            allow=options.allow,
            device=str(options.device or devices.CPU),
            has_step=True,
        )
        # Naming a GPU starts CUDA, so it is named only once the program has done that itself.
        gpu = None
        if torch.cuda.is_initialized():
            gpu = look_at_gpu(options.device or torch.device("cuda"), None, None)
        return work, look_at_machine(source.method, gpu=gpu), options.pinned or settings_of(loader)
