"""Tells other libraries' objects apart, without importing those libraries."""

import traceback
from typing import Any

import torch

_LIGHTNING_LOOPS = ("lightning.pytorch.loops.", "pytorch_lightning.loops.")


def is_from(item: Any, package: str) -> bool:
    """Whether its class, or one that it inherits from, is that package's."""
    return any(str(kind.__module__).startswith(f"{package}.") for kind in type(item).__mro__)


def is_trainer(item: Any) -> bool:
    return is_from(item, "transformers") and hasattr(item, "get_train_dataloader")


def is_prepared(item: Any) -> bool:
    """Accelerate's loader iterates a plain one, which `isinstance` takes it for."""
    return is_from(item, "accelerate") and "base_dataloader" in vars(item)


def has_train_loader(item: Any) -> bool:
    """A LightningDataModule, or a LightningModule."""
    return all(hasattr(type(item), name) for name in ("train_dataloader", "prepare_data", "setup"))


def is_lightning(model: Any) -> bool:
    return hasattr(model, "training_step") and hasattr(model, "configure_optimizers")


def calling_lightning_trainer() -> Any:
    """None unless this call comes from a Lightning Trainer's loops."""
    for frame, _ in traceback.walk_stack(None):
        if str(frame.f_globals.get("__name__")).startswith(_LIGHTNING_LOOPS):
            trainer = getattr(frame.f_locals.get("self"), "trainer", None)
            if trainer is not None:
                return trainer
    return None


def untuned_base(prepared: Any) -> torch.utils.data.DataLoader[Any]:
    """The loader that Accelerate made, whatever has been applied since."""
    return vars(prepared).get("_loadtune_base", prepared.base_dataloader)


def untuned(method: Any) -> Any:
    """A Trainer's own method, whatever has been applied since."""
    return getattr(method, "_loadtune_own", method)
