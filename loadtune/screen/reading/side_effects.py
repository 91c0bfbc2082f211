"""Records what reading does beside returning samples."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from types import FrameType
from typing import Any

import torch

from loadtune.pipeline.nested import tensors_in
from loadtune.pipeline.source import Source
from loadtune.screen.reading.device_use import DeviceUse, reaches_device
from loadtune.screen.reading.open_files import OpenFiles
from loadtune.state.graph.cells import ANY_KEY, Cell, CellForm
from loadtune.state.graph.walk import HELD, Graph
from loadtune.state.rows import BY_KEY, BatchRows
from loadtune.state.values import arrays
from loadtune.state.watch import StateWatch, without_explained
from loadtune.system import limits
from loadtune.system.calls import calls_traced
from loadtune.system.code_owners import is_library
from loadtune.system.generators import generator_digest, is_generator
from loadtune.system.machine import allowed_cores
from loadtune.system.process import fork


class ChangeKind(Enum):
    """The kind of thing that reading changed."""

    TENSOR = auto()
    ARRAY = auto()
    CONTAINER = auto()
    # A whole number, or a row of them.
    COUNT = auto()
    VALUE = auto()


@dataclass
class Effects:
    """What reading changed, opened, started or asked for. Things are named by their paths."""

    changed: dict[str, ChangeKind] = field(default_factory=dict)
    # The dataset's generators that kept advancing, with the digest of the state that they reached.
    generators: dict[str, int] = field(default_factory=dict)
    # These three are explained in `OpenFiles`.
    moved_files: set[str] = field(default_factory=set)
    prefilled_pools: set[str] = field(default_factory=set)
    unexplained_files: set[str] = field(default_factory=set)
    opened_handle: bool = False
    asked_worker_info: bool = False
    used_device: bool = False
    # The cores that the process may run on.
    cores: frozenset[int] = frozenset()


def generator_digests(source: Source) -> dict[str, int]:
    """A digest of the state of each generator that the dataset holds, by its path."""
    return _generator_digests_in(Graph.of(source, HELD))


def _generator_digests_in(held: Graph) -> dict[str, int]:
    return {
        node.path: generator_digest(node.item) for node in held.nodes if is_generator(node.item)
    }


class EffectsRecorder:
    """Records the `Effects` of two passes over a few samples. Make it before the first read."""

    def __init__(self, source: Source, keys: Sequence[Any]) -> None:
        self._source = source
        self._effects = Effects(cores=allowed_cores())
        named = Graph.of(source)
        held = Graph.of(source, HELD)
        self._watch = StateWatch(named)
        rules = dict.fromkeys(self._watch.large, BY_KEY)
        rows = BatchRows(named, source)
        self._row_comparisons = [rows.compare(rules, source.item_for(key))[1] for key in keys]
        self._generators = _generator_digests_in(held)
        self._files = OpenFiles(named, held, watches_process=fork.can_isolate(source.method))
        self._descriptors_free = limits.descriptors_free() or 0
        self._had_cuda = torch.cuda.is_initialized()
        self._device_use = DeviceUse() if reaches_device(held.nodes) else None

    def refusing_device_use(self) -> contextlib.AbstractContextManager[object]:
        """Makes any use of a device's tensor raise. It is slow, so off if none is within reach."""
        return self._device_use or contextlib.nullcontext()

    @contextlib.contextmanager
    def tracing_calls(self, *, libraries: bool = True) -> Iterator[None]:
        """Records calls of `get_worker_info` and of files' methods. Slow: use it for one sample.

        Turn `libraries` off for collating: they ask for the worker only to place their batch.
        """
        worker_info = torch.utils.data.get_worker_info.__code__

        def on_call(frame: FrameType, event: str, callee: object) -> None:
            if event == "call" and frame.f_code is worker_info:
                caller = frame.f_back or frame
                if libraries or not is_library(caller.f_code.co_filename):
                    self._effects.asked_worker_info = True
            elif event == "c_call":
                method = getattr(callee, "__name__", "")
                self._files.note_call(method, getattr(callee, "__self__", None))

        with calls_traced(on_call):
            yield

    def after_sample(self) -> None:
        self._files.check_offsets()

    def after_first_pass(self) -> None:
        self._note_changes()
        self._generators = generator_digests(self._source)

    def finish(self) -> Effects:
        self._files.check_offsets()
        self._note_changes()
        effects = self._effects
        # A generator that is reseeded for each sample ends both passes in the same state.
        for path, digest in generator_digests(self._source).items():
            if self._generators.get(path, digest) != digest:
                effects.generators[path] = digest
        effects.moved_files = self._files.moved
        effects.unexplained_files = self._files.unexplained()
        effects.opened_handle = (limits.descriptors_free() or 0) < self._descriptors_free
        started_cuda = torch.cuda.is_initialized() and not self._had_cuda
        effects.used_device = started_cuda or bool(self._device_use and self._device_use.seen)
        return effects

    def _note_changes(self) -> None:
        rows = (cell for compare in self._row_comparisons for cell in compare())
        cells = without_explained([*self._watch.changes(), *rows])
        for cell in cells:
            self._effects.changed.setdefault(cell.path.removesuffix(ANY_KEY), _kind_of(cell))
        self._effects.prefilled_pools |= self._files.prefilled_pools(cells)


def _kind_of(cell: Cell) -> ChangeKind:
    if cell.form in (CellForm.MEMBERS, CellForm.CALL_CACHE) or (
        cell.form is CellForm.ENTRY and cell.was_empty
    ):
        return ChangeKind.CONTAINER
    is_replaced = cell.form in (CellForm.VARIABLE, CellForm.ENTRY)
    item = cell.read() if is_replaced else cell.store
    if arrays.has_arrays(item):
        is_whole_numbers = "int" in str(getattr(item, "dtype", "")) and item.itemsize > 1
        if is_whole_numbers and item.ndim == 1:
            return ChangeKind.COUNT
        return ChangeKind.TENSOR if isinstance(item, torch.Tensor) else ChangeKind.ARRAY
    # A library's variable, such as the parameters of a transform's last call, is one value.
    is_library_variable = cell.form is CellForm.VARIABLE and cell.location.in_library
    if not isinstance(item, dict | list | set) or is_library_variable:
        return ChangeKind.COUNT if type(item) is int else ChangeKind.VALUE
    if is_replaced:
        return ChangeKind.CONTAINER
    # Only the digest of many records has changed, so one of them was changed in place.
    return ChangeKind.TENSOR if tensors_in(item) else ChangeKind.ARRAY
