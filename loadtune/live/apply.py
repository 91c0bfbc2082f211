"""Applies a result to a loader or a model."""

from dataclasses import replace
from typing import Any

import torch

from loadtune.live.dataloader import DataLoader
from loadtune.live.epochs import Epochs
from loadtune.pipeline.source import context_of, custom_loader_finding, settings_of
from loadtune.records.errors import LoadtuneError
from loadtune.report.wording import stock_settings
from loadtune.result import Result, record_of
from loadtune.system import torch_internals
from loadtune.system.compiled_modules import compile_in_place
from loadtune.system.memory_format import convert_in_place


def apply(result: Result, target: Any, device: Any) -> Any:
    if isinstance(target, torch.nn.Module):
        if device is not None:
            raise LoadtuneError("device is for a loader. Move a model with model.to(device).")
        return _change_model(result, target)
    if isinstance(target, torch.utils.data.DataLoader):
        return _twin(result, target, device)
    raise LoadtuneError(f"apply takes a DataLoader or a model, not a {type(target).__name__}.")


def _change_model(result: Result, model: torch.nn.Module) -> torch.nn.Module:
    compilation, config = record_of(result).compilation, result.config
    names = compilation.modules if compilation and config.compile else ()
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
            compile_in_place(module, config.compile_mode)
    return model


def _twin(result: Result, loader: Any, device: Any) -> DataLoader[Any]:
    if custom_loader_finding(loader):
        raise LoadtuneError(
            f"A {type(loader).__name__} has behaviour of its own that loadtune's loader would "
            f"lose. Pass it these settings instead: {', '.join(stock_settings(record_of(result)))}"
        )
    arguments: dict[str, Any] = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    if loader.batch_size is None and loader.batch_sampler is not None:
        arguments = {"batch_sampler": loader.batch_sampler}
    elif not isinstance(loader.dataset, torch.utils.data.IterableDataset):
        arguments["sampler"] = loader.sampler
    if isinstance(loader, DataLoader):
        own = loader._loadtune.options
        arguments.update(device=own.device, allow=own.allow, ignore=own.ignore)
        arguments.update(max_cache=own.max_cache, max_workers=own.max_workers)
    if device is not None:
        arguments["device"] = device
    twin = DataLoader(
        loader.dataset,
        collate_fn=loader.collate_fn,
        timeout=loader.timeout,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=context_of(loader),
        generator=loader.generator,
        in_order=loader.in_order,
        persistent_workers=loader.persistent_workers,
        config=result,
        **arguments,
    )
    options = twin._loadtune.options
    if not isinstance(loader, DataLoader) or loader._loadtune_result is None:
        # This loader's settings may not be the ones that the result was measured against.
        fallback = options.fallback and options.fallback._replace(asked=settings_of(loader))
        twin._loadtune = Epochs(replace(options, fallback=fallback))
    return twin
