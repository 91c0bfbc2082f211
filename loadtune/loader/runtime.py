"""What a loader keeps between epochs, and how it starts each one."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from loadtune.loader.epoch import Epoch, Setup, Shelf, Steering
from loadtune.loader.live_record import live_record, warn_of
from loadtune.loader.observer import Observer
from loadtune.loader.pilot import Pilot
from loadtune.loader.tasks import Tasks, sampler_items
from loadtune.loader.to_device import CopyStream, OnDevice
from loadtune.records.config import Config
from loadtune.records.record import Machine, Record, Work
from loadtune.screen.evidence import Verdict
from loadtune.screen.keys import spread_keys
from loadtune.screen.source import (
    Source,
    custom_loader_finding,
    describe_work,
    length_of,
    settings_of,
)
from loadtune.search.space import Space
from loadtune.system import devices, fork, torch_internals
from loadtune.system.gpu import look_at_gpu
from loadtune.system.inheritance import inherited_objects_kept
from loadtune.system.machine import look_at_machine
from loadtune.system.random_streams import derive_seed
from loadtune.system.team import own_rank

StockLoader = torch.utils.data.DataLoader[Any]


@dataclass(frozen=True)
class Options:
    pinned: Config | None = None
    allow: tuple[str, ...] = ()
    device: torch.device | None = None
    epochs: int | None = None
    steps: int | None = None
    context: Any = None


def survey(loader: StockLoader, source: Source, options: Options) -> tuple[Work, Machine]:
    device = options.device or devices.CPU
    work = describe_work(
        loader,
        source,
        epochs=options.epochs,
        steps=options.steps,
        allow=options.allow,
        device=str(device),
        has_step=True,
    )
    # Naming a GPU starts CUDA, so it is named only once the program has done that itself.
    gpu = None
    if torch.cuda.is_initialized():
        gpu = look_at_gpu(options.device or torch.device("cuda"), None, None)
    return work, look_at_machine(source.method, gpu=gpu)


def observe(loader: StockLoader, source: Source, options: Options) -> Observer:
    """For a loader that must run exactly as it is."""
    work, machine = survey(loader, source, options)
    keys = spread_keys(loader)
    # A spawned screen would import the script again, and repeat whatever that prints.
    screens = fork.can_isolate(source.method) and (source.iterable or bool(keys))
    observer = Observer(
        source, settings_of(loader), work, machine, mode="watch", screens=screens, keys=keys
    )
    observer.notes += filter(None, [custom_loader_finding(loader)])
    return observer


class Runtime:
    """Holds no reference to its loader, so the loader's workers end as soon as it is dropped."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.reporter: Pilot | Observer | None = None
        self._shelf = Shelf()
        self._made_for: object = None
        self._epochs = 0
        self._steered: Callable[[], Epoch | None] = lambda: None
        self._stream_workers: list[int] = []
        self._copy_stream = None if options.device is None else CopyStream(options.device)

    def iterate(self, loader: StockLoader, stock_iter: Callable[[], Any]) -> Iterator[Any]:
        source = Source.of(loader, self.options.context)
        if source.iterable:
            with inherited_objects_kept():
                batches = self._iterate_stream(loader, source, stock_iter)
            steering = Steering(self.options.pinned or Config())
        else:
            batches, steering = self._iterate_map(loader, source)
        if self._copy_stream is None:
            return batches

        def look_ahead() -> bool:
            if not steering.config.device_prefetch:
                return False
            if isinstance(batches, Epoch):
                return batches.is_ready()
            return bool(torch_internals.arrived_next(batches))

        return OnDevice(batches, self._copy_stream, look_ahead)

    def record(self, loader: StockLoader) -> Record:
        if self.reporter is not None:
            return self.reporter.record()
        work, machine = survey(loader, Source.of(loader, self.options.context), self.options)
        config = self.options.pinned or settings_of(loader)
        return live_record("live", work, Space(work, machine, config), None, Verdict(), config)

    def _iterate_map(self, loader: StockLoader, source: Source) -> tuple[Epoch, Steering]:
        # The same draw, at the same moment, as the stock loader's.
        seed = int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
        index_sampler: Any = loader.batch_sampler if source.batched else loader.sampler
        steering = self._steering(loader, source)
        setup = Setup(
            source=source,
            shelf=self._shelf,
            device=self.options.device,
            timeout=loader.timeout,
            seed=derive_seed(seed, own_rank()) >> 1,
            length=length_of(index_sampler),
        )
        self._epochs += 1
        tasks = Tasks(sampler_items(index_sampler, self._epochs))
        if isinstance(steering, Pilot):
            if (older := self._steered()) is not None:
                older.stop_steering()
            steering.epoch_started(source)
        epoch = Epoch(setup, tasks, steering)
        self._steered = weakref.ref(epoch)
        return epoch, steering

    def _steering(self, loader: StockLoader, source: Source) -> Steering:
        options, settings = self.options, settings_of(loader)
        if options.pinned is not None:
            return Steering(options.pinned)
        # As on the stock loader, these attributes may be set after construction.
        made_for = (settings, id(source.collate_fn), id(source.worker_init_fn), source.method)
        if not isinstance(self.reporter, Pilot) or made_for != self._made_for:
            self._made_for = made_for
            self._shelf.clear()
            work, machine = survey(loader, source, options)
            self.reporter = Pilot(
                source,
                settings,
                work,
                machine,
                options.device,
                keys=spread_keys(loader),
                has_timeout=loader.timeout > 0,
            )
        return self.reporter

    def _iterate_stream(
        self, loader: StockLoader, source: Source, stock_iter: Callable[[], Any]
    ) -> Iterator[Any]:
        if self.options.pinned is not None:
            with devices.selected(self.options.device):
                return stock_iter()
        if self._stream_workers:
            _use_fewer_workers(loader, self._stream_workers.pop())
        config = settings_of(loader)
        if not isinstance(self.reporter, Observer):
            limits = self._stream_workers

            def on_verdict(verdict: Verdict) -> None:
                for hazard in verdict.hazards:
                    if hazard.harmful and hazard.covers(config) and hazard.max_workers is not None:
                        limits[:] = [min([hazard.max_workers, *limits])]
                        warn_of(
                            hazard.finding,
                            f"This epoch is affected; the next uses num_workers={limits[0]}.",
                        )

            work, machine = survey(loader, source, self.options)
            # With no workers, a stream is read as the stock loader would, and nothing can go wrong.
            screens = config.num_workers > 0
            self.reporter = Observer(
                source, config, work, machine, mode="live", screens=screens, on_verdict=on_verdict
            )
        with devices.selected(self.options.device):
            return self.reporter.watch(stock_iter, source, config)


def _use_fewer_workers(loader: StockLoader, workers: int) -> None:
    torch_internals.drop_persistent_workers(loader)
    loader.num_workers = workers
    if not workers:
        loader.timeout = 0
