"""Saves objects one level deep, and puts them back in place so that ties and aliases hold."""

import contextlib
import io
import operator
from collections import deque
from collections.abc import Callable

import numpy as np
import torch

from loadtune.system.generators import (
    generator_state,
    is_generator,
    set_generator_state,
)
from loadtune.system.interrupts import ctrl_c_deferred


class Snapshot:
    """What was saved, and the actions that put it back."""

    def __init__(self) -> None:
        self._kept: dict[int, object] = {}
        self._undo = contextlib.ExitStack()

    def __contains__(self, item: object) -> bool:
        return id(item) in self._kept

    def on_restore(self, action: Callable[..., object], *arguments: object) -> None:
        """Adds an action to `restore`, which runs them last in, first out, even if one raises."""
        self._undo.callback(action, *arguments)

    def keep(self, item: object) -> None:
        """Saves the contents of a tensor, array, generator or container, or a file's position."""
        if item in self:
            return
        self._kept[id(item)] = item
        if isinstance(item, torch.Tensor):
            self._keep_tensor(item)
        elif isinstance(item, np.ndarray):
            if item.flags.writeable:
                self.on_restore(_refill_array, item, np.array(item))
        elif is_generator(item):
            self.on_restore(set_generator_state, item, generator_state(item))
        elif isinstance(item, dict):
            self.on_restore(_refill_dict, item, dict(item))
        elif isinstance(item, list | set | deque):
            self.on_restore(_refill_collection, item, list(item))
        elif isinstance(item, io.IOBase):
            with contextlib.suppress(OSError, ValueError):
                if item.readable():
                    self.on_restore(_seek_if_open, item, item.tell())

    def restore(self) -> None:
        with ctrl_c_deferred(), self._undo:
            self._kept = {}

    def _keep_tensor(self, tensor: torch.Tensor) -> None:
        if tensor.is_meta or tensor.is_inference():
            return
        # On the CPU, so that a large model's snapshot takes no GPU memory.
        memory = tensor.data
        values = tensor.detach().to("cpu", copy=True)
        requires_grad = tensor.requires_grad

        def put_back() -> None:
            if not _is_expanded(memory):
                memory.copy_(values)
            tensor.data = memory
            if tensor.is_leaf:
                tensor.requires_grad_(requires_grad)

        self.on_restore(put_back)


def _is_expanded(tensor: torch.Tensor) -> bool:
    """Whether it is an expanded view. Those cannot be written to, so nothing has changed them."""
    if tensor.layout != torch.strided:
        return False
    dimensions = zip(tensor.stride(), tensor.shape, strict=True)
    return any(step == 0 and length > 1 for step, length in dimensions)


def _seek_if_open(file: io.IOBase, position: int) -> None:
    if not file.closed:
        file.seek(position)


def _refill_collection(
    target: list[object] | set[object] | deque[object], members: list[object]
) -> None:
    if len(target) == len(members) and all(map(operator.is_, target, members)):
        return
    target.clear()
    if isinstance(target, set):
        target.update(members)
    else:
        target.extend(members)


def _refill_array(target: np.ndarray, values: np.ndarray) -> None:
    # A memory map that has not changed must not be written to.
    if target.dtype.hasobject or target.tobytes() != values.tobytes():
        np.copyto(target, values)


def _refill_dict(target: dict[object, object], pairs: dict[object, object]) -> None:
    if list(map(id, target)) != list(map(id, pairs)):
        target.clear()
    for key, value in pairs.items():
        if key not in target or target[key] is not value:
            target[key] = value
