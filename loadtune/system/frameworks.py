"""Tells other libraries' objects apart, without importing those libraries."""

from typing import Any

import torch


def is_from(item: Any, package: str) -> bool:
    """Whether its class, or one that it inherits from, is that package's."""
    return any(str(kind.__module__).startswith(f"{package}.") for kind in type(item).__mro__)


def is_trainer(item: Any) -> bool:
    return is_from(item, "transformers") and hasattr(item, "get_train_dataloader")


def is_prepared(item: Any) -> bool:
    """Accelerate's loader iterates a plain one, which `isinstance` takes it for."""
    return is_from(item, "accelerate") and "base_dataloader" in vars(item)


def untuned_base(prepared: Any) -> torch.utils.data.DataLoader[Any]:
    """The loader that Accelerate made, whatever has been applied since."""
    return vars(prepared).get("_loadtune_base", prepared.base_dataloader)


def untuned(method: Any) -> Any:
    """A Trainer's own method, whatever has been applied since."""
    return getattr(method, "_loadtune_own", method)
