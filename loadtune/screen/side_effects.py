"""What reading does beside returning samples."""

import contextlib
import io
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from loadtune.pipeline.nested import attributes, tensors_in
from loadtune.pipeline.source import Source
from loadtune.screen.device_use import DeviceUse, reaches_device
from loadtune.state.digest import estimate_digest
from loadtune.state.graph import arrays
from loadtune.state.graph.cells import ANY_KEY, Cell, Form
from loadtune.state.graph.kinds import is_handle
from loadtune.state.graph.walk import HELD, Graph
from loadtune.state.rows import BY_KEY, BatchRows
from loadtune.state.watch import StateWatch, without_explained
from loadtune.system import limits
from loadtune.system.calls import calls_heard
from loadtune.system.code_owners import is_library
from loadtune.system.machine import allowed_cores
from loadtune.system.process import descriptors, fork
from loadtune.system.snapshot import generator_digest, is_generator

_FILE_MOVES = ("seek", "read", "readinto", "readline", "readlines")


@dataclass
class Effects:
    """What reading changed, opened, started or asked for."""

    # The kind of thing at each path that changed: "tensor", "array", "container", "value", or
    # "count" for a whole number or a row of them.
    changed: dict[str, str] = field(default_factory=dict)
    # Private generators that kept advancing, with the state that they reached.
    generators: dict[str, int] = field(default_factory=dict)
    moved_files: set[str] = field(default_factory=set)
    # The paths of containers in which reading keeps the files that it opens and moves through, and
    # which held some before the first read.
    open_readers: set[str] = field(default_factory=set)
    # The paths of open files that reading names, but was not seen to use.
    unused_files: set[str] = field(default_factory=set)
    opened_handle: bool = False
    asked_worker_info: bool = False
    used_device: bool = False
    cores: frozenset[int] = frozenset()


def generator_digests(source: Source) -> dict[str, int]:
    nodes = (node for node in Graph.of(source, HELD).nodes if is_generator(node.item))
    return {node.path: generator_digest(node.item) for node in nodes}


