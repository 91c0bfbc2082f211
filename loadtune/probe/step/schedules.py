"""A probe takes more steps than a schedule of fixed length allows, so schedules are rewound."""

import copy
import gc
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from loadtune.pipeline.nested import tensors_in


def schedulers_of(optimizers: list[Any]) -> list[LRScheduler]:
    """The user may not think to list them. Each leaves `initial_lr` in its optimizer."""
    groups = (group for each in optimizers for group in getattr(each, "param_groups", ()))
    if not any("initial_lr" in group for group in groups):
        return []
    schedulers = (each for each in gc.get_objects() if issubclass(type(each), LRScheduler))
    return [s for s in schedulers if any(vars(s).get("optimizer") is each for each in optimizers)]


class Schedules:
    """Of the objects that a step changes, those whose state is a few plain values."""

    def __init__(self, items: list[Any]) -> None:
        light = (i for i in items if not isinstance(i, torch.nn.Module | torch.optim.Optimizer))
        states = ((item, item.state_dict()) for item in light)
        self._states = [(i, copy.deepcopy(state)) for i, state in states if _is_light(state)]
        schedulers = (item for item, _ in self._states if isinstance(item, LRScheduler))
        groups = (group for each in schedulers for group in each.optimizer.param_groups)
        self._rates = [(group, group["lr"]) for group in groups]
        self._steps = 0

    def before_step(self) -> None:
        """torch's own are rewound every time. A scaler, say, must be left to adapt."""
        self._steps += 1
        for item, state in self._states:
            if isinstance(item, LRScheduler):
                item.load_state_dict(dict(state))
        # A warm-up multiplies the rate that it finds.
        for group, rate in self._rates:
            if isinstance(rate, float):
                group["lr"] = rate

    def rewind(self) -> bool:
        """After a step that raised. False if no schedule can have run out."""
        has_run = self._steps > 1
        self._steps = 0
        for item, state in self._states if has_run else ():
            item.load_state_dict(copy.deepcopy(state))
        return has_run and bool(self._states)


def _is_light(state: Any) -> bool:
    return all(tensor.ndim <= 1 for tensor in tensors_in(state))
