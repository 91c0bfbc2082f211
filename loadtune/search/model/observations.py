"""What trials show of a job, beyond how long it took."""

import math
import statistics
from collections.abc import Callable, Iterable
from typing import NamedTuple

from loadtune.records.record import Costs, Trial
from loadtune.search.model.statistics import variation

# These are rules of thumb, clear of the tenth by which the simulator's ordinary batches vary.
# A slow batch takes this many times the usual, and this many seconds more.
_SLOW_BATCH = 2.0
_SLOW_BATCH_SECONDS = 0.03
# Batches whose times vary by more than this share are uneven.
_UNEVEN = 0.3
# Storage is full when reads wait this many times as long, and that is this share of a batch.
_SATURATED = 1.2
_SATURATED_SHARE = 0.15


class BatchSpread(NamedTuple):
    """How much batches differ in cost."""

    # The share of batches that are much slower than the rest, and the mean time of those.
    slow_share: float = 0.0
    slow_seconds: float = 0.0
    # Whether they differ enough for a deeper queue to matter.
    is_uneven: bool = False


def costs_in(trial: Trial, **known: float | None) -> Costs:
    """The costs that a window of a running job shows, with others that are already `known`."""
    cpu = trial.batch_cpu_seconds or 0.0
    wait = trial.batch_wait_seconds or 0.0
    return Costs(batch_cpu=cpu, batch_wait=wait, step=trial.step_seconds or 0.0, **known)


def weighted_mean(pairs: Iterable[tuple[float, float]], default: float) -> float:
    """The mean of (weight, value) pairs, or `default` if there are none."""
    weighed = list(pairs)
    if not weighed:
        return default
    total = sum(weight for weight, _ in weighed)
    return sum(weight * value for weight, value in weighed) / total


def near(
    count: int, trials: list[Trial], figure: Callable[[Trial], float | None], guess: float
) -> float:
    """Estimates a figure at `count` workers, mostly from the trials at the nearest counts."""
    pairs = []
    for trial in trials:
        value = figure(trial)
        if value is not None:
            doublings = abs(math.log2(trial.config.num_workers / count))
            pairs.append(((0.5 + doublings) ** -2, value))
    return weighted_mean(pairs, guess)


def storage_pace(count: int, trials: list[Trial], alone: float) -> float:
    """Seconds per batch at which storage is full, or 0.

    It is full when a read waits longer among many readers than it does `alone`.
    """

    def pace_if_full(trial: Trial) -> float | None:
        workers = trial.config.num_workers
        wait = trial.batch_wait_seconds or 0.0
        batch = wait + (trial.batch_cpu_seconds or 0.0)
        if workers > 1 and wait > _SATURATED * alone and wait - alone > _SATURATED_SHARE * batch:
            return min(batch / workers, trial.steady_seconds or math.inf)
        return None

    return near(count, trials, pace_if_full, 0.0)


def shards_in(trial: Trial) -> int:
    """How many equal shards an iterable dataset has, or 0 if the trial does not show it.

    A worker with one shard more than another gives one shard's batches more.
    """
    if not trial.whole_epoch or not trial.worker_batches:
        return 0
    most = max(trial.worker_batches)
    fewest = min(trial.worker_batches)
    if most < max(1.5 * fewest, fewest + 2):
        return 0
    return round(sum(trial.worker_batches) / (most - fewest))


def batch_spread(trials: list[Trial], unthreaded: list[Trial]) -> BatchSpread:
    """How the batches of `trials` vary. Slow ones are counted only in the `unthreaded` trials."""
    slow = []
    count = 0
    for seconds in map(_settled_batches, unthreaded):
        if len(seconds) >= 4:
            usual = statistics.median(seconds)
            limit = max(_SLOW_BATCH * usual, usual + _SLOW_BATCH_SECONDS)
            slow += [each for each in seconds if each > limit]
            count += len(seconds)
    if len(slow) >= 2:
        return BatchSpread(len(slow) / count, statistics.fmean(slow), is_uneven=True)
    usual_variation = statistics.median(variation(_settled_batches(trial)) for trial in trials)
    return BatchSpread(is_uneven=usual_variation > _UNEVEN)


def _settled_batches(trial: Trial) -> tuple[float, ...]:
    """The batches' times without each reader's first, which is slow for passing reasons."""
    return trial.batch_seconds[max(1, trial.config.num_workers) :]
