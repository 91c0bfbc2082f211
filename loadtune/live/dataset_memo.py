"""What this process has learnt of a dataset, for the next loader that is made over it."""

import contextlib
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from loadtune.cache.store.temp_file import TempFileStore
from loadtune.pipeline.source import Source
from loadtune.records.loader_state import Seeding
from loadtune.search.regret import RegretBudget


@dataclass
class DatasetMemo:
    """What is known of one dataset. It holds no process, and not the dataset itself."""

    verdicts: dict[Hashable, Any] = field(default_factory=dict)
    tunings: dict[Hashable, Any] = field(default_factory=dict)
    seedings: dict[Hashable, Seeding] = field(default_factory=dict)
    # The decode cache's store. A job that makes a loader for each epoch would otherwise lose it.
    decoded: TempFileStore | None = None
    screens: weakref.WeakValueDictionary[Hashable, Any] = field(
        default_factory=weakref.WeakValueDictionary
    )


# By id, since a dataset may not be hashable.
_known: dict[int, DatasetMemo] = {}
# For each class of dataset whose last screen outlived its loader: how long the next loader waits.
screen_delays: "weakref.WeakKeyDictionary[type, float]" = weakref.WeakKeyDictionary()
# For each name and length of dataset: how the last pass over one began.
last_seedings: dict[Hashable, list[Seeding]] = {}
# For each job, by its dataset's class and its arguments: what tuning has lost and won. A loop may
# make its dataset anew for each pass, and must not pay for a new bet each time.
regrets: dict[Hashable, RegretBudget] = {}


def forget_all() -> None:
    regrets.clear()
    last_seedings.clear()
    _known.clear()
    screen_delays.clear()


def memo_of(dataset: Any) -> DatasetMemo:
    if (known := _known.get(id(dataset))) is None:
        known = DatasetMemo()
        # Of a plain list, say, there is no telling when its id passes to another.
        with contextlib.suppress(TypeError):
            weakref.finalize(dataset, _known.pop, id(dataset), None).atexit = False
            _known[id(dataset)] = known
    return known


def way_of_reading(source: Source) -> Hashable:
    """Names how batches are made. A function or object that is made anew keeps its name."""

    def kind_of(function: Any) -> Any:
        function = getattr(function, "func", function)
        return getattr(function, "__code__", type(function))

    functions = map(kind_of, (source.collate_fn, source.worker_init_fn))
    return *functions, source.batched, source.method
