"""The one place that patches torch: for `loadtune run`, in its own process."""

import functools
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import wrapt

from loadtune.records.errors import LoadtuneError
from loadtune.run.call_site import COPIED, Origin, origin_of
from loadtune.run.loaders import Pass, Site, Sites
from loadtune.system.clock import perf_counter


class Enough(BaseException):
    """Ends the script at --max-batches. Its `except Exception` cannot swallow this."""


class LoaderPatch:
    """Has every DataLoader that the script makes watched, or with `tune`, tuned."""

    def __init__(
        self,
        sites: Sites,
        tune: bool,
        max_batches: int | None,
        on_batch: Callable[[float], None],
        **job: Any,
    ) -> None:
        self.sites = sites
        self.max_batches = max_batches
        self._tune = tune
        self._job = job
        self._on_batch = on_batch
        self._last_site: Site | None = None
        self.pid = os.getpid()
        self._folder = os.getcwd()
        # By id, since a subclass of the user's may not be hashable: each origin, with its dataset.
        self._origins: dict[int, tuple[Origin, int]] = {}
        self._epochs: dict[int, Any] = {}

    def install(self) -> None:
        """The script imports torch itself, so variables that it sets before that still count."""
        wrapt.register_post_import_hook(self._patch_torch, "torch")
        wrapt.register_post_import_hook(self._patch_ours, "loadtune.live.dataloader")

    def _patch_torch(self, torch: object) -> None:
        from torch.utils.data import DataLoader

        stock_init = DataLoader.__init__
        stock_iter = DataLoader.__iter__

        @functools.wraps(stock_init)
        def init(loader: Any, *args: Any, **kwargs: Any) -> None:
            stock_init(loader, *args, **kwargs)
            self._note_origin(loader, origin_of(sys._getframe(1), loader, self._folder))

        @functools.wraps(stock_iter)
        def iterate(loader: Any) -> Any:
            is_ours = any(kind.__module__.startswith("loadtune.") for kind in type(loader).__mro__)
            start = functools.partial(stock_iter, loader)
            return start() if is_ours else self._iterate(loader, start, is_ours=False)

        DataLoader.__init__, DataLoader.__iter__ = init, iterate  # type: ignore[method-assign,assignment]

    def _patch_ours(self, module: Any) -> None:
        own_iter = module.DataLoader.__iter__

        @functools.wraps(own_iter)
        def iterate(loader: Any) -> Any:
            return self._iterate(loader, functools.partial(own_iter, loader), is_ours=True)

        module.DataLoader.__iter__ = iterate

    def _note_origin(self, loader: Any, origin: Origin) -> None:
        dataset = id(getattr(loader, "dataset", None))
        if origin.by_library and not origin.by_trainer:
            # Accelerate and Lightning rebuild a loader. Its settings are where the first was made.
            earlier = [first for first, data in list(self._origins.values()) if data == dataset]
            origin = earlier[-1] if earlier else origin
        self._origins[id(loader)] = origin, dataset
        weakref.finalize(loader, self._forget, id(loader))

    def _forget(self, key: int) -> None:
        self._origins.pop(key, None)
        self._epochs.pop(key, None)

    def _iterate(self, loader: Any, start: Callable[[], Any], is_ours: bool) -> Any:
        if os.getpid() != self.pid:
            return start()
        from loadtune.pipeline.source import Source, settings_of

        try:
            source = Source.of(loader)
            settings = settings_of(loader)
        except (LoadtuneError, AttributeError):
            # Settings that torch is about to refuse, or a subclass that skipped its constructor.
            return start()
        site = self._site_of(loader, source, settings, is_ours)
        at_turn = site is not self._last_site
        self._last_site = site
        self.enters(self.sites.clock.begins_pass(site.account), at_turn)
        try:
            batches = start() if is_ours else self._watched(loader, start, site)
        finally:
            self.sites.leave(site)
        return _Counted(batches, self, site, site.begin_pass())

    def _site_of(self, loader: Any, source: Any, settings: Any, is_ours: bool) -> Site:
        from loadtune.live.environment import LiveEnvironment
        from loadtune.live.options import Options
        from loadtune.live.watching import untimed_space
        from loadtune.pipeline.source import length_of

        origin = self._origins.get(id(loader), (COPIED,))[0]
        sampler = type(getattr(loader, "sampler", None))
        kind = origin, type(source.dataset), sampler, source.batch_size, settings

        def make(account: Any) -> Site:
            space = untimed_space(loader, Options(**self._job), LiveEnvironment())
            if is_ours:
                return Site(origin, account, space, "loadtune")
            return Site(origin, account, space, "trainer" if origin.by_trainer else "torch")

        return self.sites.site_for(
            kind, None if source.iterable else length_of(source.dataset), make
        )

    def _watched(self, loader: Any, start: Callable[[], Any], site: Site) -> Iterator[Any]:
        from loadtune.live.monitors.passive import PassiveMonitor
        from loadtune.live.options import Options
        from loadtune.live.runtime import LoaderRuntime
        from loadtune.live.watching import start_watching, watch_epoch
        from loadtune.pipeline.source import custom_loader_finding

        options = Options(**self._job)
        custom = custom_loader_finding(loader)
        if self._tune and options.is_live and not custom:
            runtime = self._epochs.setdefault(id(loader), LoaderRuntime(options))
            batches = runtime.start(loader)
            site.monitor = runtime.monitor
            return batches
        if not isinstance(site.monitor, PassiveMonitor):
            site.monitor = start_watching(loader, options)
        if custom:
            site.notes = (custom,)
        return watch_epoch(site.monitor, loader, start)

    def enters(self, step: float | None, at_turn: bool = False) -> None:
        timeline = self.sites.timeline
        if step is not None:
            timeline.step_ended(step)
        timeline.cut_if_due(perf_counter(), at_turn=at_turn)

    def has_batch(self, now: float) -> None:
        timeline = self.sites.timeline
        timeline.cut_if_due(now)
        self._on_batch(now)
        timeline.step_begins()


class _Counted(wrapt.ObjectProxy):
    """An iterator that tells the clock of each wait, and ends the script at --max-batches."""

    def __init__(self, batches: Iterator[Any], patch: LoaderPatch, site: Site, own: Pass) -> None:
        super().__init__(batches)
        self._self_parts = patch, site, own

    def __iter__(self) -> "_Counted":
        return self

    def __next__(self) -> Any:
        patch, site, own = self._self_parts
        if os.getpid() != patch.pid:
            return next(self.__wrapped__)
        step = patch.sites.clock.asks(site.account)
        has_batch = False
        try:
            patch.enters(step)
            if site.batches == patch.max_batches:
                raise Enough
            batch = next(self.__wrapped__)
            has_batch = True
        except StopIteration:
            own.has_ended = True
            site.end_pass(own)
            raise
        finally:
            now = patch.sites.leave(site, with_batch=has_batch)
        site.batches = site.batches + 1
        own.batches = own.batches + 1
        patch.has_batch(now)
        return batch

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_exiting():
            patch, site, own = self._self_parts
            site.end_pass(own)
            patch.sites.clock.drops(site.account)
            try:
                # torch now waits for its workers to stop.
                self.__wrapped__ = iter(())
            finally:
                patch.sites.leave(site)
