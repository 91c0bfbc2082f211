"""Visits objects breadth first, and records the state in each according to its kind."""

import io
import itertools
import os
import random
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from loadtune.pipeline.nested import PRIMITIVES, attributes
from loadtune.state.files.policy import stamp_of
from loadtune.state.graph import libraries
from loadtune.state.graph.cells import Cell, Location, subscript
from loadtune.state.graph.code import CALL_CACHE, CodeVisitor, parts_of_callable
from loadtune.state.graph.contents import GraphContents
from loadtune.state.graph.frontier import Frontier
from loadtune.state.graph.namespaces import Namespace, Node, slot_cells
from loadtune.state.graph.stores import ArrayStore, ContainerStore, StateStore, are_constant
from loadtune.state.values import arrays, kinds
from loadtune.state.values.digest import estimate_digest
from loadtune.system import torch_internals
from loadtune.system.code_owners import is_users_class, package_of
from loadtune.system.generators import GENERATORS
from loadtune.system.process import shared_memory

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


class Scope(NamedTuple):
    """How far a walk goes."""

    # The methods that are taken to be called. "*" takes all of them, and every attribute.
    methods: tuple[str, ...]
    most_nodes: int
    # Whether it visits every member of a large container.
    is_exhaustive: bool = False
    # Whether it looks at objects that keep their state in C, which means pickling them.
    compares_native: bool = False


