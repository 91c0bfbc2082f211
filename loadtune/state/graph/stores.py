"""Stores: arrays, containers and native objects, compared whole or by some of their rows."""

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence, Set
from functools import cached_property, partial
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from loadtune.pipeline.nested import attributes
from loadtune.state.graph.cells import (
    ANY_KEY,
    MISSING,
    Cell,
    CellForm,
    Location,
    is_same,
    subscript,
)
from loadtune.state.values import arrays
from loadtune.state.values.digest import (
    ARRAY_BYTE_SECONDS,
    array_digest,
    bytes_digest,
    digest_of,
    estimate_digest,
)
from loadtune.state.values.kinds import container_base, container_values, is_constant
from loadtune.system import torch_internals

# Measured on one core: comparing a list's member by identity, and a dict's.
_MEMBER_SECONDS = 1.5e-9
_ENTRY_SECONDS = 2e-8
# Rule of thumb: a shuffle or a training step changes some of this many, spread evenly.
_PROBES = 16
# Rule of thumb: a larger array is not copied just so that a write to it could be undone.
_MOST_COPIED_BYTES = 32 * 2**20

# Gives the cells that have changed since it was made.
Comparison = Callable[[], list[Cell]]


def _no_changes() -> list[Cell]:
    return []


class StateStore:
    """An object that holds many values.

    This base class serves for a native object, which has no rows and is compared by its pickle.
    """

    def __init__(self, location: Location, item: Any, watched: Set[int]) -> None:
        self.location = location
        self.item = item
        # The ids of objects that are watched on their own, and so are left out of a digest.
        self._watched = watched

    @cached_property
    def seconds(self) -> float:
        """About how long it takes to compare all of it."""
        return estimate_digest(self.item).seconds

    def compare_whole(self) -> Comparison:
        return self._compare_sign(partial(digest_of, self.item))

    def compare_outline(self) -> Comparison:
        """Returns a comparison of its size and a few of its values, which takes microseconds."""
        return self._compare_sign(self._outline, CellForm.OUTLINE)

    def compare_rows(self, rows: list[Any]) -> tuple[int, Comparison]:
        """Returns the digest of these rows, and a comparison of them."""
        return self.digest_rows(rows), _no_changes

    def rows_at(self, keys: Iterable[Any]) -> list[Any]:
        """The rows that these keys could stand for."""
        return []

    def values_at(self, rows: list[Any]) -> list[Any]:
        return []

    def digest_rows(self, rows: list[Any]) -> int:
        return self._digest_members(self.values_at(rows))

    def _digest_members(self, members: list[Any]) -> int:
        if all(issubclass(kind, PurePath) for kind in set(map(type, members))):
            # Text is pickled at C's speed, and a path is not.
            members = list(map(str, members))
        return digest_of(members, self._watched)

    def _outline(self) -> object:
        return None

    def _compare_sign(
        self, read: Callable[[], object], form: CellForm = CellForm.SIGN
    ) -> Comparison:
        cell = Cell(self.location, form, read(), read, store=self.item)
        return lambda: [cell] if read() != cell.was else []