class EffectsRecorder:
    """Started before reading, told of each sample and of the half-way point, then finished."""

    def __init__(self, source: Source, keys: Sequence[Any]) -> None:
        self._source = source
        self._effects = Effects(cores=allowed_cores())
        graph = Graph.of(source)
        self._watch = StateWatch(graph)
        rules = dict.fromkeys(self._watch.large, BY_KEY)
        rows = BatchRows(graph, source)
        self._changed_rows = [rows.compare(rules, source.item_for(key))[1] for key in keys]
        self._generators = generator_digests(source)
        self._named_files = _files_in(graph)
        held = Graph.of(source, HELD)
        self._files = _files_in(held)
        if fork.can_isolate(source.method):
            self._files |= descriptors.open_files()
        self._offsets = {descriptor: _offset(descriptor) for descriptor in self._files}
        self._takes_descriptors = False
        self._descriptors = limits.descriptors_free()
        self._had_cuda = torch.cuda.is_initialized()
        self._device_use = DeviceUse() if reaches_device(held.nodes) else None

    def for_device_use(self) -> contextlib.AbstractContextManager[Any]:
        """Slow too, so it is on only where a device's tensor is within reach."""
        return self._device_use or contextlib.nullcontext()

    @contextlib.contextmanager
    def closely(self, *, libraries: bool = True) -> Iterator[None]:
        """Sees calls that leave no trace. It is slow, so use it for one sample.

        A library's collate_fn asks for the worker only to choose where to put its batch.
        """
        worker_info = torch.utils.data.get_worker_info.__code__

        def on_call(frame: Any, event: str, callee: Any) -> None:
            if event == "call" and frame.f_code is worker_info:
                counts = libraries or not is_library(frame.f_back.f_code.co_filename)
                self._effects.asked_worker_info |= counts
            elif event == "c_call":
                self._note_call(getattr(callee, "__name__", ""), getattr(callee, "__self__", None))

        with calls_heard(on_call):
            yield

    def after_sample(self) -> None:
        for descriptor, offset in self._offsets.items():
            if _offset(descriptor) not in (offset, None):
                self._effects.moved_files.add(self._files[descriptor])

    def half_way(self) -> None:
        self._note_changes()
        self._generators = generator_digests(self._source)

    def finish(self) -> Effects:
        self.after_sample()
        self._note_changes()
        effects = self._effects
        # A generator that is reseeded for each sample ends both halves in the same state.
        reached = generator_digests(self._source).items()
        effects.generators = {p: now for p, now in reached if self._generators.get(p, now) != now}
        if not self._takes_descriptors:
            effects.unused_files = set(self._named_files.values())
        effects.opened_handle = (limits.descriptors_free() or 0) < (self._descriptors or 0)
        started_cuda = torch.cuda.is_initialized() and not self._had_cuda
        effects.used_device = started_cuda or bool(self._device_use and self._device_use.seen)
        return effects

    def _note_call(self, name: str, owner: Any) -> None:
        if name in _FILE_MOVES and (descriptor := _descriptor(owner)) in self._files:
            self._effects.moved_files.add(self._files[descriptor])
        elif name == "fileno" and _descriptor(owner) in self._named_files:
            # As `os.pread` and `mmap` need. A read through it would move the position.
            self._takes_descriptors = True

    def _note_changes(self) -> None:
        rows = (cell for compare in self._changed_rows for cell in compare())
        cells = without_explained([*self._watch.changes(), *rows])
        for cell in cells:
            self._effects.changed.setdefault(cell.path.removesuffix(ANY_KEY), _kind_of(cell))
        entries = [cell for cell in cells if cell.form is Form.ENTRY and _holds_handle(cell.read())]
        opened = descriptors.open_files().keys() - self._files.keys() if entries else ()
        if any(map(_offset, opened)):
            new = {id(cell.read()) for cell in entries}
            for cell in entries:
                held = cell.store.values() if isinstance(cell.store, dict) else cell.store
                if any(id(each) not in new and _holds_handle(each) for each in held):
                    self._effects.open_readers.add(cell.path.removesuffix(ANY_KEY))


def _kind_of(cell: Cell) -> str:
    if cell.form in (Form.MEMBERS, Form.CALL_CACHE) or (cell.form is Form.ENTRY and cell.was_empty):
        return "container"
    is_value = cell.form in (Form.VARIABLE, Form.ENTRY)
    item = cell.read() if is_value else cell.store
    if arrays.has_arrays(item):
        is_whole_numbers = "int" in str(getattr(item, "dtype", "")) and item.itemsize > 1
        if is_whole_numbers and item.ndim == 1:
            return "count"
        return "tensor" if isinstance(item, torch.Tensor) else "array"
    # A library's variable, such as the parameters of a transform's last call, is one value.
    is_library_variable = cell.form is Form.VARIABLE and cell.place.in_library
    if isinstance(item, dict | list | set) and not is_library_variable:
        # Where only the digest of many records has changed, one was changed in place.
        return "container" if is_value else "tensor" if tensors_in(item) else "array"
    return "count" if type(item) is int else "value"


def _holds_handle(item: Any) -> bool:
    return estimate_digest(item).has_handle


def _files_in(graph: Graph) -> dict[int, str]:
    """The path of each open file with a position, by its descriptor."""
    files: dict[int, str] = {}
    for node in graph.nodes:
        if not is_handle(type(node.item)):
            continue
        # An archive keeps its file in one of these.
        for item in (node.item, *map(attributes(node.item).get, ("fp", "fileobj"))):
            if (descriptor := _descriptor(item)) is not None and _offset(descriptor) is not None:
                files.setdefault(descriptor, node.path)
    return files


def _descriptor(item: Any) -> int | None:
    """A member of a tar file, say, is a file whose `fileno` raises AttributeError."""
    with contextlib.suppress(Exception):
        if isinstance(item, io.IOBase) and item.readable():
            return item.fileno()
    return None


def _offset(descriptor: int) -> int | None:
    with contextlib.suppress(OSError):
        return os.lseek(descriptor, 0, os.SEEK_CUR)
    return None
