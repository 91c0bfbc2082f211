"""Times the step with `channels_last`, and leaves the model's weights where they were."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from loadtune.measure.calls import time_calls
from loadtune.measure.gpu_timing import busy_seconds
from loadtune.pipeline.device import to_device
from loadtune.probe.step.compare import compare_with_eager
from loadtune.probe.step.training import Training
from loadtune.records.record import Layout
from loadtune.system.clock import perf_counter
from loadtune.system.model import memory_format

# As long as a short trial; each format takes two turns.
TIMING_SECONDS = 0.1


def can_convert(training: Training) -> bool:
    """DDP has laid out its buckets already, and a fused optimizer needs its state to match."""
    model = training.model
    if model is None or training.wrappers or training.is_compiled or training.has_fused_state:
        return False
    has_convolution = any(isinstance(part, torch.nn.Conv2d) for part in model.modules())
    return has_convolution and bool(memory_format.to_convert(model))


class Converter:
    """The weights are converted only inside `applied`, and there always at the same addresses."""

    def __init__(self, training: Training) -> None:
        assert training.model is not None
        self._training = training
        self._model = training.model
        self._tensors = memory_format.to_convert(self._model)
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
        training = self._training
        batches = [to_device(batch, training.device) for batch in batches]
        timed = partial(time_calls, training.train, batches, training.device)
        with self.applied():
            began = perf_counter()
            # cuDNN chooses its kernels anew.
            timed(0.0)
            first = perf_counter() - began
        plain = step = float("inf")
        for _ in range(2):
            plain = min(plain, timed(TIMING_SECONDS).seconds)
            with self.applied():
                step = min(step, timed(TIMING_SECONDS).seconds)
        with self.applied():
            busy = busy_seconds(training.train, batches, step, training.device)
        modules = dict.fromkeys(map(self._model.get_submodule, training.modules_called(batches[0])))
        check = compare_with_eager(modules, partial(training.train, batches[0]), self.applied)
        agrees = check.agrees if modules else None
        return Layout(
            seconds=max(0.0, first - step), plain_step=plain, step=step, busy=busy, agrees=agrees
        )

    def _move_to(self, memories: list[torch.Tensor]) -> None:
        for tensor, memory in zip(self._tensors, memories, strict=True):
            tensor.data = memory.copy_(tensor.data)
            states = [
                each.state.get(tensor, {})
                for each in self._training.optimizers
                if hasattr(each, "state")
            ]
            # A real job's gradients and optimizer state would be made in the weights' format.
            for other in (tensor.grad, *(value for state in states for value in state.values())):
                if torch.is_tensor(other) and other.shape == tensor.shape and not other.is_sparse:
                    other.data = torch.empty_like(memory, dtype=other.dtype).copy_(other.data)
