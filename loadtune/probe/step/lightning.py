"""Runs a LightningModule's step with no Trainer. Lightning itself is never imported."""

import os
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from loadtune.records.errors import LoadtuneError
from loadtune.system.accelerator import devices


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
    if devices.has_cuda_streams(devices.accelerator()) and "LOCAL_RANK" in os.environ:
        return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    return devices.usable_device()


def move(module: torch.nn.Module, optimizers: Iterable[Optimizer], device: torch.device) -> None:
    """Moves a module that is on the CPU and its optimizers' state, as `fit` does."""
    if device != devices.CPU and all(parameter.is_cpu for parameter in module.parameters()):
        module.to(device)
        for optimizer in optimizers:
            optimizer.load_state_dict(optimizer.state_dict())
