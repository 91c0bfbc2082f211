"""Consecutive batches under one configuration, and the trial and epoch that they stand for."""

from itertools import accumulate
from statistics import fmean

from loadtune.measure.meter import Timing
from loadtune.records.config import Config, readers
from loadtune.records.projection import BatchCosts, Rounds
from loadtune.records.record import Trial
from loadtune.search.model.statistics import block_means

# Enough to show a slow tail, and little to save.
_KEPT_BATCH_TIMES = 64


class Window:
    """Its steady figures come from whole rounds after the warm-up, which ends at batch `first`.

    `expected` holds what is known of the step and a batch, each alone.
    """

    def __init__(
        self, config: Config, epoch_batches: int, expected: BatchCosts | None = None
    ) -> None:
        self.config = config
        self._expected = expected or BatchCosts(0.0, 0.0)
        self._epoch_batches = epoch_batches
        self._workers = min(config.num_workers, epoch_batches)
        self.timings: list[Timing] = []
        self.first: int | None = None
        # Workers deliver in rounds of this many batches. The last of a whole epoch may be short.
        self.unit = max(1, self._workers)
        self.whole = False
        # The device's time for a step, where the host may have been ahead of it.
        self.least_pace = 0.0

    @property
    def seconds(self) -> float:
        return sum(timing.wait + timing.step for timing in self.timings)

    @property
    def timed(self) -> int:
        """How many batches have come since the warm-up."""
        return 0 if self.first is None else len(self.timings) - self.first

    def span(self) -> slice:
        """The steady batches; or all, with no start, if there is not a round of those."""
        count = self.timed if self.whole else self.timed - self.timed % self.unit
        return slice(self.first, (self.first or 0) + count) if count >= self.unit else slice(None)

    def mean(self, name: str) -> float:
        return fmean(getattr(timing, name) for timing in self.timings[self.span()])

    def blocks(self) -> list[float]:
        periods = (timing.wait + timing.step for timing in self.timings[self.span()])
        return block_means(list(accumulate(periods, initial=0.0)), self.unit)

    def pace(self) -> float:
        """Seconds per batch."""
        span = self.span()
        # With no round timed, the wait was for the first batches, and is no measure of the rest.
        wait = self.mean("receive" if self._workers and span.start is None else "wait")
        if not readers(self.config) and span.start:
            # The span began on an idle device. Any later batch is read while it still works.
            wait -= min(self.timings[span.start].wait, self._expected.slack) / self.timed
        # Batches that were made during the warm-up can flatter the span, but not the workers.
        making = self._making() / max(1, self._workers)
        return max(wait + self.mean("step"), making, self.least_pace)

    def projected(self, batches: int) -> float:
        """Seconds for so many batches, from when the readers are running."""
        pace = self.pace()
        known = self._expected
        if self.unit == 1:
            return Rounds(1, self._making(), pace, pace, pace).seconds(batches)
        loop = min(pace, max(known.loop, self.least_pace, self.mean("step") + self.mean("receive")))
        alone = known.cpu + known.send + known.wait or self._making()
        return Rounds(self.unit, self._making(), self.unit * pace, alone, loop).seconds(batches)

    def as_trial(self, step: float | None = None) -> Trial:
        """`step` is the device's own time for one, where the host has only queued it."""
        pace = self.pace()
        step = self.mean("step") if step is None else step
        costs = [timing.cost for timing in self.timings]
        return Trial(
            config=self.config,
            batches=len(costs),
            whole_epoch=self.whole,
            steady_seconds=pace,
            windows=tuple(self.blocks()),
            wait_seconds=max(0.0, pace - step),
            step_seconds=step,
            receive_seconds=self.mean("receive") if self._workers else None,
            batch_cpu_seconds=fmean(cost.cpu for cost in costs[self.span()]),
            batch_wait_seconds=fmean(cost.waiting for cost in costs[self.span()]),
            batch_seconds=tuple(round(c.cpu + c.waiting, 6) for c in costs[:_KEPT_BATCH_TIMES]),
        )

    def _making(self) -> float:
        """A worker's time for a batch."""
        return fmean(t.cost.seconds for t in self.timings[self.span()]) if self._workers else 0.0
