"""Whether trials contradict the cost model, and which worker counts could then still win."""

from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

from loadtune.records.config import Config, settings_for
from loadtune.search.advisor import Advisor
from loadtune.search.model.cost_model import CostModel
from loadtune.search.model.statistics import TIE

# These were set on the simulator. Its busy cores slow work by up to 1.4, and its trials vary by 5%.
# The model is wrong if a trial takes this many times its first prediction,
SLOWDOWN = 1.6
# or if more workers take this many times as long as fewer.
_REVERSAL = 1.15
# A count this close to the best after one run is run again; the margin narrows with each run.
_CLOSE = 0.25
_MOST_RUNS = 5


class Contradiction(NamedTuple):
    """A way in which trials differ from the model. With a `size` over 1, noise cannot explain it,
    and nor can full cores or full storage, which only end the gain from more workers."""

    size: float
    description: str


class ModelErrors:
    """Compares each worker count's trials with the first prediction, which no trial corrected."""

    def __init__(self, advisor: Advisor, like: Config) -> None:
        """`like` is the best config with workers so far. Only its count is varied."""
        model = advisor.model
        self._advisor = advisor
        self._like = like
        self._first = CostModel(model.costs, advisor.space, model.compilation)
        self._first.spread = model.spread
        # A trial with no start-up ran in a larger pool, whose idle workers may have slowed it.
        sampled = [trial for trial in model.sampled if trial.startup_seconds]
        self._trials = [*sampled, *model.trials_of("num_workers")]
        # For each tried count, its time over the first prediction.
        self._slowdown: dict[int, float] = {}
        for trial in sampled:
            times = (trial.steady_seconds or 0) / self._first.shape(trial.config).steady
            self._slowdown[trial.config.num_workers] = max(1, times)
        # Whole batches say more than samples, and `like` more than other configs, so they go last.
        making = settings_for(like, "making")
        alike = (c for c in model.trials if c.num_workers and settings_for(c, "making") == making)
        for config in sorted(alike, key=lambda c: c == self.config_at(c.num_workers)):
            times = model.measured(config) / self._first.structural(config)
            self._slowdown[config.num_workers] = times
        self._slowed = sorted(n for n, times in self._slowdown.items() if times > _REVERSAL)

    def config_at(self, count: int) -> Config:
        return replace(self._like, num_workers=count)

    def seconds(self) -> dict[int, float]:
        """The job's seconds at each count that was tried."""
        return {count: self._best_case(count) for count in sorted(self._slowdown)}

    def largest(self) -> Contradiction:
        first = self._first
        slowdown = {1: 1.0} | self._slowdown
        found = [Contradiction(0.0, "")]
        paces = {n: slowdown[n] * first.shape(self.config_at(n)).steady for n in sorted(slowdown)}
        for fewer, more in combinations(paces, 2):
            size = min(paces[more] / paces[fewer], slowdown[more] / slowdown[fewer]) / _REVERSAL
            found.append(Contradiction(size, f"{more} workers deliver more slowly than {fewer}"))
        for trial in self._trials:
            count = trial.config.num_workers
            parts = first.parts(trial.config)
            usual_cpu = max(SLOWDOWN * (parts.cpu + parts.send), parts.wait / 4)
            uses_more_cpu = (trial.batch_cpu_seconds or 0.0) > usual_cpu
            if uses_more_cpu or not self._advisor.model.storage_pace(count):
                what = f"a count of {count} takes {slowdown[count]:.1f} times the first prediction"
                found.append(Contradiction(slowdown[count] / SLOWDOWN, what))
        return max(found)

    def open_counts(self, rivals: list[Config]) -> list[int]:
        """The counts worth a trial: untried ones that could beat `rivals`, or else close calls."""
        model = self._advisor.model
        timed = self.seconds()
        best = min([*timed.values(), *map(model.measured, rivals)])
        counts = range(1, min(3 * max(timed) - 1, model.work.batches) + 1)
        return self._hopeful_counts(counts, best) or self._close_counts(counts, best)

    def _hopeful_counts(self, counts: range, best: float) -> list[int]:
        """Untried counts that could win. Any below the first that was slowed come first."""
        hopeful = [
            count
            for count in counts
            if self._advisor.is_open(self.config_at(count))
            and self._best_case(count) < best / (1 + TIE)
            and not self._is_past_the_top(count)
        ]
        edge = min(self._slowed, default=0)
        below = [count for count in hopeful if count < edge]
        return below or [count for count in hopeful if count < 2 * hopeful[0]]

    def _close_counts(self, counts: range, best: float) -> list[int]:
        """Of the timed counts that are too close to call, those that have had the fewest runs."""
        advisor = self._advisor
        close: dict[int, int] = {}
        for count, seconds in self.seconds().items():
            config = self.config_at(count)
            runs = len(advisor.model.trials.get(config, ()))
            can_run = advisor.usable(config) if runs else advisor.is_open(config)
            margin = _CLOSE / max(1, runs) ** 0.5
            if count in counts and can_run and seconds < best * (1 + margin):
                close[count] = runs
        # With no rival, a count needs only its first run on whole batches.
        most_runs = _MOST_RUNS if len(close) > 1 else 1
        fewest = min(close.values(), default=0)
        return [count for count, runs in close.items() if runs == fewest and runs < most_runs]

    def _best_case(self, count: int) -> float:
        """The job's seconds as timed; or else if each worker beyond a tried count gained fully."""
        first = self._first.structural(self.config_at(count))
        if count in self._slowdown:
            return first * self._slowdown[count]
        # The costs behind the first prediction have their own noise.
        first *= min(1.0, *self._slowdown.values())
        below = max((n for n in self._slowdown if n < count), default=0)
        return max(first, self._best_case(below) * below / count) if below else first

    def _is_past_the_top(self, count: int) -> bool:
        """Whether the slowed counts below `count` gained nothing from the first to the last."""
        slowed = [n for n in self._slowed if n < count]
        if len(slowed) < 2:
            return False
        return self._best_case(slowed[-1]) * (1 + TIE) > self._best_case(slowed[0])
