"""Times the step with `channels_last`, and leaves the model's weights where they were."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from loadtune.measure.calls import time_calls
from loadtune.measure.gpu_timing import busy_seconds
from loadtune.pipeline.device import to_device
from loadtune.probe.step.compare import compare_with_eager
from loadtune.probe.step.runner import StepRunner
from loadtune.probe.step.training import Training
from loadtune.records.record import Layout
from loadtune.system.clock import perf_counter
from loadtune.system.model import memory_format

# As long as a short trial; each format takes two turns.
TIMING_SECONDS = 0.1


def can_convert(training: Training) -> bool:
    """Whether the model has convolutions whose weights may safely change their format."""
    model = training.model
    # DDP has laid out its buckets already, and a fused optimizer needs its state to match.
    if model is None or training.wrappers or training.is_compiled or training.has_fused_state:
        return False
    has_convolution = any(isinstance(part, torch.nn.Conv2d) for part in model.modules())
    return has_convolution and bool(memory_format.to_convert(model))


class LayoutTimer:
    """Times the step in both memory formats. The weights are converted only inside `applied`."""

    def __init__(self, steps: StepRunner) -> None:
        assert steps.training.model is not None
        self._steps = steps
        self._model = steps.training.model
        self._tensors = memory_format.to_convert(self._model)
        # Each format keeps its addresses, which a CUDA graph depends on.
        self._plain = [tensor.data for tensor in self._tensors]
        self._converted = list(map(memory_format.converted, self._tensors))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        try:
            self._move_to(self._converted)
            yield
        finally:
            self._move_to(self._plain)

    def measure(self, batches: Sequence[Any]) -> Layout:
        steps = self._steps
        batches = [to_device(batch, steps.device) for batch in batches]
        timed = partial(time_calls, steps.train, batches, steps.device)
        with self.applied():
            began = perf_counter()
            # cuDNN chooses its kernels anew.
            timed(0.0)
            first = perf_counter() - began
        plain = math.inf
        converted = math.inf
        for _ in range(2):
            plain = min(plain, timed(TIMING_SECONDS).seconds)
            with self.applied():
                converted = min(converted, timed(TIMING_SECONDS).seconds)
        with self.applied():
            busy = busy_seconds(steps.train, batches, converted, steps.device)
        return Layout(
            seconds=max(0.0, first - converted),
            plain_step=plain,
            step=converted,
            busy=busy,
            agrees=self._agrees(batches[0]),
        )

    def _agrees(self, batch: Any) -> bool | None:
        """Whether both formats give the same output and gradients. None if that is not known."""
        names = self._steps.modules_called(batch)
        modules = dict.fromkeys(map(self._model.get_submodule, names))
        agreement = compare_with_eager(modules, partial(self._steps.train, batch), self.applied)
        return agreement.agrees if modules else None

    def _move_to(self, memories: list[torch.Tensor]) -> None:
        for tensor, memory in zip(self._tensors, memories, strict=True):
            tensor.data = memory.copy_(tensor.data)
            # A real job's gradients and optimizer state would be made in the weights' format.
            for other in (tensor.grad, *self._optimizer_state(tensor)):
                if torch.is_tensor(other) and other.shape == tensor.shape and not other.is_sparse:
                    other.data = torch.empty_like(memory, dtype=other.dtype).copy_(other.data)

    def _optimizer_state(self, tensor: torch.Tensor) -> Iterator[object]:
        for optimizer in (*self._steps.optimizers, *self._steps.training.listed_optimizers):
            yield from getattr(optimizer, "state", {}).get(tensor, {}).values()
