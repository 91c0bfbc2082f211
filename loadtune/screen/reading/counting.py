"""Reads a whole epoch of an iterable as digests, and compares such epochs."""

from array import array
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from loadtune.pipeline.source import Source
from loadtune.records.findings import Finding
from loadtune.state.draws import DrawDetector
from loadtune.state.graph.cells import ANY_KEY, Cell, CellForm, shortest_path
from loadtune.state.graph.walk import Graph
from loadtune.state.reading import left_for_loop
from loadtune.state.values.digest import (
    checksums_by_path,
    digest_of,
    estimate_digest,
    joined_checksum,
)
from loadtune.state.watch import StateWatch
from loadtune.system.clock import perf_counter
from loadtune.system.process.failures import Failure
from loadtune.system.rng import derive_seed, seed_rngs

# The name of the column that holds each sample's own digest.
WHOLE = "the whole sample"
# Rule of thumb: an id or a label is among a sample's first parts.
_MOST_PARTS = 32


@dataclass
class EpochCount:
    """The digests of an epoch, or of one worker's share: a column for each part of a sample."""

    samples: int = 0
    columns: dict[str, "array[int]"] = field(default_factory=dict)
    ended: bool = False
    # The paths that it wrote, and a write that the loop could read.
    written: set[str] = field(default_factory=set)
    left_for_loop: Finding | None = None
    failure: Failure | None = None

    def add(self, parts: dict[str, int]) -> None:
        """Appends the digests of one sample. A part that a sample lacks has the digest 0."""
        for path, digest in {WHOLE: joined_checksum(parts), **parts}.items():
            if path not in self.columns and len(self.columns) <= _MOST_PARTS:
                self.columns[path] = array("Q", bytes(8 * self.samples))
            column = self.columns.get(path)
            if column is not None:
                column.extend([0] * (self.samples - len(column)) + [digest])
        self.samples += 1

    def drop_last(self, samples: int) -> None:
        self.samples -= samples
        for column in self.columns.values():
            del column[self.samples :]

    def column(self, path: str) -> NDArray[np.uint64]:
        values = np.zeros(self.samples, np.uint64)
        known = self.columns.get(path, ())
        values[: len(known)] = known
        return values


@dataclass(frozen=True)
class CountPlan:
    """Says how to read an epoch of an iterable, for up to `seconds`."""

    seconds: float
    # With None, a worker keeps the seed that torch gave it. Any but 0 is for the dataset's own
    # generators too.
    seed: int | None = None
    # The most samples to read, where the start of an epoch is to stand for all of it.
    most: int | None = None
    looks_at_writes: bool = False

    def read(self, source: Source) -> EpochCount:
        """Reads an epoch; and a second, if that is needed to judge what the first one wrote."""
        deadline = perf_counter() + self.seconds
        count, changes = self._read_epoch(source, deadline)
        count.written = {cell.path.removesuffix(ANY_KEY) for cell in changes}
        own = [cell for cell in changes if not cell.location.in_library]
        if own and count.ended:
            # Set-up and scratch values end a second epoch as they ended the first.
            _, later_changes = self._read_epoch(source, deadline)
            again = filter(_could_grow, later_changes)
            lasting = [cell for cell in again if cell.path.removesuffix(ANY_KEY) in count.written]
            lasting += filter(_may_be_for_loop, own)
            if lasting:
                count.left_for_loop = left_for_loop(shortest_path(lasting))
        return count

    def _read_epoch(self, source: Source, deadline: float) -> tuple[EpochCount, list[Cell]]:
        """Returns the digests, and the state that changed if it `looks_at_writes`."""
        count = EpochCount()
        graph = Graph.of(source)
        watch = StateWatch(graph) if self.looks_at_writes else None
        if self.seed is not None:
            seed_rngs(derive_seed(self.seed))
        if self.seed:
            DrawDetector(graph.generators).seed_own(self.seed)
        try:
            for sample in islice(source.dataset, self.most):
                count.add(checksums_by_path(sample))
                if perf_counter() > deadline:
                    return count, []
            count.ended = True
        except Exception as error:
            count.failure = Failure(error, f"reading sample {count.samples}")
        return count, [] if watch is None else watch.changes()


def _could_grow(cell: Cell) -> bool:
    """Whether a change is real, and not a variable that was given an equal array or list again."""
    if cell.location.in_library:
        return False
    return cell.form is not CellForm.VARIABLE or digest_of(cell.read()) != digest_of(cell.was)


def _may_be_for_loop(cell: Cell) -> bool:
    """Whether a write may be meant for the loop: a flag that was set, or anything that was stored.

    An iterable cannot be asked for one sample again, so nothing shows these to be a cache.
    """
    if cell.form is CellForm.VARIABLE:
        return cell.read() is True
    return cell.form is not CellForm.CALL_CACHE and not estimate_digest(cell.read()).has_handle


def as_delivered(
    counts: Sequence[EpochCount], paths: Iterable[str], batch_size: int
) -> NDArray[np.uint64]:
    """One digest of these parts for each sample, in the order in which the loop would get them."""
    values = np.zeros(sum(count.samples for count in counts), np.uint64)
    for path in sorted(paths):
        values = values * np.uint64(1_000_003) + np.concatenate([c.column(path) for c in counts])
    # Workers give a batch each, in turn.
    rounds = np.concatenate([np.arange(count.samples) // batch_size for count in counts])
    return values[np.argsort(rounds, kind="stable")]


def same_samples(
    one: Sequence[EpochCount], other: Sequence[EpochCount], paths: Collection[str]
) -> bool:
    """Whether two epochs hold the same samples in any order, going by these parts."""
    ours = np.sort(as_delivered(one, paths, 1))
    theirs = np.sort(as_delivered(other, paths, 1))
    return bool(np.array_equal(ours, theirs))


def identifying_parts(one: Sequence[EpochCount], again: Sequence[EpochCount]) -> list[str]:
    """The parts that differ from sample to sample, but not between two seeds' epochs."""
    paths = {path for count in one for path in count.columns}
    varied = (path for path in paths if len(np.unique(as_delivered(one, [path], 1))) > 1)
    return [path for path in varied if same_samples(one, again, [path])]
