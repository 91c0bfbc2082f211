"""Runs the user's training step for real, inside a block that then undoes it."""

import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from loadtune.probe.step import lightning, mistakes, no_collectives
from loadtune.probe.step.default_step import HOW_TO_WRITE_STEP, carried_loss, default_step
from loadtune.probe.step.guard import StepGuard, refuse
from loadtune.probe.step.restore import keep_reached
from loadtune.probe.step.schedules import Schedules
from loadtune.probe.step.training import Training, tensors_of
from loadtune.records.errors import LoadtuneError, describe_error
from loadtune.state.files.guard import WriteStopped
from loadtune.state.sandbox import WRITES_FILES
from loadtune.state.values.summary import shapes_of
from loadtune.system.accelerator import devices
from loadtune.system.launchers import in_process_group

# Small enough that the probe's weights stay in their usual range.
_LEARNING_RATE = 1e-4


class StepError(LoadtuneError):
    """The user's step raised."""


class StepRunner:
    """Takes training steps. Get one from `undone_steps`."""

    def __init__(self, training: Training, guard: StepGuard) -> None:
        self.training = training
        self.device = training.device
        self.guard = guard
        # The optimizers that loadtune steps: the user's, or else a LightningModule's own.
        self.optimizers = training.optimizers
        self._schedules = Schedules(training.restore if training.train_step else [])
        if training.model is not None:
            self._prepare(training.model)

    def signature(self) -> str:
        """A text that changes with the model's shapes and with the kind of step."""
        training = self.training
        tensors = tensors_of(training.model)
        shapes = [(tuple(t.shape), str(t.dtype), t.requires_grad) for t in tensors]
        kinds = [type(optimizer).__name__ for optimizer in self.optimizers]
        name = getattr(training.own_step, "__name__", type(training.own_step).__name__)
        return f"{training.name} {name} {kinds} {zlib.crc32(repr(shapes).encode()):08x}"

    def train(self, batch: Any) -> None:
        """Takes one whole step on a batch that is on the device."""
        self._schedules.before_step()
        try:
            with self.guard.files:
                self._run_step(batch)
        except WriteStopped as stopped:
            refuse(str(stopped), f' If that does no harm, pass ignore=("{WRITES_FILES}",).')
        except LoadtuneError:
            raise
        except Exception as error:
            if devices.is_out_of_memory(error):
                raise
            if not self._schedules.rewind():
                raise self._step_error(error, batch) from error
            self.train(batch)

    def modules_called(self, batch: Any) -> list[str]:
        """Takes a step, and names the outermost modules with weights that it called."""
        model = self.training.model
        assert model is not None
        names = {module: name for name, module in model.named_modules()}
        called: dict[str, None] = {}
        depth = 0

        def enter(module: torch.nn.Module, inputs: object) -> None:
            nonlocal depth
            if not depth and (module is model or any(True for _ in module.parameters())):
                called[names[module]] = None
            depth += 1

        def leave(module: torch.nn.Module, inputs: object, output: object) -> None:
            nonlocal depth
            depth -= 1

        wrappers = (torch.nn.parallel.DistributedDataParallel, torch.jit.ScriptModule)
        with ExitStack() as hooks:
            for module in names:
                if not isinstance(module, wrappers):
                    hooks.enter_context(module.register_forward_pre_hook(enter))
                    hooks.enter_context(module.register_forward_hook(leave))
            self.train(batch)
        return list(called)

    def free_memory(self) -> None:
        """Frees what a step left on the device when it ran out of memory half-way."""
        for parameter in self.training.parameters:
            parameter.grad = None
        if devices.has_cuda_streams(self.device):
            torch.cuda.empty_cache()

    def _prepare(self, model: torch.nn.Module) -> None:
        """Sets the model up as training would. The guard's snapshot undoes all of this."""
        if self.training.train_step is None and not model.training:
            model.train()
        if self.training.uses_lightning_step:
            lightning.move(model, self.optimizers, self.device)
            own = lightning.prepare_for_steps(model)
            self.optimizers = self.optimizers or own
            keep_reached(self.guard.snapshot, {"optimizer": own})
        for module in model.modules():
            # In training mode it would wait for the other ranks.
            if isinstance(module, torch.nn.SyncBatchNorm):
                module.eval()

    def _run_step(self, batch: Any) -> None:
        training = self.training
        if training.train_step is not None:
            training.train_step(training.model, batch)
        elif training.model is not None:
            if training.before_step is not None:
                batch = training.before_step(batch)
            self._forward_and_backward(training.model, batch)
            self._update_weights()

    def _forward_and_backward(self, model: torch.nn.Module, batch: Any) -> None:
        step = self.training.step
        output = (step or default_step)(model, batch)
        try:
            _backward(output)
        except (LoadtuneError, RuntimeError) as error:
            if step is None or devices.is_out_of_memory(error):
                raise
            if fix := mistakes.backward_fix(lambda: step(model, batch)):
                raise StepError(fix) from error
            raise

    def _update_weights(self) -> None:
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if not self.optimizers:
            _plain_sgd(self.training.parameters)

    def _step_error(self, error: Exception, batch: Any) -> StepError:
        what = f"raised {describe_error(error)}, on a batch of {shapes_of(batch)}"
        if fix := mistakes.loss_function_fix(self.training.step):
            return StepError(f"The step {what}. {fix}")
        if self.training.own_step or self.training.uses_lightning_step:
            return StepError(f"The step {what}. Fix that and tune again.")
        return StepError(f"The model {what}. {HOW_TO_WRITE_STEP}")


@contextmanager
def undone_steps(training: Training, *, guards_files: bool) -> Iterator[StepRunner]:
    """Whatever a step changes in this block is put back, or is refused before it happens."""
    with ExitStack() as stack:
        guard = StepGuard(training, stack, guards_files=guards_files)
        runner = StepRunner(training, guard)
        if training.has_step and in_process_group():
            no_collectives.keep_to_this_rank(training.wrappers, guard.snapshot)
        stack.enter_context(guard.refusing_unknown_optimizers())
        if training.train_step is None:
            stack.enter_context(torch.enable_grad())
        yield runner


def _backward(output: object) -> None:
    loss = carried_loss(output)
    if loss is None or not loss.requires_grad:
        what = f"a {type(output).__name__}" if loss is None else "a tensor with no gradient"
        raise LoadtuneError(
            f"The step gave {what}, not a loss. Return the loss tensor; or, for inference or "
            "a backward pass of your own, pass train_step instead of step."
        )
    if loss.ndim:
        loss = loss.mean()
    loss.backward()


def _plain_sgd(parameters: list[torch.Tensor]) -> None:
    """Updates by hand: making a torch optimizer imports the compiler, which takes seconds."""
    with torch.no_grad():
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.add_(parameter.grad, alpha=-_LEARNING_RATE)
                parameter.grad = None
