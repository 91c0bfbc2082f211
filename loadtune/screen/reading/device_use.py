"""Detects operations on tensors that are not on the CPU. Merely holding one does no harm."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from loadtune.pipeline.nested import tensors_in
from loadtune.state.graph.namespaces import Node

# These read a tensor's description, which lives on the host. `__get__` is any property.
_DESCRIBING = {"__get__", "__len__", "size", "dim", "numel", "is_floating_point", "element_size"}


def is_on_device(item: object) -> bool:
    return isinstance(item, torch.Tensor) and not item.is_cpu


def reaches_device(nodes: list[Node]) -> bool:
    return any(is_on_device(node.item) for node in nodes)


class DeviceUse(TorchFunctionMode):
    """Refuses any operation on a device's tensor: in a forked child it could abort the process."""

    seen = False

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        describes = getattr(func, "__name__", "") in _DESCRIBING
        if not describes and any(map(is_on_device, tensors_in([args, kwargs]))):
            self.seen = True
            raise RuntimeError("a tensor on the GPU was used")
        return func(*args, **(kwargs or {}))
