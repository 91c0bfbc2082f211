"""What one process knows of a dataset's transforms: their steps, and where each can be cut."""

from contextlib import suppress
from typing import Any

from loadtune.cache.samples.transforms import lookup_table
from loadtune.cache.samples.transforms.chains import Chain
from loadtune.cache.samples.transforms.lookup_table import ImageFormat, LookupTable, Uint8Image
from loadtune.cache.samples.transforms.views import AttributePath
from loadtune.records.log import log
from loadtune.records.record import Lessons
from loadtune.state.draws import DrawDetector
from loadtune.state.graph.walk import Graph

# Images of ever new shapes would spend more on tables than they save.
_MOST_TABLES = 16


class TransformCuts:
    """Holds the cuts in a dataset's transforms, and runs the steps that come after them.

    It starts from a cache trial's `lessons`, and from then on only ever caches less. A transform
    is known by the signature of its chain.
    """

    def __init__(self, dataset: Any, lessons: Lessons, finishes: bool) -> None:
        self.dataset = dataset
        # Whether reading changes the dataset.
        self.keeps_state = lessons.keeps_state
        # Each transform's first step that a hit must run. One that is not here is cached whole.
        self.positions = dict(lessons.cuts)
        # The transforms whose output the dataset works on, and which so cannot be cut.
        self.uncuttable = set(lessons.opaque)
        # The edges of the `CodePath`s that have given the same sample twice.
        self.verified_edges = set(lessons.turns)
        # Each transform's first step that a lookup table replaces.
        self.table_starts = dict(lessons.tails) if finishes else {}
        self._chains: dict[tuple[AttributePath, bool], Chain] = {}
        # The chains whose table has been checked in this batch.
        self._checked: set[Chain] = set()
        self._draws: DrawDetector | None = None
        self._has_read = False

    def to_lessons(self) -> Lessons:
        return Lessons(
            cuts=self.positions,
            tails=self.table_starts,
            opaque=tuple(sorted(self.uncuttable)),
            keeps_state=self.keeps_state,
            turns=tuple(sorted(self.verified_edges)),
        )

    @property
    def draws(self) -> DrawDetector:
        """Watches the global generators, and those that the dataset holds."""
        if self._draws is None:
            self._draws = DrawDetector(Graph({"dataset": self.dataset}).generators)
        return self._draws

    def find_new_generators(self) -> bool:
        """Whether the first read has made generators, whose draws it then could not see.

        Call it after each read. It looks only once.
        """
        if self._has_read:
            return False
        self._has_read = True
        known = self.draws.own
        self._draws = None
        return set(map(id, self.draws.own)) != set(map(id, known))

    def begin_batch(self) -> None:
        """Forgets the chains of any transform that the loop has changed since the last batch."""
        self._checked.clear()
        changed = [key for key, chain in self._chains.items() if chain.has_changed()]
        for key in changed:
            del self._chains[key]
            # Seeding a transform may have given it new generators.
            self._draws = None

    def chain(self, path: AttributePath, transform: Any, *, takes_one: bool) -> Chain:
        """The steps of `transform`, which is flattened only if it `takes_one` argument."""
        chain = self._chains.get((path, takes_one))
        if chain is None or not chain.is_of(transform):
            chain = Chain(transform, self.draws if takes_one else None)
            self._chains[path, takes_one] = chain
        return chain

    def run(self, chain: Chain, value: Any, start: int, *, uses_table: bool) -> Any:
        """Runs the steps from `start`. If it `uses_table`, it may stop early with a Uint8Image."""
        table_start = self.table_starts.get(chain.signature) if uses_table else None
        for index in range(start, len(chain.steps)):
            if index == table_start:
                image = self._with_table(chain, value)
                if image is not None:
                    return image
            value = chain.steps[index](value)
        return value

    def table(self, chain: Chain, image_format: ImageFormat) -> LookupTable | None:
        """The table for the chain's last steps, which is made on first use."""
        if image_format not in chain.tables and len(chain.tables) < _MOST_TABLES:
            start = self.table_starts[chain.signature]
            chain.tables[image_format] = self.make_table(chain, start, image_format)
        return chain.tables.get(image_format)

    def make_table(self, chain: Chain, start: int, image_format: ImageFormat) -> LookupTable | None:
        """A table for the steps from `start`. None if they draw, raise, or cannot be one."""
        with self.draws.generators_kept(), suppress(Exception):
            mark = self.draws.mark()
            table = lookup_table.make_table(chain.steps[start:], image_format)
            return table if self.draws.mark() == mark else None
        return None

    def _with_table(self, chain: Chain, value: Any) -> Any:
        """`value` as a Uint8Image, or None where no table applies.

        One image in each batch also goes through the real steps. If they give something else, that
        is returned, and the table is dropped.
        """
        image_format = lookup_table.format_of(value)
        if image_format is None:
            return None
        table = self.table(chain, image_format)
        if table is None:
            return None
        pixels = lookup_table.pixels_of(value, image_format)
        if chain not in self._checked:
            self._checked.add(chain)
            output = self.run(chain, value, self.table_starts[chain.signature], uses_table=False)
            if not lookup_table.reproduces(table, pixels, output):
                log.debug("A table no longer stands for the last steps of %s", chain.signature)
                del self.table_starts[chain.signature]
                return output
        return Uint8Image(pixels, *table)
