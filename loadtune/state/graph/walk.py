"""The objects that some code can reach, through attributes, closures and globals."""

from collections.abc import Iterable, Mapping, Set

from loadtune.pipeline.source import Source
from loadtune.state.graph.contents import GraphContents
from loadtune.state.graph.namespaces import ANY_NAME
from loadtune.state.graph.walker import Scope, Walker

# Python calls these without naming them.
_CALLED = ("__iter__", "__next__", "__len__", "__call__", "__enter__", "__exit__", "__getattr__")
_INDEXING = ("__getitem__", "__getitems__", "__setitem__", "__contains__", "__missing__")

# What reading samples uses.
READING = Scope((*_CALLED, *_INDEXING), 30_000, compares_native=True)
# All that a dataset holds, as far as a few milliseconds allow.
HELD = Scope((ANY_NAME,), 3000)
# What a sampler uses, as far as a few milliseconds allow.
SAMPLER = Scope(_CALLED, 3000)
# All that a sampler could change.
SAMPLING = Scope(_CALLED, 50_000, is_exhaustive=True)
# All that a training step could change.
STEPPING = Scope((*_CALLED, *_INDEXING, "training_step", "step"), 300_000, is_exhaustive=True)


class Graph(GraphContents):
    """What `roots` can reach, by their names. Finding it runs none of the user's code.

    It leaves out the paths in `skipped` and the objects in `spared`. Of a path in `shallow`, it
    takes the object but not what that holds.
    """

    def __init__(
        self,
        roots: Mapping[str, object],
        scope: Scope = READING,
        *,
        skipped: Set[str] = frozenset(),
        shallow: Set[str] = frozenset(),
        spared: Iterable[object] = (),
    ) -> None:
        super().__init__(skipped, shallow)
        Walker(self, scope, spared).walk(roots)

    @classmethod
    def of(
        cls,
        source: Source,
        scope: Scope = READING,
        *,
        skipped: Set[str] = frozenset(),
        shallow: Set[str] = frozenset(),
    ) -> "Graph":
        """What the dataset and its `collate_fn` can reach."""
        roots = {"dataset": source.dataset, "collate_fn": source.collate_fn}
        return cls(roots, scope, skipped=skipped, shallow=shallow)
