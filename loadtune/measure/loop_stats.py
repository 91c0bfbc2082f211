"""Counts a loop's batches and its wait for them, for `DataLoader.stats()` and `run --every`."""

from typing import TYPE_CHECKING, Literal, NamedTuple

from loadtune.records.config import readers
from loadtune.system.clock import perf_counter

if TYPE_CHECKING:
    from loadtune.pipeline.stage import FetchedBatch

# Between two epochs, a loop is doing neither.
Activity = Literal["waiting", "stepping"] | None


class LoopTotals(NamedTuple):
    """A loop's counts so far, and the seconds in which it has waited for data and has stepped."""

    batches: int = 0
    samples: float = 0.0
    waiting: float = 0.0
    stepping: float = 0.0
    # The workers or threads that made the last batch.
    readers: int = 0
    hits: int = 0
    misses: int = 0

    def since(self, earlier: "LoopTotals") -> dict[str, float]:
        """The figures for the time since `earlier`. A rate of nothing is 0."""
        waiting = self.waiting - earlier.waiting
        seconds = waiting + self.stepping - earlier.stepping
        hits = self.hits - earlier.hits
        misses = self.misses - earlier.misses
        if min(hits, misses) < 0:
            # The cache has been replaced, and its counts with it.
            hits = self.hits
            misses = self.misses
        return {
            "batches": self.batches - earlier.batches,
            "samples_per_second": _ratio(self.samples - earlier.samples, seconds),
            "data_wait_share": min(1.0, _ratio(waiting, seconds)),
            "num_workers": self.readers,
            "cache_hit_rate": _ratio(hits, hits + misses),
        }


def _ratio(part: float, whole: float) -> float:
    return max(0.0, part / whole) if whole > 0 else 0.0


class LoopCounter:
    """Is told what a loader's loop is doing. Any thread may ask it for figures."""

    def __init__(self) -> None:
        # For the batches that come with no list of indices.
        self.batch_size = 1
        self._batches = 0
        self._samples = 0
        self._readers = 0
        # Waiting and stepping so far, then the activity and its start. They change as one.
        self._times: tuple[float, float, Activity, float] = (0.0, 0.0, None, 0.0)
        self._reported = LoopTotals()

    def begin(self, activity: Activity) -> None:
        now = perf_counter()
        self._times = (*self._seconds_until(now), activity, now)

    def count(self, fetched: "FetchedBatch") -> None:
        self._batches += 1
        self._samples += len(fetched.keys) if isinstance(fetched.keys, list) else self.batch_size
        self._readers = readers(fetched.config)

    def totals(self, hits: int, misses: int) -> LoopTotals:
        """The totals up to now, with these of the loader's caches."""
        waiting, stepping = self._seconds_until(perf_counter())
        return LoopTotals(
            self._batches, self._samples, waiting, stepping, self._readers, hits, misses
        )

    def take_stats(self, totals: LoopTotals) -> dict[str, float]:
        """The figures between the last call's `totals` and these."""
        earlier = self._reported
        self._reported = totals
        return totals.since(earlier)

    def _seconds_until(self, now: float) -> tuple[float, float]:
        waiting, stepping, activity, began = self._times
        if activity == "waiting":
            waiting += now - began
        elif activity == "stepping":
            stepping += now - began
        return waiting, stepping
