"""Single pieces of state, each able to tell cheaply whether it has changed. None runs user code."""

import contextlib
import ctypes
import enum
import itertools
import numbers
import operator
import zlib
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from loadtune.pipeline.nested import PRIMITIVES
from loadtune.screen.objects import subscript
from loadtune.system import torch_internals

MISSING = object()
CONTAINERS = (dict, list, set, deque)
# Rule of thumb: a shuffle or a training step changes some of this many, spread evenly.
_PROBES = 32
# Comparing one member takes about as long as summing this many bytes.
_BYTES_PER_MEMBER = 64
_BYTES = ctypes.POINTER(ctypes.c_uint8)


class Owner(enum.Enum):
    """Whose object holds a cell."""

    USER = enum.auto()
    LIBRARY = enum.auto()
    # Behind a library's private name, where no loop looks.
    HIDDEN = enum.auto()


class Place(NamedTuple):
    """Where a cell is. It `travels` if a spawned worker gets it from this process."""

    path: str
    owner: Owner = Owner.USER
    travels: bool = True

    def at(self, step: str) -> "Place":
        return self._replace(path=self.path + step)


class Cell:
    """Something that `probe` reads, as it was when the cell was made."""

    def __init__(self, place: Place, probe: Callable[[], Any]) -> None:
        self.place, self.probe, self.was = place, probe, probe()

    def has_changed(self) -> bool:
        return self.probe() != self.was


class Binding(Cell):
    """An attribute, a global or an entry."""

    def __init__(self, place: Place, get: Callable[[], Any], put: Callable[[Any], None]) -> None:
        super().__init__(place, get)
        self.put = put

    @classmethod
    def in_table(cls, place: Place, table: dict[Any, Any], key: Any) -> "Binding":
        return cls(place, partial(dict.get, table, key, MISSING), partial(_store, table, key))

    def has_changed(self) -> bool:
        now = self.probe()
        return now is not self.was and not _is_same(now, self.was)

    @property
    def was_empty(self) -> bool:
        return self.was is None or self.was is MISSING or self.was is False


class Contents(Cell):
    """A container's length and members: all of them, or a few."""

    def __init__(self, place: Place, container: Any, *, whole: bool) -> None:
        self.container, self.whole = container, whole
        self._base: Any = next(base for base in CONTAINERS if isinstance(container, base))
        super().__init__(place, self._members)

    def has_changed(self) -> bool:
        (size, now), (old_size, was) = self._members(), self.was
        if size != old_size:
            return True
        if not any(map(operator.is_not, now, was)):
            return False
        # A cache that keeps its entries in order of use holds the same as before.
        return bool(self.written()) if self._is_table else not all(map(_is_same, now, was))

    def written(self) -> list[tuple[Any, Binding]]:
        """The entries of a dict or list that are new or changed, each with its key."""
        container, (size, was), entries = self.container, self.was, []
        before: dict[Any, Any] = {}
        if self._is_table:
            before, now = dict(zip(was[:size], was[size:], strict=True)), dict.copy(container)
        elif self._base is dict:
            gained = max(0, dict.__len__(container) - size)
            now = dict(itertools.islice(reversed(dict.items(container)), gained))
        elif self._base is list:
            length, seen = list.__len__(container), range(0, size, self._step(size))
            before = dict(zip(seen, was, strict=True))
            now = {at: _entry(container, at) for at in (*seen, *range(size, length)) if at < length}
        else:
            return []
        for key, value in now.items():
            if not _is_same(value, old := before.get(key, MISSING)):
                get, put = partial(_entry, container, key), partial(_store, container, key)
                entries.append((key, entry := Binding(self.place.at(subscript(key)), get, put)))
                entry.was = old
        return entries

    @property
    def _is_table(self) -> bool:
        return self._base is dict and self.whole

    def _step(self, size: int) -> int:
        return 1 if self.whole else size // _PROBES + 1

    def _members(self) -> tuple[int, list[Any]]:
        container, base = self.container, self._base
        size = base.__len__(container)
        if self.whole:
            values = dict.values(container) if base is dict else ()
            return size, [*base.__iter__(container), *values]
        spread = slice(None, None, self._step(size))
        return size, list.__getitem__(container, spread) if base is list else []


class Values(Cell):
    """The values in an array, or in a dense tensor on the CPU: all of them, or a few."""

    def __init__(self, place: Place, array: Any, *, whole: bool) -> None:
        self.array, read = array, _tensor_sum if isinstance(array, torch.Tensor) else _array_sum
        super().__init__(place, partial(read, array, whole))


def cost_of(item: Any) -> int:
    """Of looking at all of an array or a container, in bytes."""
    if isinstance(item, torch.Tensor | np.ndarray):
        return _span(item) if isinstance(item, torch.Tensor) else item.nbytes
    base: Any = next(base for base in CONTAINERS if isinstance(item, base))
    return base.__len__(item) * _BYTES_PER_MEMBER


def holds(store: Any, part: Any) -> bool:
    """Whether `part` is that very object, or a view of that array."""
    if not (has_plain_values(store) and has_plain_values(part)):
        return store is part and isinstance(part, CONTAINERS)
    start, inside = (a.data_ptr() if torch.is_tensor(a) else a.ctypes.data for a in (store, part))
    return start <= inside < start + cost_of(store)


def has_plain_values(item: Any) -> bool:
    if isinstance(item, np.ndarray):
        return item.flags.writeable and not isinstance(item, np.memmap)
    is_plain = type(item) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and item.is_cpu and item.layout == torch.strided and not item.is_nested


def is_number(item: Any) -> bool:
    return isinstance(item, numbers.Real) and not isinstance(item, bool)


def _is_same(one: Any, other: Any) -> bool:
    if one is other or type(one) is not type(other):
        return one is other
    if type(one) is tuple:
        return len(one) == len(other) and all(map(_is_same, one, other))
    return (type(one) in PRIMITIVES or isinstance(one, np.generic)) and bool(one == other)


def _entry(container: Any, key: Any) -> Any:
    if isinstance(container, dict):
        return dict.get(container, key, MISSING)
    return list.__getitem__(container, key) if key < list.__len__(container) else MISSING


def _store(container: Any, key: Any, value: Any) -> None:
    base: Any = dict if isinstance(container, dict) else list
    if value is not MISSING:
        base.__setitem__(container, key, value)
    else:
        with contextlib.suppress(KeyError):
            base.__delitem__(container, key)


def _array_sum(array: Any, whole: bool) -> tuple[Any, ...]:
    values = np.asarray(array)
    if not whole:
        values = values.flat[:: values.size // _PROBES + 1]
    return array.shape, zlib.crc32(values.tobytes())


def _span(tensor: torch.Tensor) -> int:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = sum((length - 1) * stride for length, stride in steps)
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def _tensor_sum(tensor: torch.Tensor, whole: bool) -> tuple[Any, ...]:
    """Straight from its memory: after `numpy()`, a tensor can never be resized."""
    version, total = torch_internals.tensor_version(tensor), 0
    # Its storage may have been freed under it.
    room = tensor.untyped_storage().nbytes() - int(tensor.storage_offset()) * tensor.element_size()
    if tensor.is_cpu and 0 < (size := _span(tensor)) <= room:
        memory = np.ctypeslib.as_array(ctypes.cast(tensor.data_ptr(), _BYTES), (size,))
        # An odd step meets every byte of a value in turn.
        total = zlib.crc32(memory.data if whole else memory[:: size // _PROBES**2 | 1].tobytes())
    return tuple(tensor.shape), total, version
