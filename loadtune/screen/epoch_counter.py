"""Whether an iterable dataset gives the same samples at another worker count."""

import math
from dataclasses import dataclass, field

import numpy as np

from loadtune.pipeline.source import Source, length_of
from loadtune.records.findings import Finding, finding
from loadtune.records.units import count as count_of
from loadtune.screen.counting import (
    WHOLE,
    Count,
    CountPlan,
    as_delivered,
    same_samples,
    telling_parts,
)
from loadtune.screen.evidence import Verdict
from loadtune.screen.in_workers import OTHER_SEED, WorkerCheck
from loadtune.state.files.guard import WriteStopped
from loadtune.state.graph.walk import HELD, Graph
from loadtune.state.sandbox import WRITES_FILES, ConnectionUsed, Sandbox, TaskError
from loadtune.system.clock import perf_counter
from loadtune.system.process.failures import ReaderLost
from loadtune.system.process.workers import OutOfTime

# Rule of thumb, for a reader to finish its last sample, and answer.
_GRACE_SECONDS = 0.3


def known_shards(source: Source) -> int | None:
    """The shard count of a Hugging Face iterable: more workers than that would have no work."""
    if not type(source.dataset).__module__.startswith("datasets."):
        return None
    # `take` and `skip` are split between workers, which changes the samples that they select.
    nodes = Graph.of(source, HELD).nodes
    if any(type(node.item).__name__.startswith(("Take", "Skip")) for node in nodes):
        return None
    shards = getattr(source.dataset, "n_shards", None)
    return shards if isinstance(shards, int) else None


