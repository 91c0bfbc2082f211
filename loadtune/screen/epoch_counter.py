"""Checks that an iterable dataset gives the same samples at another worker count."""

import math
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from loadtune.pipeline.source import Source, length_of
from loadtune.records.findings import Finding, finding
from loadtune.records.units import count as count_of
from loadtune.screen.checks.verdict import Verdict
from loadtune.screen.reading.counting import (
    WHOLE,
    CountPlan,
    EpochCount,
    as_delivered,
    identifying_parts,
    same_samples,
)
from loadtune.screen.reading.worker_check import OTHER_SEED, WorkerCheck, init_worker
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
    # Each worker's share of an epoch, by count of workers and seed. None if it was not finished.
    _counts: dict[tuple[int, int], list[EpochCount] | None] = field(default_factory=dict)
    # The parts of a sample by which the last objection told them apart.
    _compared: list[str] = field(default_factory=list)
    # The counts of workers that give the same samples in another order.
    _reorders: set[int] = field(default_factory=set)

    def samples(self) -> int | None:
        """The length of an epoch, if there was time to reach its end."""
        counts = self._count(self.trusted)
        return None if counts is None else _length(counts)

    def objection(self, workers: int) -> Finding | None:
        """Why this count of workers cannot be shown to give the trusted count's samples."""
        is_alone = max(workers, self.trusted) <= 1 and not self.verdict.traits.knows_worker
        if workers == self.trusted or is_alone or "duplicate-samples" in self.ignore:
            return None
        before = self._count(self.trusted)
        after = self._count(workers) if before and not self._left_for_loop(before) else None
        if found := self._left_for_loop(before) or self._left_for_loop(after):
            return found
        if not before or not after:
            return _unverified(workers, "a whole epoch was too long to check")
        return self._compare(before, after, workers)

    def why_not_recoverable(self, workers: int) -> Finding | None:
        """Why an epoch could not be finished exactly, if added workers failed or went stale.

        The user's single reader then starts again, and must recognise what the loop has had.
        """
        if self.trusted > 1 or workers <= self.trusted or "shared-state" in self.ignore:
            return None
        if not self.verdict.forkable:
            return _unrecoverable(workers, "it cannot be read in a forked copy")
        counts = self._count(self.trusted)
        if counts is None:
            return _unverified(workers, "a whole epoch was too long to check")
        if not self.verdict.traits.random:
            return None
        again = self._count(self.trusted, OTHER_SEED)
        if again is None:
            return _unverified(workers, "there was no time to check")
        if same_samples(counts, again, [WHOLE]):
            return None
        return _unrecoverable(workers, "its samples are not the same on a second reading")

    def loses_or_repeats(self, workers: int) -> bool:
        """After a `samples-change`: whether samples were only lost or repeated, with none new."""
        before = as_delivered(self._count(self.trusted) or [], self._compared, 1)
        after = as_delivered(self._count(workers) or [], self._compared, 1)
        return bool(np.isin(after, before).all())

    def order_note(self, workers: int) -> Finding | None:
        """A note if this count, having met no objection, gives the samples in another order."""
        if workers not in self._reorders:
            return None
        message = f"With {count_of(workers, 'worker')}, the same samples come in another order."
        return finding("order-changes", message, workers=workers)

    def _compare(
        self, before: list[EpochCount], after: list[EpochCount], workers: int
    ) -> Finding | None:
        """Compares the trusted epoch with the one at `workers`."""
        was = _length(before)
        now = _length(after)
        paths = [WHOLE]
        if was == now and self.verdict.traits.random and not same_samples(before, after, paths):
            # Augmentation changes some parts under any seed. The others must still match.
            again = self._count(self.trusted, OTHER_SEED)
            if not again:
                return _unverified(workers, "there was no time to check")
            paths = identifying_parts(before, again)
            if not paths:
                return _unverified(workers, "a sample has no steady part with which to check")
        if was != now or not same_samples(before, after, paths):
            how = f"{now:,} an epoch, against {was:,}" if was != now else "some twice, some never"
            self._compared = paths
            message = f"With {count_of(workers, 'worker')}, the samples are others: {how}."
            return finding("samples-change", message, workers=workers, samples=now, expected=was)
        extra = self._dropped(after) - self._dropped(before)
        if extra > 0:
            message = (
                f"Each worker drops its own short batch, so {workers} workers would lose "
                f"{extra} more samples each epoch."
            )
            return finding("drop-last-loss", message, workers=workers, samples=extra)
        size = self.source.batch_size or 1
        is_moved = as_delivered(before, paths, size) != as_delivered(after, paths, size)
        if max(workers, self.trusted) > 1 and is_moved.any():
            self._reorders.add(workers)
        return None

    @property
    def _allowance(self) -> float:
        """The seconds for the next epoch. The first leaves half for the others."""
        share = self.seconds_left if self._counts else self.seconds_left / 2
        return min(share, self.deadline - _GRACE_SECONDS - perf_counter())

    def _left_for_loop(self, counts: list[EpochCount] | None) -> Finding | None:
        return counts[0].left_for_loop if counts and "shared-state" not in self.ignore else None

    def _dropped(self, counts: list[EpochCount]) -> int:
        """The samples that `drop_last` leaves out of an epoch."""
        if not self.source.drop_last:
            return 0
        return sum(count.samples % (self.source.batch_size or 1) for count in counts)

    def _count(self, workers: int, seed: int = 0) -> list[EpochCount] | None:
        """Each worker's share of a whole epoch, or None. It is read once, with one retry."""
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
        epoch = (length_of(self.source.dataset) or 0) * (self.verdict.costs.sample_seconds or 0)
        return epoch / max(1, workers) < self._allowance

    def _read_epoch(self, workers: int, seed: int) -> list[EpochCount]:
        """Returns the shares of those readers that answered in time. Raises WriteStopped."""
        sandbox = Sandbox(self.source, self.verdict.forkable, WRITES_FILES not in self.ignore)
        seconds = self._allowance + _GRACE_SECONDS
        if not workers:
            plan = CountPlan(self._allowance, seed, looks_at_writes=True)
            try:
                return [sandbox.run(plan.read, perf_counter() + seconds)]
            except (OutOfTime, ReaderLost, ConnectionUsed, TaskError):
                return []
        seconds += workers * (self.verdict.costs.startup_seconds or 0) / 2
        task = partial(_count_in_worker, CountPlan(self._allowance))
        check = WorkerCheck(sandbox, task, workers, seconds, seed)
        try:
            report = check.poll(seconds + _GRACE_SECONDS)
        finally:
            check.close()
        return report.results if report else []


def _count_in_worker(plan: CountPlan, source: Source, worker: int) -> tuple[EpochCount, None]:
    init_worker(source, worker)
    return plan.read(source), None


def _length(counts: list[EpochCount]) -> int:
    return sum(count.samples for count in counts)


def _unrecoverable(workers: int, why: str) -> Finding:
    message = (
        f"If added workers failed or went stale, the stream could not be picked up exactly, "
        f"since {why}."
    )
    return finding("unrecoverable-stream", message, workers=workers)


def _unverified(workers: int, why: str) -> Finding:
    message = (
        f"{count_of(workers, 'worker')} looked better, but that is unverified: {why} that the "
        "same samples arrive."
    )
    return finding("unverified-shards", message, workers=workers)
