"""Whether a changed step gives the output and the gradients that the eager one does."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.testing import assert_close

from loadtune.pipeline.nested import map_tensors, tensors_in
from loadtune.system import torch_internals

# Of outputs, relative to the largest value: some tens of the type's own rounding errors for
# the narrow ones. Compiled code reorders sums, and may keep more precision.
_TOLERANCES = {torch.float16: 0.05, torch.bfloat16: 0.1}
_TOLERANCE = 0.01
# Relative to the whole gradient's norm. Rounding flips some ReLUs, which adds up in a deep net;
# a gradient that is lost, or counted twice, is off by half or more.
_GRADIENT_TOLERANCE = 0.15
_NARROW_GRADIENT_TOLERANCE = 0.4

Call = Callable[..., Any]
# Gives a block inside which the model is changed.
Change = Callable[[], AbstractContextManager[None]]


class Agreement(NamedTuple):
    """The outcome of a comparison."""

    # None if the output is random even in eval mode.
    agrees: bool | None
    # False if two backward passes with no zero_grad between them raise.
    accumulates: bool = True


class _CallResult(NamedTuple):
    """The outputs of a call, and the gradients that its backward passes added up to."""

    outputs: list[torch.Tensor]
    gradients: list[torch.Tensor]


def compare_with_eager(
    calls: Mapping[torch.nn.Module, Call | None],
    step: Callable[[], None],
    changed: Change = nullcontext,
) -> Agreement:
    """Compares each module's eager call with its entry in `calls`, made inside `changed`.

    An entry of None stands for the eager call. It runs `step`, and compares as that calls each
    module, so that the step's autocast applies.
    """
    answers: dict[torch.nn.Module, Agreement] = {}

    def checked_call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if module not in answers:
            call = calls[module] or partial(torch_internals.call_eagerly, module)
            answers[module] = _Comparison(module, (args, kwargs), call, changed).answer()
        return torch_internals.call_eagerly(module, *args, **kwargs)

    try:
        for module in calls:
            torch_internals.set_compiled_call(module, partial(checked_call, module))
        step()
    finally:
        for module in calls:
            torch_internals.set_compiled_call(module, None)
    every = [answer.agrees for answer in answers.values()]
    accumulates = all(answer.accumulates for answer in answers.values())
    if False in every:
        return Agreement(False, accumulates)
    return Agreement(None if None in every else True, accumulates)


class _Comparison:
    """Compares one module's calls, on the inputs that the step gave it."""

    def __init__(self, module: torch.nn.Module, inputs: Any, call: Call, changed: Change) -> None:
        self._module = module
        self._inputs = inputs
        self._call = call
        self._changed = changed
        self._parameters = [p for p in module.parameters() if p.requires_grad]

    def answer(self) -> Agreement:
        answer = self._check()
        if answer.agrees is not None:
            return answer
        # Compiled dropout draws other numbers than eager dropout, so switch it off.
        modes = {part: part.training for part in self._module.modules()}
        self._module.eval()
        try:
            return self._check()
        finally:
            for part, mode in modes.items():
                part.training = mode

    def _check(self) -> Agreement:
        eager = partial(self._run, partial(torch_internals.call_eagerly, self._module))
        first = eager(1)
        if not _close(eager(0).outputs, first.outputs, 1e-3):
            return Agreement(None)
        # With no gradient to compare, none is asked of the changed call either.
        passes = 1 if first.gradients else 0
        with self._changed():
            ours = self._run(self._call, passes)
        if not (_close(ours.outputs, first.outputs) and self._gradients_agree(ours, first)):
            return Agreement(False)
        if not passes:
            return Agreement(True)
        with self._changed():
            ours = self._run(self._call, 2)
        if not ours.gradients:
            return Agreement(True, accumulates=False)
        return Agreement(self._gradients_agree(ours, eager(2)))

    def _run(self, call: Call, passes: int) -> _CallResult:
        """Calls `call`, with this many backward passes.

        There are no gradients if those raise, as they do for cuDNN's RNNs in eval mode.
        """
        outputs = self._forward(call)
        gradients = []
        kept = [part.detach().clone() for part in outputs]
        with self._gradients_set_aside(), suppress(RuntimeError):
            for number in range(passes):
                if number:
                    outputs = self._forward(call)
                self._backward(outputs, number)
            gradients = [p.grad.detach().clone() for p in self._parameters if p.grad is not None]
        return _CallResult(kept, gradients)

    def _forward(self, call: Call) -> list[torch.Tensor]:
        # It would hold a cast of each weight as that was before the change.
        torch.clear_autocast_cache()
        args, kwargs = map_tensors(self._inputs, _detached_copy)
        return tensors_in(call(*args, **kwargs))

    def _backward(self, outputs: list[torch.Tensor], seed: int) -> None:
        """Backpropagates a random direction, since a sum has no gradient behind a normalisation."""
        generator = torch.Generator().manual_seed(seed)
        if parts := [part for part in outputs if part.requires_grad]:
            directions = (
                torch.randn(p.shape, generator=generator, device="cpu").to(p) for p in parts
            )
            torch.autograd.backward(parts, list(directions), inputs=self._parameters)

    @contextmanager
    def _gradients_set_aside(self) -> Iterator[None]:
        held = [parameter.grad for parameter in self._parameters]
        for parameter in self._parameters:
            parameter.grad = None
        try:
            yield
        finally:
            for parameter, gradient in zip(self._parameters, held, strict=True):
                parameter.grad = gradient
            torch.clear_autocast_cache()

    def _gradients_agree(self, ours: _CallResult, theirs: _CallResult) -> bool:
        if len(ours.gradients) != len(theirs.gradients):
            return False
        pairs = zip(ours.gradients, theirs.gradients, strict=True)
        error = _norm([one - other for one, other in pairs])
        is_narrow = any(part.dtype in _TOLERANCES for part in theirs.outputs) or any(
            torch.is_autocast_enabled(part.device.type) for part in theirs.outputs[:1]
        )
        share = _NARROW_GRADIENT_TOLERANCE if is_narrow else _GRADIENT_TOLERANCE
        return error <= share * _norm(theirs.gradients) + 1e-6


def _detached_copy(part: Any) -> Any:
    """A copy with no history, which still asks for a gradient if the input did."""
    if not torch.is_tensor(part):
        return part
    return part.detach().requires_grad_(part.requires_grad).clone()


def _norm(tensors: list[torch.Tensor]) -> float:
    dense = (tensor.to_dense().abs().float().nan_to_num(0, 0, 0) for tensor in tensors)
    return sum(float(tensor.square().sum()) for tensor in dense) ** 0.5


def _close(actual: list[torch.Tensor], expected: list[torch.Tensor], share: float = 1.0) -> bool:
    """Whether the tensors agree within `share` of the tolerance."""
    try:
        for one, other in zip(actual, expected, strict=True):
            largest = float(other.float().nan_to_num(0, 0, 0).abs().max()) if other.numel() else 0.0
            allowed = share * _TOLERANCES.get(other.dtype, _TOLERANCE) * largest + 1e-6
            # A class or an index may flip on a rounding error.
            atol = allowed if other.is_floating_point() else float("inf")
            assert_close(one.to(other.dtype), other, rtol=0, atol=atol, equal_nan=True)
    except (AssertionError, ValueError):
        return False
    return True
