"""Tells, cheaply enough for every batch, whether the state that reading uses has changed."""

import time
from collections.abc import Iterable, Set
from typing import Any

from loadtune.pipeline.nested import PRIMITIVES
from loadtune.pipeline.source import Source
from loadtune.records.findings import Finding, finding
from loadtune.screen.cells import CONTAINERS, Binding, Cell, Contents, Place, Values, cost_of
from loadtune.screen.members import inner_keys, sum_at
from loadtune.screen.objects import MAX_SMALL
from loadtune.screen.reach import Reach

# Rules of thumb: a tenth of a millisecond for every look, and some ten for a thorough one.
_QUICK_BYTES, _THOROUGH_BYTES = 256 * 2**10, 16 * 2**20
# Thorough looks take at most this share of the time.
_SHARE = 0.02


class StateWatch:
    """The state as it stood when this was made, but for the paths in `scratch`, which may grow.

    Small arrays and containers are compared whole at each look. Of larger ones a few members
    are, and unless it is `quick`, all of them as often as there is time.
    """

    def __init__(
        self,
        roots: dict[str, Any],
        scratch: Set[str] = frozenset(),
        *,
        quick: bool = False,
        spared: Iterable[Any] = (),
    ) -> None:
        reach, self._scratch = Reach(roots, scratch, spared), scratch
        self.cells, self.names, self.generators = reach.cells, reach.names, reach.generators
        self._tables, self._large, self._due = reach.tables, list[Cell](), 0.0
        self._stores, spent = list[tuple[Place, Any]](), 0
        for place, store in sorted(reach.stores, key=lambda pair: cost_of(pair[1])):
            kind = Contents if isinstance(store, CONTAINERS) else Values
            spent += cost_of(store)
            self.cells.append(kind(place, store, whole=spent <= _QUICK_BYTES))
            # Of many records, the walk has looked inside only a few.
            members = self.cells[-1].was[1] if kind is Contents else ()
            if spent > _QUICK_BYTES or not all(map(_is_plain, members[MAX_SMALL:])):
                self._stores.append((place, store))
            if _QUICK_BYTES < spent <= _THOROUGH_BYTES and not quick:
                self._large.append(kind(place, store, whole=True))

    def changes(self, *, thorough: bool = False) -> list[Cell]:
        changed: list[Cell] = []
        if self._large and ((began := time.perf_counter()) > self._due or thorough):
            changed += [cell for cell in self._large if cell.has_changed()]
            self._due = began + (time.perf_counter() - began) / _SHARE
        changed += [cell for cell in self.cells if cell.has_changed()]
        changed += [binding for table in self._tables for binding in table.gained()]
        return [cell for cell in changed if not self._changed_only_scratch(cell)]

    def members_at(self, source: Source, keys: Any) -> dict[str, int]:
        """For each store that is watched only in part, the sum of this batch's own members."""
        stores = {place.path: each for place, each in self._stores if not self._is_scratch(place)}
        inner = inner_keys(source, keys) if stores else []
        sums = {path: sum_at(store, inner) for path, store in stores.items()}
        return {path: total for path, total in sums.items() if total is not None}

    def left_behind(self) -> dict[str, Any]:
        """The plain values that a spawned worker has from its own imports, and not from here."""
        values: dict[str, Any] = {}
        for cell in (cell for cell in self.cells if not cell.place.travels):
            if isinstance(cell, Values):
                values[f"{cell.place.path}[...]"] = cell.was[:2]
            elif isinstance(cell, Contents) and not isinstance(cell.container, set):
                values[f"{cell.place.path}[...]"] = repr(list(filter(_is_plain, cell.was[1])))
            elif isinstance(cell, Binding) and _is_plain(cell.was) and cell.was is not None:
                values[cell.place.path] = repr(cell.was)
        # Such as `__name__`, by which a spawned worker knows the script differently.
        return {path: value for path, value in values.items() if not path.startswith("__")}

    def _changed_only_scratch(self, cell: Cell) -> bool:
        if self._is_scratch(cell.place):
            return True
        entries = cell.written() if isinstance(cell, Contents) and self._scratch else []
        return bool(entries) and all(self._is_scratch(entry.place) for _, entry in entries)

    def _is_scratch(self, place: Place) -> bool:
        return any(is_under(place.path, path) for path in self._scratch)


def used_by(source: Source) -> dict[str, Any]:
    return {"dataset": source.dataset, "collate_fn": source.collate_fn}


def changed_by_loop(changes: Iterable[Cell | str]) -> Finding:
    path = min((each if isinstance(each, str) else each.place.path for each in changes), key=len)
    return finding("shared-state", f"The loop changes {path}, which reading uses.")


def piles_up(path: str) -> Finding:
    return finding("shared-state", f"Reading leaves something in {path} that the loop could read.")


def is_under(path: str, above: str) -> bool:
    return path.startswith(above) and path[len(above) : len(above) + 1] in ("", ".", "[")


def _is_plain(item: Any) -> bool:
    return all(map(_is_plain, item)) if type(item) is tuple else type(item) in PRIMITIVES
