"""Writes the `worker_init_fn` that gives each worker its own draws from a dataset's generators."""

import ast
import sys
from typing import Any

import numpy as np
import torch

from loadtune.pipeline.source import Source
from loadtune.state.graph.cells import is_under
from loadtune.state.graph.tables import Node
from loadtune.state.graph.walk import HELD, Graph
from loadtune.system.code_owners import is_users_module
from loadtune.system.snapshot import is_generator

# albumentations' and MONAI's: each reseeds a transform, and all those inside it.
_RESEEDERS = {"set_random_seed": "(seed())", "set_random_state": "(seed=seed())"}
_OPENING = """def seed_worker(worker_id):
    import random, torch
    info = torch.utils.data.get_worker_info()
    dataset, seeds = info.dataset, random.Random(info.seed)
    seed = lambda: seeds.getrandbits(31)"""


def worker_init_code(source: Source) -> str | None:
    """None if no generator can be named from outside, as with one in a closure."""
    nodes = Graph.of(source, HELD).nodes
    by_path = {node.path: node for node in nodes}
    lines: dict[str, None] = {}
    for node in (node for node in nodes if is_generator(node.item)):
        owners = (above for above in nodes if is_under(node.path, above.path))
        target = next((owner for owner in owners if _reseeder(owner.item)), node)
        if name := _expression(target.path, by_path):
            lines[_reseeding(name, target.item)] = None
    if not lines:
        return None
    own = ["# Call your present worker_init_fn here too."] if source.worker_init_fn else []
    return "\n    ".join([_OPENING, *own, *lines])


def _reseeder(item: Any) -> str | None:
    is_object = not isinstance(item, type)
    return next((name for name in _RESEEDERS if is_object and hasattr(type(item), name)), None)


def _reseeding(name: str, item: Any) -> str:
    """In place, since other objects may hold the same generator."""
    if method := _reseeder(item):
        return f"{name}.{method}{_RESEEDERS[method]}"
    if isinstance(item, np.random.Generator):
        return f"bits = {name}.bit_generator\n    bits.state = type(bits)(seed()).state"
    return f"{name}.{'manual_seed' if isinstance(item, torch.Generator) else 'seed'}(seed())"


def _expression(path: str, nodes: dict[str, Node]) -> str | None:
    """The path as code. Names and keys are the user's text, so only attributes and keys pass."""
    try:
        part = ast.parse(path, mode="eval").body
    except (SyntaxError, ValueError):
        return None
    while isinstance(part, ast.Attribute | ast.Subscript):
        if isinstance(part, ast.Subscript) and not isinstance(part.slice, ast.Constant):
            return None
        part = part.value
    if not isinstance(part, ast.Name) or part.id not in nodes or not path.isprintable():
        return None
    root = part.id if part.id == "dataset" else _global_name(nodes[part.id].item)
    return root and root + path[len(part.id) :]


def _global_name(item: Any) -> str | None:
    """The script's own name for it, or else that of another of the user's modules."""
    modules = [(name, m) for name, m in list(sys.modules.items()) if type(m) is type(sys)]
    for module_name, module in sorted(modules, key=lambda pair: pair[0] != "__main__"):
        if module_name == "__main__" or is_users_module(module):
            for name, value in list(vars(module).items()):
                if value is item and name.isidentifier() and not name.startswith("__"):
                    inside = f"__import__('sys').modules[{module_name!r}]."
                    return name if module_name == "__main__" else inside + name
    return None
