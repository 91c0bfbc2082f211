"""Applies a result to torch's own objects: a model or a DataLoader."""

from dataclasses import replace
from typing import Any

import torch

from loadtune.live.dataloader import DataLoader
from loadtune.live.runtime import LoaderRuntime
from loadtune.pipeline.source import arguments_of, settings_of
from loadtune.pipeline.subclasses import class_name, own_methods
from loadtune.records.errors import LoadtuneError
from loadtune.report.wording import stock_settings
from loadtune.result import Result, record_of
from loadtune.system import torch_internals
from loadtune.system.model.compiled_modules import compile_in_place
from loadtune.system.model.memory_format import convert_in_place

Device = str | int | torch.device | None


def apply_to_model(result: Result, model: torch.nn.Module, *, may_compile: bool = True) -> None:
    """Converts and compiles `model` in place, as far as the result's settings say."""
    compilation = record_of(result).compilation
    config = result.config
    names = compilation.modules if compilation and config.compile and may_compile else ()
    try:
        modules = [model.get_submodule(name) for name in names]
    except AttributeError as error:
        raise LoadtuneError(
            f"This result was measured on another model ({error}). Run autotune with this one."
        ) from error
    if config.channels_last:
        convert_in_place(model)
    for module in modules:
        if not torch_internals.is_compiled(module):
            compile_in_place(module, config.compile_mode, model)


def apply_to_loader(result: Result, loader: object, device: Device) -> DataLoader[Any]:
    """Returns a tuned twin of `loader`, or raises if the twin could not stand in for it."""
    if not isinstance(loader, torch.utils.data.DataLoader):
        raise unknown_target_error(loader)
    if methods := own_methods(loader):
        raise LoadtuneError(
            f"{class_name(loader)} has its own {', '.join(methods)}, which loadtune's loader would "
            "lose. Pass it these settings instead: "
            f"{', '.join(stock_settings(record_of(result)))}"
        )
    twin = twin_of(result, loader, device)
    # A subclass's constructor may have set attributes of its own.
    for name, value in vars(loader).items():
        vars(twin).setdefault(name, value)
    return twin


def unknown_target_error(target: object, advice: str = "") -> LoadtuneError:
    message = (
        "apply takes a DataLoader, a wrapper around one, a model or a transformers Trainer, not a "
        f"{type(target).__name__}. {advice}"
    )
    return LoadtuneError(message.rstrip())


def twin_of(
    result: Result, loader: torch.utils.data.DataLoader[Any], device: Device
) -> DataLoader[Any]:
    """A loadtune loader with the arguments of `loader` and the settings of `result`."""
    arguments = arguments_of(loader)
    if isinstance(loader, DataLoader):
        own = loader._loadtune.options
        arguments.update(device=own.device, allow=own.allow, ignore=own.ignore)
        arguments.update(max_cache=own.max_cache, max_workers=own.max_workers)
        arguments.update(own.disk._asdict() if own.disk else {})
    if device is not None:
        arguments["device"] = device
    twin: DataLoader[Any] = DataLoader(loader.dataset, config=result, **arguments)
    options = twin._loadtune.options
    if not isinstance(loader, DataLoader) or loader._loadtune_result is None:
        # This loader's settings may not be the ones that the result was measured against.
        fallback = options.fallback
        if fallback is not None:
            fallback = fallback._replace(asked=settings_of(loader))
        twin._loadtune = LoaderRuntime(replace(options, fallback=fallback))
        twin._loadtune.loader_made(twin)
    return twin
