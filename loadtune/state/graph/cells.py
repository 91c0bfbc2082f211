"""Cells: single pieces of state, each with its location, its old value and a way to write it."""

import contextlib
import enum
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from loadtune.pipeline.nested import PRIMITIVES

# The value of a variable or an entry that does not exist.
MISSING = object()
# Stands for any key or index in a path.
ANY_KEY = "[*]"


class Location(NamedTuple):
    """Where a walk found something."""

    # As the user would write it, such as "dataset.labels[3]".
    path: str
    # Whether it is a part of a library's object, and not of the user's.
    in_library: bool = False
    # Whether a spawned worker gets it from this process. Globals and classes it imports afresh.
    travels: bool = True

    def at(self, step: str) -> "Location":
        """The location one step further, such as ".name" or "[0]"."""
        return Location(self.path + step, self.in_library, self.travels)


class CellForm(enum.Enum):
    """What a cell's value is."""

    # An attribute, a global, or a dict's entry under a key that the code spells out.
    VARIABLE = enum.auto()
    # An entry under any other key.
    ENTRY = enum.auto()
    # Copies of the arrays in a tensor, array or frame.
    ARRAYS = enum.auto()
    # A copy of a list, set or deque.
    MEMBERS = enum.auto()
    # The count of results that a `functools.lru_cache` has stored. Writing it clears the cache.
    CALL_CACHE = enum.auto()
    # Something that changes with the state, and cannot be written.
    SIGN = enum.auto()
    # A sign that is made of a store's size and a few of its values.
    OUTLINE = enum.auto()


class Cell:
    """One piece of state, with the value that it `was` seen to hold.

    Without `write`, a change to it cannot be undone.
    """

    __slots__ = ("form", "location", "read", "store", "was", "write")

    def __init__(
        self,
        location: Location,
        form: CellForm,
        was: Any,
        read: Callable[[], Any],
        write: Callable[[Any], None] | None = None,
        store: Any = None,
    ) -> None:
        self.location = location
        self.form = form
        self.was = was
        self.read = read
        self.write = write
        # The array or container that it is a part of.
        self.store = store

    @classmethod
    def variable(
        cls, location: Location, read: Callable[[], Any], write: Callable[..., None]
    ) -> "Cell":
        return cls(location, CellForm.VARIABLE, read(), read, write)

    @classmethod
    def sign(cls, location: Location, read: Callable[[], object], store: object = None) -> "Cell":
        return cls(location, CellForm.SIGN, read(), read, store=store)

    @classmethod
    def entry(
        cls, location: Location, form: CellForm, container: Any, key: object, was: object
    ) -> "Cell":
        read = partial(get_entry, container, key)
        return cls(location, form, was, read, partial(set_entry, container, key), container)

    @property
    def path(self) -> str:
        return self.location.path

    @property
    def was_empty(self) -> bool:
        return self.was is None or self.was is MISSING or self.was is False

    def put(self, value: object) -> None:
        if self.write is not None:
            self.write(value)

    def undo(self) -> None:
        self.put(self.was)

    def has_changed(self) -> bool:
        """Whether a variable or an entry now holds another value."""
        return not is_same(self.read(), self.was)

    def undo_if_changed(self) -> None:
        if self.has_changed():
            self.undo()


def is_under(path: str, above: str) -> bool:
    """Whether `path` is `above` itself, or leads through it."""
    return path.startswith(above) and path[len(above) : len(above) + 1] in ("", ".", "[")


def is_under_any(path: str, paths: Iterable[str]) -> bool:
    return any(is_under(path, above) for above in paths)


def subscript(key: object) -> str:
    """The step in a path that stands for this key."""
    return f"[{repr(key)[:60]}]" if isinstance(key, PRIMITIVES) else f"[<{type(key).__name__}>]"


def shortest_path(cells: list[Cell]) -> str:
    """The path by which a message names these cells."""
    return min((cell.path for cell in cells), key=len).removesuffix(ANY_KEY)


def is_same(one: Any, other: Any) -> bool:
    """Whether they are one object, or equal constants. It runs no code of the user's."""
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if type(one) is tuple:
        return len(one) == len(other) and all(map(is_same, one, other))
    return (type(one) in PRIMITIVES or isinstance(one, np.generic)) and bool(one == other)


def get_entry(container: Any, key: Any) -> Any:
    """Reads an entry of a dict or a list, past any subclass's methods."""
    if isinstance(container, dict):
        return dict.get(container, key, MISSING)
    return list.__getitem__(container, key) if key < list.__len__(container) else MISSING


def set_entry(container: object, key: object, value: object) -> None:
    """Sets an entry past the user's own methods, or deletes it if `value` is MISSING."""
    # The nearest built-in class, since an OrderedDict keeps a second index.
    base: Any = next(filter(_is_built_in, type(container).__mro__))
    if value is not MISSING:
        base.__setitem__(container, key, value)
        return
    with contextlib.suppress(KeyError):
        base.__delitem__(container, key)


def _is_built_in(kind: type) -> bool:
    return kind.__module__ in ("builtins", "collections") and "__setitem__" in vars(kind)
