"""The forward pass for a model that came with no `step`."""

import inspect
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

import torch

from loadtune.pipeline.nested import tensors_in
from loadtune.records.errors import LoadtuneError
from loadtune.state.summary import shapes_of
from loadtune.system import lightning
from loadtune.system.frameworks import is_from

HOW_TO_WRITE_STEP = """Pass a step that returns the loss:

    def step(model, batch):
        x, y = batch[:2]
        return torch.nn.functional.cross_entropy(model(x), y)

    loadtune.autotune(data, model=model, step=step)"""


def default_step(model: Any, batch: Any) -> Any:
    if lightning.is_lightning_module(model):
        return lightning.training_step(model, batch)
    if isinstance(batch, Mapping):
        taken = columns_taken(model) or batch
        output = model(**{name: batch[name] for name in batch if name in taken} or batch)
    elif isinstance(batch, torch.Tensor):
        output = model(batch)
    elif isinstance(batch, list | tuple) and len(batch) in (1, 2) and torch.is_tensor(batch[0]):
        output = model(batch[0])
    else:
        raise LoadtuneError(
            f"loadtune cannot tell how to give the model a {type(batch).__name__} of "
            f"{shapes_of(batch)}. {HOW_TO_WRITE_STEP}"
        )
    if not torch.is_tensor(output) and (loss := carried_loss(output)) is not None:
        return loss
    # Any loss gives the same backward pass through the model, and this one fits any target.
    parts = [part for part in tensors_in(output) if part.requires_grad]
    return sum(part.float().square().mean() for part in parts) if parts else output


def columns_taken(model: Any) -> Collection[str] | None:
    """None for all. transformers' models take any keyword, and their Trainer gives them none."""
    names, takes_any = _keywords_of(inspect.getattr_static(type(model), "forward", None))
    if hasattr(model, "get_base_model"):
        return columns_taken(model.get_base_model())
    if not names and len(inside := list(model.children())) == 1:
        # A wrapper, such as DistributedDataParallel or torch.compile's.
        return columns_taken(inside[0])
    return None if takes_any and not is_from(model, "transformers") else names or None


@cache
def _keywords_of(forward: Any) -> tuple[frozenset[str], bool]:
    if not callable(forward):
        return frozenset(), True
    own = list(inspect.signature(forward).parameters.values())[1:]
    named = (each for each in own if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY))
    return frozenset(each.name for each in named), any(p.kind == p.VAR_KEYWORD for p in own)


def carried_loss(output: Any) -> torch.Tensor | None:
    if isinstance(output, torch.Tensor):
        return output
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    return loss if isinstance(loss, torch.Tensor) else None
