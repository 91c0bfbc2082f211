"""Recognises a dataset of plain tensors, whose reading runs no code of the user's."""

from typing import Any

import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from loadtune.pipeline.source import Source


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


def _reads_like(dataset: Any, kind: type) -> bool:
    """Whether `dataset` is a `kind` that overrides none of the ways in which that is read."""
    return (
        isinstance(dataset, kind)
        and "__getitems__" not in vars(dataset)
        and all(
            getattr(type(dataset), name, None) is getattr(kind, name, None)
            for name in ("__getitem__", "__getitems__", "__getattribute__", "__iter__", "tensors")
        )
    )
