"""Whether compiled modules give the output that eager ones do."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch.testing import assert_close

from loadtune.pipeline.nested import map_tensors, tensors_in
from loadtune.system import torch_internals

# Relative to the largest value, and some tens of the type's own rounding errors for the narrow
# ones. Compiled code reorders sums, and may keep more precision.
_TOLERANCES = {torch.float16: 0.05, torch.bfloat16: 0.1}
_TOLERANCE = 0.01


def outputs_agree(calls: Mapping[torch.nn.Module, Any], step: Callable[[], None]) -> bool | None:
    """None if the output is random even in eval mode. It compares inside `step`, so that the
    step's autocast applies, and leaves the caller to put each module's call back."""
    answers: dict[torch.nn.Module, bool | None] = {}

    def checked_call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if module not in answers:
            answers[module] = _compare(module, calls[module], (args, kwargs))
        return torch_internals.call_eagerly(module, *args, **kwargs)

    for module in calls:
        torch_internals.set_compiled_call(module, partial(checked_call, module))
    step()
    return False if False in answers.values() else None if None in answers.values() else True


def _compare(module: torch.nn.Module, compiled: Any, inputs: Any) -> bool | None:
    def output(call: Any) -> list[torch.Tensor]:
        args, kwargs = map_tensors(inputs, lambda p: p.clone() if torch.is_tensor(p) else p)
        return [part.detach().clone() for part in tensors_in(call(*args, **kwargs))]

    def check() -> bool | None:
        eager = partial(torch_internals.call_eagerly, module)
        first = output(eager)
        return _close(output(compiled), first) if _close(output(eager), first, 1e-3) else None

    if (answer := check()) is not None:
        return answer
    # Compiled dropout draws other numbers than eager dropout, so switch it off.
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        with torch.no_grad():
            return check()
    finally:
        for part, mode in modes.items():
            part.training = mode


def _close(actual: list[torch.Tensor], expected: list[torch.Tensor], share: float = 1.0) -> bool:
    """Within `share` of the tolerance. A class or an index may flip on a rounding error."""
    try:
        for one, other in zip(actual, expected, strict=True):
            largest = float(other.float().nan_to_num(0, 0, 0).abs().max()) if other.numel() else 0.0
            allowed = share * _TOLERANCES.get(other.dtype, _TOLERANCE) * largest + 1e-6
            atol = allowed if other.is_floating_point() else float("inf")
            assert_close(one.to(other.dtype), other, rtol=0, atol=atol, equal_nan=True)
    except (AssertionError, ValueError):
        return False
    return True
