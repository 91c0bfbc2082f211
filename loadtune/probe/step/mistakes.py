"""Recognises the usual mistakes in a `step` that has failed, and shows the fix for each.

They are looked for only after a failure, since a sound step may be a module, or may call
`backward` for the gradient of its input.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_HOW_TO_WRAP_LOSS = """step is called as step(model, batch), but {name} looks like a loss \
function. Call it from a step:

    def step(model, batch):
        x, y = batch[:2]
        return criterion(model(x), y)  # criterion is your {name}

    loadtune.autotune(data, model=model, step=step)"""

_HOW_TO_LEAVE_BACKWARD = """step calls backward(), which loadtune does itself. Return the loss, \
with no backward() and no optimizer.step():

    def step(model, batch):
        x, y = batch[:2]
        return torch.nn.functional.cross_entropy(model(x), y)

Or keep your function as it is, and pass it as train_step:

    loadtune.autotune(data, model=model, train_step=step, optimizer=optimizer)"""


def loss_function_fix(step: object) -> str | None:
    """The fix for a `step` that is a loss of (output, target). None for any other."""
    if isinstance(step, torch.nn.Module) and not _takes_model(step):
        return _HOW_TO_WRAP_LOSS.format(name=type(step).__name__)
    if getattr(step, "__module__", None) == "torch.nn.functional":
        return _HOW_TO_WRAP_LOSS.format(name=getattr(step, "__name__", step))
    return None


def backward_fix(run_step: Callable[[], object]) -> str | None:
    """Runs the step up to any call of `backward`, and returns the fix if there is one."""
    detector = _BackwardDetector()
    # The caller reports the step's first failure, so a second one adds nothing.
    with suppress(Exception), detector:
        run_step()
    return _HOW_TO_LEAVE_BACKWARD if detector.was_called else None


def _takes_model(module: torch.nn.Module) -> bool:
    return bool({"model", "batch"} & inspect.signature(module.forward).parameters.keys())


class _BackwardDetector(TorchFunctionMode):
    """Notes a call of `backward`, and raises in its place."""

    was_called = False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in (torch.Tensor.backward, torch.autograd.backward):
            self.was_called = True
            raise RuntimeError("The step calls backward.")
        return func(*args, **(kwargs or {}))
