"""Consecutive batches under one configuration, and the trial and epoch that they stand for."""

from itertools import accumulate
from statistics import fmean
from typing import Literal

from loadtune.measure.meter import Timing
from loadtune.records.config import Config, readers
from loadtune.records.projection import BatchCosts, Rounds
from loadtune.records.record import Trial
from loadtune.search.model.statistics import block_means

# Enough to show a slow tail, and little to save.
KEPT_BATCH_TIMES = 64


class Window:
    """Holds the timings of consecutive batches, and works out the steady pace from them.

    Steady figures come from whole rounds after the warm-up. `expected` holds what is known of the
    step and of a batch, each timed alone.
    """

    def __init__(
        self, config: Config, epoch_batches: int, expected: BatchCosts | None = None
    ) -> None:
        self.config = config
        self._expected = expected or BatchCosts(0.0, 0.0)
        self._workers = min(config.num_workers, epoch_batches)
        self.timings: list[Timing] = []
        # The index of the first batch after the warm-up, once that is known.
        self.first: int | None = None
        # Workers deliver in rounds of this many batches.
        self.round_size = max(1, self._workers)
        # Whether a short last round counts too, as that of a whole epoch does.
        self.whole = False
        # The device's time for a step, where the host may have been ahead of it.
        self.least_pace = 0.0

    @property
    def seconds(self) -> float:
        return sum(timing.wait + timing.step for timing in self.timings)

    @property
    def timed(self) -> int:
        """How many batches have come since the warm-up; below 0 while it lasts."""
        return 0 if self.first is None else len(self.timings) - self.first

    def span(self) -> slice:
        """Selects the steady batches. With less than a round of those, it is `slice(None)`."""
        count = self.timed
        if not self.whole:
            count -= count % self.round_size
        if self.first is None or count < self.round_size:
            return slice(None)
        return slice(self.first, self.first + count)

    def mean(self, name: Literal["wait", "receive", "step", "step_cpu"]) -> float:
        """Averages one field of `Timing` over the steady batches."""
        return fmean(getattr(timing, name) for timing in self._steady())

    def blocks(self) -> list[float]:
        """Returns the seconds per batch in each of a few blocks of whole rounds."""
        periods = (timing.wait + timing.step for timing in self._steady())
        return block_means(list(accumulate(periods, initial=0.0)), self.round_size)

    def pace(self) -> float:
        """Returns the steady seconds per batch."""
        start = self.span().start
        # With no round timed, the wait was for the first batches, and is no measure of the rest.
        wait = self.mean("receive" if self._workers and start is None else "wait")
        if start and not readers(self.config):
            # The span began on an idle device. Any later batch is read while it still works.
            wait -= min(self.timings[start].wait, self._expected.slack) / self.timed
        # Batches that were made during the warm-up can flatter the span, but not the workers.
        workers_pace = self._worker_seconds() / max(1, self._workers)
        return max(wait + self.mean("step"), workers_pace, self.least_pace)

    def projected(self, batches: int) -> float:
        """Predicts the seconds for so many batches, from when the readers are running."""
        pace = self.pace()
        making = self._worker_seconds()
        if self.round_size == 1:
            return Rounds(1, making, pace, pace, pace).seconds(batches)
        expected = self._expected
        timed_loop = self.mean("step") + self.mean("receive")
        loop = min(pace, max(expected.loop, self.least_pace, timed_loop))
        making_alone = (expected.cpu + expected.send + expected.wait) or making
        return Rounds(self.round_size, making, self.round_size * pace, making_alone, loop).seconds(
            batches
        )

    def as_trial(self, step: float | None = None) -> Trial:
        """Sums the window up. Give `step` where the host's time for one is not the device's."""
        pace = self.pace()
        if step is None:
            step = self.mean("step")
        steady_costs = [timing.cost for timing in self._steady()]
        kept_costs = [timing.cost for timing in self.timings[:KEPT_BATCH_TIMES]]
        return Trial(
            config=self.config,
            batches=len(self.timings),
            whole_epoch=self.whole,
            steady_seconds=pace,
            windows=tuple(self.blocks()),
            wait_seconds=max(0.0, pace - step),
            step_seconds=step,
            receive_seconds=self.mean("receive") if self._workers else None,
            batch_cpu_seconds=fmean(cost.cpu for cost in steady_costs),
            batch_wait_seconds=fmean(cost.waiting for cost in steady_costs),
            batch_seconds=tuple(round(cost.cpu + cost.waiting, 6) for cost in kept_costs),
        )

    def _steady(self) -> list[Timing]:
        return self.timings[self.span()]

    def _worker_seconds(self) -> float:
        """Returns a worker's time to make a batch; 0 with no workers."""
        if not self._workers:
            return 0.0
        return fmean(timing.cost.seconds for timing in self._steady())
