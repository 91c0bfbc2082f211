"""Whether trials contradict the cost model, and which worker counts could then still win."""

from dataclasses import replace
from itertools import combinations

from loadtune.records.config import Config, settings_for
from loadtune.search.advisor import Advisor
from loadtune.search.model.cost_model import CostModel
from loadtune.search.model.statistics import TIE

# These were set on the simulator. Its busy cores slow work by up to 1.4, and its trials vary by 5%.
SLOWDOWN = 1.6
_REVERSAL = 1.15
# A count this close to the best after one run is run again; the margin narrows with each run.
_CLOSE = 0.25
_MOST_RUNS = 5


class ModelErrors:
    """Sets each count's trials against the first prediction, which knew of no contention."""

    def __init__(self, advisor: Advisor, like: Config) -> None:
        """`like` is the best with workers so far. Only its count is varied."""
        self._advisor = advisor
        self._like = like
        model = advisor.model
        first = self._first = CostModel(model.costs, advisor.space, model.compilation)
        first.spread = model.spread
        # Idle workers of a larger pool may be what slowed a sample.
        self._trials = [t for t in model.sampled if t.startup_seconds]
        self._slowdown = {
            t.config.num_workers: max(1, (t.steady_seconds or 0) / first.shape(t.config).steady)
            for t in self._trials
        }
        self._trials += model.trials_of("num_workers")
        # Whole batches say more than samples, and the settings at hand more than others.
        alike = (
            c for c in model.trials if settings_for(c, "making") == settings_for(like, "making")
        )
        for config in sorted(alike, key=lambda c: c == self.at(c.num_workers)):
            self._slowdown[config.num_workers] = model.measured(config) / first.structural(config)
        self._slowdown.pop(0, None)
        self._slowed = sorted(n for n, times in self._slowdown.items() if times > _REVERSAL)

    def at(self, count: int) -> Config:
        return replace(self._like, num_workers=count)

    def seconds(self) -> dict[int, float]:
        """The job at each count that was tried."""
        return {count: self._at_best(count) for count in sorted(self._slowdown)}

    def largest(self) -> tuple[float, str]:
        """Over 1, it is beyond noise, full cores and full storage: those only end the gain."""
        first = self._first
        slowdown = {1: 1.0} | self._slowdown
        found = [(0.0, "")]
        paces = {n: slowdown[n] * first.shape(self.at(n)).steady for n in sorted(slowdown)}
        for fewer, more in combinations(paces, 2):
            size = min(paces[more] / paces[fewer], slowdown[more] / slowdown[fewer]) / _REVERSAL
            found.append((size, f"{more} workers deliver more slowly than {fewer}"))
        for trial in self._trials:
            count = trial.config.num_workers
            parts = first.parts(trial.config)
            usual = max(SLOWDOWN * (parts.cpu + parts.send), parts.wait / 4)
            is_dearer = (trial.batch_cpu_seconds or 0.0) > usual
            if is_dearer or not self._advisor.model.storage_pace(count):
                what = f"a count of {count} takes {slowdown[count]:.1f} times the first prediction"
                found.append((slowdown[count] / SLOWDOWN, what))
        return max(found)

    def open_counts(self, rivals: list[Config]) -> list[int]:
        """Untried ones below the first that was slowed; then any others; then close calls."""
        advisor = self._advisor
        model = self._advisor.model
        timed = self.seconds()
        best = min([*timed.values(), *map(model.measured, rivals)])
        largest = max(timed)
        most = min(3 * largest - 1, model.work.batches)
        runs = {n: len(model.trials.get(self.at(n), ())) for n in range(1, most + 1)}
        new = [n for n in runs if advisor.is_open(self.at(n))]
        hopeful = (n for n in new if self._at_best(n) < best / (1 + TIE))
        if some := [n for n in hopeful if not self._is_past_the_top(n)]:
            edge = min(self._slowed, default=0)
            return [n for n in some if n < edge] or [n for n in some if n < 2 * some[0]]
        known = (n for n in timed if n in new or (runs.get(n) and advisor.usable(self.at(n))))
        close = [n for n in known if timed[n] < best * (1 + _CLOSE / (runs[n] or 1) ** 0.5)]
        fewest = min((runs[n] for n in close), default=0)
        return [n for n in close if runs[n] == fewest < (_MOST_RUNS if close[1:] else 1)]

    def _at_best(self, count: int) -> float:
        """As timed; or else, if each worker added to a tried count gained its full share."""
        first = self._first.structural(self.at(count))
        if count in self._slowdown:
            return first * self._slowdown[count]
        # The costs behind the first prediction have their own noise.
        first *= min(1.0, *self._slowdown.values())
        below = max((n for n in self._slowdown if n < count), default=0)
        return max(first, self._at_best(below) * below / count) if below else first

    def _is_past_the_top(self, count: int) -> bool:
        """Whether the slowed counts below it gained nothing from the first to the last."""
        slowed = [n for n in self._slowed if n < count]
        return bool(slowed[1:]) and self._at_best(slowed[-1]) * (1 + TIE) > self._at_best(slowed[0])
