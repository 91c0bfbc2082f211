"""Finds the samples of an iterable that the loop has not had from workers, to read them in process.

A copy reads the epoch as it would come now, and as it came before the loop changed anything. The
two show by what a sample can be recognised: a part such as its id, its position, or all of it.
"""

import itertools
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from loadtune.live.guards.context import GuardContext
from loadtune.pipeline.source import Source
from loadtune.records.errors import LoadtuneError
from loadtune.screen.reading.counting import WHOLE, CountPlan, EpochCount
from loadtune.state.graph.cells import Cell
from loadtune.state.values.digest import checksums_by_path, joined_checksum
from loadtune.system.passes import OnePass
from loadtune.system.process import fork
from loadtune.system.rng import RngState, derive_seed, rng_kept, seed_rngs

# Takes the dataset, and gives the samples that are left.
SamplesLeft = Callable[[Any], Iterator[Any]]
# Rule of thumb: `autotune` has read a whole epoch in a share of its budget.
_EPOCH_SECONDS = 300.0
_SEED = 0


def samples_left(source: Source, had: EpochCount, context: GuardContext) -> SamplesLeft:
    """Chooses how to read the rest of the epoch, given the samples that the loop has `had`.

    Raises LoadtuneError where no sample could be given without the risk of a repeat.
    """
    changes = context.loop_changes
    context.loop_changes = []
    if not had.samples:
        return OnePass
    now = _read_epoch(source, context, undone=[])
    if now is None and not changes:
        # `autotune` has seen that a second reading gives the same samples.
        return partial(_without_equal, had)
    left = None if now is None else _choose_filter(source, had, now, context, changes)
    if left is None:
        raise LoadtuneError(
            "The workers that loadtune added to this stream have failed or gone stale, and on a "
            "second reading its samples cannot be recognised, so the epoch cannot go on without "
            "repeats. Give each sample an id, or pass config=loadtune.Config()."
        )
    return left


def _choose_filter(
    source: Source, had: EpochCount, now: EpochCount, context: GuardContext, changes: list[Cell]
) -> SamplesLeft | None:
    """Finds a way to recognise the samples that were had: by an id, by value or by position."""
    can_undo = fork.can_isolate(source.method) and all(cell.write for cell in changes)
    before = _read_epoch(source, context, undone=changes) if changes and can_undo else None
    id_paths = [path for path in now.columns if _is_an_id(path, had, before, now)]
    if id_paths:
        return partial(_without_ids, had, id_paths)
    if _whole_digests(had) <= _whole_digests(now):
        return partial(_without_equal, had)
    if before is None or before.samples != now.samples:
        return None
    positions = _positions_of(had, before)
    again = _read_epoch(source, context, undone=changes)
    if positions is None or again is None:
        return None
    if not np.array_equal(before.column(WHOLE), again.column(WHOLE)):
        return None
    return partial(_without_positions, positions)


def _whole_digests(count: EpochCount) -> Counter[int]:
    return Counter(count.column(WHOLE).tolist())


def _read_epoch(source: Source, context: GuardContext, undone: list[Cell]) -> EpochCount | None:
    """Digests a whole epoch on a copy, with the `undone` changes taken back. None if it cannot."""

    def read(copy: Source) -> EpochCount:
        for cell in undone:
            cell.undo()
        return CountPlan(math.inf, _SEED).read(copy)

    count = context.on_copy(source, read, _EPOCH_SECONDS)
    return count if count is not None and count.ended else None


def _is_an_id(path: str, had: EpochCount, before: EpochCount | None, now: EpochCount) -> bool:
    """Whether each sample has its own value in that part, which the loop has not changed."""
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


def _positions_of(had: EpochCount, epoch: EpochCount) -> set[int] | None:
    """Finds where in `epoch` the samples that were had come. None unless it has all of them."""
    unmatched = _whole_digests(had)
    positions = set()
    for position, digest in enumerate(epoch.column(WHOLE).tolist()):
        if unmatched[digest]:
            unmatched[digest] -= 1
            positions.add(position)
    return positions if len(positions) == had.samples else None


def _without_ids(had: EpochCount, paths: list[str], dataset: Any) -> Iterator[Any]:
    """Skips each sample with a known id in any of `paths`, since the loop may yet change some."""
    known = {path: set(had.column(path).tolist()) for path in paths}
    for sample in dataset:
        parts = checksums_by_path(sample)
        parts[WHOLE] = joined_checksum(parts)
        if not any(parts.get(path, 0) in known[path] for path in paths):
            yield sample


def _without_equal(had: EpochCount, dataset: Any) -> Iterator[Any]:
    """Skips one equal sample for each that was had."""
    unmatched = _whole_digests(had)
    for sample in dataset:
        digest = joined_checksum(checksums_by_path(sample))
        if unmatched[digest]:
            unmatched[digest] -= 1
        else:
            yield sample
    if repeated := unmatched.total():
        warnings.warn(
            f"loadtune: this stream's samples were not the same on a second reading, so "
            f"{repeated:,} of them may have come twice in this epoch.",
            stacklevel=2,
        )


def _without_positions(positions: set[int], dataset: Any) -> Iterator[Any]:
    """Skips samples by position. The dataset draws as it did in the copy, to have that order."""
    with rng_kept():
        seed_rngs(derive_seed(_SEED))
        samples = enumerate(OnePass(dataset))
        rng_state = RngState()
    wanted = (sample for position, sample in samples if position not in positions)
    while True:
        with rng_kept():
            rng_state.restore()
            taken = list(itertools.islice(wanted, 1))
            rng_state = RngState()
        if not taken:
            return
        yield taken[0]
