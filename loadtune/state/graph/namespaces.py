"""A walk's nodes, and the cells for their attributes, slots, globals and closures."""

import contextlib
import types
from collections.abc import Callable, Iterator, Mapping, Set
from functools import partial
from typing import Any, NamedTuple

from loadtune.state.graph.cells import MISSING, Cell, Location, set_entry

# Among the names that code uses, this stands for every attribute.
ANY_NAME = "*"
# What a class has for Python's own use, or for making and finalizing instances.
_CLASS_MACHINERY = frozenset(
    {"__init__", "__post_init__", "__del__", "__dict__", "__weakref__", "__slotnames__"}
    | {"__annotations__", "__dataclass_fields__", "__dataclass_params__", "_abc_impl"}
)


class Node(NamedTuple):
    """One object, and the path by which it was reached."""

    location: Location
    item: Any
    # How many objects it stands for, where the walk visits only a few. Above 1, it has no cells.
    weight: float = 1
    # The product of the sizes of the small containers above it.
    alike: int = 1

    @property
    def path(self) -> str:
        return self.location.path

    def child(self, location: Location, item: object) -> "Node":
        return Node(location, item, self.weight, self.alike)


class Namespace:
    """The attributes or globals of `owner`. Those in `names` are watched; with None, all are."""

    def __init__(self, owner: Node, values: Mapping[Any, Any], names: Set[str] | None) -> None:
        self.owner = owner
        self.values = values
        self._names = names
        self.original_names = frozenset(values)
        # The names that have a cell, or that need none.
        self.bound: set[Any] = set()
        if isinstance(owner.item, type):
            self.bound |= _CLASS_MACHINERY | {slot.__name__ for slot in _slots(owner.item)}

    def unbound(self) -> list[Any]:
        """The names that are to be watched, and that have no cell yet."""
        names = self._names
        # Code that may use any attribute still spells out what it takes from a module.
        if names is None or (ANY_NAME in names and not _is_module(self.owner.item)):
            return [name for name in list(self.values) if name not in self.bound]
        return [name for name in list(self.values) if name in names and name not in self.bound]

    def cell(self, name: Any) -> Cell:
        location = self.owner.location
        location = location.at(f".{name}" if location.path else str(name))
        if isinstance(self.owner.item, type):
            write = partial(_set_attribute, self.owner.item, name)
            return Cell.variable(location, partial(self.values.get, name, MISSING), write)
        read = partial(dict.get, self.values, name, MISSING)
        return Cell.variable(location, read, partial(set_entry, self.values, name))


def slot_cells(owner: Node) -> Iterator[Cell]:
    for slot in _slots(type(owner.item)):
        read = partial(_or_missing, slot.__get__, owner.item)
        write = partial(_set_slot, slot, owner.item)
        yield Cell.variable(owner.location.at(f".{slot.__name__}"), read, write)


def closure_cells(function: types.FunctionType, location: Location) -> Iterator[Cell]:
    names = function.__code__.co_freevars
    for name, closure in zip(names, function.__closure__ or (), strict=True):
        read = partial(_or_missing, getattr, closure, "cell_contents")
        yield Cell.variable(
            location.at(name), read, partial(_set_attribute, closure, "cell_contents")
        )


def _is_module(item: object) -> bool:
    return issubclass(type(item), types.ModuleType)


def _slots(kind: type) -> list[types.MemberDescriptorType]:
    bases = (vars(base).values() for base in kind.__mro__ if "__slots__" in vars(base))
    return [slot for own in bases for slot in own if isinstance(slot, types.MemberDescriptorType)]


def _or_missing(get: Callable[..., object], *arguments: object) -> object:
    try:
        return get(*arguments)
    except (AttributeError, ValueError):
        return MISSING


def _set_attribute(owner: object, name: str, value: object) -> None:
    if value is not MISSING:
        setattr(owner, name, value)
        return
    with contextlib.suppress(AttributeError, ValueError):
        delattr(owner, name)


def _set_slot(slot: types.MemberDescriptorType, owner: object, value: object) -> None:
    if value is not MISSING:
        slot.__set__(owner, value)
        return
    with contextlib.suppress(AttributeError):
        slot.__delete__(owner)
