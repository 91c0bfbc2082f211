"""Plain tensors in memory: reading them runs no code of the user's, and can be one operation."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from loadtune.screen.source import Source


def plain_tensors(source: Source) -> tuple[torch.Tensor, ...] | None:
    """The tensors behind a plain `TensorDataset` with the default collate, inside any `Subset`."""
    dataset = source.dataset
    while _reads_like(dataset, Subset):
        dataset = dataset.dataset
    if not (source.batched and source.collate_fn is default_collate):
        return None
    if not _reads_like(dataset, TensorDataset) or not dataset.tensors:
        return None
    plain = all(
        type(tensor) is torch.Tensor
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.requires_grad)
        for tensor in dataset.tensors
    )
    return tuple(dataset.tensors) if plain else None


def gather(dataset: Any, keys: Any) -> list[torch.Tensor] | None:
    """The batch that `default_collate` would make, or None where the keys are not plain rows."""
    try:
        while isinstance(dataset, Subset):
            indices: Any = dataset.indices
            if isinstance(indices, torch.Tensor | np.ndarray):
                keys = np.asarray(indices)[_rows(keys)]
            else:
                keys = [indices[key] for key in keys]
            dataset = dataset.dataset
        rows = torch.from_numpy(_rows(keys))
        return [
            tensor.index_select(0, rows if tensor.is_cpu else rows.to(tensor.device))
            for tensor in dataset.tensors
        ]
    except (IndexError, TypeError, ValueError, RuntimeError):
        return None


def _rows(keys: Any) -> Any:
    rows = np.array(keys) if isinstance(keys, list) else np.asarray(keys)
    if rows.ndim != 1 or rows.dtype.kind != "i":
        raise TypeError("not a list of row numbers")
    return rows.astype(np.int64, copy=False)


def _reads_like(dataset: Any, kind: type) -> bool:
    return (
        isinstance(dataset, kind)
        and "__getitems__" not in vars(dataset)
        and all(
            getattr(type(dataset), name, None) is getattr(kind, name, None)
            for name in ("__getitem__", "__getitems__", "__getattribute__", "__iter__", "tensors")
        )
    )
