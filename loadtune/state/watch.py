"""Tells which state has changed, cheaply enough to do for every batch."""

import operator
from collections.abc import Iterable, Set

from loadtune.state import modes
from loadtune.state.graph.cells import MISSING, Cell, CellForm, Location, is_same, is_under_any
from loadtune.state.graph.stores import Comparison, StateStore
from loadtune.state.graph.walk import Graph
from loadtune.system.clock import perf_counter

# Rules of thumb. A store that takes longer to compare is large: about 170 kB of an array, 16,000
# names or 60 records. All large ones together may take the second figure.
_SMALL_SECONDS = 2.5e-5
_MOST_SECONDS = 0.02
# The share of the time that `paced` looks at large stores may take.
_PACED_SHARE = 0.01


class StateWatch:
    """Compares the state in `graph` with how it stood when this was made.

    Small stores are compared whole. So are large ones, as far as there is time, unless
    `compares_large` is off or they are in `by_row`. Of the others, only an outline is.
    """

    def __init__(
        self,
        graph: Graph,
        *,
        compares_large: bool = True,
        by_row: Set[str] = frozenset(),
        has_modes: bool = True,
    ) -> None:
        self.graph = graph
        self.large: dict[str, StateStore] = {}
        # The paths of large stores that are compared neither whole nor by row.
        self.too_large: list[str] = []
        # About how long it takes to compare the large stores that are compared whole.
        self.seconds = 0.0
        self._variables = _VariableWatch(graph)
        self._signs = list(graph.signs)
        if has_modes:
            self._signs.append(Cell.sign(Location(modes.PATH), modes.Modes.now))
        self._small: list[Comparison] = []
        self._outlines: list[Comparison] = []
        self._whole: list[Comparison] = []
        self._next_paced = 0.0
        self._add_stores(compares_large, by_row)

    def changes(self, *, paced: bool = False) -> list[Cell]:
        """Returns the cells that have changed.

        With `paced`, large stores are compared whole only as often as there is time.
        """
        changed = [*self._variables.changed(), *self._variables.added()]
        changed += [cell for cell in self._signs if cell.read() != cell.was]
        for compare in self._small:
            changed += compare()
        if self._whole:
            began = perf_counter()
            if began > self._next_paced or not paced:
                for compare in self._whole:
                    changed += compare()
                self._next_paced = began + (perf_counter() - began) / _PACED_SHARE
        for compare in self._outlines:
            changed += compare()
        if not changed:
            return changed
        return outside_of(self.graph.skipped, without_explained(changed))

    def _add_stores(self, compares_large: bool, by_row: Set[str]) -> None:
        for store in sorted(self.graph.stores, key=operator.attrgetter("seconds")):
            path = store.location.path
            if store.seconds <= _SMALL_SECONDS:
                self._small.append(store.compare_whole())
                continue
            self._outlines.append(store.compare_outline())
            if path in self.graph.shallow:
                continue
            self.large[path] = store
            if path in by_row or not compares_large:
                continue
            if self.seconds + store.seconds <= _MOST_SECONDS:
                self.seconds += store.seconds
                self._whole.append(store.compare_whole())
            else:
                self.too_large.append(path)


class _VariableWatch:
    """Watches a graph's variables. Its parallel lists let the usual case run at C's speed."""

    def __init__(self, graph: Graph) -> None:
        self._cells = graph.variables
        self._reads = [cell.read for cell in self._cells]
        self._values = [cell.was for cell in self._cells]
        self._namespaces = [each for each in graph.namespaces if each.owner.weight == 1]
        self._dicts = [namespace.values for namespace in self._namespaces]
        self._sizes = list(map(len, self._dicts))

    def changed(self) -> list[Cell]:
        """The variables that hold another value."""
        values = [read() for read in self._reads]
        if not any(map(operator.is_not, values, self._values)):
            return []
        pairs = zip(self._cells, values, strict=True)
        return [cell for cell, value in pairs if not is_same(value, cell.was)]

    def added(self) -> list[Cell]:
        """The variables that did not exist at the walk."""
        if list(map(len, self._dicts)) == self._sizes:
            return []
        cells: list[Cell] = []
        for index, namespace in enumerate(self._namespaces):
            if len(namespace.values) != self._sizes[index]:
                names = namespace.unbound()
                cells += map(namespace.cell, names)
                if not names:
                    self._sizes[index] = len(namespace.values)
        for cell in cells:
            cell.was = MISSING
        return cells


def outside_of(paths: Iterable[str], cells: list[Cell]) -> list[Cell]:
    """The cells that lie under none of `paths`."""
    paths = list(paths)
    return [cell for cell in cells if not is_under_any(cell.path, paths)]


def without_explained(cells: list[Cell]) -> list[Cell]:
    """Leaves out the outline of a store, where another cell says how that has changed."""
    explained = {id(cell.store) for cell in cells if cell.form is not CellForm.OUTLINE}
    return [
        cell
        for cell in cells
        if cell.form is not CellForm.OUTLINE or id(cell.store) not in explained
    ]
