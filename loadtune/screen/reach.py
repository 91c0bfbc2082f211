"""The state that reading can use: what its code names, from the dataset and collate_fn outwards."""

import argparse
import contextlib
import functools
import io
import itertools
import types
from collections import deque
from collections.abc import Iterable, Iterator, Set
from functools import partial
from typing import Any

import torch

from loadtune.pipeline.nested import PRIMITIVES, attributes
from loadtune.screen.cells import CONTAINERS, MISSING, Binding, Cell, Owner, Place, has_plain_values
from loadtune.screen.objects import (
    GLOBAL_RNGS,
    LEAVES,
    MAX_NODES,
    globals_named_in,
    is_library,
    is_users_class,
    is_users_module,
    members_of,
    named_in,
)
from loadtune.system import torch_internals
from loadtune.system.snapshot import is_generator

# Python calls these without naming them.
_IMPLIED = (
    *("__getitem__", "__getitems__", "__iter__", "__next__", "__len__", "__call__"),
    *("__contains__", "__enter__", "__getattr__"),
)
# Code that has one of these may use any attribute.
_BY_ANY_NAME = frozenset({"vars", "__dict__", "asdict", "attrgetter"})
_BAGS = (argparse.Namespace, types.SimpleNamespace)


class Table:
    """An object's attributes or a module's globals. Those that reading names count, or all."""

    def __init__(self, place: Place, values: dict[str, Any], names: Set[str] | None) -> None:
        self.place, self.values, self.names = place, values, names
        self.size, self.known, self.bound = len(values), set(values), set[str]()

    def uses(self, name: Any) -> bool:
        if self.names is None or name in self.names:
            return isinstance(name, str)
        return self.place.travels and "__dict__" in self.names and isinstance(name, str)

    def binding(self, name: str) -> Binding:
        is_hidden = self.place.owner is Owner.LIBRARY and name.startswith("_")
        place = self.place.at(f".{name}" if self.place.path else name)
        place = place._replace(owner=Owner.HIDDEN) if is_hidden else place
        return Binding.in_table(place, self.values, name)

    def gained(self) -> list[Binding]:
        if len(self.values) == self.size:
            return []
        gained = list(map(self.binding, filter(self.uses, self.values.keys() - self.known)))
        for binding in gained:
            binding.was = MISSING
        return gained


