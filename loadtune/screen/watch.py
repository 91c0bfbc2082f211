"""What reading does beside returning samples."""

import contextlib
import io
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import psutil
import torch

from loadtune.pipeline.nested import PRIMITIVES
from loadtune.pipeline.source import Source
from loadtune.screen.device_use import DeviceUse, is_on_device, reaches_device
from loadtune.screen.objects import is_library, walk
from loadtune.screen.summary import array_digest
from loadtune.system import descriptors, fork, limits
from loadtune.system.calls import calls_heard
from loadtune.system.machine import allowed_cores
from loadtune.system.snapshot import generator_state, is_generator, state_digest

# Rule of thumb, to keep a fingerprint to a fraction of a second.
_HASHED_ARRAYS = 200
_FILE_MOVES = ("seek", "read", "readinto", "readline", "readlines")

Fingerprint = dict[str, tuple[str, int]]


@dataclass
class Effects:
    """What reading changed, opened, started or asked for."""

    # The kind of thing at each path that changed: "tensor", "array", "container", "value", or
    # "count" for a whole number or a row of them.
    changed: dict[str, str] = field(default_factory=dict)
    # Private generators that kept advancing, with the state that they reached.
    generators: dict[str, int] = field(default_factory=dict)
    moved_files: set[str] = field(default_factory=set)
    opened_handle: bool = False
    started_threads: bool = False
    asked_worker_info: bool = False
    used_device: bool = False
    cores: frozenset[int] = frozenset()


def fingerprint(source: Source, keys: Sequence[Any] = ()) -> Fingerprint:
    prints: Fingerprint = {}
    arrays = 0
    for path, item, _ in walk(source, keys):
        if is_generator(item):
            prints[path] = ("generator", state_digest(generator_state(item)))
        elif isinstance(item, torch.Tensor | np.ndarray) and not isinstance(item, np.memmap):
            if not is_on_device(item) and (arrays := arrays + 1) <= _HASHED_ARRAYS:
                kind = "tensor" if isinstance(item, torch.Tensor) else "array"
                is_counts = item.ndim == 1 and "int" in str(item.dtype) and item.itemsize > 1
                prints[path] = ("count" if is_counts else kind, array_digest(item))
        elif isinstance(item, dict | list | set):
            prints[path] = ("container", len(item))
        elif type(item) is int:
            prints[path] = ("count", hash(item))
        elif isinstance(item, PRIMITIVES):
            prints[path] = ("value", hash(item[:200] if isinstance(item, str | bytes) else item))
        else:
            prints[path] = ("value", hash(type(item)))
    return prints


def changes(before: Fingerprint, after: Fingerprint) -> dict[str, str]:
    return {path: now[0] for path, now in after.items() if before.get(path, now) != now}


class Watch:
    """Started before reading, told of each sample and of the half-way point, then finished."""

    def __init__(self, source: Source, keys: Sequence[Any]) -> None:
        self._source, self._keys = source, keys
        self._effects = Effects(cores=allowed_cores())
        self._files = _reachable_files(source)
        self._offsets = {descriptor: _offset(descriptor) for descriptor in self._files}
        self._before = self._half_way = fingerprint(source, keys)
        self._descriptors = limits.descriptors_free()
        self._threads = psutil.Process().num_threads()
        self._had_cuda = torch.cuda.is_initialized()
        self._device_use = DeviceUse() if reaches_device(walk(source, keys)) else None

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
            elif event == "c_call" and getattr(callee, "__name__", "") in _FILE_MOVES:
                descriptor = _descriptor(getattr(callee, "__self__", None))
                if descriptor in self._files:
                    self._effects.moved_files.add(self._files[descriptor])

        with calls_heard(on_call):
            yield

    def after_sample(self) -> None:
        for descriptor, offset in self._offsets.items():
            if _offset(descriptor) not in (offset, None):
                self._effects.moved_files.add(self._files[descriptor])

    def half_way(self) -> None:
        self._half_way = fingerprint(self._source, self._keys)

    def finish(self) -> Effects:
        self.after_sample()
        effects, after = self._effects, fingerprint(self._source, self._keys)
        changed = changes(self._before, self._half_way) | changes(self._before, after)
        effects.changed = {path: kind for path, kind in changed.items() if kind != "generator"}
        # A generator that is reseeded for each sample ends both halves in the same state.
        effects.generators = {
            path: after[path][1]
            for path, kind in changes(self._half_way, after).items()
            if kind == "generator"
        }
        effects.opened_handle = (limits.descriptors_free() or 0) < (self._descriptors or 0)
        effects.started_threads = psutil.Process().num_threads() > self._threads
        started_cuda = torch.cuda.is_initialized() and not self._had_cuda
        effects.used_device = started_cuda or bool(self._device_use and self._device_use.seen)
        return effects


def _reachable_files(source: Source) -> dict[int, str]:
    files = descriptors.open_files() if fork.can_isolate(source.method) else {}
    for path, item, _ in walk(source):
        if (descriptor := _descriptor(item)) is not None and _offset(descriptor) is not None:
            files.setdefault(descriptor, path)
    return files


def _descriptor(item: Any) -> int | None:
    with contextlib.suppress(OSError, ValueError):
        if isinstance(item, io.IOBase) and item.readable():
            return item.fileno()
    return None


def _offset(descriptor: int) -> int | None:
    with contextlib.suppress(OSError):
        return os.lseek(descriptor, 0, os.SEEK_CUR)
    return None
