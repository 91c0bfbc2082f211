"""The Trainer of transformers, and its collators."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from loadtune.frameworks import accelerate
from loadtune.frameworks.plain import Device, apply_to_loader, apply_to_model
from loadtune.pipeline.source import plain_copy, sampler_length
from loadtune.probe.arguments import Workload
from loadtune.probe.step.default_step import columns_taken
from loadtune.probe.step.restore import keep_attributes, keep_reached
from loadtune.records.errors import LoadtuneError
from loadtune.result import Result, record_of, was_tuned_on
from loadtune.system.frameworks import is_from
from loadtune.system.snapshot import Snapshot


def is_trainer(item: object) -> bool:
    return is_from(item, "transformers") and hasattr(item, "get_train_dataloader")


def is_collator(collate_fn: object) -> bool:
    return is_from(collate_fn, "transformers")


def unpack(workload: Workload, snapshot: Snapshot) -> Workload:
    """Takes the loader, job length, model and step. `snapshot` undoes what that changes."""
    trainer = workload.data
    if trainer.train_dataset is None:
        raise LoadtuneError("This Trainer has no train_dataset. Give it one, or pass the dataset.")
    _keep_trainer(snapshot, trainer)
    loader = _untuned(trainer.get_train_dataloader)()
    if accelerate.is_prepared(loader):
        loader = plain_copy(loader.base_dataloader)
    workload = replace(workload, data=loader, users_dataset=lambda _: trainer.train_dataset)
    if workload.epochs is None and workload.steps is None:
        workload = _with_job_length(workload, trainer.args)
    if workload.train_step is not None:
        return replace(workload, model=trainer.model) if workload.model is None else workload
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        raise LoadtuneError(
            "This Trainer shards its model, which then cannot take steps on one rank at a time. "
            "Pass trainer.get_train_dataloader() to tune the loader alone, or train with "
            "`loadtune run --tune`."
        )
    trainer.log = lambda *args, **kwargs: None
    workload = replace(workload, step=workload.step or partial(_trainer_step, trainer))
    return _with_model(workload, trainer) if workload.model is None else workload


def without_unused_columns(workload: Workload) -> Workload:
    """Drops the columns that the model does not take, as a Trainer does.

    The collators of transformers make a tensor of every column, so text must not reach them.
    """
    rows = workload.data
    if not (is_from(rows, "datasets") and isinstance(workload.model, torch.nn.Module)):
        return workload
    taken = columns_taken(workload.model)
    columns = getattr(rows, "column_names", None)
    # A transform may make what the model takes from the other columns.
    is_transformed = getattr(rows, "format", {}).get("type") == "custom"
    if taken is None or not isinstance(columns, list) or is_transformed:
        return workload
    unused = [name for name in columns if name not in {*taken, "label", "label_ids"}]
    if not unused or unused == columns:
        return workload
    return replace(workload, data=rows.remove_columns(unused), users_dataset=lambda _: rows)


def apply(result: Result, trainer: Any, device: Device) -> None:
    """Changes the Trainer's model, and has it tune each training loader that it makes."""
    _apply_to_its_model(result, trainer)
    for name in ("get_train_dataloader", "get_resumed_dataloader"):
        if hasattr(trainer, name):
            method = _untuned(getattr(trainer, name))
            setattr(trainer, name, _LoaderFactory(method, result, trainer, device))


@dataclass(repr=False)
class _LoaderFactory:
    """Replaces a Trainer's method that makes a loader: anew, or from one that it is given."""

    method: Callable[..., Any]
    result: Result
    trainer: Any
    device: Device

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        # `model_init` makes the model anew at each `train()`.
        _apply_to_its_model(self.result, self.trainer)
        loader = self._untuned_loader(arguments, keywords)
        result = self.result
        if was_tuned_on(result, self.trainer.train_dataset):
            # The Trainer reads a view of it, without the unused columns.
            result = Result(record_of(result), getattr(loader, "dataset", None))
        if not accelerate.is_prepared(loader):
            return apply_to_loader(result, loader, self.device)
        accelerate.apply(result, loader, self.device)
        return loader

    def _untuned_loader(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Calls the method, which sees any prepared loader as Accelerate made it."""
        bases = {each: each.base_dataloader for each in arguments if accelerate.is_prepared(each)}
        try:
            for prepared in bases:
                prepared.base_dataloader = accelerate.untuned_base(prepared)
            return self.method(*arguments, **keywords)
        finally:
            for prepared, base in bases.items():
                prepared.base_dataloader = base


def _untuned(method: Callable[..., Any]) -> Callable[..., Any]:
    """A Trainer's own method, whatever has been applied since."""
    return method.method if isinstance(method, _LoaderFactory) else method


def _apply_to_its_model(result: Result, trainer: Any) -> None:
    # DataParallel's copies of a compiled module would all run the original.
    may_compile = not trainer.args.torch_compile and trainer.args.n_gpu <= 1
    apply_to_model(result, trainer.model, may_compile=may_compile)


def _keep_trainer(snapshot: Snapshot, trainer: Any) -> None:
    for name, value in vars(trainer).items():
        # Such as the metrics that a subclass's `compute_loss` gathers.
        if isinstance(value, dict | list) and "dataset" not in name:
            keep_reached(snapshot, {name: value})
    keep_attributes(snapshot, trainer)
    keep_attributes(snapshot, trainer.accelerator)


def _with_job_length(workload: Workload, arguments: Any) -> Workload:
    if arguments.max_steps > 0:
        return replace(workload, steps=arguments.max_steps * arguments.gradient_accumulation_steps)
    epochs = arguments.num_train_epochs
    batches = sampler_length(workload.data.batch_sampler)
    if epochs % 1 and batches:
        return replace(workload, steps=math.ceil(epochs * batches))
    return replace(workload, epochs=math.ceil(epochs) or None)


def _with_model(workload: Workload, trainer: Any) -> Workload:
    """Adds the Trainer's optimizer, and its model wrapped as `train()` would wrap it."""
    model = trainer.model
    arguments = trainer.args
    optimizer = workload.optimizer
    if optimizer is None:
        trainer.create_optimizer()
        # After training, it is wrapped in one that may skip a step.
        optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    if arguments.torch_compile:
        backend = arguments.torch_compile_backend or "inductor"
        model = torch.compile(model, backend=backend, mode=arguments.torch_compile_mode)
    is_quantized = any(getattr(model, f"is_loaded_in_{bits}bit", False) for bits in (4, 8))
    if arguments.n_gpu > 1 and not is_quantized:
        # The Trainer's batch is for all of its GPUs.
        model = torch.nn.DataParallel(model)
    # DataParallel's copies of a compiled module would all run the original.
    try_compile = False if arguments.n_gpu > 1 else workload.try_compile
    return replace(workload, model=model, optimizer=optimizer, try_compile=try_compile)


def _trainer_step(trainer: Any, model: Any, batch: Any) -> Any:
    arguments = trainer.args
    inner = model.module if isinstance(model, torch.nn.DataParallel) else model
    if arguments.gradient_checkpointing and not getattr(inner, "is_gradient_checkpointing", True):
        # As `train()` does. The model's snapshot undoes it.
        inner.gradient_checkpointing_enable(arguments.gradient_checkpointing_kwargs)
    if isinstance(batch, Mapping):
        # `compute_loss` may take the labels out, and the probe may use the batch again.
        batch = type(batch)(dict(batch))  # type: ignore[call-arg]
    with trainer.compute_loss_context_manager(), trainer.accelerator.autocast():
        return trainer.compute_loss(model, batch)
