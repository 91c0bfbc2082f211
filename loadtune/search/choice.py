"""The answer, from whatever is known so far. There always is one."""

import math
import statistics
from dataclasses import replace

from loadtune.records.config import Config, changes_step, footprint, readers
from loadtune.records.record import Pick
from loadtune.search.advisor import Advisor, Among, near_best
from loadtune.search.model.cost_model import CostModel
from loadtune.search.model.statistics import TIE, clearly_faster, ratio

# These are rules of thumb, which the simulator and `make bench` check.
# Untried settings must promise this much more than measured ones.
_BENEFIT_OF_A_TRIAL = 1.06
_PREDICTED_LEAD = 1.15
_PREDICTED_LEAD_BESIDE_THREADS = 1.6
# A job this close to its step alone has nothing left for a loader to win.
_STEP_BOUND = 1.05
# Nor has one whose reading is this small a part, if workers would take cores from the step.
_CORE_BOUND = 0.15


def lead_needed(model: CostModel, config: Config) -> float:
    """To replace the user's settings, when either side is only predicted."""
    is_risky = model.step_is_threaded and config not in model.trials
    return _PREDICTED_LEAD_BESIDE_THREADS if is_risky else _PREDICTED_LEAD


class Chooser:
    """Weighs measured settings against predicted ones, and both against the user's own."""

    def __init__(self, advisor: Advisor) -> None:
        self._advisor = advisor
        self._model = advisor.model
        self._space = advisor.space

    def leaders(self, among: Among) -> list[Config]:
        """The settings that tie for the best time, lightest first."""
        advisor = self._advisor
        model = self._model
        baseline = self._space.baseline
        seconds = {config: self._seconds(config) for config in filter(among, advisor.ranking())}
        untried = {c: model.predict(c) for c in advisor.contenders(among) if self._is_foreseen(c)}
        if advisor.usable(baseline) and baseline not in seconds and among(baseline):
            untried[baseline] = model.predict(baseline)
        # Counts that contend have been run several times, so there the fastest simply wins.
        tie = advisor.tie - TIE * model.is_contradicted
        if untried and _BENEFIT_OF_A_TRIAL * min(untried.values()) < min(
            seconds.values(), default=float("inf")
        ):
            seconds = untried
            tie = tie / 2
        return near_best(seconds, seconds.__getitem__, tie)

    def _is_foreseen(self, config: Config) -> bool:
        """A lever whose gain only a trial can tell is never chosen without one."""
        model = self._model
        return all(
            on.is_predictable(model) or any(getattr(tried, on.field) for tried in model.trials)
            for on in self._space.levers_in(config)
        )

    def keep_or_beat(self, current: Config) -> Config:
        """For a running job, in which a move costs: `current` stays unless it has been beaten.
        The user's own settings win a tie with heavier ones."""
        near = near_best(self._advisor.ranking(), self._seconds, TIE)
        leader = current if current in near else min(near, key=self._seconds, default=current)
        return next((c for c in near if c in (leader, self._space.baseline)), leader)

    def predicted(self, config: Config) -> Pick:
        """For a running job, whose windows never make a confirmed speed-up."""
        predict = self._model.predict
        baseline = self._space.baseline
        if self._space.objection(baseline):
            return Pick(config=config)
        speedup = predict(baseline) / predict(config)
        return Pick(config=config, speedup=speedup, predicted=config != baseline)

    def pick(self, among: Among) -> Pick:
        baseline = self._space.baseline
        if not self._advisor.usable(baseline):
            config = next(iter(self.leaders(among)), baseline)
            known = config in self._model.trials
            return Pick(config=config, job_seconds=self._reported(config), predicted=not known)
        config = next(filter(self._beats_baseline, self.leaders(among)), baseline)
        pick = Pick(config=config, job_seconds=self._reported(config))
        if config == baseline:
            return replace(pick, speedup=1.0, predicted=config not in self._model.trials)
        if not {config, baseline} <= self._model.trials.keys():
            speedup = self._reported(baseline) / self._reported(config)
            return replace(pick, speedup=speedup, predicted=True)
        speedup, error = ratio(self._reported_runs(baseline), self._reported_runs(config))
        return replace(pick, speedup=speedup, speedup_error=error)

    def is_step_bound(self, config: Config) -> bool:
        """Whether a trial ran at the step's own pace, so that no loader could do better."""
        model = self._model
        floor = model.floor(config)
        if config not in model.trials or not floor:
            return False
        job = model.measured(config) - model.parts(config).setup
        last = model.trials[config][-1]
        stepping = (last.step_seconds or 0.0) * model.work.total_batches
        # With no reader beside it, the trial's step is the step alone. So that has two timings.
        alone = stepping if not readers(config) else min(floor, stepping)
        return job <= self._step_bound(config) * alone

    def looks_step_bound(self, config: Config) -> bool:
        """The same, as predicted."""
        return self._model.predict(config) <= self._step_bound(config) * self._model.floor(config)

    def _step_bound(self, config: Config) -> float:
        """How many times its step alone a job may take, and still be called step-bound."""
        costs = self._model.costs
        if readers(config) or not self._model.step_fills_cores:
            return _STEP_BOUND
        return _STEP_BOUND + min(_CORE_BOUND, costs.batch_cpu / (costs.step or 1.0))

    def runs(self, config: Config) -> list[float]:
        confirming = self._runs_in(config, "confirm") if self.cache_went_warm() else []
        return confirming or self._runs_in(config, None)

    def cache_went_warm(self) -> bool:
        """Whether later trials had to read samples again, which makes the first look slow."""
        return len({trial.fresh for trials in self._model.trials.values() for trial in trials}) > 1

    def _runs_in(self, config: Config, phase: str | None) -> list[float]:
        trials = self._model.trials.get(config, ())
        return [trial.job_seconds or 0.0 for trial in trials if phase in (None, trial.phase)]

    def _seconds(self, config: Config) -> float:
        return statistics.median(self.runs(config))

    def _reported_runs(self, config: Config) -> list[float]:
        """The run that made settings the winner was likelier than not a lucky one."""
        confirming = self._runs_in(config, "confirm")
        return confirming if len(confirming) > 1 else self.runs(config)

    def _reported(self, config: Config) -> float:
        runs = self._reported_runs(config)
        return statistics.median(runs) if runs else self._model.predict(config)

    def _beats_baseline(self, config: Config) -> bool:
        """Heavier settings must be faster beyond noise. Lighter ones must be no slower."""
        model = self._model
        baseline = self._space.baseline
        if config == baseline:
            return True
        lead = self._reported(baseline) / self._reported(config)
        expected = model.structural(baseline) / model.structural(config)
        if self.is_step_bound(config) and not changes_step(config):
            # It cannot be slower. So where one noisy run is all there is, the model has a say too.
            gains = math.sqrt(lead * expected) > 1 + TIE
            return lead >= 1 and (gains or footprint(config) < footprint(baseline))
        if not {config, baseline} <= model.trials.keys():
            return lead > lead_needed(model, config)
        if footprint(config) < footprint(baseline):
            return lead >= 1 - TIE / 2
        theirs = self.runs(baseline)
        ours = self.runs(config)
        # A gain that the model foresaw, and that every pair of runs then showed, is not noise.
        foreseen = min(lead, expected) > 1 + TIE and min(len(theirs), len(ours)) > 1
        swept = all(one > other for one, other in zip(theirs, ours, strict=False))
        return lead > 1 and ((foreseen and swept) or clearly_faster(theirs, ours))
