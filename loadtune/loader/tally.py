"""Per-batch timings under one configuration, and the trial that they add up to."""

from dataclasses import dataclass, field, replace
from itertools import accumulate
from statistics import fmean

from loadtune.records.config import Config, batches_in_flight
from loadtune.records.record import Trial, Work
from loadtune.search.statistics import block_means
from loadtune.system.usage import Cost

_KEPT_BATCH_TIMES = 64


def warm_up_batches(config: Config) -> int:
    """Batches that were queued before the loop began, and so say nothing about throughput."""
    return min(batches_in_flight(config), 2 * config.num_workers) or 1


def round_of(config: Config) -> int:
    """Workers deliver in bursts of this many batches."""
    return max(1, config.num_workers)


@dataclass
class Tally:
    """Each batch has the loop's wait for it, and the loop's own time after it."""

    config: Config
    waits: list[float] = field(default_factory=list)
    steps: list[float] = field(default_factory=list)
    receives: list[float] = field(default_factory=list)
    costs: list[Cost] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.steps)

    def add(self, wait: float, step: float, receive: float, cost: Cost) -> None:
        self.waits.append(wait)
        self.steps.append(step)
        self.receives.append(receive)
        self.costs.append(cost)

    @property
    def seconds(self) -> float:
        return sum(self.waits) + sum(self.steps)

    def windows(self, first: int, last: int, unit: int) -> list[float]:
        periods = map(float.__add__, self.waits[first:last], self.steps[first:last])
        return block_means(list(accumulate(periods, initial=0.0)), unit)

    def as_trial(self, first: int, last: int, unit: int) -> Trial:
        """Steady figures from the batches from `first` up to `last`."""
        span = slice(first, last)
        wait, step = fmean(self.waits[span]), fmean(self.steps[span])
        costs = self.costs[span]
        return Trial(
            config=self.config,
            batches=len(self),
            steady_seconds=wait + step,
            windows=tuple(self.windows(first, last, unit)),
            wait_seconds=wait,
            step_seconds=step,
            receive_seconds=fmean(self.receives[span]) if self.config.num_workers else None,
            batch_cpu_seconds=fmean(cost.cpu for cost in costs),
            batch_wait_seconds=fmean(cost.waiting for cost in costs),
            batch_seconds=tuple(
                round(cost.cpu + cost.waiting, 6) for cost in self.costs[:_KEPT_BATCH_TIMES]
            ),
        )


def scored(trial: Trial, work: Work, first: float, later: float) -> Trial:
    """`trial` with its times for a first and a later epoch, and the job that they make."""
    first, later = max(first, 1e-9), max(later, 1e-9)
    job = work.job_seconds(first, later)
    return replace(trial, first_epoch_seconds=first, later_epoch_seconds=later, job_seconds=job)
