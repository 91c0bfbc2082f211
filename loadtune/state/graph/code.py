"""The part of a walk that reads code, to learn which attributes and globals it can use."""

import functools
import sys
import types
from collections.abc import Iterable, Iterator, Set
from typing import Any

from loadtune.state.graph.cells import Cell, CellForm, Location
from loadtune.state.graph.contents import GraphContents
from loadtune.state.graph.frontier import Frontier
from loadtune.state.graph.names import named_in, names_of
from loadtune.state.graph.namespaces import ANY_NAME, Namespace, Node, closure_cells
from loadtune.system.code_owners import (
    is_library,
    is_users_class,
    is_users_file,
    is_users_module,
    package_of,
)
from loadtune.system.generators import is_generator

# The class of a function that `functools.lru_cache` has decorated.
CALL_CACHE = type(functools.cache(len))
# Rule of thumb: more than any function has. `__wrapped__` may lead round in a circle.
_MOST_DECORATORS = 8


class CodeVisitor:
    """Visits modules, classes and functions, and collects in `names` what their code refers to."""

    def __init__(self, graph: GraphContents, frontier: Frontier, methods: Iterable[str]) -> None:
        self._graph = graph
        self._frontier = frontier
        # Namespaces and stores hold this very set, so they see it grow.
        self.names = set(methods)
        self._users_classes: set[type] = set()
        # For each of a library's classes, the names that have been followed.
        self._library_classes: dict[type, set[str]] = {}

    def follow_names(self) -> None:
        """Adds a variable for each attribute or global that is newly known to be named."""
        known = -1
        while known != len(self.names):
            known = len(self.names)
            for kind, done in list(self._library_classes.items()):
                for name in sorted((self.names & vars(kind).keys()) - done):
                    done.add(name)
                    self._add_library_attribute(kind, name)
        for namespace in self._graph.namespaces:
            for name in namespace.unbound():
                namespace.bound.add(name)
                self._frontier.add_variable(namespace.owner, namespace.cell(name))

    def add_class(self, kind: type) -> None:
        """Adds the class and its bases."""
        for base in kind.__mro__[:-1]:
            if base in self._users_classes or base in self._library_classes:
                continue
            if is_users_class(base) and package_of(base) != "loadtune":
                self._users_classes.add(base)
                self._add_namespace(Node(Location(base.__name__, travels=False), base))
            else:
                self._library_classes[base] = set()

    def visit_module(self, node: Node) -> None:
        if is_users_module(node.item):
            self._add_namespace(node.child(Location(node.path, travels=False), node.item))

    def visit_function(self, node: Node) -> None:
        function = node.item
        is_users = is_users_file(function.__code__.co_filename)
        # Globals and closures have paths of their own, which do not begin with the function's.
        outside = Node(Location("", in_library=not is_users, travels=False), function)
        self.names |= named_in(function.__code__)
        self._frontier.add_attribute(node, "__wrapped__", vars(function).get("__wrapped__"))
        for cell in closure_cells(function, outside.location):
            self._frontier.add_variable(outside, cell)
        if is_users:
            self._visit_users_function(outside)

    def visit_call_cache(self, node: Node) -> None:
        cache = node.item
        self._frontier.add_attribute(node, "__wrapped__", cache.__wrapped__)
        if all(is_library(each.__code__.co_filename) for each in _unwrapped(cache)):
            return

        def misses() -> int:
            return cache.cache_info().misses

        def clear(_: int) -> None:
            cache.cache_clear()

        self._graph.signs.append(Cell(node.location, CellForm.CALL_CACHE, misses(), misses, clear))

    def _visit_users_function(self, outside: Node) -> None:
        function = outside.item
        names = names_of(function.__code__)
        self._graph.loaded |= names.loaded
        if names.is_reflective:
            self.names.add(ANY_NAME)
        self._graph.namespaces.append(Namespace(outside, function.__globals__, names.globals))
        own = outside.child(outside.location.at(function.__name__), function)
        self._add_namespace(own)
        for name in ("__defaults__", "__kwdefaults__"):
            self._frontier.add_attribute(own, name, getattr(function, name))
        named = named_in(function.__code__)
        for name in sorted(names.globals):
            self._add_library_settings(name, function.__globals__.get(name), named, set())
        for module in _loaded_modules(names.imports, function.__globals__.get("__package__")):
            self._frontier.add(outside.child(outside.location.at(module.__name__), module))
            self._add_library_settings(module.__name__, module, named, set())

    def _add_namespace(self, owner: Node) -> None:
        self._graph.namespaces.append(Namespace(owner, vars(owner.item), self.names))

    def _add_library_attribute(self, kind: type, name: str) -> None:
        """Collects the names in a library's method, which may use a subclass's attributes."""
        value = vars(kind)[name]
        if is_generator(value):
            self._frontier.add(Node(Location(f"{kind.__name__}.{name}", in_library=True), value))
        parts = parts_of_callable(value) or {}
        for part in (value, *parts.values()):
            for function in _unwrapped(part):
                self.names |= named_in(function.__code__)

    def _add_library_settings(
        self, path: str, module: object, names: Set[str], seen: set[int]
    ) -> None:
        """Adds the settings of a library that the user's code names, such as `lib.SIZE`."""
        if type(module) is not types.ModuleType or is_users_module(module) or id(module) in seen:
            return
        seen.add(id(module))
        owner = Node(Location(path, in_library=True, travels=False), module)
        namespace = Namespace(owner, vars(module), names)
        for name in sorted(names & vars(module).keys()):
            value = vars(module)[name]
            self._add_library_settings(f"{path}.{name}", value, names, seen)
            is_setting = not callable(value) and not isinstance(value, types.ModuleType)
            if is_setting and (module is not sys or name == "stdin"):
                self._frontier.add_variable(owner, namespace.cell(name))


def parts_of_callable(item: object) -> dict[str, object] | None:
    """What a method, a partial or a descriptor passes its calls on to. None for anything else."""
    kind = type(item)
    if kind in (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType):
        names: tuple[str, ...] = ("__self__", "__func__")
    elif issubclass(kind, functools.partial | functools.partialmethod):
        names = ("func", "args", "keywords")
    elif issubclass(kind, staticmethod | classmethod):
        names = ("__func__",)
    elif issubclass(kind, property | functools.cached_property):
        names = ("fget", "fset", "func")
    else:
        return None
    return {name: getattr(item, name, None) for name in names}


def _loaded_modules(names: Set[str], package: str | None) -> list[types.ModuleType]:
    """The modules of these names that are loaded already. A name may be relative to `package`."""
    full_names = list(names)
    if package:
        full_names += [f"{package}.{name}".rstrip(".") for name in names]
    return [sys.modules[name] for name in sorted(full_names) if sys.modules.get(name) is not None]


def _unwrapped(function: Any) -> Iterator[types.FunctionType]:
    """Yields the function, and those that it decorates."""
    for _ in range(_MOST_DECORATORS):
        if type(function) is types.FunctionType:
            yield function
        elif type(function) is not CALL_CACHE:
            return
        function = getattr(function, "__wrapped__", None)
