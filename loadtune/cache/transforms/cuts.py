"""What one process knows of a dataset's transforms: their steps, and where each can be cut."""

from contextlib import suppress
from functools import cached_property
from typing import Any

from loadtune.cache.transforms import lookup_table
from loadtune.cache.transforms.chains import Chain
from loadtune.cache.transforms.lookup_table import ImageFormat, Table, Uint8Image
from loadtune.cache.transforms.views import Path
from loadtune.records.log import log
from loadtune.records.record import Lessons
from loadtune.state.draws import Draws
from loadtune.state.graph.walk import Graph

# Images of ever new shapes would spend more on tables than they save.
_MOST_TABLES = 16


class TransformCuts:
    """It starts from a rehearsal's `lessons`, and only ever becomes more careful."""

    def __init__(self, dataset: Any, lessons: Lessons, finishes: bool) -> None:
        self.dataset = dataset
        self.keeps_state = lessons.keeps_state
        self.cuts = dict(lessons.cuts)
        self.opaque = set(lessons.opaque)
        self.proved_turns = set(lessons.turns)
        self.tails = dict(lessons.tails) if finishes else {}
        self._chains: dict[tuple[Path, bool], Chain] = {}
        self._checked: set[Chain] = set()
        self._has_read = False

    @cached_property
    def draws(self) -> Draws:
        return self._own_draws()

    def found_generators(self) -> bool:
        """After a read. The first may have made generators, which were then not watched."""
        if self._has_read:
            return False
        self._has_read = True
        known = self.draws.own
        self.draws = self._own_draws()
        return set(map(id, self.draws.own)) != set(map(id, known))

    def _own_draws(self) -> Draws:
        return Draws(Graph({"dataset": self.dataset}).generators)

    def batch_begins(self) -> None:
        """The loop may have changed a transform since the last."""
        self._checked.clear()
        for key in [key for key, chain in self._chains.items() if chain.has_changed()]:
            del self._chains[key]
            # Seeding a transform may have given it new generators.
            vars(self).pop("draws", None)

    def chain(self, path: Path, transform: Any, takes_one: bool) -> Chain:
        chain = self._chains.get((path, takes_one))
        if chain is None or not chain.is_of(transform):
            chain = Chain(transform, self.draws if takes_one else None)
            self._chains[path, takes_one] = chain
        return chain

    def run(self, chain: Chain, value: Any, start: int, finishes: bool) -> Any:
        """The steps from `start`; with `finishes`, only up to those that a table stands for."""
        tail = self.tails.get(chain.signature) if finishes else None
        for place in range(start, len(chain.steps)):
            if place == tail and (image := self.unfinished(chain, value)) is not None:
                return image
            value = chain.steps[place](value)
        return value

    def unfinished(self, chain: Chain, value: Any) -> Any:
        """None where no table applies. One image in each batch is also finished for real."""
        form = lookup_table.form_of(value)
        if form is None or (table := self.table(chain, form)) is None:
            return None
        pixels = lookup_table.pixels_of(value, form)
        if chain not in self._checked:
            self._checked.add(chain)
            output = self.run(chain, value, self.tails[chain.signature], False)
            if not lookup_table.gives(table, pixels, output):
                log.debug("A table no longer stands for the last steps of %s", chain.signature)
                del self.tails[chain.signature]
                return output
        return Uint8Image(pixels, *table)

    def table(self, chain: Chain, form: ImageFormat) -> Table | None:
        if form not in chain.tables and len(chain.tables) < _MOST_TABLES:
            chain.tables[form] = self.try_table(chain, self.tails[chain.signature], form)
        return chain.tables.get(form)

    def try_table(self, chain: Chain, start: int, form: ImageFormat) -> Table | None:
        with self.draws.taken_back(), suppress(Exception):
            mark = self.draws.mark()
            table = lookup_table.make_table(chain.steps[start:], form)
            return table if self.draws.mark() == mark else None
        return None
