"""Estimates the memory that a dataset holds, from the sample of its objects in a graph."""

import sys

import numpy as np
import torch

from loadtune.state.graph.namespaces import Node

# Round figure: the Python object of a tensor or an array, without its data.
_ARRAY_OBJECT_BYTES = 100


def python_bytes(nodes: list[Node]) -> int:
    """The memory in Python objects, which each forked worker comes to copy."""
    total = 0.0
    for node in nodes:
        if node.weight > 1 and not _is_interned(node.item):
            is_array = isinstance(node.item, torch.Tensor | np.ndarray)
            size = _ARRAY_OBJECT_BYTES if is_array else sys.getsizeof(node.item, 0)
            total += node.weight * size
    return int(total)


def array_bytes(nodes: list[Node]) -> int:
    """The memory in tensors and arrays that a copy of the dataset would need."""
    total = 0.0
    for node in nodes:
        item = node.item
        if isinstance(item, torch.Tensor) and item.layout == torch.strided and item.is_cpu:
            total += node.weight * min(item.nbytes, item.untyped_storage().nbytes())
        elif type(item) is np.ndarray and item.flags.writeable:
            total += node.weight * item.nbytes
    return int(total)


def _is_interned(item: object) -> bool:
    return item is None or type(item) is bool or (type(item) is int and -5 <= item <= 256)
