"""Times the step with `torch.compile`, and leaves the model uncompiled."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import psutil
import torch

from loadtune.measure.calls import time_calls
from loadtune.measure.gpu_timing import busy_seconds
from loadtune.pipeline.device import to_device
from loadtune.probe.step.compare import compare_with_eager
from loadtune.probe.step.training import StepError, Training
from loadtune.records.errors import describe_error
from loadtune.records.findings import Finding, finding
from loadtune.records.record import Compilation
from loadtune.records.units import count, seconds
from loadtune.system import torch_internals
from loadtune.system.accelerator import devices
from loadtune.system.clock import perf_counter
from loadtune.system.model.compiled_modules import compile_in_place, has_graphs

# As long as a short trial; eager and compiled take two turns each.
_TIMING_SECONDS = 0.2
_COMPILERS = ("cc1", "g++", "gcc", "c++", "clang", "collect2", "ptxas", "cl.exe")


class Compiler:
    """Compiles the modules that the step calls. They run compiled only inside `applied`."""

    def __init__(self, training: Training, mode: str | None) -> None:
        assert training.model is not None
        self._training = training
        self._model = training.model
        self._calls: dict[torch.nn.Module, Callable[..., Any] | None] = {}
        self.findings: list[Finding] = []
        self._mode = mode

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
        *batches, short = (to_device(b, self._training.device) for b in (*batches, short))
        names = self._training.modules_called(batches[0])
        if not names:
            self._nothing("The step calls no part of the model in a way that can be compiled.")
            return None
        with _no_compiler_left():
            return self._measure(names, batches, short)

    def _nothing(self, message: str) -> None:
        self.findings.append(finding("compile-nothing", f"Nothing was compiled. {message}"))

    def _measure(self, names: list[str], batches: Sequence[Any], short: Any) -> Compilation | None:
        training = self._training
        began = perf_counter()
        # A CUDA graph is warmed up, then recorded, and only then replayed.
        warming = 2 if self._mode is None else 4
        before, breaks_before = torch_internals.compile_counts()
        for module in map(self._model.get_submodule, names):
            self._calls[module] = None
            compile_in_place(module, self._mode, self._model)
            self._calls[module] = torch_internals.compiled_call(module)
        with self.applied():
            first, breaks = self._graphs_after([batches[0]] * warming)
            varied, _ = self._graphs_after(batches[1:])
            short_began = perf_counter()
            final, _ = self._graphs_after([] if short is None else [short] * (warming - 1))
        ended = perf_counter()
        # Graphs from an earlier call are reused, and are not counted again.
        if first == before and not any(map(has_graphs, self._calls)):
            self._nothing("torch.compile found no graph in the model.")
            return None
        eager = compiled = float("inf")
        timed = partial(time_calls, training.train, batches, training.device, _TIMING_SECONDS)
        for _ in range(2):
            eager = min(eager, timed().seconds)
            with self.applied():
                compiled = min(compiled, timed().seconds)
        with self.applied():
            busy = busy_seconds(training.train, batches, compiled, training.device)
        setup = max(0.0, ended - began - compiled * (len(batches) + 1))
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
        agrees, accumulates = compare_with_eager(self._calls, partial(training.train, batches[0]))
        if self._mode is not None and not accumulates:
            agrees = False
            message = "With CUDA graphs, accumulating gradients over two batches raised."
            self.findings.append(finding("compile-differs", message))
        elif agrees is False:
            message = "The compiled model's output or gradients differ from the eager one's."
            self.findings.append(finding("compile-differs", message))
        elif self._mode is not None:
            message = "With CUDA graphs, each step overwrites the outputs of the last."
            self.findings.append(finding("cuda-graphs", message))
        return Compilation(
            seconds=setup,
            eager_step=eager,
            compiled_step=compiled,
            compiled_busy=busy,
            modules=tuple(names),
            agrees=agrees,
            mode=self._mode,
        )

    def _graphs_after(self, batches: Sequence[Any]) -> tuple[int, int]:
        for batch in batches:
            self._training.train(batch)
        devices.synchronize(self._training.device)
        return torch_internals.compile_counts()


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
