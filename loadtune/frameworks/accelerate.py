"""Accelerate's prepared loaders. Each wraps a plain one, its `base_dataloader`."""

from dataclasses import replace
from typing import Any

import torch

from loadtune.frameworks.plain import Device, twin_of
from loadtune.pipeline.source import plain_copy
from loadtune.probe.arguments import Workload
from loadtune.records.config import needs_device
from loadtune.result import Result
from loadtune.system.accelerate import base_loader, set_base_loader


def is_prepared(item: object) -> bool:
    """Whether `item` is a prepared loader, which `isinstance` would take for a plain one."""
    return base_loader(item) is not None


def untuned_base(prepared: Any) -> torch.utils.data.DataLoader[Any]:
    """The plain loader that Accelerate made, whatever has been applied since."""
    return vars(prepared).get("_loadtune_base", prepared.base_dataloader)


def unpack(workload: Workload) -> Workload:
    return replace(workload, data=plain_copy(untuned_base(workload.data)))


def apply(result: Result, prepared: Any, device: Device) -> None:
    """Puts a tuned loader inside `prepared`, which goes on sharding and moving the batches.

    It is changed in place because its Accelerator holds it.
    """
    base = untuned_base(prepared)
    if device is None and needs_device(result.config):
        device = vars(prepared).get("device")
    set_base_loader(prepared, twin_of(result, base, device))
    prepared._loadtune_base = base
