"""The forward pass for a model that came with no `step`."""

import inspect
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

import torch

from loadtune.pipeline.nested import tensors_in
from loadtune.probe.step import lightning
from loadtune.records.errors import LoadtuneError
from loadtune.state.values.summary import shapes_of
from loadtune.system.frameworks import is_from

HOW_TO_WRITE_STEP = """Pass a step that returns the loss:

    def step(model, batch):
        x, y = batch[:2]
        return torch.nn.functional.cross_entropy(model(x), y)

    loadtune.autotune(data, model=model, step=step)"""


def default_step(model: torch.nn.Module, batch: Any) -> Any:
    """Runs the model on a batch of one of the usual forms, and returns a loss."""
    if lightning.is_lightning_module(model):
        return lightning.training_step(model, batch)
    output = _forward(model, batch)
    loss = None if torch.is_tensor(output) else carried_loss(output)
    if loss is not None:
        return loss
    # Any loss gives the same backward pass through the model, and this one fits any target.
    parts = [part for part in tensors_in(output) if part.requires_grad]
    return sum(part.float().square().mean() for part in parts) if parts else output


def carried_loss(output: object) -> torch.Tensor | None:
    """`output` itself if it is a tensor, or else the tensor that it holds as `loss`."""
    if isinstance(output, torch.Tensor):
        return output
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    return loss if isinstance(loss, torch.Tensor) else None


def columns_taken(model: Any) -> Collection[str] | None:
    """The keywords that the model's `forward` takes, or None if it takes any."""
    if hasattr(model, "get_base_model"):
        # PEFT's wrapper.
        return columns_taken(model.get_base_model())
    names, takes_any = _keywords_of(inspect.getattr_static(type(model), "forward", None))
    if not names:
        children = list(model.children())
        # With one child it is a wrapper, such as DistributedDataParallel or torch.compile's.
        return columns_taken(children[0]) if len(children) == 1 else None
    # The models of transformers take any keyword, but their Trainer gives only the named ones.
    return None if takes_any and not is_from(model, "transformers") else names


def _forward(model: torch.nn.Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        taken = columns_taken(model) or batch
        inputs = {name: batch[name] for name in batch if name in taken}
        return model(**(inputs or batch))
    if isinstance(batch, torch.Tensor):
        return model(batch)
    if isinstance(batch, list | tuple) and len(batch) in (1, 2) and torch.is_tensor(batch[0]):
        return model(batch[0])
    raise LoadtuneError(
        f"loadtune cannot tell how to give the model a {type(batch).__name__} of "
        f"{shapes_of(batch)}. {HOW_TO_WRITE_STEP}"
    )


@cache
def _keywords_of(forward: object) -> tuple[frozenset[str], bool]:
    """The names of a method's keyword arguments, and whether it also has `**kwargs`."""
    if not callable(forward):
        return frozenset(), True
    own = list(inspect.signature(forward).parameters.values())[1:]
    named = (each for each in own if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY))
    takes_any = any(each.kind == each.VAR_KEYWORD for each in own)
    return frozenset(each.name for each in named), takes_any
