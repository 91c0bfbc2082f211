"""Finds the loader, model and step inside a framework's object, and leaves that as it was."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from loadtune.pipeline.source import plain_copy, sampler_length
from loadtune.probe.step import default_step as steps
from loadtune.probe.step.restore import keep_reached, process_kept
from loadtune.records.errors import LoadtuneError, describe_error
from loadtune.system import frameworks, lightning
from loadtune.system.accelerator import devices
from loadtune.system.snapshot import Snapshot


@dataclass(frozen=True)
class Request:
    """`autotune`'s arguments of these names. What the user gave always stands."""

    data: Any
    model: Any
    step: Any
    train_step: Any
    optimizer: Any
    epochs: int | None
    steps: int | None
    try_compile: bool | None
    # What a framework does to a batch before the step.
    before_step: Callable[[Any], Any] | None = None
    # From the dataset that is read, the one that the user will apply the result to, if known.
    owned: Callable[[Any], Any] = lambda dataset: dataset

    @property
    def has_own_step(self) -> bool:
        return self.step is not None or self.train_step is not None


@contextmanager
def unpacked(request: Request, collate_fn: Any, is_alone: bool) -> Iterator[Request]:
    data = request.data
    snapshot = Snapshot()
    try:
        if frameworks.is_trainer(data):
            with process_kept(devices.CPU):
                request = _from_trainer(request, snapshot)
        elif lightning.has_train_loader(data):
            with process_kept(devices.CPU):
                request = _from_lightning(request, snapshot, is_alone)
        elif frameworks.is_prepared(data):
            request = replace(request, data=plain_copy(frameworks.untuned_base(data)))
        elif frameworks.is_from(collate_fn, "transformers") and not request.has_own_step:
            request = _without_unused_columns(request)
        yield request
    finally:
        snapshot.restore()


def _keep_attributes(snapshot: Snapshot, owner: Any) -> None:
    """One level deep, since any of them may be a whole dataset."""
    for item in (vars(owner), *vars(owner).values()):
        if isinstance(item, dict | list | set):
            snapshot.keep(item)


def _from_trainer(request: Request, snapshot: Snapshot) -> Request:
    trainer = request.data
    arguments = request.data.args
    if trainer.train_dataset is None:
        raise LoadtuneError("This Trainer has no train_dataset. Give it one, or pass the dataset.")
    for name, value in vars(trainer).items():
        # Such as the metrics that a subclass's `compute_loss` gathers.
        if isinstance(value, dict | list) and "dataset" not in name:
            keep_reached(snapshot, {name: value})
    _keep_attributes(snapshot, trainer)
    _keep_attributes(snapshot, trainer.accelerator)
    loader = frameworks.untuned(trainer.get_train_dataloader)()
    loader = plain_copy(loader.base_dataloader) if frameworks.is_prepared(loader) else loader
    request = replace(request, data=loader, owned=lambda _: trainer.train_dataset)
    if request.epochs is None and request.steps is None:
        request = _with_length(request, arguments)
    if request.train_step is not None:
        return replace(request, model=trainer.model if request.model is None else request.model)
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        raise LoadtuneError(
            "This Trainer shards its model, which then cannot take steps on one rank at a time. "
            "Pass trainer.get_train_dataloader() to tune the loader alone, or train with "
            "`loadtune run --tune`."
        )
    vars(trainer)["log"] = lambda *args, **kwargs: None
    request = replace(request, step=request.step or partial(_trainer_step, trainer))
    return _with_model(request, trainer) if request.model is None else request


def _with_length(request: Request, arguments: Any) -> Request:
    if arguments.max_steps > 0:
        return replace(request, steps=arguments.max_steps * arguments.gradient_accumulation_steps)
    epochs = arguments.num_train_epochs
    batches = sampler_length(request.data.batch_sampler)
    if epochs % 1 and batches:
        return replace(request, steps=math.ceil(epochs * batches))
    return replace(request, epochs=math.ceil(epochs) or None)