class ArrayStore(StateStore):
    """A tensor, array, buffer or frame."""

    @cached_property
    def seconds(self) -> float:
        seconds = 0.0
        for array in arrays.arrays_of(self.item):
            seconds += array.nbytes * ARRAY_BYTE_SECONDS
            if array.dtype.hasobject:
                seconds += array.size * _member_seconds(_spread(array).tolist(), self._watched)
        return seconds

    def compare_whole(self) -> Comparison:
        own = arrays.arrays_of(self.item)
        is_deep = any(array.dtype.hasobject and not are_constant(array.flat) for array in own)
        # The copy of an array of objects also keeps their addresses from being used again.
        is_copied = sum(a.nbytes for a in own if not a.dtype.hasobject) <= _MOST_COPIED_BYTES
        copies = self._copy(slice(None)) if is_copied else None

        def sign() -> list[tuple[tuple[int, ...], int]]:
            return [self._sign_of(array, is_deep) for array in arrays.arrays_of(self.item)]

        before = sign()
        return lambda: [] if sign() == before else [self._changed(slice(None), copies)]

    def compare_rows(self, rows: list[Any]) -> tuple[int, Comparison]:
        copies = self._copy(rows)
        before = self._digest(copies)

        def compare() -> list[Cell]:
            return [] if self.digest_rows(rows) == before else [self._changed(rows, copies)]

        return before, compare

    def rows_at(self, keys: Iterable[Any]) -> list[Any]:
        keys = list(keys)
        length = min(map(len, arrays.arrays_of(self.item)), default=0)
        rows = [key for key in keys if type(key) is int and 0 <= key < length]
        if arrays.is_frame(self.item) and not _has_default_index(self.item):
            rows += [row for row in self.item.index.get_indexer_for(keys).tolist() if row >= 0]
        return rows

    def values_at(self, rows: list[Any]) -> list[Any]:
        return [value for copy in self._copy(rows) for value in copy.tolist()]

    def digest_rows(self, rows: list[Any]) -> int:
        return self._digest(self._copy(rows))

    def _copy(self, rows: list[int] | slice) -> list[np.ndarray]:
        parts = [array[rows] for array in arrays.arrays_of(self.item)]
        # Indexing by a list has made a copy already.
        return [part.copy() for part in parts] if isinstance(rows, slice) else parts

    def _digest(self, copies: list[np.ndarray]) -> int:
        # NumPy lays the rows out as the array is, and another process may have it another way.
        parts = [copy.tolist() if copy.dtype.hasobject else copy.tobytes() for copy in copies]
        if set(map(type, parts)) == {bytes}:
            return bytes_digest(b"".join(parts))
        return digest_of(parts, self._watched)

    def _sign_of(self, array: np.ndarray, is_deep: bool) -> tuple[tuple[int, ...], int]:
        if not array.dtype.hasobject:
            return array.shape, array_digest(array)
        if is_deep:
            return array.shape, digest_of(array.tolist(), self._watched)
        return array.shape, hash(array.tobytes())

    def _changed(self, rows: list[int] | slice, copies: list[np.ndarray] | None) -> Cell:
        """The cell for a change to these rows. It can be undone if `copies` still fit them."""

        def write(values: list[np.ndarray]) -> None:
            for array, value in zip(arrays.arrays_of(self.item), values, strict=True):
                array[rows] = value

        now = arrays.arrays_of(self.item)
        if copies is not None and all(array.flags.writeable for array in now):
            shapes = [array[rows].shape for array in now]
            if shapes == [copy.shape for copy in copies]:
                read = partial(self._copy, rows)
                return Cell(self.location, CellForm.ARRAYS, copies, read, write, self.item)
        return Cell(self.location, CellForm.SIGN, None, self._outline, store=self.item)

    def compare_outline(self) -> Comparison:
        array = self.item
        if type(array) is not np.ndarray or not array.flags.c_contiguous:
            return super().compare_outline()
        # A view that is made once halves the time, and this is done before every batch.
        spread = array.reshape(-1)[:: array.size // _PROBES + 1]
        return self._compare_sign(lambda: (array.shape, spread.tobytes()), CellForm.OUTLINE)

    def _outline(self) -> object:
        if isinstance(self.item, torch.Tensor):
            return self.item.shape, torch_internals.tensor_version(self.item)
        return [(array.shape, _spread(array).tobytes()) for array in arrays.arrays_of(self.item)]


class ContainerStore(StateStore):
    """A dict, list, set, deque or tuple. Unless it `is_deep`, its members count by identity."""

    def __init__(
        self, location: Location, item: Any, watched: Set[int], names: Set[str], is_deep: bool
    ) -> None:
        super().__init__(location, item, watched)
        # The names in the code. An entry under one of them is a variable.
        self._names = names
        self.is_deep = is_deep
        self._base = container_base(item)

    @cached_property
    def seconds(self) -> float:
        each = _MEMBER_SECONDS if self._base in (list, tuple) else _ENTRY_SECONDS
        if self.is_deep:
            some = list(itertools.islice(container_values(self.item), _PROBES))
            each += _member_seconds(some, self._watched)
        return self._base.__len__(self.item) * each

    def compare_whole(self) -> Comparison:
        before = self._copy()
        if not self.is_deep:
            members = self._members()
            return lambda: [] if self._holds(members) else self._changed(before)
        changes_inside: Comparison = _no_changes
        if not are_constant(container_values(self.item)):
            changes_inside = self._compare_sign(self._digest_values)

        def compare() -> list[Cell]:
            cells = [] if self._equals(before) else self._changed(before)
            return cells or changes_inside()

        return compare

    def compare_rows(self, rows: list[Any]) -> tuple[int, Comparison]:
        members = self.values_at(rows)
        before = self._digest_members(members)
        if all(map(is_constant, set(map(type, members)))):
            return before, partial(self._replaced_rows, rows, members)
        fields = [dict.copy(table) if table else None for table in map(_fields_of, members)]

        def compare() -> list[Cell]:
            if self.digest_rows(rows) == before:
                return []
            return self._changed_rows(rows, members, fields, before)

        return before, compare

    def rows_at(self, keys: Iterable[Any]) -> list[Any]:
        if self._base is dict:
            return list(keys)
        length = self._base.__len__(self.item) if self._base in (list, tuple) else 0
        return [key for key in keys if type(key) is int and 0 <= key < length]

    def values_at(self, rows: list[Any]) -> list[Any]:
        if self._base is dict:
            return [dict.get(self.item, row) for row in rows]
        if not rows:
            # A set has none.
            return []
        return list(map(self._base.__getitem__, itertools.repeat(self.item), rows))

    def _digest_values(self) -> int:
        return digest_of(list(container_values(self.item)), self._watched)

    def _members(self) -> list[object]:
        """Its members; for a dict, its keys and then its values."""
        members = list(self._base.__iter__(self.item))
        if self._base is dict:
            members += dict.values(self.item)
        return members

    def _holds(self, members: list[object]) -> bool:
        """Whether it still holds these very objects, in this order."""
        now = self._members()
        return len(now) == len(members) and all(map(operator.is_, now, members))

    def _copy(self) -> Any:
        if self._base is dict:
            return dict(dict.items(self.item))
        return self._base(self._base.__iter__(self.item))

    def _equals(self, copy: Any) -> bool:
        """Compares at C's speed, since members that are the same object are not asked."""
        try:
            return bool(self._base.__eq__(self.item, copy))
        except Exception:
            return False

    def _changed(self, before: Any) -> list[Cell]:
        """The cells that differ from the copy `before`: single entries, or else the whole."""
        now = self._copy()
        pairs: Iterable[tuple[object, object, object]]
        if self._base is dict:
            keys = {**before, **now}
            pairs = ((key, before.get(key, MISSING), now.get(key, MISSING)) for key in keys)
        elif self._base is list and len(now) == len(before):
            pairs = zip(itertools.count(), before, now)
        elif self._base is set and now == before:
            return []
        else:
            return [
                Cell(self.location, CellForm.MEMBERS, before, self._copy, self._refill, self.item)
            ]
        changed = ((key, old) for key, old, new in pairs if not is_same(old, new))
        return [self._entry(self.location, self.item, key, old) for key, old in changed]

    def _entry(self, location: Location, container: object, key: object, was: object) -> Cell:
        if type(key) is str and key in self._names and ANY_KEY not in location.path:
            return Cell.entry(location.at(subscript(key)), CellForm.VARIABLE, container, key, was)
        step = subscript(key) if ANY_KEY in location.path else ANY_KEY
        return Cell.entry(location.at(step), CellForm.ENTRY, container, key, was)

    def _refill(self, members: Iterable[object]) -> None:
        self._base.clear(self.item)
        if self._base is set:
            self._base.update(self.item, members)
        else:
            self._base.extend(self.item, members)

    def _replaced_rows(self, rows: list[Any], members: list[Any]) -> list[Cell]:
        now = self.values_at(rows)
        if not any(map(operator.is_not, members, now)):
            return []
        cells = []
        for row, old, new in zip(rows, members, now, strict=True):
            if not is_same(old, new):
                was = MISSING if old is None and self._base is dict else old
                cells.append(self._entry(self.location, self.item, row, was))
        return cells

    def _changed_rows(
        self,
        rows: list[Any],
        members: list[Any],
        fields: list[dict[Any, Any] | None],
        before: int,
    ) -> list[Cell]:
        """Cells for the members that were replaced, and for the fields that were set in the others.

        If those do not account for all of the change, it returns one cell that cannot be undone.
        """
        cells = self._replaced_rows(rows, members)
        for old, new, old_fields in zip(members, self.values_at(rows), fields, strict=True):
            if old_fields is not None and is_same(old, new):
                cells += self._changed_fields(old_fields, _fields_of(new))
        if cells and self._digest_when_undone(rows, cells) == before:
            return cells
        read = partial(self.digest_rows, rows)
        return [Cell(self.location, CellForm.SIGN, before, read, store=self.item)]

    def _changed_fields(self, old: dict[Any, Any], now: dict[Any, Any]) -> list[Cell]:
        any_member = self.location.at(ANY_KEY)
        names = (name for name in {**old, **now} if old.get(name) is not now.get(name))
        return [self._entry(any_member, now, name, old.get(name, MISSING)) for name in names]

    def _digest_when_undone(self, rows: list[Any], cells: list[Cell]) -> int:
        values = [cell.read() for cell in cells]
        for cell in cells:
            cell.undo()
        digest = self.digest_rows(rows)
        for cell, value in zip(cells, values, strict=True):
            cell.put(value)
        return digest

    def _outline(self) -> object:
        length = self._base.__len__(self.item)
        if self._base is not list:
            return length
        spread = slice(None, None, length // _PROBES + 1)
        return length, list(map(id, list.__getitem__(self.item, spread)))


def are_constant(members: Iterable[Any]) -> bool:
    """Whether none of them can change, at any depth of tuples."""
    members = list(members)
    kinds = set(map(type, members))
    if not all(is_constant(kind) or issubclass(kind, tuple) for kind in kinds):
        return False
    tuples = {kind for kind in kinds if issubclass(kind, tuple)}
    if tuples and tuples != kinds:
        members = [member for member in members if type(member) in tuples]
    return not tuples or are_constant(itertools.chain.from_iterable(members))


def _member_seconds(some: Sequence[Any], watched: Set[int]) -> float:
    """How long it takes to digest one member of a container that has these."""
    return 0.0 if are_constant(some) else estimate_digest(some, watched).seconds / len(some)


def _spread(array: np.ndarray) -> np.ndarray:
    """A few of its values, evenly spaced."""
    return array.flat[:: array.size // _PROBES + 1]


def _fields_of(record: object) -> dict[Any, Any]:
    """A dict itself, or another object's attributes."""
    if isinstance(record, dict):
        return record
    kind = type(record)
    return attributes(record) if kind.__dictoffset__ and not is_constant(kind) else {}


def _has_default_index(frame: Any) -> bool:
    index = frame.index
    return type(index).__name__ == "RangeIndex" and index.start == 0 and index.step == 1
