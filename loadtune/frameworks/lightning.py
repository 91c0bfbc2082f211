"""A LightningDataModule, or a LightningModule that has its own `train_dataloader`."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from loadtune.frameworks.plain import unknown_target_error
from loadtune.probe.arguments import Workload
from loadtune.probe.step.lightning import is_lightning_module
from loadtune.probe.step.restore import keep_attributes
from loadtune.records.errors import LoadtuneError, describe_error
from loadtune.system.snapshot import Snapshot


def has_train_loader(item: object) -> bool:
    return all(hasattr(type(item), name) for name in ("train_dataloader", "prepare_data", "setup"))


def unpack(workload: Workload, snapshot: Snapshot, *, is_only_rank: bool) -> Workload:
    """Takes the loader, the model and the batch hooks. `snapshot` undoes what that changes."""
    module = workload.data
    keep_attributes(snapshot, module)
    loader = _train_loader(module, is_only_rank)
    if not isinstance(loader, torch.utils.data.DataLoader):
        raise LoadtuneError(
            f"train_dataloader() gave a {type(loader).__name__}, and autotune tunes one "
            "DataLoader at a time. Pass each in turn."
        )
    # `fit` makes its dataset anew, so the result will never be applied to this one.
    workload = replace(workload, data=loader, users_dataset=lambda _: None)
    if is_lightning_module(module) and workload.model is None:
        workload = replace(workload, model=module)
    if vars(module).get("trainer", module) is None:
        # Lightning's manual has the hooks read `self.trainer.training`.
        module.trainer = SimpleNamespace(training=True)
    if workload.has_own_step:
        return workload
    return replace(workload, before_step=partial(_through_hooks, module))


def cannot_apply_error(module: object) -> LoadtuneError:
    """The error for `Result.apply`: a data module makes a new loader at each call."""
    advice = "In train_dataloader(), return loadtune.DataLoader(..., config=result)."
    return unknown_target_error(module, advice)


def _train_loader(module: Any, is_only_rank: bool) -> object:
    """Calls `train_dataloader`, after setting the module up if the user has not."""
    with suppress(Exception):
        loader = _only_loader(module.train_dataloader())
        if getattr(loader, "dataset", None) is not None:
            return loader
    try:
        # It may download, which ranks must not all do at once.
        if is_only_rank:
            module.prepare_data()
        module.setup("fit")
        return _only_loader(module.train_dataloader())
    except Exception as error:
        raise LoadtuneError(
            f"Asked for its training loader, {type(module).__name__} raised "
            f'{describe_error(error)}. Call its prepare_data() and setup("fit") first, or '
            "pass the loader."
        ) from error


def _only_loader(loaders: object) -> object:
    return loaders[0] if isinstance(loaders, list | tuple) and len(loaders) == 1 else loaders


def _through_hooks(module: Any, batch: Any) -> Any:
    return module.on_after_batch_transfer(module.on_before_batch_transfer(batch, 0), 0)
