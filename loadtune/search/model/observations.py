"""What trials show of a job, beyond how long it took."""

import math
import statistics
from collections.abc import Callable, Iterable

from loadtune.records.record import Costs, Trial
from loadtune.search.model.statistics import variation

# Rule of thumb: clear of the tenth by which the simulator's ordinary batches vary.
_SLOW_BATCH = 2.0
_UNEVEN = 0.3
_SATURATED = 1.2


def costs_in(trial: Trial, **known: float | None) -> Costs:
    """Those that a window of a running job shows, with others that are `known`."""
    cpu = trial.batch_cpu_seconds or 0.0
    wait = trial.batch_wait_seconds or 0.0
    return Costs(batch_cpu=cpu, batch_wait=wait, step=trial.step_seconds or 0.0, **known)


def weighted(pairs: Iterable[tuple[float, float]], guess: float) -> float:
    weighed = list(pairs)
    total = sum(weight for weight, _ in weighed)
    return sum(weight * value for weight, value in weighed) / total if weighed else guess


def near(
    count: int, trials: list[Trial], figure: Callable[[Trial], float | None], guess: float
) -> float:
    """A figure at `count` workers, mostly from the trials at the nearest counts."""
    known = [(t.config.num_workers, value) for t in trials if (value := figure(t)) is not None]
    return weighted((((0.5 + abs(math.log2(n / count))) ** -2, v) for n, v in known), guess)


def storage_pace(count: int, trials: list[Trial], alone: float) -> float:
    """Storage is full when a read waits longer among many readers than it does `alone`."""

    def pace_if_full(trial: Trial) -> float | None:
        workers = trial.config.num_workers
        wait = trial.batch_wait_seconds or 0.0
        lane = wait + (trial.batch_cpu_seconds or 0.0)
        is_full = workers > 1 and wait > _SATURATED * alone and wait - alone > 0.15 * lane
        return min(lane / workers, trial.steady_seconds or math.inf) if is_full else None

    return near(count, trials, pace_if_full, 0.0)


def shards_in(trial: Trial) -> int:
    """Workers with one shard and with two show how many equal shards there are. 0 if unknown."""
    shares = trial.worker_batches
    if not trial.whole_epoch or not shares or max(shares) < max(1.5 * min(shares), min(shares) + 2):
        return 0
    return round(sum(shares) / (max(shares) - min(shares)))


def are_uneven(trials: list[Trial]) -> bool:
    """Whether batches differ enough in cost for a deeper queue to matter."""
    return statistics.median(variation(_settled_batches(trial)) for trial in trials) > _UNEVEN


def slow_tail(trials: Iterable[Trial]) -> tuple[float, float]:
    """The share of batches that are much slower than the rest of their trial, and their time."""
    slow = []
    count = 0
    for seconds in map(_settled_batches, trials):
        if len(seconds) >= 4:
            usual = statistics.median(seconds)
            slow += [s for s in seconds if s > _SLOW_BATCH * usual and s > usual + 0.03]
            count += len(seconds)
    return (len(slow) / count, statistics.fmean(slow)) if len(slow) >= 2 else (0.0, 0.0)


def _settled_batches(trial: Trial) -> tuple[float, ...]:
    """A reader's first batch is slow for reasons that do not last."""
    return trial.batch_seconds[max(1, trial.config.num_workers) :]
