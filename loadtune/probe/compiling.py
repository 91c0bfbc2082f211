"""Times the step with `torch.compile`, and leaves the model uncompiled."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import psutil
import torch

from loadtune.probe.ends import busy_seconds, time_calls
from loadtune.probe.training import StepError, Training
from loadtune.records.errors import describe_error
from loadtune.records.findings import Finding, finding
from loadtune.records.record import Compilation
from loadtune.records.units import count, seconds
from loadtune.screen.summary import tensors_in
from loadtune.system import devices, torch_internals
from loadtune.system.compiled_modules import compile_in_place, has_graphs

_TIMING_SECONDS = 0.2
# Relative to the largest value. Compiled code reorders sums, and may keep more precision.
_TOLERANCES = {torch.float16: 0.05, torch.bfloat16: 0.1}
_TOLERANCE = 0.01
_COMPILERS = ("cc1", "g++", "gcc", "c++", "clang", "collect2", "ptxas", "cl.exe")


class Compiler:
    def __init__(self, training: Training) -> None:
        assert training.model is not None
        self._training, self._model = training, training.model
        self._calls: dict[torch.nn.Module, Callable[..., Any] | None] = {}
        self.findings: list[Finding] = []
        self.seconds = 0.0

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        try:
            for module, call in self._calls.items():
                torch_internals.set_compiled_call(module, call)
            yield
        finally:
            for module in self._calls:
                torch_internals.set_compiled_call(module, None)

    def measure(self, batches: Sequence[Any], short_batch: Any) -> Compilation | None:
        """`short_batch` is an epoch's last, if that is smaller than the rest."""
        try:
            return self._measure_on_device(batches, short_batch)
        except Exception as error:
            cause = error.__cause__ if isinstance(error, StepError) else None
            message = f"torch.compile failed: {describe_error(cause or error).rstrip('.')}."
            code = "gpu-memory" if devices.is_out_of_memory(error) else "compile-failed"
            self.findings.append(finding(code, message))
        self._training.free_memory()
        return None

    def _measure_on_device(self, batches: Sequence[Any], short: Any) -> Compilation | None:
        *batches, short = (devices.to_device(b, self._training.device) for b in (*batches, short))
        names = self._modules_called(batches[0])
        if not names:
            self._nothing("The step calls no part of the model in a way that can be compiled.")
            return None
        with _no_compiler_left():
            return self._measure(names, batches, short)

    def _nothing(self, message: str) -> None:
        self.findings.append(finding("compile-nothing", f"Nothing was compiled. {message}"))

    def _modules_called(self, batch: Any) -> list[str]:
        """The outermost modules with weights that the step calls."""
        names = {module: name for name, module in self._model.named_modules()}
        called: dict[str, None] = {}
        depth = 0

        def enter(module: torch.nn.Module, inputs: Any) -> None:
            nonlocal depth
            if not depth and (module is self._model or any(True for _ in module.parameters())):
                called[names[module]] = None
            depth += 1

        def leave(module: torch.nn.Module, inputs: Any, output: Any) -> None:
            nonlocal depth
            depth -= 1

        wrappers = (torch.nn.parallel.DistributedDataParallel, torch.jit.ScriptModule)
        with contextlib.ExitStack() as hooks:
            for module in (module for module in names if not isinstance(module, wrappers)):
                hooks.enter_context(module.register_forward_pre_hook(enter))
                hooks.enter_context(module.register_forward_hook(leave))
            self._training.train(batch)
        return list(called)

    def _measure(self, names: list[str], batches: Sequence[Any], short: Any) -> Compilation | None:
        training, began = self._training, time.perf_counter()
        before, breaks_before = torch_internals.compile_counts()
        for module in map(self._model.get_submodule, names):
            self._calls[module] = None
            compile_in_place(module)
            self._calls[module] = torch_internals.compiled_call(module)
        with self.applied():
            first, breaks = self._graphs_after([batches[0], batches[0]])
            varied, _ = self._graphs_after(batches[1:])
            short_began = time.perf_counter()
            final, _ = self._graphs_after([] if short is None else [short])
        ended = time.perf_counter()
        # Graphs from an earlier call are reused, and are not counted again.
        if first == before and not any(map(has_graphs, self._calls)):
            self._nothing("torch.compile found no graph in the model.")
            return None
        eager = compiled = float("inf")
        for _ in range(2):
            eager = min(
                eager, time_calls(training.train, batches, training, _TIMING_SECONDS).seconds
            )
            with self.applied():
                pace = time_calls(training.train, batches, training, _TIMING_SECONDS)
            compiled = min(compiled, pace.seconds)
        with self.applied():
            busy = busy_seconds(training, batches, compiled)
        self.seconds = max(0.0, ended - began - compiled * (len(batches) + 1))
        if breaks > breaks_before:
            found = count(breaks - breaks_before, "graph break")
            self.findings.append(finding("compile-graph-breaks", f"The model has {found}."))
        if varied > first:
            message = "Batches of another shape made it compile again. That time is counted."
            self.findings.append(finding("compile-recompiles", message, graphs=varied - before))
        if final > varied:
            extra = ended - short_began
            message = f"The short last batch compiles again, for {seconds(extra)}. That is counted."
            self.findings.append(finding("compile-short-batch", message, seconds=extra))
        agrees = self._agrees(batches[0])
        if agrees is False:
            message = "The compiled model's output differs from the eager one's."
            self.findings.append(finding("compile-differs", message))
        return Compilation(
            seconds=self.seconds,
            eager_step=eager,
            compiled_step=compiled,
            compiled_busy=busy,
            modules=tuple(names),
            agrees=agrees,
        )

    def _graphs_after(self, batches: Sequence[Any]) -> tuple[int, int]:
        for batch in batches:
            self._training.train(batch)
        devices.synchronize(self._training.device)
        return torch_internals.compile_counts()

    def _agrees(self, batch: Any) -> bool | None:
        """None if the output is random even in eval mode. Runs inside the step, so that its
        autocast applies."""
        answers: dict[torch.nn.Module, bool | None] = {}

        def checking(module: torch.nn.Module, compiled: Any) -> Callable[..., Any]:
            eager = partial(torch_internals.call_eagerly, module)

            def call(*args: Any, **kwargs: Any) -> Any:
                if module not in answers:
                    answers[module] = _compare(module, eager, compiled, args, kwargs)
                return eager(*args, **kwargs)

            return call

        with self.applied():
            for module, compiled in self._calls.items():
                torch_internals.set_compiled_call(module, checking(module, compiled))
            self._training.train(batch)
        return False if False in answers.values() else None if None in answers.values() else True


