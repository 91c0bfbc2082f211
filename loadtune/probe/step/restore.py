"""Puts back everything that a probe can change."""

import copy
import gc
import logging
import multiprocessing
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from loadtune.pipeline.nested import map_tensors
from loadtune.state.graph.walk import STEPPING, Graph
from loadtune.state.restore import keep_graph, set_gradients_aside
from loadtune.system import torch_internals
from loadtune.system.process.workers import live_channels
from loadtune.system.rng import RngState
from loadtune.system.snapshot import Snapshot


def keep_reached(snapshot: Snapshot, roots: Mapping[str, Any]) -> tuple[Graph, int]:
    """Saves all that `roots` can reach. Returns that, and its bytes on a CUDA device."""
    graph = Graph(roots, STEPPING)
    on_gpu = set_gradients_aside(snapshot, graph)
    keep_graph(snapshot, graph)
    return graph, on_gpu


def keep_attributes(snapshot: Snapshot, owner: object) -> None:
    """Saves the attributes of `owner`, only one level deep: any may be a whole dataset."""
    for item in (vars(owner), *vars(owner).values()):
        if isinstance(item, dict | list | set):
            snapshot.keep(item)


def keep_state_dict(snapshot: Snapshot, item: Any) -> None:
    """Saves an item through its `state_dict`, for state that no walk can reach."""
    if not isinstance(item, torch.nn.Module | torch.optim.Optimizer):
        state = item.state_dict()
        snapshot.on_restore(item.load_state_dict, copy.deepcopy(map_tensors(state, _on_cpu)))


def _on_cpu(part: object) -> object:
    return part.detach().cpu() if isinstance(part, torch.Tensor) else part


@contextmanager
def process_kept(device: torch.device) -> Iterator[None]:
    """Puts the random generators and process-wide settings back, however the block ends."""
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
    environment = dict(os.environ)
    threads = torch.get_num_threads()
    method = multiprocessing.get_start_method(allow_none=True)
    root = logging.getLogger()
    level = root.level
    disabled = root.manager.disable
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
    """Stops the fork server and resource tracker of multiprocessing, if trials started them."""
    new = [helper for helper in torch_internals.running_helpers() if helper not in before]
    if not new:
        return
    gc.collect()
    # A helper that anything still depends on must stay.
    if not live_channels and not multiprocessing.active_children():
        for helper in new:
            torch_internals.stop_helper(helper)
