"""Finds the samples of a stream that the loop has not had from workers, to read them in process.

A copy reads the epoch as it would come now, and as it came before the loop changed anything. The
two show by what a sample can be recognised: a part such as its id, its place, or all of it.
"""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from loadtune.live.guards.terms import GuardTerms
from loadtune.pipeline.source import Source
from loadtune.records.errors import LoadtuneError
from loadtune.screen.counting import WHOLE, Count, CountPlan
from loadtune.state.graph.cells import Cell
from loadtune.state.summary import digests, whole_digest
from loadtune.system.passes import OnePass
from loadtune.system.process import fork
from loadtune.system.rng import RngState, derive_seed, rng_kept, seed_rngs

# Takes the dataset, and gives the samples that are left.
SamplesLeft = Callable[[Any], Iterator[Any]]
# Rule of thumb: `autotune` has read a whole epoch in a share of its budget.
_EPOCH_SECONDS = 300.0
_SEED = 0


def samples_left(source: Source, had: Count, terms: GuardTerms) -> SamplesLeft:
    """Raises LoadtuneError where no sample could be given without the risk of a repeat."""
    changes = terms.loop_changes
    terms.loop_changes = []
    if not had.samples:
        return OnePass
    now = _epoch(source, terms, [])
    if now is None and not changes:
        # `autotune` has seen that a second reading gives the same samples.
        return partial(_without_equal, had)
    if now is None or (left := _recognised(source, had, now, terms, changes)) is None:
        raise LoadtuneError(
            "The workers that loadtune added to this stream have failed or gone stale, and on a "
            "second reading its samples cannot be recognised, so the epoch cannot go on without "
            "repeats. Give each sample an id, or pass config=loadtune.Config()."
        )
    return left


def _recognised(
    source: Source, had: Count, now: Count, terms: GuardTerms, changes: list[Cell]
) -> SamplesLeft | None:
    can_undo = fork.can_isolate(source.method) and all(cell.write for cell in changes)
    before = _epoch(source, terms, changes) if changes and can_undo else None
    if paths := [path for path in now.columns if _identifies(path, had, before, now)]:
        return partial(_without_known, had, paths)
    if not Counter(had.column(WHOLE).tolist()) - Counter(now.column(WHOLE).tolist()):
        return partial(_without_equal, had)
    if before is None or before.samples != now.samples:
        return None
    places = _places_of(had, before)
    again = _epoch(source, terms, changes)
    if places is None or again is None:
        return None
    keeps_order = np.array_equal(before.column(WHOLE), again.column(WHOLE))
    return partial(_without_places, places) if keeps_order else None


def _epoch(source: Source, terms: GuardTerms, undone: list[Cell]) -> Count | None:
    def read(copy: Source) -> Count:
        for cell in undone:
            cell.undo()
        return CountPlan(math.inf, _SEED)(copy)[0]

    count = terms.on_copy(source, read, _EPOCH_SECONDS)
    return count if count is not None and count.ended else None


def _identifies(path: str, had: Count, before: Count | None, now: Count) -> bool:
    """Whether each sample has its own value in that part, which the loop's change has left."""
    own = set(had.column(path).tolist())
    present = set(now.column(path).tolist())
    if len(own) < had.samples or len(present) < now.samples:
        return False
    if before is None:
        return own <= present
    earlier = set(before.column(path).tolist())
    is_unique = len(earlier) == before.samples
    # The change may have let more samples through, or fewer.
    return is_unique and own <= earlier and (earlier <= present or present <= earlier)


def _places_of(had: Count, epoch: Count) -> set[int] | None:
    """None unless `epoch` has all of them."""
    left = Counter(had.column(WHOLE).tolist())
    places = set()
    for place, digest in enumerate(epoch.column(WHOLE).tolist()):
        if left[digest]:
            left[digest] -= 1
            places.add(place)
    return places if len(places) == had.samples else None


def _without_known(had: Count, paths: list[str], dataset: Any) -> Iterator[Any]:
    """Any one part will do, since the loop may yet change another."""
    known = {path: set(had.column(path).tolist()) for path in paths}
    for sample in dataset:
        parts = digests(sample)
        parts[WHOLE] = whole_digest(parts)
        if not any(parts.get(path, 0) in known[path] for path in paths):
            yield sample


def _without_equal(had: Count, dataset: Any) -> Iterator[Any]:
    left = Counter(had.column(WHOLE).tolist())
    for sample in dataset:
        if left[digest := whole_digest(digests(sample))]:
            left[digest] -= 1
        else:
            yield sample
    if repeated := left.total():
        warnings.warn(
            f"loadtune: this stream's samples were not the same on a second reading, so "
            f"{repeated:,} of them may have come twice in this epoch.",
            stacklevel=2,
        )


def _without_places(places: set[int], dataset: Any) -> Iterator[Any]:
    """The stream draws what it drew in the copy, so that it has the same order."""
    with rng_kept():
        seed_rngs(derive_seed(_SEED))
        samples = enumerate(OnePass(dataset))
        state = RngState()
    while True:
        with rng_kept():
            state.restore()
            taken = next((each for each in samples if each[0] not in places), None)
            state = RngState()
        if taken is None:
            return
        yield taken[1]
