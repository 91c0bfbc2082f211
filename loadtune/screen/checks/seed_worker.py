"""Writes the `worker_init_fn` that gives each worker its own draws from a dataset's generators."""

import ast
import sys
from types import ModuleType

import numpy as np
import torch

from loadtune.pipeline.source import Source
from loadtune.state.graph.cells import is_under
from loadtune.state.graph.namespaces import Node
from loadtune.state.graph.walk import HELD, Graph
from loadtune.system.code_owners import is_users_module
from loadtune.system.generators import is_generator

# albumentations' and MONAI's: each reseeds a transform, and all those inside it.
_RESEEDERS = {"set_random_seed": "(seed())", "set_random_state": "(seed=seed())"}
_OPENING = """def seed_worker(worker_id):
    import random, torch
    info = torch.utils.data.get_worker_info()
    dataset, seeds = info.dataset, random.Random(info.seed)
    seed = lambda: seeds.getrandbits(31)"""


def worker_init_code(source: Source) -> str | None:
    """Returns the code to paste, or None if no generator can be named, as with one in a closure."""
    nodes = Graph.of(source, HELD).nodes
    by_path = {node.path: node for node in nodes}
    lines = []
    for node in nodes:
        if not is_generator(node.item):
            continue
        owners = (above for above in nodes if is_under(node.path, above.path))
        target = next((owner for owner in owners if _reseeder(owner.item)), node)
        if name := _expression(target.path, by_path):
            lines.append(_reseeding(name, target.item))
    if not lines:
        return None
    own = ["# Call your present worker_init_fn here too."] if source.worker_init_fn else []
    return "\n    ".join([_OPENING, *own, *dict.fromkeys(lines)])


def _reseeder(item: object) -> str | None:
    """The name of the method that reseeds this transform, if it has one."""
    if isinstance(item, type):
        return None
    return next((name for name in _RESEEDERS if hasattr(type(item), name)), None)


def _reseeding(name: str, item: object) -> str:
    """Code that reseeds `item` in place, since other objects may hold the same generator."""
    if method := _reseeder(item):
        return f"{name}.{method}{_RESEEDERS[method]}"
    if isinstance(item, np.random.Generator):
        return f"bits = {name}.bit_generator\n    bits.state = type(bits)(seed()).state"
    if isinstance(item, torch.Generator):
        return f"{name}.manual_seed(seed())"
    return f"{name}.seed(seed())"


def _expression(path: str, nodes: dict[str, Node]) -> str | None:
    """The path as code, or None. It holds the user's text, so only attributes and keys may pass."""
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
    return None if root is None else root + path[len(part.id) :]


def _global_name(item: object) -> str | None:
    """Code that names `item` as a global of the script, or else of a module of the user's."""
    script_first = sorted(sys.modules.copy().items(), key=lambda pair: pair[0] != "__main__")
    for module_name, module in script_first:
        is_script = module_name == "__main__"
        if type(module) is not ModuleType or not (is_script or is_users_module(module)):
            continue
        for name, value in list(vars(module).items()):
            if value is item and name.isidentifier() and not name.startswith("__"):
                return name if is_script else f"__import__('sys').modules[{module_name!r}].{name}"
    return None
