"""The result of a walk."""

import io
from collections.abc import Set
from contextlib import ExitStack
from typing import Any

from loadtune.state.graph.cells import Cell, set_entry
from loadtune.state.graph.namespaces import Namespace, Node
from loadtune.state.graph.stores import StateStore
from loadtune.system.generators import is_generator


class GraphContents:
    """The objects that a walk has found, nearest first, and the state in them."""

    def __init__(self, skipped: Set[str], shallow: Set[str]) -> None:
        self.skipped = skipped
        # The walk adds the paths of tokenizers' vocabularies.
        self.shallow = set(shallow)
        self.nodes: list[Node] = []
        self.variables: list[Cell] = []
        self.signs: list[Cell] = []
        self.namespaces: list[Namespace] = []
        self.stores: list[StateStore] = []
        # The paths of native objects whose state shows only in the samples.
        self.opaque: list[str] = []
        # For each path whose state cannot be compared at all, why not.
        self.unseen: dict[str, str] = {}
        # The names that the user's code reads.
        self.loaded: set[str] = set()
        # The iterators whose position cannot be saved.
        self.iterators: list[Node] = []
        # The containers that `replace` looks into.
        self.small_containers: list[Any] = []

    @property
    def generators(self) -> list[Any]:
        """The random generators."""
        return [node.item for node in self.nodes if is_generator(node.item)]

    @property
    def logs(self) -> list[Any]:
        """The open files that can only be written to."""
        files = (node.item for node in self.nodes if issubclass(type(node.item), io.IOBase))
        return [file for file in files if not file.closed and not file.readable()]

    def replace(self, item: object, other: object, stack: ExitStack) -> bool:
        """Puts `other` wherever `item` was found, until `stack` is closed.

        Returns False if none of those locations can be changed.
        """
        cells = [cell for cell in self.variables if cell.was is item]
        for cell in cells:
            stack.callback(cell.put, cell.read())
            cell.put(other)
        is_replaced = bool(cells)
        for holder in self.small_containers:
            pairs = dict.items(holder) if isinstance(holder, dict) else enumerate(holder)
            for key in [key for key, member in pairs if member is item]:
                if self._replace_member(holder, key, item, other, stack):
                    is_replaced = True
        return is_replaced

    def _replace_member(
        self, holder: Any, key: Any, item: object, other: object, stack: ExitStack
    ) -> bool:
        if isinstance(holder, dict | list):
            stack.callback(set_entry, holder, key, item)
            set_entry(holder, key, other)
            return True
        if type(holder) is not tuple:
            return False
        # A tuple is replaced whole. Its other members may have been replaced already.
        now = next((cell.read() for cell in self.variables if cell.was is holder), holder)
        return self.replace(holder, (*now[:key], other, *now[key + 1 :]), stack)