@dataclass
class EpochCounter:
    """Reads whole epochs, and compares them with the one at `trusted` workers."""

    source: Source
    verdict: Verdict
    trusted: int
    seconds_left: float
    deadline: float = math.inf
    ignore: tuple[str, ...] = ()
    # Set once a copy has been stopped from changing a file.
    stopped: Finding | None = None
    _counts: dict[tuple[int, int], list[Count] | None] = field(default_factory=dict)
    # The parts of a sample by which the last objection told them apart.
    _compared: list[str] = field(default_factory=list)
    _reorders: set[int] = field(default_factory=set)

    def samples(self) -> int | None:
        """The length of an epoch, if there was time to reach its end."""
        counts = self._count(self.trusted)
        return None if counts is None else sum(count.samples for count in counts)

    def objection(self, workers: int) -> Finding | None:
        is_alone = max(workers, self.trusted) <= 1 and not self.verdict.knows_worker
        if workers == self.trusted or is_alone or "duplicate-samples" in self.ignore:
            return None
        before = self._count(self.trusted)
        after = self._count(workers) if before and not self._left_for_loop(before) else None
        if cause := self._left_for_loop(before) or self._left_for_loop(after):
            return cause
        if not before or not after:
            return _unverified(workers, "a whole epoch was too long to check")
        was, now = (sum(count.samples for count in counts) for counts in (before, after))
        paths = [WHOLE]
        if was == now and self.verdict.random and not same_samples(before, after, paths):
            # Augmentation changes some parts under any seed. The others must still match.
            again = self._count(self.trusted, OTHER_SEED)
            if not (paths := telling_parts(before, again) if again else []):
                why = "a sample has no steady part with which" if again else "there was no time"
                return _unverified(workers, f"{why} to check")
        if was != now or not same_samples(before, after, paths):
            how = f"{now:,} an epoch, against {was:,}" if was != now else "some twice, some never"
            self._compared = paths
            message = f"With {count_of(workers, 'worker')}, the samples are others: {how}."
            return finding("samples-change", message, workers=workers, samples=now, expected=was)
        if (extra := self._dropped(after) - self._dropped(before)) > 0:
            message = (
                f"Each worker drops its own short batch, so {workers} workers would lose "
                f"{extra} more samples each epoch."
            )
            return finding("drop-last-loss", message, workers=workers, samples=extra)
        orders = [as_delivered(c, paths, self.source.batch_size or 1) for c in (before, after)]
        if max(workers, self.trusted) > 1 and (orders[0] != orders[1]).any():
            self._reorders.add(workers)
        return None

    def why_not_recoverable(self, workers: int) -> Finding | None:
        """If added workers fail or go stale, a user's single reader reads the stream again, and
        must recognise the samples that the loop has had."""
        if self.trusted > 1 or workers <= self.trusted or "shared-state" in self.ignore:
            return None
        if not self.verdict.forkable:
            why = "it cannot be read in a forked copy"
        elif (count := self._count(self.trusted)) is None:
            return _unverified(workers, "a whole epoch was too long to check")
        elif not self.verdict.random:
            return None
        elif (again := self._count(self.trusted, OTHER_SEED)) is None:
            return _unverified(workers, "there was no time to check")
        elif same_samples(count, again, [WHOLE]):
            return None
        else:
            why = "its samples are not the same on a second reading"
        message = (
            f"If added workers failed or went stale, the stream could not be picked up exactly, "
            f"since {why}."
        )
        return finding("unrecoverable-stream", message, workers=workers)

    def loses_or_repeats(self, workers: int) -> bool:
        """For a count that gives other samples: whether they are the same ones, some not once."""
        before, after = (self._count(count) or [] for count in (self.trusted, workers))
        paths = self._compared
        return bool(np.isin(as_delivered(after, paths, 1), as_delivered(before, paths, 1)).all())

    def order_note(self, workers: int) -> Finding | None:
        """For a count that has met no objection."""
        if workers not in self._reorders:
            return None
        message = f"With {count_of(workers, 'worker')}, the same samples come in another order."
        return finding("order-changes", message, workers=workers)

    @property
    def _allowance(self) -> float:
        """The first count leaves time for those that it is to be compared with."""
        share = self.seconds_left if self._counts else self.seconds_left / 2
        return min(share, self.deadline - _GRACE_SECONDS - perf_counter())

    def _left_for_loop(self, counts: list[Count] | None) -> Finding | None:
        return counts[0].left_for_loop if counts and "shared-state" not in self.ignore else None

    def _dropped(self, counts: list[Count]) -> int:
        size = self.source.batch_size if self.source.drop_last else None
        return sum(count.samples % (size or 1) for count in counts)

    def _count(self, workers: int, seed: int = 0) -> list[Count] | None:
        if (workers, seed) not in self._counts:
            began = perf_counter()
            counts = []
            try:
                if self._could_finish(workers) and self.stopped is None:
                    counts = self._read_epoch(workers, seed)
                if any(count.failure for count in counts):
                    counts = self._read_epoch(workers, seed)
            except WriteStopped as stopped:
                self.stopped = stopped.finding
            self.seconds_left -= perf_counter() - began
            whole = len(counts) == max(1, workers) and all(count.ended for count in counts)
            self._counts[workers, seed] = counts if whole else None
        return self._counts[workers, seed]

    def _could_finish(self, workers: int) -> bool:
        epoch = (length_of(self.source.dataset) or 0) * (self.verdict.sample_seconds or 0)
        return epoch / max(1, workers) < self._allowance

    def _read_epoch(self, workers: int, seed: int) -> list[Count]:
        """Raises WriteStopped."""
        sandbox = Sandbox(self.source, self.verdict.forkable, WRITES_FILES not in self.ignore)
        seconds = self._allowance + _GRACE_SECONDS
        if not workers:
            plan = CountPlan(self._allowance, seed, looks_at_writes=True)
            try:
                return [sandbox.run(plan, perf_counter() + seconds)[0]]
            except (OutOfTime, ReaderLost, ConnectionUsed, TaskError):
                return []
        seconds += workers * (self.verdict.startup_seconds or 0) / 2
        check = WorkerCheck(sandbox, CountPlan(self._allowance), workers, seconds, seed)
        try:
            report = check.poll(seconds + _GRACE_SECONDS)
        finally:
            check.close()
        return report.readings if report else []


def _unverified(workers: int, why: str) -> Finding:
    message = (
        f"{count_of(workers, 'worker')} looked better, but that is unverified: {why} that the "
        "same samples arrive."
    )
    return finding("unverified-shards", message, workers=workers)
