"""The user's training step, run for real and then undone."""

import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NoReturn

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from loadtune.probe.step import default_step, no_collectives
from loadtune.probe.step.restore import keep_reached, keep_state_dict
from loadtune.probe.step.schedules import Schedules, schedulers_of
from loadtune.records.errors import LoadtuneError, describe_error
from loadtune.state.files.guard import WriteStopped
from loadtune.state.files.threads import ThreadGuard
from loadtune.state.files.undoing import UndoingPolicy
from loadtune.state.restore import stop_lasting_changes
from loadtune.state.sandbox import WRITES_FILES
from loadtune.state.summary import shapes_of
from loadtune.system import lightning, torch_internals
from loadtune.system.accelerator import devices
from loadtune.system.accelerator.devices import parse_device
from loadtune.system.launchers import in_process_group
from loadtune.system.model.step_threads import runs_step_of
from loadtune.system.snapshot import Snapshot

StepFunction = Callable[[Any, Any], Any]

# Small enough that the probe's weights stay in their usual range.
_LEARNING_RATE = 1e-4


class StepError(LoadtuneError):
    """The user's step raised."""


class Training:
    """The model, its step and everything that the step changes."""

    def __init__(
        self,
        model: Any,
        step: StepFunction | None,
        train_step: StepFunction | None,
        optimizer: Any,
        restore: Any,
        device: Any,
        before_step: Callable[[Any], Any] | None = None,
    ) -> None:
        self._optimizers = _as_list(optimizer)
        self._restore = _as_list(restore)
        _check(model, step, train_step, self._optimizers, self._restore)
        self.model: torch.nn.Module | None = model
        self._step = step
        self._train_step = train_step
        self._before_step = before_step
        self.has_step = model is not None or train_step is not None
        self._runs_training_step = (
            lightning.is_lightning_module(model) and step is None and train_step is None
        )
        self.device = self._usual_device() if device is None else parse_device(device)
        self._parameters = [p for p in _tensors(model) if p.requires_grad and p.is_leaf]
        held = (
            p
            for each in self._optimizers
            for g in getattr(each, "param_groups", ())
            for p in g["params"]
        )
        is_trained = self.has_step and in_process_group()
        self.wrappers = no_collectives.wrappers_of([*self._parameters, *held]) if is_trained else []
        no_collectives.refuse_static_graph(self.wrappers)
        if train_step is not None:
            unlisted = schedulers_of([*self._optimizers, *self._restore])
            self._restore += [s for s in unlisted if not any(s is item for item in self._restore)]
        self.has_fused_state = any(
            getattr(each, "state", None) and getattr(each, "defaults", {}).get("fused")
            for each in self.optimizers
        )
        self._snapshot = Snapshot()
        self._thread = threading.get_ident()
        self._file_guard: AbstractContextManager[None] = nullcontext()
        self.gpu_bytes = 0

    @property
    def name(self) -> str | None:
        return None if self.model is None else type(self.model).__qualname__

    @property
    def optimizers(self) -> list[Any]:
        listed = (item for item in self._restore if isinstance(item, torch.optim.Optimizer))
        return [*self._optimizers, *listed]

    @property
    def is_compiled(self) -> bool:
        return self.model is not None and any(
            map(torch_internals.is_compiled, self.model.modules())
        )

    def signature(self) -> str:
        """Changes with the model's shapes and with the kind of step."""
        shapes = [(tuple(t.shape), str(t.dtype), t.requires_grad) for t in _tensors(self.model)]
        function = self._train_step or self._step
        kinds = [type(optimizer).__name__ for optimizer in self._optimizers]
        name = getattr(function, "__name__", type(function).__name__)
        return f"{self.name} {name} {kinds} {zlib.crc32(repr(shapes).encode()):08x}"

    @contextmanager
    def undone(self, *, guards_files: bool) -> Iterator[None]:
        """Whatever the step changes meanwhile is put back, or is refused before it happens."""
        with ExitStack() as stack:
            stack.callback(self._snapshot.restore)
            roots = {
                "model": self.model,
                "optimizer": self._optimizers,
                "restore": self._restore,
                "step": self._train_step or self._step,
                "before_step": self._before_step,
            }
            graph, self.gpu_bytes = keep_reached(self._snapshot, roots)
            stop_lasting_changes(self._snapshot, graph, _refuse)
            if self.has_step and guards_files:
                self._guard_files(stack)
            for item in self._restore:
                keep_state_dict(self._snapshot, item)
            self._schedules = Schedules(self._restore if self._train_step else [])
            if self.model is not None:
                self._prepare(self.model)
            if self.has_step and in_process_group():
                no_collectives.keep_to_this_rank(self.wrappers, self._snapshot)
            stack.enter_context(register_optimizer_step_pre_hook(self._stop_unknown_optimizer))
            if self._train_step is None:
                stack.enter_context(torch.enable_grad())
            yield

    @contextmanager
    def keeping_other_modules(self) -> Iterator[None]:
        """Saves any module that the step calls by a way that no walk shows."""

        def keep(module: torch.nn.Module, inputs: Any) -> None:
            is_ours = not torch.compiler.is_compiling() and runs_step_of(self._thread)
            if is_ours and module not in self._snapshot:
                keep_reached(self._snapshot, {type(module).__name__: module})

        with ExitStack() as stack:
            # A hook would make the user's own compiled code compile again.
            if not self.is_compiled:
                stack.enter_context(register_module_forward_pre_hook(keep))
            yield

    def train(self, batch: Any) -> None:
        """One whole step on a batch that is on the device."""
        self._schedules.before_step()
        try:
            with self._file_guard:
                self._run_step(batch)
        except WriteStopped as stopped:
            _refuse(str(stopped), f' If that does no harm, pass ignore=("{WRITES_FILES}",).')
        except LoadtuneError:
            raise
        except Exception as error:
            if devices.is_out_of_memory(error):
                raise
            if self._schedules.rewind():
                return self.train(batch)
            own = self._train_step or self._step or lightning.is_lightning_module(self.model)
            fix = "Fix that and tune again." if own else default_step.HOW_TO_WRITE_STEP
            raise StepError(
                f"The {'step' if own else 'model'} raised {describe_error(error)}, on a batch of "
                f"{shapes_of(batch)}. {fix}"
            ) from error

    def modules_called(self, batch: Any) -> list[str]:
        """The outermost modules with weights that the step calls."""
        assert self.model is not None
        names = {module: name for name, module in self.model.named_modules()}
        called: dict[str, None] = {}
        depth = 0

        def enter(module: torch.nn.Module, inputs: Any) -> None:
            nonlocal depth
            if not depth and (module is self.model or any(True for _ in module.parameters())):
                called[names[module]] = None
            depth += 1

        def leave(module: torch.nn.Module, inputs: Any, output: Any) -> None:
            nonlocal depth
            depth -= 1

        wrappers = (torch.nn.parallel.DistributedDataParallel, torch.jit.ScriptModule)
        with ExitStack() as hooks:
            for module in (module for module in names if not isinstance(module, wrappers)):
                hooks.enter_context(module.register_forward_pre_hook(enter))
                hooks.enter_context(module.register_forward_hook(leave))
            self.train(batch)
        return list(called)

    def free_memory(self) -> None:
        """After a step that ran out of memory half-way."""
        for parameter in self._parameters:
            parameter.grad = None
        if devices.has_streams(self.device):
            torch.cuda.empty_cache()

    def _usual_device(self) -> torch.device:
        """Where the user's training will run."""
        if self.model is None:
            return devices.usable_device()
        device = next((tensor.device for tensor in _tensors(self.model)), devices.CPU)
        if self._runs_training_step and device == devices.CPU:
            return lightning.device_of_fit(self.model)
        return device

    def _run_step(self, batch: Any) -> None:
        if self._train_step is not None:
            self._train_step(self.model, batch)
        elif self.model is not None:
            ready = self._before_step(batch) if self._before_step else batch
            self._learn((self._step or default_step.default_step)(self.model, ready))

    def _guard_files(self, stack: ExitStack) -> None:
        policy = UndoingPolicy(torch_internals.share_temp_folder())
        stack.callback(policy.undo)
        # The compiler runs commands.
        guard = ThreadGuard(policy, allows_commands=True, covers_new_threads=False)
        stack.enter_context(guard.installed())
        self._file_guard = guard

    def _learn(self, output: Any) -> None:
        loss = default_step.carried_loss(output)
        if loss is None or not loss.requires_grad:
            what = "a tensor with no gradient" if loss is not None else f"a {type(output).__name__}"
            raise LoadtuneError(
                f"The step gave {what}, not a loss. Return the loss tensor; or, for inference or "
                "a backward pass of your own, pass train_step instead of step."
            )
        (loss if loss.ndim == 0 else loss.mean()).backward()
        for optimizer in self._optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if not self._optimizers:
            self._plain_sgd()

    def _plain_sgd(self) -> None:
        """Making a torch optimizer imports the compiler, which takes longer than most tuning."""
        with torch.no_grad():
            for parameter in self._parameters:
                if parameter.grad is not None:
                    parameter.add_(parameter.grad, alpha=-_LEARNING_RATE)
                    parameter.grad = None

    def _prepare(self, model: torch.nn.Module) -> None:
        """The snapshot undoes all of this."""
        if self._train_step is None and not model.training:
            model.train()
        if self._runs_training_step:
            lightning.move(model, self._optimizers, self.device)
            own = lightning.prepare_for_steps(model)
            self._optimizers = self._optimizers or own
            keep_reached(self._snapshot, {"optimizer": own})
        for module in model.modules():
            if isinstance(module, torch.nn.SyncBatchNorm):
                module.eval()

    def _stop_unknown_optimizer(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if optimizer not in self._snapshot and runs_step_of(self._thread):
            raise LoadtuneError(
                f"The step uses an optimizer ({type(optimizer).__name__}) that loadtune could not "
                "put back, so it was stopped before its first update. Pass it as optimizer, or "
                "list it in restore=[...]."
            )


def _refuse(effect: str, way_out: str = "") -> NoReturn:
    raise LoadtuneError(
        f"The step would {effect}, which loadtune could not undo, so it was stopped first. Leave "
        f"that out of the step that you tune.{way_out}"
    ) from None


def _as_list(items: Any) -> list[Any]:
    return [] if items is None else list(items) if isinstance(items, list | tuple) else [items]


def _tensors(model: torch.nn.Module | None) -> list[torch.Tensor]:
    return [] if model is None else [*model.parameters(), *model.buffers()]


def _check(
    model: Any, step: Any, train_step: Any, optimizers: list[Any], restore: list[Any]
) -> None:
    if model is not None and not isinstance(model, torch.nn.Module):
        raise LoadtuneError(
            f"model must be a torch.nn.Module, not a {type(model).__name__}. For anything else, "
            "call it from train_step."
        )
    if step is not None and train_step is not None:
        raise LoadtuneError("Pass step or train_step, not both.")
    for name, function in (("step", step), ("train_step", train_step)):
        if function is not None and not callable(function):
            raise LoadtuneError(f"{name} must be a function of (model, batch), not {function!r}.")
    if model is None and train_step is None and (step is not None or optimizers):
        raise LoadtuneError("step and optimizer need a model. Pass model, or use train_step.")
    for item in optimizers:
        if not all(hasattr(item, name) for name in ("step", "zero_grad", "state_dict")):
            raise LoadtuneError(f"optimizer must be an optimizer, not a {type(item).__name__}.")
    for item in restore:
        if not (hasattr(item, "state_dict") and hasattr(item, "load_state_dict")):
            raise LoadtuneError(
                f"restore takes objects with state_dict and load_state_dict; a "
                f"{type(item).__name__} has none."
            )
    for module in (item for item in (model, *restore) if isinstance(item, torch.nn.Module)):
        _check_restorable(module)


def _check_restorable(model: torch.nn.Module) -> None:
    if any(map(torch.nn.parameter.is_lazy, _tensors(model))):
        raise LoadtuneError(
            "The model has lazy layers that the first batch would set up for good. Run one "
            "forward pass, then call autotune."
        )
    kinds = (type(part).__module__ for part in (*model.modules(), *_tensors(model)))
    if any(
        kind.startswith(("torch.distributed.fsdp", "torch.distributed.tensor")) for kind in kinds
    ):
        raise LoadtuneError(
            "A sharded (FSDP or tensor-parallel) model cannot take steps on one rank at a time. "
            "Tune before you shard it, or train with loadtune.DataLoader."
        )