class Walker:
    """Fills `graph` in one walk. It passes over the objects in `spared`."""

    def __init__(self, graph: GraphContents, scope: Scope, spared: Iterable[object]) -> None:
        self._graph = graph
        self._scope = scope
        self._frontier = Frontier(graph)
        self._code = CodeVisitor(graph, self._frontier, scope.methods)
        self._seen = set(map(id, (*_SPARED, *spared)))
        # The ids of the objects that have cells of their own. Every store holds this very set.
        self._watched = set(self._seen)
        self._files: set[str] = set()

    def walk(self, roots: Mapping[str, object]) -> None:
        graph = self._graph
        queue = self._frontier.queue
        queue.extend(Node(Location(path), item) for path, item in roots.items())
        while queue:
            if len(graph.nodes) + len(graph.variables) > self._scope.most_nodes:
                graph.unseen[queue[0].path] = "is one of too many objects to compare"
                return
            node = queue.popleft()
            if type(node.item) in PRIMITIVES:
                graph.nodes.append(node)
            elif id(node.item) not in self._seen:
                self._seen.add(id(node.item))
                self._visit(node)
            if not queue:
                # Each function that is reached names more attributes, also of objects passed.
                self._code.follow_names()

    def _visit(self, node: Node) -> None:
        kind = type(node.item)
        if kind in weakref.ProxyTypes or issubclass(kind, weakref.ref):
            # A library's weak references may lead to all that it has ever seen.
            if not node.location.in_library:
                self._frontier.add(node.child(node.location, _referent(node.item)))
            return
        if _is_foreign_iterator(node.item):
            self._graph.iterators.append(node)
        if _is_part_of_loadtune(node.item):
            return
        self._graph.nodes.append(node)
        if node.weight == 1 and not kinds.is_constant(kind):
            self._watched.add(id(node.item))
        try:
            self._visit_by_kind(node)
        except Exception as error:
            self._graph.unseen[node.path] = f"raises {type(error).__name__} when it is inspected"

    def _visit_by_kind(self, node: Node) -> None:
        item = node.item
        kind = type(item)
        if kinds.is_constant(kind) or issubclass(kind, GENERATORS):
            return
        if issubclass(kind, kinds.SHARED):
            self._graph.unseen[node.path] = "is kept in another process"
        elif kinds.is_handle(kind):
            self._visit_handle(node)
        elif arrays.has_arrays(item):
            self._visit_array(node)
        elif issubclass(kind, types.ModuleType):
            self._code.visit_module(node)
        elif issubclass(kind, type):
            if is_users_class(item):
                self._code.add_class(item)
        elif kind is types.FunctionType:
            self._code.visit_function(node)
        elif kind is CALL_CACHE:
            self._code.visit_call_cache(node)
        elif (parts := parts_of_callable(item)) is not None:
            for name, part in parts.items():
                self._frontier.add_attribute(node, name, part)
        elif issubclass(kind, kinds.CONTAINERS):
            self._visit_container(node)
        elif node.path not in self._graph.shallow:
            self._visit_instance(node)

    def _visit_handle(self, node: Node) -> None:
        self._add_file(node, libraries.file_of(node.item))
        if (sign := libraries.handle_sign(node.item)) is not None:
            self._add_sign(node, sign)
        if libraries.holds_back_writes(node.item):
            self._graph.unseen[node.path] = "is open for writing"

    def _visit_array(self, node: Node) -> None:
        item = node.item
        if isinstance(item, torch.Tensor):
            for hook in torch_internals.gradient_hooks(item):
                self._frontier.add_attribute(node, "hook", hook)
        if arrays.is_frame(item):
            self._add_sign(node, libraries.frame_sign(item))
        elif isinstance(item, torch.Tensor) and not arrays.arrays_of(item):
            self._add_sign(node, partial(torch_internals.tensor_version, item))
            return
        elif arrays.is_read_only(item) and not _has_writable_map(item):
            self._add_file(node, arrays.mapped_file(item))
            return
        self._add_store(node, ArrayStore(node.location, item, self._watched))

    def _visit_container(self, node: Node) -> None:
        item = node.item
        base = kinds.container_base(item)
        size = base.__len__(item)
        is_shallow = node.path in self._graph.shallow
        is_small = size <= _MOST_MEMBERS and size * node.alike <= _MOST_ALIKE
        first = next(iter(kinds.container_values(item)), None)
        holds_datasets = issubclass(type(first), _DATA)
        visits_all = is_small or holds_datasets or self._scope.is_exhaustive
        if base is not tuple or not visits_all:
            is_deep = not (is_shallow or is_small or holds_datasets)
            store = ContainerStore(node.location, item, self._watched, self._code.names, is_deep)
            self._add_store(node, store)
        if is_shallow:
            return
        if is_small and node.weight == 1:
            self._graph.small_containers.append(item)
        is_long_visit = self._scope.is_exhaustive and not is_small
        if is_long_visit and are_constant(kinds.container_values(item)):
            return
        self._add_members(node, size, is_small, visits_all)
        if type(item) is not base:
            self._visit_instance(node)

    def _add_members(self, node: Node, size: int, is_small: bool, visits_all: bool) -> None:
        """Queues all of a container's members, or a few that stand for the rest."""
        item = node.item
        pairs = (
            dict.items(item) if isinstance(item, dict) else enumerate(kinds.container_values(item))
        )
        if visits_all:
            members = list(itertools.islice(pairs, self._scope.most_nodes))
            weight = node.weight
        else:
            members = list(itertools.islice(pairs, _SAMPLED_MEMBERS))
            # One more, so that the weight exceeds 1 even where all members were taken.
            weight = node.weight * (size + 1) / len(members)
        alike = node.alike * size if is_small else node.alike
        for key, member in members:
            if weight > 1 or not kinds.is_constant(type(member)):
                self._frontier.add(Node(node.location.at(subscript(key)), member, weight, alike))

    def _visit_instance(self, node: Node) -> None:
        item = node.item
        kind = type(item)
        if issubclass(kind, Image.Image):
            self._add_store(node, StateStore(node.location, item, self._watched))
            return
        if (sign := libraries.sign_of(item, is_wrapped=node.location.in_library)) is not None:
            self._add_sign(node, sign)
            return
        if _is_foreign_iterator(item):
            self._graph.unseen[node.path] = "is an iterator, which reading uses up"
            return
        if kinds.has_native_state(kind) and not issubclass(kind, threading.local):
            self._visit_native(node)
        for name in libraries.vocabulary_attributes(item):
            self._graph.shallow.add(f"{node.path}.{name}")
        self._add_attributes(node)

    def _add_attributes(self, node: Node) -> None:
        """Adds the attributes that code names, or all of them if a library owns the class."""
        item = node.item
        kind = type(item)
        is_users = is_users_class(kind) or libraries.is_namespace(item)
        owner = node.child(node.location._replace(in_library=not is_users), item)
        self._code.add_class(kind)
        for cell in slot_cells(owner):
            self._frontier.add_variable(owner, cell)
        if isinstance(item, torch.nn.Module):
            self._visit_torch_module(owner)
        elif kind.__dictoffset__ or issubclass(kind, threading.local):
            only_named = is_users and not isinstance(item, torch.optim.Optimizer)
            if self._scope.is_exhaustive and isinstance(item, _DATA):
                only_named = True
            values = vars(item) if issubclass(kind, threading.local) else attributes(item)
            names = self._code.names if only_named else None
            self._graph.namespaces.append(Namespace(owner, values, names))

    def _visit_native(self, node: Node) -> None:
        if not self._scope.compares_native:
            return
        if estimate_digest(node.item).is_complete:
            self._add_store(node, StateStore(node.location, node.item, self._watched))
        else:
            self._graph.opaque.append(node.path)

    def _visit_torch_module(self, node: Node) -> None:
        """Adds its parameters, buffers, layers and hooks as namespaces, the cheapest to compare."""
        module = node.item
        namespace = Namespace(node, vars(module), None)
        self._graph.namespaces.append(namespace)
        for name in torch_internals.module_table_names():
            namespace.bound.add(name)
            if isinstance(vars(module).get(name), dict):
                self._graph.namespaces.append(Namespace(node, vars(module)[name], None))
        if isinstance(module, torch.jit.ScriptModule):
            namespace.bound.update(vars(module))
            for name, tensor in (*module.named_parameters(), *module.named_buffers()):
                self._frontier.add_attribute(node, name, tensor)

    def _add_store(self, node: Node, store: StateStore) -> None:
        if node.weight == 1:
            self._graph.stores.append(store)

    def _add_sign(self, node: Node, read: Callable[[], object]) -> None:
        if node.weight == 1:
            self._graph.signs.append(Cell.sign(node.location, read, node.item))

    def _add_file(self, node: Node, path: str | None) -> None:
        if path is not None and path not in self._files:
            self._files.add(path)
            self._graph.signs.append(Cell.sign(node.location, partial(stamp_of, path)))


def _is_part_of_loadtune(item: object) -> bool:
    # A `collate_fn` that is a method of our loader leads to our own state. Our demo's datasets are
    # data like any other.
    return package_of(type(item)) == "loadtune" and not issubclass(type(item), _DATA)


def _referent(reference: Any) -> object:
    """What a weak reference or proxy leads to, or None if that has gone."""
    if type(reference) not in weakref.ProxyTypes:
        return weakref.ref.__call__(reference)
    try:
        return getattr(reference.__reduce_ex__, "__self__", None)
    except ReferenceError:
        return None


def _is_foreign_iterator(item: object) -> bool:
    """Whether it is an iterator with a hidden position. The user's own keep it in attributes."""
    kind = type(item)
    if issubclass(kind, io.IOBase) or not kinds.is_used_up_by_reading(item):
        return False
    return not is_users_class(kind) or package_of(kind) == "loadtune"


def _has_writable_map(array: object) -> bool:
    """Whether this process also has a writable map of the file behind a read-only one."""
    if (path := arrays.mapped_file(array)) is None:
        return False
    return any(each.path == os.path.realpath(path) for each in shared_memory.shared_mappings())
