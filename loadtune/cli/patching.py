"""The one place that patches torch: for `loadtune run`, in its own process."""

import functools
import importlib.abc
import importlib.util
import os
import sys
import sysconfig
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

from loadtune.records.errors import LoadtuneError
from loadtune.records.record import Record


class Enough(BaseException):
    """Ends the script at --max-batches. Its `except Exception` cannot swallow this."""


class _TorchFinder(importlib.abc.MetaPathFinder):
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        self._searching = False

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        execute = spec.loader.exec_module

        def execute_then_act(module: Any) -> None:
            execute(module)
            sys.meta_path.remove(self)
            self._action()

        spec.loader.exec_module = execute_then_act
        return spec


def after_importing_torch(action: Callable[[], None]) -> None:
    """The script imports torch itself, so variables that it sets before that still count."""
    if "torch" in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _TorchFinder(action))


@dataclass
class _Site:
    """One loader, or the like loaders that one line makes anew each epoch."""

    origin: str
    reporter: Any = None
    batches: int = 0


class Spy:
    def __init__(
        self,
        tune: bool,
        max_batches: int | None,
        allow: tuple[str, ...],
        epochs: int | None,
        steps: int | None,
    ) -> None:
        self._tune, self._max_batches = tune, max_batches
        self._job: dict[str, Any] = {"allow": allow, "epochs": epochs, "steps": steps}
        self._pid = os.getpid()
        self._sites: dict[object, _Site] = {}
        # By id, since a subclass of the user's may not be hashable.
        self._origins: dict[int, str] = {}
        self._runtimes: dict[int, Any] = {}

    def patch(self) -> None:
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
        self._runtimes.clear()
        records = []
        for site in self._sites.values():
            if site.batches:
                site.reporter.finish_screen()
                record = site.reporter.record()
                records.append(replace(record, work=replace(record.work, origin=site.origin)))
        return records

    def _forget(self, key: int) -> None:
        self._origins.pop(key, None)
        self._runtimes.pop(key, None)

    def _iterate(self, loader: Any, stock_iter: Callable[[], Any]) -> Any:
        from loadtune.loader.runtime import Options, Runtime, observe
        from loadtune.screen.source import Source, custom_loader_finding, length_of, settings_of

        try:
            source, settings = Source.of(loader), settings_of(loader)
        except (LoadtuneError, AttributeError):
            # Settings that torch is about to refuse, or a subclass that skipped its constructor.
            return stock_iter()
        origin = self._origins.get(id(loader), "a copied loader")
        size = None if source.iterable else length_of(source.dataset)
        key = (origin, type(source.dataset), size, source.batch_size, settings)
        site = self._sites.setdefault(key, _Site(origin))
        if self._tune and not custom_loader_finding(loader):
            runtime = self._runtimes.setdefault(id(loader), Runtime(Options(**self._job)))
            batches = runtime.iterate(loader, stock_iter)
            site.reporter = runtime.reporter
        else:
            site.reporter = site.reporter or observe(loader, source, Options(**self._job))
            batches = site.reporter.watch(stock_iter, source, settings)
        return _Counted(batches, site, self._max_batches)


class _Counted:
    def __init__(self, batches: Iterator[Any], site: _Site, limit: int | None) -> None:
        self._batches, self._site, self._limit = batches, site, limit

    def __iter__(self) -> "_Counted":
        return self

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_batches"), name)

    def __next__(self) -> Any:
        if self._site.batches == self._limit:
            raise Enough
        batch = next(self._batches)
        self._site.batches += 1
        return batch


def _origin(start: FrameType, loader: Any) -> str:
    """The nearest line of the user's own that led to the constructor."""
    libraries = (sysconfig.get_path("stdlib"), os.path.dirname(__file__), "<frozen")
    frame: FrameType | None = start
    while frame is not None:
        path = frame.f_code.co_filename
        in_subclass = frame.f_code.co_name == "__init__" and _first_argument(frame) is loader
        if not (in_subclass or path.startswith(libraries) or "-packages" in path):
            break
        frame = frame.f_back
    frame = frame or start
    path = frame.f_code.co_filename.removeprefix(os.getcwd() + os.sep)
    return f"{path}:{frame.f_lineno}"


def _first_argument(frame: FrameType) -> Any:
    names = frame.f_code.co_varnames
    return frame.f_locals.get(names[0]) if names else None
