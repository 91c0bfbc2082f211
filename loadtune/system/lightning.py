"""What loadtune knows of Lightning, which it never imports."""

import inspect
import os
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from loadtune.records.errors import LoadtuneError
from loadtune.system.accelerator import devices

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_LOOPS = tuple(f"{package}.loops." for package in _PACKAGES)
_COMBINED_LOADERS = tuple(f"{package}.utilities.combined_loader" for package in _PACKAGES)


def is_lightning_module(model: object) -> bool:
    return hasattr(model, "training_step") and hasattr(model, "configure_optimizers")


def training_step(module: Any, batch: Any) -> Any:
    """Calls the module's `training_step`, with a batch index if it takes one."""
    code = getattr(module.training_step, "__code__", None)
    if code is not None and code.co_argcount == 2:
        return module.training_step(batch)
    return module.training_step(batch, 0)


def prepare_for_steps(module: Any) -> list[Optimizer]:
    """Lets `training_step` run with no Trainer, and returns the module's own optimizers."""
    if not getattr(module, "automatic_optimization", True):
        raise LoadtuneError(
            "This LightningModule optimizes by hand, which needs its Trainer. Pass train_step, "
            "with the optimizers in restore."
        )
    # Logging needs a Trainer.
    for name in ("log", "log_dict"):
        vars(module)[name] = lambda *args, **kwargs: None
    try:
        return _optimizers_in(module.configure_optimizers())
    except (RuntimeError, AttributeError):
        # It asked its Trainer for something, such as the number of steps. Plain SGD will do.
        return []


def _optimizers_in(item: object) -> list[Optimizer]:
    if isinstance(item, Optimizer):
        return [item]
    if isinstance(item, dict):
        item = list(item.values())
    if isinstance(item, list | tuple):
        return [optimizer for part in item for optimizer in _optimizers_in(part)]
    return []


def device_of_fit(module: torch.nn.Module) -> torch.device:
    """Where a Trainer will put a module, which stays on the CPU until `fit`."""
    if (trainer := vars(module).get("_trainer")) is not None:
        return trainer.strategy.root_device
    if devices.has_streams(devices.accelerator()) and "LOCAL_RANK" in os.environ:
        return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    return devices.usable_device()


def move(module: torch.nn.Module, optimizers: Iterable[Optimizer], device: torch.device) -> None:
    """Moves a module that is on the CPU and its optimizers' state, as `fit` does."""
    if device != devices.CPU and all(parameter.is_cpu for parameter in module.parameters()):
        module.to(device)
        for optimizer in optimizers:
            optimizer.load_state_dict(optimizer.state_dict())


class Progress(NamedTuple):
    """How far a Trainer has come in its epoch."""

    has_begun: bool
    # `limit_train_batches`, or another loader's end, may end the epoch before a loader does.
    has_ended: bool
    # Whether it has fetched a batch ahead, as it does where a loader has no length.
    holds_a_batch: bool


def progress() -> Progress | None:
    """The progress of the Trainer that is asking its training loaders for their states, if any."""
    trainer = calling_trainer()
    if trainer is None or not _frames_in(_COMBINED_LOADERS):
        return None
    batches = trainer.fit_loop.epoch_loop.batch_progress
    fetched = batches.current.ready
    has_ended = fetched >= trainer.num_training_batches or (fetched > 0 and batches.is_last_batch)
    holds_a_batch = bool(getattr(trainer.fit_loop._data_fetcher, "batches", None))
    return Progress(fetched > 0, has_ended, holds_a_batch)


def calling_trainer() -> Any:
    """The Trainer whose loops this call comes from, or None."""
    for frame in _frames_in(_LOOPS):
        if (trainer := getattr(frame.f_locals.get("self"), "trainer", None)) is not None:
            return trainer
    return None


def _frames_in(modules: tuple[str, ...]) -> list[FrameType]:
    stack = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return [frame for frame in stack if str(frame.f_globals.get("__name__")).startswith(modules)]
