"""Reads a whole epoch of an iterable, and keeps what it takes to compare two of them."""

import time
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from loadtune.pipeline.source import Source
from loadtune.screen.cells import Contents, Owner, is_number
from loadtune.screen.state_watch import StateWatch, used_by
from loadtune.screen.summary import digests, whole_digest
from loadtune.system.failures import Failure
from loadtune.system.rng import derive_seed, seed_rngs
from loadtune.system.snapshot import seed_generator

WHOLE = "the whole sample"
# Rule of thumb: an id or a label is among a sample's first parts.
_MOST_PARTS = 32


@dataclass
class Count:
    """A whole epoch, or one worker's share: for each part of a sample, its digest in every one."""

    samples: int = 0
    columns: dict[str, "array[int]"] = field(default_factory=dict)
    ended: bool = False
    piling: str | None = None
    failure: Failure | None = None
    init_changed_dataset: bool = False
    ready_at: float = 0.0

    def add(self, sample: Any) -> None:
        parts = digests(sample)
        for path, digest in {WHOLE: whole_digest(parts), **parts}.items():
            if path not in self.columns and len(self.columns) <= _MOST_PARTS:
                self.columns[path] = array("Q", bytes(8 * self.samples))
            if (column := self.columns.get(path)) is not None:
                column.extend([0] * (self.samples - len(column)) + [digest])
        self.samples += 1

    def column(self, path: str) -> Any:
        values = np.zeros(self.samples, np.uint64)
        known = self.columns.get(path, ())
        values[: len(known)] = known
        return values


@dataclass(frozen=True)
class CountPlan:
    """Reads for up to `seconds`. Without a `seed`, a worker keeps the one that torch gave it.

    Any seed but 0 is for the dataset's own generators too.
    """

    seconds: float
    seed: int | None = None
    # With these paths to pass over, it also looks for what rare samples pile up.
    scratch: frozenset[str] | None = None

    def __call__(self, source: Source) -> tuple[Count, None]:
        deadline = time.perf_counter() + self.seconds
        count, written = self._read(source, deadline)
        if written and count.ended:
            # Set-up and scratch values end a second epoch as they ended the first.
            count.piling = min(self._read(source, deadline)[1] & written, default=None)
        return count, None

    def _read(self, source: Source, deadline: float) -> tuple[Count, set[str]]:
        """With the counts and containers that it changed."""
        count, scratch = Count(), self.scratch
        watch = StateWatch({} if scratch is None else used_by(source), scratch or frozenset())
        if self.seed is not None:
            seed_rngs(derive_seed(self.seed))
        for number, generator in enumerate(watch.generators if self.seed else ()):
            seed_generator(generator, derive_seed(self.seed, number))
        try:
            for sample in source.dataset:
                count.add(sample)
                if time.perf_counter() > deadline:
                    return count, set()
            count.ended = True
        except Exception as error:
            count.failure = Failure(error, f"reading sample {count.samples}")
        own = (cell for cell in watch.changes(thorough=True) if cell.place.owner is Owner.USER)
        return count, {c.place.path for c in own if isinstance(c, Contents) or is_number(c.was)}


def as_delivered(counts: Sequence[Count], paths: Iterable[str], batch_size: int) -> Any:
    """One number for each sample, from these parts. Workers give a batch each, in turn."""
    values = np.zeros(sum(count.samples for count in counts), np.uint64)
    for path in sorted(paths):
        values = values * np.uint64(1_000_003) + np.concatenate([c.column(path) for c in counts])
    rounds = np.concatenate([np.arange(count.samples) // batch_size for count in counts])
    return values[np.argsort(rounds, kind="stable")]


def same_samples(one: Sequence[Count], other: Sequence[Count], paths: Iterable[str]) -> bool:
    ours, theirs = (np.sort(as_delivered(counts, paths, 1)) for counts in (one, other))
    return bool(np.array_equal(ours, theirs))


def telling_parts(one: Sequence[Count], again: Sequence[Count]) -> list[str]:
    """Those that differ from sample to sample, and that augmentation leaves alone."""
    paths = {path for count in one for path in count.columns}
    varied = (path for path in paths if len(np.unique(as_delivered(one, [path], 1))) > 1)
    return [path for path in varied if same_samples(one, again, [path])]
