"""The one walk over the objects that some code can reach: attributes, closures and globals."""

import functools
import io
import itertools
import os
import random
import sys
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from loadtune.pipeline.nested import PRIMITIVES, attributes
from loadtune.pipeline.source import Source
from loadtune.state.digest import estimate_digest
from loadtune.state.files.policy import stamp_of
from loadtune.state.graph import arrays, kinds, libraries
from loadtune.state.graph.cells import Cell, Form, Place, set_entry, subscript
from loadtune.state.graph.names import named_in, names_of
from loadtune.state.graph.stores import ArrayStore, ContainerStore, Store, are_constant
from loadtune.state.graph.tables import ANY_NAME, Node, Table, closure_cells, slot_cells
from loadtune.system import torch_internals
from loadtune.system.code_owners import (
    is_library,
    is_users_class,
    is_users_file,
    is_users_module,
    package_of,
)
from loadtune.system.process import shared_memory
from loadtune.system.snapshot import GENERATORS, is_generator

# Python calls these without naming them.
_CALLED = ("__iter__", "__next__", "__len__", "__call__", "__enter__", "__exit__", "__getattr__")
_INDEXING = ("__getitem__", "__getitems__", "__setitem__", "__contains__", "__missing__")
# Rules of thumb, to keep a walk to milliseconds. Of a container with more members, or of one among
# more of its like, a few members are visited, and all are compared by their digest.
_MOST_MEMBERS = 64
_MOST_ALIKE = 256
_SAMPLED_MEMBERS = 12
# These are watched by other means.
_SPARED = (
    torch.default_generator,
    getattr(np.random.rand, "__self__", None),
    getattr(random.random, "__self__", None),
    os.environ,
)
_DATA = (torch.utils.data.Dataset, torch.utils.data.DataLoader)
_CALL_CACHE = type(functools.cache(len))


class Scope(NamedTuple):
    """How far a walk goes."""

    # The methods that are taken to be called. "*" takes all of them, and every attribute.
    methods: tuple[str, ...]
    most_nodes: int
    # Whether it visits every member of a large container.
    is_exhaustive: bool = False


# What reading uses. All that a dataset holds, and what a sampler uses, within milliseconds.
# And all that a sampler or a step could change.
READING = Scope((*_CALLED, *_INDEXING), 30_000)
HELD = Scope((ANY_NAME,), 3000)
SAMPLER = Scope(_CALLED, 3000)
SAMPLING = Scope(_CALLED, 50_000, is_exhaustive=True)
STEPPING = Scope((*_CALLED, *_INDEXING, "training_step", "step"), 300_000, is_exhaustive=True)


