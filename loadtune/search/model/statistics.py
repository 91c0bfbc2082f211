"""Medians, spreads and ratios of repeated timings."""

import math
import statistics
from collections.abc import Sequence

# Configs this close to the best count as equal, and the lightest of them wins.
TIE = 0.03
# The same where there is no step, and only the delivery of batches is timed.
DELIVERY_TIE = 0.10
# Runs of one config that differ by more than this are noisy.
NOISY = 0.10
# How long a trial is timed at the least, and how long a reader takes over a part of a batch.
SHORTEST_WINDOW_SECONDS = 0.25
EXCERPT_SECONDS = 0.2
# Stopping workers takes about half as long as starting them, where only that was timed.
WITH_STOPPING = 1.5
# A running job is judged by its last few windows, whose median two wild ones cannot move.
KEPT_WINDOWS = 5
# A gain of fewer standard errors than this is a tie.
_CLEAR_ERRORS = 1.65
# With this many runs side by side, they are also compared pair by pair.
_LEAST_PAIRS = 3
# A run that takes this many times as long as any other has stalled.
_STALL = 1.4
# Two runs can agree by luck, so no timing is trusted to better than this.
_LEAST_ERROR = 0.005


def variation(values: Sequence[float]) -> float:
    """Standard deviation over mean; 0 for a single value."""
    if len(values) < 2 or not any(values):
        return 0.0
    mean = sum(values) / len(values)
    return math.sqrt(sum((value - mean) ** 2 for value in values) / (len(values) - 1)) / mean


def relative_error(values: Sequence[float]) -> float:
    """The standard error of the mean, as a share of the mean."""
    return max(_LEAST_ERROR, variation(values) / math.sqrt(len(values)))


def ratio(slow: Sequence[float], fast: Sequence[float]) -> tuple[float, float | None]:
    """The ratio of medians, and its standard error, which takes two runs on each side."""
    value = statistics.median(slow) / statistics.median(fast)
    if min(len(slow), len(fast)) < 2:
        return value, None
    return value, value * math.hypot(relative_error(slow), relative_error(fast))


def clearly_faster(slow: Sequence[float], fast: Sequence[float]) -> bool:
    """Whether `fast` beats `slow` beyond noise. Runs at the same index were taken side by side."""
    value, error = ratio(_without_stall(slow), _without_stall(fast))
    if error is None:
        return math.log(value) > NOISY
    error /= value
    if len(slow) == len(fast) >= _LEAST_PAIRS:
        # Pairs cancel a drift in the machine's speed, and one wild run cannot hide a clean sweep.
        pairs = [one / other for one, other in zip(slow, fast, strict=True)]
        error = 0.0 if min(pairs) > 1 + TIE else min(error, relative_error(pairs))
    return math.log(value) > max(TIE, _CLEAR_ERRORS * error)


def _without_stall(runs: Sequence[float]) -> Sequence[float]:
    """`runs` less the slowest, if at least two others agree that it was a stall."""
    *others, slowest = sorted(runs)
    return others if len(others) > 1 and slowest > _STALL * others[-1] else runs


def block_means(times: Sequence[float], unit: int, most: int = 8) -> list[float]:
    """Seconds per batch in up to `most` equal blocks of arrival `times`.

    Workers deliver in bursts of `unit`, so each block holds whole bursts.
    """
    size = max(1, math.ceil((len(times) - 1) // unit / most)) * unit
    return [(times[end] - times[end - size]) / size for end in range(size, len(times), size)]
