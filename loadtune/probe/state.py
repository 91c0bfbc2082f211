"""Puts back everything that a probe can change."""

import copy
import gc
import logging
import multiprocessing
import os
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from loadtune.pipeline.nested import PRIMITIVES, attributes, map_tensors
from loadtune.screen.objects import is_users_class
from loadtune.system import torch_internals
from loadtune.system.rng import RngState
from loadtune.system.snapshot import Snapshot
from loadtune.system.workers import live_channels

_STATEFUL = (torch.nn.Module, torch.optim.Optimizer)
_DATA = (torch.utils.data.Dataset, torch.utils.data.DataLoader, type)


def keep_deeply(snapshot: Snapshot, root: Any) -> int:
    """Saves `root` and what it holds. Returns the bytes of it that are on a CUDA device."""
    pending, on_gpu = [root], {}
    while pending:
        item = pending.pop()
        if isinstance(item, PRIMITIVES) or item in snapshot:
            continue
        snapshot.keep(item)
        if isinstance(item, torch.Tensor):
            for tensor in (item, _set_gradient_aside(snapshot, item)):
                if tensor is not None and tensor.is_cuda and tensor.layout == torch.strided:
                    on_gpu[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        elif isinstance(item, dict):
            pending += item.values()
        elif isinstance(item, list | tuple | set | deque):
            pending += item
        elif item is root or isinstance(item, _STATEFUL) or _is_users_object(item):
            pending.append(attributes(item))
    return sum(on_gpu.values())


def keep_state_dict(snapshot: Snapshot, item: Any) -> None:
    """For state that only the object's own methods can reach."""
    if not isinstance(item, _STATEFUL):
        state = item.state_dict()
        on_cpu = map_tensors(state, lambda p: p.detach().cpu() if torch.is_tensor(p) else p)
        snapshot.on_restore(item.load_state_dict, copy.deepcopy(on_cpu))


def _is_users_object(item: Any) -> bool:
    """Or one of torch's averagers, which counts an optimizer's steps."""
    is_averager = str(type(item).__module__).startswith("torch.distributed.algorithms")
    return is_averager or (is_users_class(type(item)) and not isinstance(item, _DATA))


def _set_gradient_aside(snapshot: Snapshot, tensor: torch.Tensor) -> torch.Tensor | None:
    if not (tensor.is_leaf and tensor.requires_grad):
        return None
    gradient, tensor.grad = tensor.grad, None
    snapshot.on_restore(setattr, tensor, "grad", gradient)
    return gradient


@contextmanager
def process_kept(device: torch.device) -> Iterator[None]:
    """Random generators and process-wide settings are the same afterwards, however it ends."""
    snapshot = Snapshot()
    snapshot.on_restore(RngState().restore)
    _keep_device_rngs(snapshot, device)
    _keep_settings(snapshot)
    snapshot.on_restore(_stop_new_helpers, torch_internals.running_helpers())
    try:
        with warnings.catch_warnings():
            yield
    finally:
        snapshot.restore()


def _keep_device_rngs(snapshot: Snapshot, device: torch.device) -> None:
    if device.type == "cuda" or torch.cuda.is_initialized():
        snapshot.on_restore(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
    elif device.type not in ("cpu", "meta"):
        module = torch.get_device_module(device)
        snapshot.on_restore(module.set_rng_state, module.get_rng_state(device), device)


def _keep_settings(snapshot: Snapshot) -> None:
    environment, threads = dict(os.environ), torch.get_num_threads()
    method = multiprocessing.get_start_method(allow_none=True)
    root = logging.getLogger()
    level, disabled = root.level, root.manager.disable
    snapshot.keep(root.handlers)

    def put_back() -> None:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update({k: v for k, v in environment.items() if os.environ.get(k) != v})
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        # Spawning any child fixes the default, after which set_start_method would raise.
        multiprocessing.set_start_method(method, force=True)
        root.setLevel(level)
        logging.disable(disabled)

    snapshot.on_restore(put_back)


def _stop_new_helpers(before: list[Any]) -> None:
    new = [helper for helper in torch_internals.running_helpers() if helper not in before]
    if new:
        gc.collect()
        # A helper that anything still depends on must stay.
        if not live_channels and not multiprocessing.active_children():
            for helper in new:
                torch_internals.stop_helper(helper)