def _compare(
    module: torch.nn.Module, eager: Any, compiled: Any, args: Any, kwargs: Any
) -> bool | None:
    def output(call: Any) -> list[torch.Tensor]:
        own_args, own_kwargs = devices.map_tensors((args, kwargs), _cloned)
        return [part.detach().clone() for part in tensors_in(call(*own_args, **own_kwargs))]

    def check() -> bool | None:
        one, other = output(eager), output(eager)
        is_steady = all(
            a.shape == b.shape and torch.allclose(a, b) for a, b in zip(one, other, strict=False)
        )
        return _close(one, output(compiled)) if is_steady else None

    answer = check()
    if answer is None:
        # Compiled dropout draws other numbers than eager dropout, so switch it off.
        modes = {part: part.training for part in module.modules()}
        module.eval()
        try:
            with torch.no_grad():
                answer = check()
        finally:
            for part, mode in modes.items():
                part.training = mode
    return answer


def _cloned(part: Any) -> Any:
    return part.clone() if isinstance(part, torch.Tensor) else part


def _close(ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> bool:
    if [part.shape for part in ours] != [part.shape for part in theirs]:
        return False
    for one, other in zip(ours, theirs, strict=True):
        if one.numel() and one.is_floating_point():
            allowed = _TOLERANCES.get(one.dtype, _TOLERANCE) * one.nan_to_num(0, 0, 0).abs().max()
            if not torch.allclose(
                one, other.to(one.dtype), 0, float(allowed) + 1e-6, equal_nan=True
            ):
                return False
    return True


@contextlib.contextmanager
def _no_compiler_left() -> Iterator[None]:
    """Ctrl-C ends the compiler's driver but not what that started, so note them as they come."""
    own = psutil.Process()
    before = set(own.children(recursive=True))
    seen: set[psutil.Process] = set()
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.05):
            with contextlib.suppress(psutil.Error):
                new = set(own.children(recursive=True)) - before - seen
                seen.update(p for p in new if any(name in p.name() for name in _COMPILERS))

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
        for process in seen:
            with contextlib.suppress(psutil.Error):
                process.kill()
        if set(own.children()) - before:
            torch_internals.shut_down_compile_workers()
