"""Times the step with `torch.compile`, and leaves the model uncompiled."""

import contextlib
import math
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
from loadtune.probe.step.runner import StepError, StepRunner
from loadtune.records import units
from loadtune.records.errors import cause_of, describe_error
from loadtune.records.findings import Finding, finding
from loadtune.records.record import Compilation
from loadtune.system import torch_internals
from loadtune.system.accelerator import devices
from loadtune.system.clock import perf_counter
from loadtune.system.model.compiled_modules import compile_in_place, has_graphs

# As long as a short trial; eager and compiled take two turns each.
_TIMING_SECONDS = 0.2
_COMPILERS = ("cc1", "g++", "gcc", "c++", "clang", "collect2", "ptxas", "cl.exe")


class CompileTimer:
    """Compiles and times the modules that the step calls. Only `applied` runs them compiled."""

    def __init__(self, steps: StepRunner, mode: str | None) -> None:
        assert steps.training.model is not None
        self._steps = steps
        self._model = steps.training.model
        self._mode = mode
        # Each module's compiled call.
        self._calls: dict[torch.nn.Module, Callable[..., Any] | None] = {}
        self.findings: list[Finding] = []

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
        """Returns the timings, or None with a finding that says why.

        `short_batch` is an epoch's last batch if that is smaller than the rest, and else None.
        """
        try:
            return self._measure(batches, short_batch)
        except Exception as error:
            self.findings.append(_failure_finding(error))
        self._steps.free_memory()
        return None

    def _measure(self, batches: Sequence[Any], short_batch: Any) -> Compilation | None:
        device = self._steps.device
        batches = [to_device(batch, device) for batch in batches]
        short_batch = to_device(short_batch, device)
        names = self._steps.modules_called(batches[0])
        if not names:
            self._note_nothing("The step calls no part of the model in a way that can be compiled.")
            return None
        with _no_compiler_left():
            seconds = self._compile(names, batches, short_batch)
            return None if seconds is None else self._time(names, batches, seconds)

    def _compile(self, names: list[str], batches: Sequence[Any], short_batch: Any) -> float | None:
        """Compiles by training on each batch. Returns the seconds, or None if it made no graph."""
        began = perf_counter()
        # A CUDA graph is warmed up, then recorded, and only then replayed.
        warm_up_steps = 2 if self._mode is None else 4
        graphs_before, breaks_before = torch_internals.compile_counts()
        for module in map(self._model.get_submodule, names):
            compile_in_place(module, self._mode, self._model)
            self._calls[module] = torch_internals.compiled_call(module)
        short_batches = [] if short_batch is None else [short_batch] * (warm_up_steps - 1)
        with self.applied():
            graphs_for_one, breaks = self._counts_after([batches[0]] * warm_up_steps)
            graphs_for_all, _ = self._counts_after(batches[1:])
            short_began = perf_counter()
            graphs_with_short, _ = self._counts_after(short_batches)
        ended = perf_counter()
        # Graphs from an earlier call are reused, and are not counted again.
        if graphs_for_one == graphs_before and not any(map(has_graphs, self._calls)):
            self._note_nothing("torch.compile found no graph in the model.")
            return None
        if breaks > breaks_before:
            found = units.count(breaks - breaks_before, "graph break")
            self.findings.append(finding("compile-graph-breaks", f"The model has {found}."))
        if graphs_for_all > graphs_for_one:
            message = "Batches of another shape made it compile again. That time is counted."
            graphs = graphs_for_all - graphs_before
            self.findings.append(finding("compile-recompiles", message, graphs=graphs))
        if graphs_with_short > graphs_for_all:
            extra = ended - short_began
            message = (
                f"The short last batch compiles again, for {units.seconds(extra)}. That is counted."
            )
            self.findings.append(finding("compile-short-batch", message, seconds=extra))
        return ended - began

    def _time(self, names: list[str], batches: Sequence[Any], compiling: float) -> Compilation:
        steps = self._steps
        timed = partial(time_calls, steps.train, batches, steps.device, _TIMING_SECONDS)
        eager = math.inf
        compiled = math.inf
        for _ in range(2):
            eager = min(eager, timed().seconds)
            with self.applied():
                compiled = min(compiled, timed().seconds)
        with self.applied():
            busy = busy_seconds(steps.train, batches, compiled, steps.device)
        return Compilation(
            # The steps that were taken while compiling are no part of its cost.
            seconds=max(0.0, compiling - compiled * (len(batches) + 1)),
            eager_step=eager,
            compiled_step=compiled,
            compiled_busy=busy,
            modules=tuple(names),
            agrees=self._agrees(batches[0]),
            mode=self._mode,
        )

    def _agrees(self, batch: Any) -> bool | None:
        """Whether the compiled modules give what the eager ones do. None if that is not known."""
        agrees, accumulates = compare_with_eager(self._calls, partial(self._steps.train, batch))
        if self._mode is not None and not accumulates:
            message = "With CUDA graphs, accumulating gradients over two batches raised."
            self.findings.append(finding("compile-differs", message))
            return False
        if agrees is False:
            message = "The compiled model's output or gradients differ from the eager one's."
            self.findings.append(finding("compile-differs", message))
        elif self._mode is not None:
            message = "With CUDA graphs, each step overwrites the outputs of the last."
            self.findings.append(finding("cuda-graphs", message))
        return agrees

    def _counts_after(self, batches: Sequence[Any]) -> tuple[int, int]:
        """Trains on `batches`, and returns torch's counts of graphs and of graph breaks."""
        for batch in batches:
            self._steps.train(batch)
        devices.synchronize(self._steps.device)
        return torch_internals.compile_counts()

    def _note_nothing(self, message: str) -> None:
        self.findings.append(finding("compile-nothing", f"Nothing was compiled. {message}"))


def _failure_finding(error: BaseException) -> Finding:
    code = "gpu-memory" if devices.is_out_of_memory(error) else "compile-failed"
    if isinstance(error, StepError):
        error = error.__cause__ or error
    message = f"torch.compile failed: {describe_error(error).rstrip('.')}."
    return finding(code, message, cause=cause_of(error))


@contextlib.contextmanager
def _no_compiler_left() -> Iterator[None]:
    """Ends the compiler processes that the block has started.

    Ctrl-C ends the compiler's driver but not its children, so a thread notes them as they come.
    """
    own = psutil.Process()
    before = set(own.children(recursive=True))
    seen: set[psutil.Process] = set()
    done = threading.Event()

    def note_compilers() -> None:
        while not done.wait(0.05):
            with contextlib.suppress(psutil.Error):
                new = set(own.children(recursive=True)) - before - seen
                seen.update(p for p in new if any(name in p.name() for name in _COMPILERS))

    thread = threading.Thread(target=note_compilers, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        for process in seen:
            with contextlib.suppress(psutil.Error):
                process.kill()
        if set(own.children()) - before:
            torch_internals.shut_down_compile_workers()
