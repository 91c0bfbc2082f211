"""Hooks into Accelerate, which loadtune never imports."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from loadtune.system.frameworks import is_from

# Each copies a loader's stock attributes into a new loader of torch's, and drops the first.
_REBUILDING_METHODS = ("prepare_data_loader", "skip_first_batches")


@functools.cache
def after_rebuilding(callback: Callable[[Any, Any], None]) -> None:
    """Has every `Accelerator` call `callback` with each loader that it is given, and its new one.

    Accelerate has no hook for this, so its methods are wrapped once it has been imported.
    """

    def call(method: Any, accelerator: object, args: Any, kwargs: Any) -> Any:
        rebuilt = method(*args, **kwargs)
        given = args[0] if args else kwargs.get("data_loader", kwargs.get("dataloader"))
        if rebuilt is not given:
            callback(given, rebuilt)
        return rebuilt

    def wrap_methods(module: ModuleType) -> None:
        for name in _REBUILDING_METHODS:
            wrapt.wrap_function_wrapper(module.Accelerator, name, call)

    wrapt.register_post_import_hook(wrap_methods, "accelerate.accelerator")


def base_loader(item: object) -> Any:
    """The loader inside one that Accelerate has prepared. None for anything else."""
    return vars(item).get("base_dataloader") if is_from(item, "accelerate") else None


def set_base_loader(prepared: Any, loader: Any) -> None:
    """Has `prepared` take its batches, and the state that it saves, from `loader`."""
    prepared.base_dataloader = loader
    prepared.dl_state_dict = loader.state_dict()
