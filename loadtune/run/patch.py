"""Patches torch's DataLoader for `loadtune run`, in that command's own process.

The script must be the first to import torch, so that variables that it sets before that still
count. So whatever needs torch is imported here only once the script has a loader.
"""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

import wrapt

from loadtune.run.call_site import CallSites
from loadtune.run.loaders import ScriptLoaders
from loadtune.run.loop_timer import LoopTimer
from loadtune.run.options import RunOptions

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

    from loadtune.run.epochs import EpochStarter


class LoaderPatch:
    """Notes where each DataLoader is made, and sends its `iter()` to an `EpochStarter`."""

    def __init__(self, loaders: ScriptLoaders, timer: LoopTimer, options: RunOptions) -> None:
        self._loaders = loaders
        self._timer = timer
        self._options = options
        self._pid = os.getpid()
        self._call_sites = CallSites()

    def install(self) -> None:
        """Patches torch's loader and loadtune's, each as soon as it has been imported."""
        wrapt.register_post_import_hook(self._patch_stock_loader, "torch")
        wrapt.register_post_import_hook(self._patch_our_loader, "loadtune.live.dataloader")

    def _patch_stock_loader(self, torch: ModuleType) -> None:
        from torch.utils.data import DataLoader

        stock_init = DataLoader.__init__
        stock_iter = DataLoader.__iter__

        @functools.wraps(stock_init)
        def init(loader: DataLoader[Any], *args: Any, **kwargs: Any) -> None:
            stock_init(loader, *args, **kwargs)
            self._call_sites.add(loader, sys._getframe(1))
            self._note_class(loader)

        @functools.wraps(stock_iter)
        def iterate(loader: DataLoader[Any]) -> Iterator[Any]:
            if _is_loadtunes(loader):
                # Either loadtune uses this one itself, or the patch below is timing it.
                return stock_iter(loader)
            return self._iterate(loader, functools.partial(stock_iter, loader), is_ours=False)

        DataLoader.__init__ = init  # type: ignore[method-assign,assignment]
        DataLoader.__iter__ = iterate  # type: ignore[method-assign,assignment]

    def _patch_our_loader(self, module: ModuleType) -> None:
        own_iter = module.DataLoader.__iter__

        @functools.wraps(own_iter)
        def iterate(loader: "DataLoader[Any]") -> Iterator[Any]:
            return self._iterate(loader, functools.partial(own_iter, loader), is_ours=True)

        module.DataLoader.__iter__ = iterate

    def _iterate(
        self, loader: "DataLoader[Any]", own_iter: Callable[[], Iterator[Any]], is_ours: bool
    ) -> Iterator[Any]:
        if os.getpid() != self._pid:
            return own_iter()
        self._note_class(loader, reaches_torch=True)
        return self._starter.start(loader, own_iter, self._call_sites.of(loader), is_ours)

    def _note_class(self, loader: "DataLoader[Any]", *, reaches_torch: bool = False) -> None:
        """Remembers a subclass with an `__iter__` of its own, which may never call torch's."""
        from loadtune.pipeline.subclasses import class_name, own_methods

        known = self._loaders.reaches_torch
        name = class_name(loader)
        if "__iter__" in own_methods(loader) and not _is_loadtunes(loader):
            known[name] = reaches_torch or known.get(name, False)

    @functools.cached_property
    def _starter(self) -> "EpochStarter":
        from loadtune.run.epochs import EpochStarter

        return EpochStarter(self._loaders, self._timer, self._options)


def _is_loadtunes(loader: object) -> bool:
    return any(kind.__module__.startswith("loadtune.") for kind in type(loader).__mro__)
