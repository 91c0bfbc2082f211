"""Single places that hold state: where each is, what it held, and how to read and write it."""

import contextlib
import enum
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from loadtune.pipeline.nested import PRIMITIVES

MISSING = object()
# Stands for any key or index in a path.
ANY_KEY = "[*]"


class Place(NamedTuple):
    """Where something is. It `travels` if a spawned worker gets it from this process."""

    path: str
    in_library: bool = False
    travels: bool = True

    def at(self, step: str) -> "Place":
        return Place(self.path + step, self.in_library, self.travels)


class Form(enum.Enum):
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
    # The same, for a store's size and a few of its values.
    OUTLINE = enum.auto()


class Cell:
    """A place, with the value that it `was` seen to hold. Without `write`, it cannot be undone."""

    __slots__ = ("form", "place", "read", "store", "was", "write")

    def __init__(
        self,
        place: Place,
        form: Form,
        was: Any,
        read: Callable[[], Any],
        write: Callable[[Any], None] | None = None,
        store: Any = None,
    ) -> None:
        self.place = place
        self.form = form
        self.was = was
        self.read = read
        self.write = write
        # The array or container that it is a part of.
        self.store = store

    @classmethod
    def variable(cls, place: Place, read: Callable[[], Any], write: Callable[..., None]) -> "Cell":
        return cls(place, Form.VARIABLE, read(), read, write)

    @classmethod
    def sign(cls, place: Place, read: Callable[[], Any], store: Any = None) -> "Cell":
        return cls(place, Form.SIGN, read(), read, store=store)

    @classmethod
    def entry(cls, place: Place, form: Form, container: Any, key: Any, was: Any) -> "Cell":
        read = partial(get_entry, container, key)
        return cls(place, form, was, read, partial(set_entry, container, key), container)

    @property
    def path(self) -> str:
        return self.place.path

    @property
    def was_empty(self) -> bool:
        return self.was is None or self.was is MISSING or self.was is False

    def put(self, value: Any) -> None:
        if self.write is not None:
            self.write(value)

    def undo(self) -> None:
        self.put(self.was)


def is_under(path: str, above: str) -> bool:
    return path.startswith(above) and path[len(above) : len(above) + 1] in ("", ".", "[")


def is_under_any(path: str, paths: Iterable[str]) -> bool:
    return any(is_under(path, above) for above in paths)


def subscript(key: Any) -> str:
    return f"[{repr(key)[:60]}]" if isinstance(key, PRIMITIVES) else f"[<{type(key).__name__}>]"


def shortest_path(cells: list[Cell]) -> str:
    """For a message."""
    return min((cell.path for cell in cells), key=len).removesuffix(ANY_KEY)


def is_same(one: Any, other: Any) -> bool:
    """The same object, or an equal constant. It runs no code of the user's."""
    if one is other or type(one) is not type(other):
        return one is other
    if type(one) is tuple:
        return len(one) == len(other) and all(map(is_same, one, other))
    return (type(one) in PRIMITIVES or isinstance(one, np.generic)) and bool(one == other)


def get_entry(container: Any, key: Any) -> Any:
    if isinstance(container, dict):
        return dict.get(container, key, MISSING)
    return list.__getitem__(container, key) if key < list.__len__(container) else MISSING


def set_entry(container: Any, key: Any, value: Any) -> None:
    """Through the nearest built-in class, since an OrderedDict keeps a second index."""
    bases = (base for base in type(container).__mro__ if _is_built_in(base))
    base: Any = next(bases)
    if value is not MISSING:
        base.__setitem__(container, key, value)
        return
    with contextlib.suppress(KeyError):
        base.__delitem__(container, key)


def _is_built_in(kind: type) -> bool:
    return kind.__module__ in ("builtins", "collections") and "__setitem__" in vars(kind)
