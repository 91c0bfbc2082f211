"""Hands an object to the module of the framework that it comes from."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from loadtune.frameworks import accelerate, lightning, plain, trainer, wrappers
from loadtune.probe.arguments import Workload
from loadtune.probe.step.restore import process_kept
from loadtune.records.errors import LoadtuneError
from loadtune.result import Result
from loadtune.system.accelerator import devices
from loadtune.system.snapshot import Snapshot


@contextmanager
def unpacked(workload: Workload, collate_fn: object, *, is_only_rank: bool) -> Iterator[Workload]:
    """Fills `workload` in from a framework's object, and leaves that object as it was."""
    snapshot = Snapshot()
    try:
        if trainer.is_trainer(workload.data):
            with process_kept(devices.CPU):
                workload = trainer.unpack(workload, snapshot)
        elif lightning.has_train_loader(workload.data):
            with process_kept(devices.CPU):
                workload = lightning.unpack(workload, snapshot, is_only_rank=is_only_rank)
        elif accelerate.is_prepared(workload.data):
            workload = accelerate.unpack(workload)
        elif name := wrappers.loader_attribute(workload.data):
            raise wrappers.cannot_time_error(workload.data, name)
        elif trainer.is_collator(collate_fn) and not workload.has_own_step:
            workload = trainer.without_unused_columns(workload)
        yield workload
    finally:
        snapshot.restore()


def apply(result: Result, target: Any, device: plain.Device) -> Any:
    """Returns a tuned twin of a plain loader. Any other target is changed in place."""
    if isinstance(target, torch.nn.Module):
        if device is not None:
            raise LoadtuneError("device is for a loader. Move a model with model.to(device).")
        plain.apply_to_model(result, target)
    elif trainer.is_trainer(target):
        trainer.apply(result, target, device)
    elif accelerate.is_prepared(target):
        accelerate.apply(result, target, device)
    elif lightning.has_train_loader(target):
        raise lightning.cannot_apply_error(target)
    elif name := wrappers.loader_attribute(target):
        setattr(target, name, apply(result, getattr(target, name), device))
    else:
        return plain.apply_to_loader(result, target, device)
    return target