class Graph:
    """What `roots` can reach, nearest first. It runs none of the user's code.

    It leaves out the paths in `skipped` and the objects in `spared`. Of a path in `shallow`, it
    takes the object but not what that holds.
    """

    def __init__(
        self,
        roots: Mapping[str, Any],
        scope: Scope = READING,
        *,
        skipped: Set[str] = frozenset(),
        shallow: Set[str] = frozenset(),
        spared: Iterable[Any] = (),
    ) -> None:
        self.nodes: list[Node] = []
        self.variables: list[Cell] = []
        self.signs: list[Cell] = []
        self.tables: list[Table] = []
        self.stores: list[Store] = []
        # The paths of native objects whose state shows only in the samples.
        self.opaque: list[str] = []
        # For each path whose state cannot be compared at all, why not.
        self.unseen: dict[str, str] = {}
        self.names = set(scope.methods)
        # The names that the user's code reads.
        self.loaded: set[str] = set()
        # Those whose place cannot be saved.
        self.iterators: list[Node] = []
        self._small_containers: list[Any] = []
        self._files: set[str] = set()
        self._scope = scope
        self.skipped = skipped
        self.shallow = set(shallow)
        self._seen = set(map(id, (*_SPARED, *spared)))
        # The ids of the objects that have cells of their own.
        self._visited = set(self._seen)
        self._users_classes: set[type] = set()
        # For each of a library's classes, the names that have been followed.
        self._library_classes: dict[type, set[str]] = {}
        self._queue = deque(Node(Place(path), item) for path, item in roots.items())
        self._walk()

    @classmethod
    def of(cls, source: Source, scope: Scope = READING, **options: Any) -> "Graph":
        return cls({"dataset": source.dataset, "collate_fn": source.collate_fn}, scope, **options)

    @property
    def generators(self) -> list[Any]:
        return [node.item for node in self.nodes if is_generator(node.item)]

    @property
    def logs(self) -> list[Any]:
        """The open files that can only be written to."""
        files = (node.item for node in self.nodes if issubclass(type(node.item), io.IOBase))
        return [file for file in files if not file.closed and not file.readable()]

    def replace(self, item: Any, other: Any, stack: ExitStack) -> bool:
        """Puts `other` wherever `item` was found, until `stack` is closed. False if none of those
        places can be changed."""
        cells = [cell for cell in self.variables if cell.was is item]
        for cell in cells:
            stack.callback(cell.put, cell.read())
            cell.put(other)
        is_replaced = bool(cells)
        for holder in self._small_containers:
            pairs = dict.items(holder) if isinstance(holder, dict) else enumerate(holder)
            for key in [key for key, member in pairs if member is item]:
                if isinstance(holder, dict | list):
                    stack.callback(set_entry, holder, key, item)
                    set_entry(holder, key, other)
                    is_replaced = True
                elif type(holder) is tuple:
                    # Its other members may have been replaced already.
                    now = next((c.read() for c in self.variables if c.was is holder), holder)
                    changed = (*now[:key], other, *now[key + 1 :])
                    is_replaced = self.replace(holder, changed, stack) or is_replaced
        return is_replaced

    def _walk(self) -> None:
        while self._queue:
            if len(self.nodes) + len(self.variables) > self._scope.most_nodes:
                self.unseen[self._queue[0].path] = "is one of too many objects to compare"
                return
            node = self._queue.popleft()
            if type(node.item) in PRIMITIVES:
                self.nodes.append(node)
            elif id(node.item) not in self._seen:
                self._seen.add(id(node.item))
                self._visit_or_give_up(node)
            if not self._queue:
                # Each function that is reached names more attributes, also of objects passed.
                self._follow_names()

    def _visit_or_give_up(self, node: Node) -> None:
        if type(node.item) in weakref.ProxyTypes or issubclass(type(node.item), weakref.ref):
            # A library's may lead to all that it has ever seen.
            if not node.place.in_library:
                self._add(node.child(node.place, _referent(node.item)))
            return
        if _is_foreign_iterator(node.item):
            self.iterators.append(node)
        if _is_loadtunes(node.item):
            return
        self.nodes.append(node)
        if node.weight == 1 and not kinds.is_constant(type(node.item)):
            self._visited.add(id(node.item))
        try:
            self._visit(node)
        except Exception as error:
            self.unseen[node.path] = f"raises {type(error).__name__} when it is inspected"

    def _follow_names(self) -> None:
        known = -1
        while known != len(self.names):
            known = len(self.names)
            for kind, done in list(self._library_classes.items()):
                for name in sorted((self.names & vars(kind).keys()) - done):
                    done.add(name)
                    self._add_library_attribute(kind, name)
        for table in self.tables:
            for name in table.unbound():
                table.bound.add(name)
                self._add_variable(table.owner, table.cell(name))

    def _add_variable(self, owner: Node, cell: Cell) -> None:
        if cell.path not in self.skipped:
            if owner.weight == 1:
                self.variables.append(cell)
            self._add(owner.child(cell.place, cell.was))

    def _add(self, node: Node) -> None:
        is_wanted = node.weight > 1 or type(node.item) not in PRIMITIVES
        if is_wanted and node.path not in self.skipped:
            self._queue.append(node)

    def _add_store(self, node: Node, store: Store) -> None:
        if node.weight == 1:
            self.stores.append(store)

    def _add_sign(self, node: Node, read: Callable[[], Any]) -> None:
        if node.weight == 1:
            self.signs.append(Cell.sign(node.place, read, node.item))

    def _add_file(self, node: Node, path: str | None) -> None:
        if path is not None and path not in self._files:
            self._files.add(path)
            self.signs.append(Cell.sign(node.place, partial(stamp_of, path)))

    def _visit(self, node: Node) -> None:
        item = node.item
        kind = type(node.item)
        if kinds.is_constant(kind) or issubclass(kind, GENERATORS):
            return
        if issubclass(kind, kinds.SHARED):
            self.unseen[node.path] = "is kept in another process"
        elif kinds.is_handle(kind):
            self._visit_handle(node)
        elif arrays.has_arrays(item):
            self._visit_array(node)
        elif issubclass(kind, types.ModuleType):
            if is_users_module(item):
                owner = node.child(Place(node.path, travels=False), item)
                self.tables.append(Table(owner, vars(item), self.names))
        elif issubclass(kind, type):
            if is_users_class(item):
                self._add_class(item)
        elif kind is types.FunctionType:
            self._visit_function(node)
        elif kind is _CALL_CACHE:
            self._visit_call_cache(node)
        elif (parts := _parts_of_callable(item)) is not None:
            for name, part in parts.items():
                self._add(node.child(node.place.at(f".{name}"), part))
        elif issubclass(kind, kinds.CONTAINERS):
            self._visit_container(node)
        elif node.path not in self.shallow:
            self._visit_instance(node)

    def _visit_handle(self, node: Node) -> None:
        self._add_file(node, libraries.file_of(node.item))
        if (sign := libraries.handle_sign(node.item)) is not None:
            self._add_sign(node, sign)
        if libraries.holds_back_writes(node.item):
            self.unseen[node.path] = "is open for writing"

    def _visit_array(self, node: Node) -> None:
        item = node.item
        if isinstance(item, torch.Tensor):
            for hook in torch_internals.gradient_hooks(item):
                self._add(node.child(node.place.at(".hook"), hook))
        if arrays.is_frame(item):
            self._add_sign(node, libraries.frame_sign(item))
        elif isinstance(item, torch.Tensor) and not arrays.arrays_of(item):
            self._add_sign(node, partial(torch_internals.tensor_version, item))
            return
        elif arrays.is_read_only(item) and not _is_written_elsewhere(item):
            self._add_file(node, arrays.mapped_file(item))
            return
        self._add_store(node, ArrayStore(node.place, item, self._visited))

    def _visit_container(self, node: Node) -> None:
        item = node.item
        base: Any = next(base for base in kinds.CONTAINERS if isinstance(item, base))
        size = base.__len__(item)
        pairs = dict.items(item) if base is dict else enumerate(base.__iter__(item))
        is_shallow = node.path in self.shallow
        is_few = size <= _MOST_MEMBERS and size * node.alike <= _MOST_ALIKE
        values = dict.values(item) if base is dict else base.__iter__(item)
        first = next(iter(values), None)
        is_walked = is_few or self._scope.is_exhaustive or issubclass(type(first), _DATA)
        if base is not tuple or not is_walked:
            is_deep = not (is_shallow or is_few or issubclass(type(first), _DATA))
            store = ContainerStore(node.place, item, self._visited, self.names, is_deep)
            self._add_store(node, store)
        if is_shallow:
            return
        if is_few and node.weight == 1:
            self._small_containers.append(item)
        if self._scope.is_exhaustive and not is_few and are_constant([first, *values]):
            return
        most = self._scope.most_nodes if is_walked else _SAMPLED_MEMBERS
        members = list(itertools.islice(pairs, most))
        weight = node.weight if is_walked else node.weight * (size + 1) / len(members)
        alike = node.alike * size if is_few else node.alike
        for key, member in members:
            if weight > 1 or not kinds.is_constant(type(member)):
                self._add(Node(node.place.at(subscript(key)), member, weight, alike))
        if type(item) is not base:
            self._visit_instance(node)

    def _visit_instance(self, node: Node) -> None:
        item = node.item
        kind = type(node.item)
        if issubclass(kind, Image.Image):
            self._add_store(node, Store(node.place, item, self._visited))
            return
        if (sign := libraries.sign_of(item, is_wrapped=node.place.in_library)) is not None:
            self._add_sign(node, sign)
            return
        if _is_foreign_iterator(item):
            self.unseen[node.path] = "is an iterator, which reading uses up"
            return
        if kinds.has_native_state(kind) and not issubclass(kind, threading.local):
            self._visit_native(node)
        self.shallow.update(f"{node.path}.{name}" for name in libraries.fixed_tables(item))
        is_users = is_users_class(kind) or libraries.is_namespace(item)
        owner = node.child(node.place._replace(in_library=not is_users), item)
        self._add_class(kind)
        for cell in slot_cells(owner):
            self._add_variable(owner, cell)
        if isinstance(item, torch.nn.Module):
            self._visit_module(owner)
        elif kind.__dictoffset__ or issubclass(kind, threading.local):
            is_named = is_users and not isinstance(item, torch.optim.Optimizer)
            is_named = is_named or (self._scope.is_exhaustive and isinstance(item, _DATA))
            own = vars(item) if issubclass(kind, threading.local) else attributes(item)
            self.tables.append(Table(owner, own, self.names if is_named else None))

    def _visit_native(self, node: Node) -> None:
        if self._scope is not READING:
            return
        if estimate_digest(node.item).is_complete:
            self._add_store(node, Store(node.place, node.item, self._visited))
        else:
            self.opaque.append(node.path)

    def _visit_module(self, node: Node) -> None:
        """Its parameters, buffers, layers and hooks are tables too, which cost least to compare."""
        module = node.item
        table = Table(node, vars(module), None)
        self.tables.append(table)
        for name in torch_internals.module_table_names():
            table.bound.add(name)
            if isinstance(vars(module).get(name), dict):
                self.tables.append(Table(node, vars(module)[name], None))
        if isinstance(module, torch.jit.ScriptModule):
            table.bound.update(vars(module))
            for name, tensor in (*module.named_parameters(), *module.named_buffers()):
                self._add(node.child(node.place.at(f".{name}"), tensor))

    def _add_class(self, kind: type) -> None:
        for base in kind.__mro__[:-1]:
            if base in self._users_classes or base in self._library_classes:
                continue
            if is_users_class(base) and package_of(base) != "loadtune":
                self._users_classes.add(base)
                owner = Node(Place(base.__name__, travels=False), base)
                self.tables.append(Table(owner, vars(base), self.names))
            else:
                self._library_classes[base] = set()

    def _add_library_attribute(self, kind: type, name: str) -> None:
        """A library's method names attributes of the user's subclass too."""
        value = vars(kind)[name]
        if is_generator(value):
            self._add(Node(Place(f"{kind.__name__}.{name}", in_library=True), value))
        for part in (value, *(_parts_of_callable(value) or {}).values()):
            for function in _unwrapped(part):
                self.names |= named_in(function.__code__)

    def _visit_function(self, node: Node) -> None:
        function = node.item
        code = node.item.__code__
        is_users = is_users_file(code.co_filename)
        outside = Node(Place("", in_library=not is_users, travels=False), function)
        self.names |= named_in(code)
        self._add(node.child(node.place.at(".__wrapped__"), vars(function).get("__wrapped__")))
        for cell in closure_cells(function, outside.place):
            self._add_variable(outside, cell)
        if not is_users:
            return
        names = names_of(code)
        self.loaded |= names.loaded
        if names.is_reflective:
            self.names.add(ANY_NAME)
        self.tables.append(Table(outside, function.__globals__, names.globals))
        own = outside.child(outside.place.at(function.__name__), function)
        self.tables.append(Table(own, vars(function), self.names))
        for name in ("__defaults__", "__kwdefaults__"):
            self._add(own.child(own.place.at(f".{name}"), getattr(function, name)))
        for name in sorted(names.globals):
            self._add_library_module(name, function.__globals__.get(name), named_in(code), set())
        for module in _imported(names.imports, function.__globals__.get("__package__")):
            self._add(outside.child(outside.place.at(module.__name__), module))
            self._add_library_module(module.__name__, module, named_in(code), set())

    def _add_library_module(self, path: str, module: Any, names: Set[str], seen: set[int]) -> None:
        """Takes the settings of a library that the user's code names, such as `lib.SIZE`."""
        if type(module) is not types.ModuleType or is_users_module(module) or id(module) in seen:
            return
        seen.add(id(module))
        owner = Node(Place(path, in_library=True, travels=False), module)
        table = Table(owner, vars(module), names)
        for name in sorted(names & vars(module).keys()):
            value = vars(module)[name]
            self._add_library_module(f"{path}.{name}", value, names, seen)
            is_setting = not callable(value) and not isinstance(value, types.ModuleType)
            if is_setting and (module is not sys or name == "stdin"):
                self._add_variable(owner, table.cell(name))

    def _visit_call_cache(self, node: Node) -> None:
        cache = node.item
        self._add(node.child(node.place.at(".__wrapped__"), cache.__wrapped__))
        if any(not is_library(each.__code__.co_filename) for each in _unwrapped(cache)):

            def misses() -> int:
                return cache.cache_info().misses

            def clear(_: int) -> None:
                cache.cache_clear()

            self.signs.append(Cell(node.place, Form.CALL_CACHE, misses(), misses, clear))


