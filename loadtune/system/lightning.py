"""What loadtune knows of Lightning, which it never imports."""

import inspect
import os
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any, NamedTuple

import torch

from loadtune.system.accelerator import devices

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_LOOPS = tuple(f"{package}.loops." for package in _PACKAGES)
_COMBINED_LOADERS = tuple(f"{package}.utilities.combined_loader" for package in _PACKAGES)


def has_train_loader(item: Any) -> bool:
    """A LightningDataModule, or a LightningModule."""
    return all(hasattr(type(item), name) for name in ("train_dataloader", "prepare_data", "setup"))


def is_lightning(model: Any) -> bool:
    return hasattr(model, "training_step") and hasattr(model, "configure_optimizers")


def device_of_fit(module: Any) -> torch.device:
    """Where a Trainer will put a module, which stays on the CPU until `fit`."""
    if (trainer := vars(module).get("_trainer")) is not None:
        return trainer.strategy.root_device
    if devices.has_streams(devices.accelerator()) and "LOCAL_RANK" in os.environ:
        return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    return devices.usable_device()


def move(module: Any, optimizers: Iterable[Any], device: torch.device) -> None:
    """Moves a module that is on the CPU and its optimizers' state, as `fit` does."""
    if device != devices.CPU and all(parameter.is_cpu for parameter in module.parameters()):
        module.to(device)
        for optimizer in optimizers:
            optimizer.load_state_dict(optimizer.state_dict())


class Progress(NamedTuple):
    """How far a Trainer has come in its epoch."""

    has_begun: bool
    # By `limit_train_batches` or by another loader's end, this may come before a loader's own.
    has_ended: bool
    # Whether it has fetched a batch ahead, as it does where a loader has no length.
    holds_a_batch: bool


def progress() -> Progress | None:
    """Of the Trainer that is asking its training loaders for their states, if any."""
    trainer = calling_trainer()
    if trainer is None or not _frames_in(_COMBINED_LOADERS):
        return None
    batches = trainer.fit_loop.epoch_loop.batch_progress
    had = batches.current.ready
    has_ended = had >= trainer.num_training_batches or (had > 0 and batches.is_last_batch)
    holds_a_batch = bool(getattr(trainer.fit_loop._data_fetcher, "batches", None))
    return Progress(had > 0, has_ended, holds_a_batch)


def calling_trainer() -> Any:
    """None unless this call comes from a Lightning Trainer's loops."""
    for frame in _frames_in(_LOOPS):
        if (trainer := getattr(frame.f_locals.get("self"), "trainer", None)) is not None:
            return trainer
    return None


def _frames_in(modules: tuple[str, ...]) -> list[FrameType]:
    stack = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return [frame for frame in stack if str(frame.f_globals.get("__name__")).startswith(modules)]
