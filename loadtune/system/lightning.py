"""What loadtune knows of Lightning, which it never imports."""

import os
import traceback
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from loadtune.system import devices

_LOOPS = ("lightning.pytorch.loops.", "pytorch_lightning.loops.")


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

    batches: int
    # Whether it has had as many as `limit_train_batches` and the loaders' lengths allow.
    is_at_limit: bool
    # Whether it has begun the epoch, and will ask its loaders for more of it.
    is_under_way: bool


def progress() -> Progress | None:
    """Of the Trainer that this call comes from, if any."""
    if (trainer := calling_trainer()) is None:
        return None
    batches = trainer.fit_loop.epoch_loop.batch_progress
    had = batches.current.ready
    is_at_limit = had >= trainer.num_training_batches
    return Progress(had, is_at_limit, had > 0 and not (is_at_limit or batches.is_last_batch))


def calling_trainer() -> Any:
    """None unless this call comes from a Lightning Trainer's loops."""
    for frame, _ in traceback.walk_stack(None):
        if str(frame.f_globals.get("__name__")).startswith(_LOOPS):
            trainer = getattr(frame.f_locals.get("self"), "trainer", None)
            if trainer is not None:
                return trainer
    return None