def _is_loadtunes(item: Any) -> bool:
    """A `collate_fn` that is a method of our loader leads to our own state. Our demo's datasets
    are data like any other."""
    return package_of(type(item)) == "loadtune" and not issubclass(type(item), _DATA)


def _imported(names: Set[str], package: str | None) -> list[types.ModuleType]:
    """Those that are loaded already. A name may be relative to `package`."""
    full = [*names, *(f"{package}.{name}".rstrip(".") for name in names if package)]
    return [sys.modules[name] for name in sorted(full) if sys.modules.get(name) is not None]


def _referent(reference: Any) -> Any:
    """None if it has gone."""
    if type(reference) not in weakref.ProxyTypes:
        return weakref.ref.__call__(reference)
    try:
        return getattr(reference.__reduce_ex__, "__self__", None)
    except ReferenceError:
        return None


def _is_foreign_iterator(item: Any) -> bool:
    """One of the user's own class keeps its place in attributes, like any other state."""
    kind = type(item)
    if issubclass(kind, io.IOBase) or not kinds.is_used_up_by_reading(item):
        return False
    return not is_users_class(kind) or package_of(kind) == "loadtune"


def _is_written_elsewhere(array: Any) -> bool:
    """Whether this process also has a writable map of the file behind a read-only one."""
    if (path := arrays.mapped_file(array)) is None:
        return False
    return any(each.path == os.path.realpath(path) for each in shared_memory.shared_mappings())


def _parts_of_callable(item: Any) -> dict[str, Any] | None:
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


def _unwrapped(function: Any) -> Iterator[types.FunctionType]:
    """The function, and those that it decorates."""
    for _ in range(8):
        if type(function) is types.FunctionType:
            yield function
        elif type(function) is not _CALL_CACHE:
            return
        function = getattr(function, "__wrapped__", None)