def _with_model(request: Request, trainer: Any) -> Request:
    model = trainer.model
    arguments = trainer.args
    optimizer = request.optimizer
    if optimizer is None:
        trainer.create_optimizer()
        # After training, it is wrapped in one that may skip a step.
        optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    if arguments.torch_compile:
        backend = arguments.torch_compile_backend
        mode = arguments.torch_compile_mode
        model = torch.compile(model, backend=backend or "inductor", mode=mode)
    is_quantized = any(getattr(model, f"is_loaded_in_{bits}bit", False) for bits in (4, 8))
    if arguments.n_gpu > 1 and not is_quantized:
        # The Trainer's batch is for all of its GPUs.
        model = torch.nn.DataParallel(model)
    # DataParallel's copies of a compiled module would all run the original.
    try_compile = False if arguments.n_gpu > 1 else request.try_compile
    return replace(request, model=model, optimizer=optimizer, try_compile=try_compile)


def _trainer_step(trainer: Any, model: Any, batch: Any) -> Any:
    arguments = trainer.args
    inner = model.module if isinstance(model, torch.nn.DataParallel) else model
    if arguments.gradient_checkpointing and not getattr(inner, "is_gradient_checkpointing", True):
        # As `train()` does. The model's snapshot undoes it.
        inner.gradient_checkpointing_enable(arguments.gradient_checkpointing_kwargs)
    # `compute_loss` may take the labels out, and the probe may use the batch again.
    inputs = type(batch)(dict(batch)) if isinstance(batch, Mapping) else batch  # type: ignore[call-arg]
    with trainer.compute_loss_context_manager(), trainer.accelerator.autocast():
        return trainer.compute_loss(model, inputs)


def _from_lightning(request: Request, snapshot: Snapshot, is_alone: bool) -> Request:
    module = request.data
    loader = None
    _keep_attributes(snapshot, module)
    with suppress(Exception):
        loader = _only_loader(module.train_dataloader())
    if getattr(loader, "dataset", None) is None:
        try:
            # It may download, which ranks must not all do at once.
            if is_alone:
                module.prepare_data()
            module.setup("fit")
            loader = _only_loader(module.train_dataloader())
        except Exception as error:
            raise LoadtuneError(
                f"Asked for its training loader, {type(module).__name__} raised "
                f'{describe_error(error)}. Call its prepare_data() and setup("fit") first, or '
                "pass the loader."
            ) from error
    if not isinstance(loader, torch.utils.data.DataLoader):
        raise LoadtuneError(
            f"train_dataloader() gave a {type(loader).__name__}, and autotune tunes one "
            "DataLoader at a time. Pass each in turn."
        )
    # The fit makes its dataset anew.
    request = replace(request, data=loader, owned=lambda _: None)
    if lightning.is_lightning(module) and request.model is None:
        request = replace(request, model=module)
    if vars(module).get("trainer", module) is None:
        # Lightning's manual has the hooks ask this.
        module.trainer = SimpleNamespace(training=True)
    hooks = None if request.has_own_step else partial(_through_hooks, module)
    return replace(request, before_step=hooks)


def _only_loader(loaders: Any) -> Any:
    return loaders[0] if isinstance(loaders, list | tuple) and len(loaders) == 1 else loaders


def _through_hooks(module: Any, batch: Any) -> Any:
    return module.on_after_batch_transfer(module.on_before_batch_transfer(batch, 0), 0)


def _without_unused_columns(request: Request) -> Request:
    """These collators make a tensor of every column, so text must go before it reaches them."""
    rows = request.data
    if not (frameworks.is_from(rows, "datasets") and isinstance(request.model, torch.nn.Module)):
        return request
    taken = steps.columns_taken(request.model)
    columns = getattr(rows, "column_names", None)
    # A transform may make what the model takes from the other columns.
    is_transformed = getattr(rows, "format", {}).get("type") == "custom"
    if taken is None or not isinstance(columns, list) or is_transformed:
        return request
    unused = [name for name in columns if name not in {*taken, "label", "label_ids"}]
    if not unused or unused == columns:
        return request
    return replace(request, data=rows.remove_columns(unused), owned=lambda _: rows)
