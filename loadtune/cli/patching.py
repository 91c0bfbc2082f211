"""The one place that patches torch: for `loadtune run`, in its own process."""

import functools
import os
import sys
import sysconfig
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import wrapt

from loadtune.records.errors import LoadtuneError
from loadtune.records.record import Record


class Enough(BaseException):
    """Ends the script at --max-batches. Its `except Exception` cannot swallow this."""


@dataclass
class _Site:
    """One loader, or the like loaders that one line makes anew each epoch."""

    origin: str
    monitor: Any = None
    batches: int = 0


class LoaderPatch:
    """Has every DataLoader that the script makes watched, or with `tune`, tuned."""

    def __init__(self, tune: bool, max_batches: int | None, **job: Any) -> None:
        self._tune, self._max_batches, self._job = tune, max_batches, job
        self._pid = os.getpid()
        self._sites: dict[object, _Site] = {}
        # By id, since a subclass of the user's may not be hashable.
        self._origins: dict[int, str] = {}
        self._epochs: dict[int, Any] = {}

    def patch(self, torch: object) -> None:
        from torch.utils.data import DataLoader

        stock_init, stock_iter = DataLoader.__init__, DataLoader.__iter__

        @functools.wraps(stock_init)
        def init(loader: Any, *args: Any, **kwargs: Any) -> None:
            stock_init(loader, *args, **kwargs)
            self._origins[id(loader)] = _origin(sys._getframe(1), loader)
            weakref.finalize(loader, self._forget, id(loader))

        @functools.wraps(stock_iter)
        def iterate(loader: Any) -> Any:
            is_ours = any(kind.__module__.startswith("loadtune.") for kind in type(loader).__mro__)
            if is_ours or os.getpid() != self._pid:
                return stock_iter(loader)
            return self._iterate(loader, functools.partial(stock_iter, loader))

        DataLoader.__init__, DataLoader.__iter__ = init, iterate  # type: ignore[method-assign,assignment]

    def records(self) -> list[Record]:
        self._epochs.clear()
        records = []
        for site in self._sites.values():
            if site.batches:
                site.monitor.wait_for_screen()
                record = site.monitor.record()
                records.append(replace(record, work=replace(record.work, origin=site.origin)))
        return records

    def _forget(self, key: int) -> None:
        self._origins.pop(key, None)
        self._epochs.pop(key, None)

    def _iterate(self, loader: Any, stock_iter: Callable[[], Any]) -> Any:
        from loadtune.live.epochs import Epochs, Options
        from loadtune.pipeline.source import Source, custom_loader_finding, length_of, settings_of

        try:
            source, settings = Source.of(loader), settings_of(loader)
        except (LoadtuneError, AttributeError):
            # Settings that torch is about to refuse, or a subclass that skipped its constructor.
            return stock_iter()
        origin = self._origins.get(id(loader), "a copied loader")
        size = None if source.iterable else length_of(source.dataset)
        key = (origin, type(source.dataset), size, source.batch_size, settings)
        site = self._sites.setdefault(key, _Site(origin))
        epochs, custom = Epochs(Options(**self._job)), custom_loader_finding(loader)
        if self._tune and epochs.is_live and not custom:
            epochs = self._epochs.setdefault(id(loader), epochs)
            batches = epochs.start(loader)
        else:
            epochs.monitor = site.monitor
            batches = epochs.watch(loader, stock_iter)
        site.monitor = epochs.monitor
        site.monitor.notes = [custom] if custom else site.monitor.notes
        return _Counted(batches, site, self._max_batches)


class _Counted(wrapt.ObjectProxy):
    """An iterator that ends the script once its site has given `limit` batches."""

    def __init__(self, batches: Iterator[Any], site: _Site, limit: int | None) -> None:
        super().__init__(batches)
        self._self_site, self._self_limit = site, limit

    def __iter__(self) -> "_Counted":
        return self

    def __next__(self) -> Any:
        if self._self_site.batches == self._self_limit:
            raise Enough
        batch = next(self.__wrapped__)
        self._self_site.batches += 1
        return batch


def _origin(start: FrameType, loader: Any) -> str:
    """The nearest line of the user's own that led to the constructor."""
    libraries = (sysconfig.get_path("stdlib"), os.path.dirname(__file__), "<frozen")
    frame: FrameType | None = start
    while frame is not None:
        code, path = frame.f_code, frame.f_code.co_filename
        owner = frame.f_locals.get(code.co_varnames[0]) if code.co_varnames else None
        in_subclass = code.co_name == "__init__" and owner is loader
        if not (in_subclass or path.startswith(libraries) or "-packages" in path):
            break
        frame = frame.f_back
    frame = frame or start
    path = frame.f_code.co_filename.removeprefix(os.getcwd() + os.sep)
    return f"{path}:{frame.f_lineno}"
