"""Rewinds learning-rate schedules, since a probe may take more steps than one has."""

import copy
import gc
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from loadtune.pipeline.nested import tensors_in


def schedulers_of(optimizers: list[Any]) -> list[LRScheduler]:
    """Finds the schedulers of these optimizers, which the user may not think to list."""
    groups = (group for each in optimizers for group in getattr(each, "param_groups", ()))
    # Every scheduler leaves this key in its optimizer, so most calls need no search of the heap.
    if not any("initial_lr" in group for group in groups):
        return []
    schedulers = (each for each in gc.get_objects() if issubclass(type(each), LRScheduler))
    return [s for s in schedulers if any(vars(s).get("optimizer") is each for each in optimizers)]


class Schedules:
    """The starting states of those items of `restore` that hold only a few plain values."""

    def __init__(self, items: list[Any]) -> None:
        self._states: list[tuple[Any, Any]] = []
        # Each scheduled parameter group, with its learning rate.
        self._rates: list[tuple[dict[str, Any], object]] = []
        self._steps = 0
        for item in items:
            if not isinstance(item, torch.nn.Module | torch.optim.Optimizer):
                self._save_if_small(item)

    def before_step(self) -> None:
        """Rewinds torch's own schedulers. Anything else, such as a scaler, is left to adapt."""
        self._steps += 1
        for item, state in self._states:
            if isinstance(item, LRScheduler):
                item.load_state_dict(dict(state))
        # A warm-up multiplies the rate that it finds.
        for group, rate in self._rates:
            if isinstance(rate, float):
                group["lr"] = rate

    def rewind(self) -> bool:
        """Rewinds every item after a step has raised. Returns whether one can have run out."""
        may_have_run_out = self._steps > 1 and bool(self._states)
        self._steps = 0
        if may_have_run_out:
            for item, state in self._states:
                item.load_state_dict(copy.deepcopy(state))
        return may_have_run_out

    def _save_if_small(self, item: Any) -> None:
        state = item.state_dict()
        if any(tensor.ndim > 1 for tensor in tensors_in(state)):
            return
        self._states.append((item, copy.deepcopy(state)))
        if isinstance(item, LRScheduler):
            self._rates += [(group, group["lr"]) for group in item.optimizer.param_groups]
