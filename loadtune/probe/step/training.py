"""The model, step and optimizers that the user gave, checked before any step is run."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from loadtune.probe.step import lightning, no_collectives
from loadtune.probe.step.schedules import schedulers_of
from loadtune.records.errors import LoadtuneError
from loadtune.system import torch_internals
from loadtune.system.accelerator import devices
from loadtune.system.launchers import in_process_group

# Takes the model and a batch.
StepFunction = Callable[[Any, Any], Any]

_SHARDING_MODULES = ("torch.distributed.fsdp", "torch.distributed.tensor")


class Training:
    """Describes the user's training step. A `StepRunner` runs it.

    Optimizers and the items of `restore` need only have the right methods, so they are `Any`.
    """

    def __init__(
        self,
        model: torch.nn.Module | None,
        step: StepFunction | None,
        train_step: StepFunction | None,
        optimizer: Any,
        restore: Any,
        device: str | int | torch.device | None,
        before_step: Callable[[Any], Any] | None = None,
    ) -> None:
        self.model = model
        self.step = step
        self.train_step = train_step
        self.before_step = before_step
        self.optimizers = _as_list(optimizer)
        self.restore = _as_list(restore)
        self._check_arguments()
        self.device = self._usual_device() if device is None else devices.parse_device(device)
        self.parameters = [p for p in tensors_of(model) if p.requires_grad and p.is_leaf]
        self.wrappers = self._find_wrappers()
        if train_step is not None:
            self.restore += self._unlisted_schedulers()
        # Asked now, since the probe's own steps give an optimizer state.
        self.has_fused_state = any(map(_has_fused_state, self.optimizers + self.listed_optimizers))

    @property
    def name(self) -> str | None:
        return None if self.model is None else type(self.model).__qualname__

    @property
    def has_step(self) -> bool:
        return self.model is not None or self.train_step is not None

    @property
    def own_step(self) -> StepFunction | None:
        """The function that the user gave, as `train_step` or as `step`."""
        return self.train_step or self.step

    @property
    def uses_lightning_step(self) -> bool:
        return self.own_step is None and lightning.is_lightning_module(self.model)

    @property
    def listed_optimizers(self) -> list[torch.optim.Optimizer]:
        """The optimizers in `restore`, which only `train_step` steps."""
        return [item for item in self.restore if isinstance(item, torch.optim.Optimizer)]

    @property
    def is_compiled(self) -> bool:
        modules = () if self.model is None else self.model.modules()
        return any(map(torch_internals.is_compiled, modules))

    def _usual_device(self) -> torch.device:
        """Where the user's training will run."""
        if self.model is None:
            return devices.usable_device()
        device = next((tensor.device for tensor in tensors_of(self.model)), devices.CPU)
        if self.uses_lightning_step and device == devices.CPU:
            return lightning.device_of_fit(self.model)
        return device

    def _find_wrappers(self) -> list[DistributedDataParallel]:
        if not (self.has_step and in_process_group()):
            return []
        trained = list(self.parameters)
        for optimizer in self.optimizers:
            for group in getattr(optimizer, "param_groups", ()):
                trained += group["params"]
        wrappers = no_collectives.wrappers_of(trained)
        no_collectives.refuse_static_graph(wrappers)
        return wrappers

    def _unlisted_schedulers(self) -> list[torch.optim.lr_scheduler.LRScheduler]:
        listed = set(map(id, self.restore))
        schedulers = schedulers_of([*self.optimizers, *self.restore])
        return [scheduler for scheduler in schedulers if id(scheduler) not in listed]

    def _check_arguments(self) -> None:
        model = self.model
        if model is not None and not isinstance(model, torch.nn.Module):
            raise LoadtuneError(
                f"model must be a torch.nn.Module, not a {type(model).__name__}. For anything "
                "else, call it from train_step."
            )
        if self.step is not None and self.train_step is not None:
            raise LoadtuneError("Pass step or train_step, not both.")
        _check_function("step", self.step)
        _check_function("train_step", self.train_step)
        if not self.has_step and (self.step is not None or self.optimizers):
            raise LoadtuneError("step and optimizer need a model. Pass model, or use train_step.")
        for item in self.optimizers:
            if not all(hasattr(item, name) for name in ("step", "zero_grad", "state_dict")):
                raise LoadtuneError(f"optimizer must be an optimizer, not a {type(item).__name__}.")
        for item in self.restore:
            if not (hasattr(item, "state_dict") and hasattr(item, "load_state_dict")):
                raise LoadtuneError(
                    f"restore takes objects with state_dict and load_state_dict; a "
                    f"{type(item).__name__} has none."
                )
        for item in (model, *self.restore):
            if isinstance(item, torch.nn.Module):
                _check_restorable(item)


def tensors_of(model: torch.nn.Module | None) -> list[torch.Tensor]:
    return [] if model is None else [*model.parameters(), *model.buffers()]


def _as_list(items: Any) -> list[Any]:
    if items is None:
        return []
    return list(items) if isinstance(items, list | tuple) else [items]


def _has_fused_state(optimizer: object) -> bool:
    is_fused = getattr(optimizer, "defaults", {}).get("fused")
    return bool(is_fused and getattr(optimizer, "state", None))


def _check_function(name: str, function: object) -> None:
    if function is not None and not callable(function):
        raise LoadtuneError(f"{name} must be a function of (model, batch), not {function!r}.")


def _check_restorable(model: torch.nn.Module) -> None:
    tensors = tensors_of(model)
    if any(map(torch.nn.parameter.is_lazy, tensors)):
        raise LoadtuneError(
            "The model has lazy layers that the first batch would set up for good. Run one "
            "forward pass, then call autotune."
        )
    parts = (*model.modules(), *tensors)
    if any(type(part).__module__.startswith(_SHARDING_MODULES) for part in parts):
        raise LoadtuneError(
            "A sharded (FSDP or tensor-parallel) model cannot take steps on one rank at a time. "
            "Tune before you shard it, or train with loadtune.DataLoader."
        )
