"""Starts each epoch of a script's loaders: watched, or with --tune, tuned."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from loadtune.live.environment import LiveEnvironment
from loadtune.live.monitors.passive import PassiveMonitor
from loadtune.live.options import Options, is_turned_off
from loadtune.live.runtime import LoaderRuntime
from loadtune.live.watching import start_watching, untimed_space, watch_epoch
from loadtune.pipeline.delay import Delay
from loadtune.pipeline.source import Source, length_of, mean_batch_size, settings_of
from loadtune.pipeline.subclasses import custom_loader_finding, is_subclassed
from loadtune.records.errors import LoadtuneError
from loadtune.records.run import Maker
from loadtune.run.before_after import BeforeAndAfter
from loadtune.run.call_site import CallSite
from loadtune.run.loader_group import LoaderGroup
from loadtune.run.loaders import ScriptLoaders
from loadtune.run.loop_timer import LoopTimer
from loadtune.run.options import RunOptions
from loadtune.run.wall_clock import TimeAccount


class EpochStarter:
    """Puts a loader in its group, and starts its epoch under a monitor or a tuner."""

    def __init__(self, loaders: ScriptLoaders, timer: LoopTimer, options: RunOptions) -> None:
        self._loaders = loaders
        self._timer = timer
        self._tunes = options.tune and not is_turned_off()
        self._options = Options(
            allow=options.allow,
            epochs=options.epochs,
            steps=options.steps,
            ignore=options.ignore,
            max_cache=options.max_cache,
            max_workers=options.max_workers,
            disk=options.disk,
        )
        # Of each tuned loader, by its id, since a subclass may not be hashable.
        self._runtimes: dict[int, LoaderRuntime] = {}

    def start(
        self,
        loader: DataLoader[Any],
        own_iter: Callable[[], Iterator[Any]],
        call_site: CallSite,
        is_ours: bool,
    ) -> Iterator[Any]:
        """Returns the iterator for the script. `own_iter` makes the one that it would have had.

        A `loadtune.DataLoader`, which `is_ours`, has its own monitor, and is only timed.
        """
        try:
            source = Source.of(loader)
            settings = settings_of(loader)
        except (LoadtuneError, AttributeError):
            # Settings that torch is about to refuse, or a subclass that skipped its constructor.
            return own_iter()
        sampler = getattr(loader, "sampler", None)
        classes = type(loader), type(source.dataset), type(sampler)
        kind = (call_site, classes, source.batch_size, settings)
        size = None if source.iterable else length_of(source.dataset)
        make = partial(self._new_group, loader, call_site, is_ours)
        group = self._loaders.group_for(kind, size, make)
        if is_ours:
            group.runtime = weakref.ref(vars(loader)["_loadtune"])
            return self._timer.call_iter(group, own_iter)
        return self._timer.call_iter(group, partial(self._start_stock, loader, own_iter, group))

    def _new_group(
        self, loader: DataLoader[Any], call_site: CallSite, is_ours: bool, account: TimeAccount
    ) -> LoaderGroup:
        space = untimed_space(loader, self._options, LiveEnvironment())
        maker = "loadtune" if is_ours else _maker_of(loader, call_site)
        group = LoaderGroup(call_site, account, space, maker, mean_batch_size(loader))
        if is_ours:
            return group
        if custom := custom_loader_finding(loader):
            group.notes = (custom,)
        elif self._tunes:
            group.comparison = BeforeAndAfter(space.baseline, space.work.epoch_batches, Delay())
        return group

    def _start_stock(
        self, loader: DataLoader[Any], own_iter: Callable[[], Iterator[Any]], group: LoaderGroup
    ) -> Iterator[Any]:
        if group.comparison is not None:
            runtime = self._runtime_of(loader, group.comparison.delay)
            group.runtime = weakref.ref(runtime)
            batches = runtime.start(loader)
            group.monitor = runtime.monitor
            return batches
        if not isinstance(group.monitor, PassiveMonitor):
            group.monitor = start_watching(loader, self._options)
        return watch_epoch(group.monitor, loader, own_iter)

    def _runtime_of(self, loader: DataLoader[Any], delay: Delay) -> LoaderRuntime:
        key = id(loader)
        if key not in self._runtimes:
            self._runtimes[key] = LoaderRuntime(replace(self._options, delay=delay))
            weakref.finalize(loader, self._runtimes.pop, key, None)
        return self._runtimes[key]


def _maker_of(loader: DataLoader[Any], call_site: CallSite) -> Maker:
    if call_site.by_trainer:
        return "trainer"
    return "library" if call_site.by_library or is_subclassed(loader) else "torch"
