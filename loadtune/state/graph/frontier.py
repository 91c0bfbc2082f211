"""The queue of a breadth-first walk."""

from collections import deque

from loadtune.pipeline.nested import PRIMITIVES
from loadtune.state.graph.cells import Cell
from loadtune.state.graph.contents import GraphContents
from loadtune.state.graph.namespaces import Node


class Frontier:
    """The nodes that have been reached and not yet visited. Skipped paths are left out."""

    def __init__(self, graph: GraphContents) -> None:
        self._graph = graph
        self.queue: deque[Node] = deque()

    def add(self, node: Node) -> None:
        # A number or a text needs a node only to stand for the members that were passed over.
        is_wanted = node.weight > 1 or type(node.item) not in PRIMITIVES
        if is_wanted and node.path not in self._graph.skipped:
            self.queue.append(node)

    def add_attribute(self, owner: Node, name: str, value: object) -> None:
        self.add(owner.child(owner.location.at(f".{name}"), value))

    def add_variable(self, owner: Node, cell: Cell) -> None:
        """Records the variable in the graph, and queues its value."""
        if cell.path in self._graph.skipped:
            return
        if owner.weight == 1:
            self._graph.variables.append(cell)
        self.add(owner.child(cell.location, cell.was))
