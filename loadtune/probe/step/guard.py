"""Undoes what the user's step changes, and stops it before a change that could not be undone."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import NoReturn

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from loadtune.probe.step.restore import keep_reached, keep_state_dict
from loadtune.probe.step.training import Training
from loadtune.records.errors import LoadtuneError
from loadtune.state.files.threads import ThreadGuard
from loadtune.state.files.undoing import UndoingPolicy
from loadtune.state.restore import stop_lasting_changes
from loadtune.system import torch_internals
from loadtune.system.model.step_threads import runs_step_of
from loadtune.system.snapshot import Snapshot


class StepGuard:
    """Saves all that the step can reach. It is put back when `stack` closes."""

    def __init__(self, training: Training, stack: ExitStack, *, guards_files: bool) -> None:
        self._training = training
        self._thread = threading.get_ident()
        self.snapshot = Snapshot()
        stack.callback(self.snapshot.restore)
        roots = {
            "model": training.model,
            "optimizer": training.optimizers,
            "restore": training.restore,
            "step": training.own_step,
            "before_step": training.before_step,
        }
        graph, gpu_bytes = keep_reached(self.snapshot, roots)
        # What the model, its optimizers and the rest hold on a CUDA device.
        self.gpu_bytes = gpu_bytes
        stop_lasting_changes(self.snapshot, graph, refuse)
        # Each step runs inside this.
        self.files: AbstractContextManager[None] = nullcontext()
        if training.has_step and guards_files:
            self.files = _install_file_guard(stack)
        for item in training.restore:
            keep_state_dict(self.snapshot, item)

    @contextmanager
    def keeping_called_modules(self) -> Iterator[None]:
        """Saves each module that the step calls meanwhile, even one that no walk reached."""
        with ExitStack() as stack:
            # A hook would make the user's own compiled code compile again.
            if not self._training.is_compiled:
                stack.enter_context(register_module_forward_pre_hook(self._keep_module))
            yield

    @contextmanager
    def refusing_unknown_optimizers(self) -> Iterator[None]:
        with register_optimizer_step_pre_hook(self._refuse_if_unknown):
            yield

    def _keep_module(self, module: torch.nn.Module, inputs: object) -> None:
        is_ours = not torch.compiler.is_compiling() and runs_step_of(self._thread)
        if is_ours and module not in self.snapshot:
            keep_reached(self.snapshot, {type(module).__name__: module})

    def _refuse_if_unknown(
        self, optimizer: torch.optim.Optimizer, args: object, kwargs: object
    ) -> None:
        if optimizer not in self.snapshot and runs_step_of(self._thread):
            raise LoadtuneError(
                f"The step uses an optimizer ({type(optimizer).__name__}) that loadtune could not "
                "put back, so it was stopped before its first update. Pass it as optimizer, or "
                "list it in restore=[...]."
            )


def refuse(effect: str, way_out: str = "") -> NoReturn:
    """Raises the error for a step that was about to have a lasting `effect`."""
    raise LoadtuneError(
        f"The step would {effect}, which loadtune could not undo, so it was stopped first. Leave "
        f"that out of the step that you tune.{way_out}"
    ) from None


def _install_file_guard(stack: ExitStack) -> ThreadGuard:
    policy = UndoingPolicy(torch_internals.share_temp_folder())
    stack.callback(policy.undo)
    # The compiler runs commands.
    guard = ThreadGuard(policy, allows_commands=True, covers_new_threads=False)
    stack.enter_context(guard.installed())
    return guard