class Reach:
    """A bounded walk. It passes over the paths in `skipped` and the objects in `spared`."""

    def __init__(self, roots: dict[str, Any], skipped: Set[str], spared: Iterable[Any]) -> None:
        self.cells: list[Cell] = []
        self.tables: list[Table] = []
        # Arrays and containers: how much of each to compare is the caller's matter.
        self.stores: list[tuple[Place, Any]] = []
        self.generators: list[Any] = []
        self.names = set(_IMPLIED)
        self._skipped, self._seen = skipped, set(map(id, (*GLOBAL_RNGS, *spared)))
        self._classes: list[tuple[type, set[str]]] = []
        self._queue = deque((Place(path), item) for path, item in roots.items())
        # Each function that is reached names more attributes, also of objects already passed.
        while self._queue and len(self._seen) + len(self.cells) < MAX_NODES:
            place, item = self._queue.popleft()
            # A dead proxy, say, raises at any question.
            with contextlib.suppress(Exception):
                self._visit(place, item)
            if not self._queue:
                self._follow_names()

    def _follow_names(self) -> None:
        known = -1
        while known != (known := len(self.names)):
            for kind, done in self._classes:
                for name in (self.names & vars(kind).keys()) - done:
                    done.add(name)
                    self._class_attribute(kind, name)
        for table in self.tables:
            for name in [n for n in list(table.values) if n not in table.bound and table.uses(n)]:
                table.bound.add(name)
                self._bind(table.binding(name))

    def _bind(self, binding: Binding) -> None:
        if binding.place.path not in self._skipped:
            self.cells.append(binding)
            self._add(binding.place, binding.was)

    def _add(self, place: Place, item: Any) -> None:
        if type(item) not in PRIMITIVES and place.path not in self._skipped:
            self._queue.append((place, item))

    def _visit(self, place: Place, item: Any) -> None:
        if id(item) in self._seen:
            return
        self._seen.add(id(item))
        if isinstance(item, types.ModuleType):
            if is_users_module(item):
                self.tables.append(Table(place._replace(travels=False), vars(item), self.names))
        elif isinstance(item, (*LEAVES, itertools.count)):
            self._leaf(place, item)
        elif isinstance(item, types.FunctionType):
            self._function(item)
        elif isinstance(item, types.MethodType | types.BuiltinMethodType):
            self._add(place.at(".__self__"), item.__self__)
            self._method(getattr(item, "__func__", None))
        elif isinstance(item, functools.partial):
            for name in ("func", "args", "keywords"):
                self._add(place.at(f".{name}"), getattr(item, name))
        elif isinstance(item, type):
            self._class(item)
        else:
            self._instance(place, item)

    def _leaf(self, place: Place, item: Any) -> None:
        if is_generator(item):
            self.generators.append(item)
        elif has_plain_values(item):
            self.stores.append((place, item))
        elif isinstance(item, itertools.count):
            self.cells.append(Cell(place, item.__repr__))
        elif isinstance(item, io.IOBase) and item.writable() and not item.readable():
            self.cells += [Cell(place, partial(_position, item))] if item.fileno() > 2 else []

    def _instance(self, place: Place, item: Any) -> None:
        if isinstance(item, (*CONTAINERS, tuple)):
            self.stores += [] if isinstance(item, tuple) else [(place, item)]
            for step, member in members_of(item):
                self._add(place.at(step), member)
        is_users = is_users_class(type(item)) or isinstance(item, _BAGS)
        if place.owner is Owner.HIDDEN and not (is_users or isinstance(item, torch.nn.Module)):
            # A library's inner parts, such as its connections, change by themselves.
            return
        self._class(type(item))
        place = place._replace(owner=Owner.USER if is_users else Owner.LIBRARY)
        self._add_tables(place, item, self.names if is_users else None)

    def _add_tables(self, place: Place, item: Any, names: Set[str] | None) -> None:
        for slot in _slots(type(item)):
            get = partial(_or_missing, partial(slot.__get__, item))
            self._bind(Binding(place.at(f".{slot.__name__}"), get, partial(slot.__set__, item)))
        own = attributes(item) if type(item).__dictoffset__ else None
        if isinstance(own, dict):
            self.tables.append(table := Table(place, own, names))
            if isinstance(item, torch.nn.Module):
                self._add_layers(place, item)
                # Three of its tables have just been added, and a dozen more hold only hooks.
                table.bound |= _module_tables()

    def _add_layers(self, place: Place, module: torch.nn.Module) -> None:
        if isinstance(module, torch.jit.ScriptModule):
            for name, tensor in (*module.named_parameters(), *module.named_buffers()):
                self._add(place.at(f".{name}"), tensor)
        else:
            self.tables += [
                Table(place, own, None) for own in torch_internals.module_tables(module)
            ]

    def _class(self, kind: type) -> None:
        for base in kind.__mro__[:-1]:
            if not any(base is known for known, _ in self._classes):
                self._classes.append((base, set()))

    def _class_attribute(self, kind: type, name: str) -> None:
        value = vars(kind)[name]
        if isinstance(value, property | functools.cached_property):
            self._method(value.fget if isinstance(value, property) else value.func)
        elif is_users_class(kind):
            place = Place(f"{kind.__name__}.{name}", travels=False)
            get = partial(vars(kind).get, name, MISSING)
            self._bind(Binding(place, get, partial(setattr, kind, name)))
        elif callable(value) or isinstance(value, classmethod):
            self._method(value)
        elif is_generator(value):
            self._add(Place(name), value)

    def _method(self, function: Any) -> None:
        """A library's too, since it names attributes of the user's subclass."""
        for layer in _unwrapped(function):
            if is_library(layer.__code__.co_filename):
                self.names |= named_in(layer.__code__) - _BY_ANY_NAME
            else:
                self._add(Place(layer.__name__), layer)

    def _function(self, function: Any) -> None:
        code = function.__code__
        for layer in itertools.islice(_unwrapped(function), 1, None):
            self._add(Place(layer.__name__), layer)
        if is_library(code.co_filename):
            return
        named, outside = named_in(code), Place("", travels=False)
        self.names |= named | ({"__dict__"} if named & _BY_ANY_NAME else set())
        self.tables.append(Table(outside, function.__globals__, globals_named_in(code)))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            get = partial(_or_missing, partial(getattr, cell, "cell_contents"))
            self._bind(Binding(outside.at(name), get, partial(setattr, cell, "cell_contents")))
        self._add(outside.at(f"{function.__name__}.__defaults__"), function.__defaults__)


def _unwrapped(function: Any) -> Iterator[types.FunctionType]:
    """The function, and those that it decorates."""
    for _ in range(8):
        if isinstance(function, types.FunctionType):
            yield function
        function = getattr(function, "__wrapped__", None)


@functools.cache
def _module_tables() -> frozenset[str]:
    own = vars(torch.nn.Module()).items()
    return frozenset(name for name, value in own if isinstance(value, dict | set))


def _slots(kind: type) -> Iterable[Any]:
    bases = (vars(base).values() for base in kind.__mro__ if "__slots__" in vars(base))
    return [slot for own in bases for slot in own if isinstance(slot, types.MemberDescriptorType)]


def _or_missing(get: Any) -> Any:
    try:
        return get()
    except (AttributeError, ValueError):
        return MISSING


def _position(file: io.IOBase) -> int | None:
    with contextlib.suppress(OSError, ValueError):
        # A text file's own `tell` would flush it.
        return getattr(file, "buffer", file).tell()
    return None
