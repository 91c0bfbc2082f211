"""Applies a result to a loader, a model or a framework's object that holds them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from loadtune.live.dataloader import DataLoader
from loadtune.live.runtime import LoaderRuntime
from loadtune.pipeline.source import arguments_of, custom_loader_finding, settings_of
from loadtune.records.config import needs_device
from loadtune.records.errors import LoadtuneError
from loadtune.report.wording import stock_settings
from loadtune.result import Result, record_of, was_tuned_on
from loadtune.system import frameworks, lightning, torch_internals
from loadtune.system.model.compiled_modules import compile_in_place
from loadtune.system.model.memory_format import convert_in_place


def apply(result: Result, target: Any, device: Any) -> Any:
    if isinstance(target, torch.nn.Module):
        if device is not None:
            raise LoadtuneError("device is for a loader. Move a model with model.to(device).")
        return _change_model(result, target)
    if frameworks.is_trainer(target):
        return _change_trainer(result, target, device)
    if frameworks.is_prepared(target):
        return _change_prepared(result, target, device)
    if isinstance(target, torch.utils.data.DataLoader):
        if custom_loader_finding(target):
            raise LoadtuneError(
                f"A {type(target).__name__} has behaviour of its own that loadtune's loader would "
                "lose. Pass it these settings instead: "
                f"{', '.join(stock_settings(record_of(result)))}"
            )
        return _twin(result, target, device)
    fix = " In train_dataloader(), return loadtune.DataLoader(..., config=result)."
    raise LoadtuneError(
        "apply takes a DataLoader, a model or a transformers Trainer, not a "
        f"{type(target).__name__}.{fix * lightning.has_train_loader(target)}"
    )


def _change_model(result: Result, model: torch.nn.Module, may_compile: bool = True) -> Any:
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
    return model


def _change_prepared(result: Result, prepared: Any, device: Any) -> Any:
    """In place, since its Accelerator holds it. It goes on sharding and moving the batches."""
    base = frameworks.untuned_base(prepared)
    if device is None and needs_device(result.config):
        device = vars(prepared).get("device")
    twin = _twin(result, base, device)
    prepared.base_dataloader = twin
    prepared._loadtune_base = base
    prepared.dl_state_dict = twin.state_dict()
    return prepared


def _change_trainer(result: Result, trainer: Any, device: Any) -> Any:
    _change_trainers_model(result, trainer)
    for name in ("get_train_dataloader", "get_resumed_dataloader"):
        if hasattr(trainer, name):
            own = frameworks.untuned(getattr(trainer, name))
            setattr(trainer, name, _TunedLoaders(own, result, trainer, device))
    return trainer


def _change_trainers_model(result: Result, trainer: Any) -> None:
    # DataParallel's copies of a compiled module would all run the original.
    may_compile = not trainer.args.torch_compile and trainer.args.n_gpu <= 1
    _change_model(result, trainer.model, may_compile)


@dataclass(repr=False)
class _TunedLoaders:
    """Stands in for a Trainer's method that makes a loader: anew, or from one that it is given."""

    _loadtune_own: Callable[..., Any]
    result: Result
    trainer: Any
    device: Any

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        # `model_init` makes the model anew at each `train()`.
        _change_trainers_model(self.result, self.trainer)
        given = {each: each.base_dataloader for each in arguments if frameworks.is_prepared(each)}
        try:
            for prepared in given:
                prepared.base_dataloader = frameworks.untuned_base(prepared)
            loader = self._loadtune_own(*arguments, **keywords)
            result = self.result
        finally:
            for prepared, base in given.items():
                prepared.base_dataloader = base
        if was_tuned_on(result, self.trainer.train_dataset):
            # The Trainer reads a view of it, without the unused columns.
            result = Result(record_of(result), getattr(loader, "dataset", None))
        return apply(result, loader, self.device)


def _twin(result: Result, loader: Any, device: Any) -> DataLoader[Any]:
    arguments = arguments_of(loader)
    if isinstance(loader, DataLoader):
        own = loader._loadtune.options
        arguments.update(device=own.device, allow=own.allow, ignore=own.ignore)
        arguments.update(max_cache=own.max_cache, max_workers=own.max_workers)
    if device is not None:
        arguments["device"] = device
    twin: DataLoader[Any] = DataLoader(loader.dataset, config=result, **arguments)
    options = twin._loadtune.options
    if not isinstance(loader, DataLoader) or loader._loadtune_result is None:
        # This loader's settings may not be the ones that the result was measured against.
        fallback = options.fallback and options.fallback._replace(asked=settings_of(loader))
        twin._loadtune = LoaderRuntime(replace(options, fallback=fallback))
        twin._loadtune.loader_made(twin)
    return twin
