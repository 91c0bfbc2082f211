"""Picks a winner from whatever is known so far, measured or predicted."""

import math
import statistics
from dataclasses import replace

from loadtune.records.config import Config, changes_step, footprint, readers
from loadtune.records.record import Pick
from loadtune.search.advisor import Advisor, ConfigFilter, near_best
from loadtune.search.model.cost_model import CostModel
from loadtune.search.model.statistics import TIE, clearly_faster, ratio

# These are rules of thumb, which the simulator and `make bench` check.
# A runner-up this close may be the real winner.
CLOSE = 0.08
# An untried config must be predicted to beat every measured one by this much.
_UNTRIED_LEAD = 1.06
# To replace the user's config, where either side is only predicted.
_PREDICTED_LEAD = 1.15
_PREDICTED_LEAD_BESIDE_THREADS = 1.6
# A job this close to its step alone has nothing left for a loader to win.
_STEP_BOUND = 1.05
# Nor has one whose reading is this small a part, if workers would take cores from the step.
_CORE_BOUND = 0.15


def lead_needed(model: CostModel, config: Config) -> float:
    """How many times as fast `config` must be predicted to be, to replace the user's."""
    is_risky = model.step_is_threaded and config not in model.trials
    return _PREDICTED_LEAD_BESIDE_THREADS if is_risky else _PREDICTED_LEAD


class Chooser:
    """Weighs measured configs against predicted ones, and both against the user's own."""

    def __init__(self, advisor: Advisor) -> None:
        self._advisor = advisor
        self._model = advisor.model
        self._space = advisor.space

    def pick(self, among: ConfigFilter) -> Pick:
        """The first leader that beats the user's config, or else that, with its speed-up."""
        baseline = self._space.baseline
        tried = self._model.trials.keys()
        if not self._advisor.usable(baseline):
            config = self.leader(among)
            seconds = self._reported(config)
            return Pick(config=config, job_seconds=seconds, predicted=config not in tried)
        config = next(filter(self._beats_baseline, self.leaders(among)), baseline)
        pick = Pick(config=config, job_seconds=self._reported(config))
        if config == baseline:
            return replace(pick, speedup=1.0, predicted=config not in tried)
        if config not in tried or baseline not in tried:
            speedup = self._reported(baseline) / self._reported(config)
            return replace(pick, speedup=speedup, predicted=True)
        speedup, error = ratio(self.reported_runs(baseline), self.reported_runs(config))
        ran_whole_epoch = self._model.trials[config][-1].whole_epoch
        if self._model.later_epochs_are_predicted(config, ran_whole_epoch):
            return replace(pick, speedup=speedup, predicted=True)
        return replace(pick, speedup=speedup, speedup_error=error)

    def leader(self, among: ConfigFilter) -> Config:
        """The lightest of the leaders, or the user's config if there are none."""
        return next(iter(self.leaders(among)), self._space.baseline)

    def leaders(self, among: ConfigFilter) -> list[Config]:
        """The configs that tie for the best time, lightest first."""
        advisor = self._advisor
        model = self._model
        baseline = self._space.baseline
        measured = {config: self._seconds(config) for config in filter(among, advisor.ranking())}
        untried = {c: model.predict(c) for c in advisor.contenders(among) if self._is_foreseen(c)}
        if advisor.usable(baseline) and baseline not in measured and among(baseline):
            untried[baseline] = model.predict(baseline)
        tie = advisor.tie
        if model.is_contradicted:
            # Counts that contend have been run several times, so there the fastest simply wins.
            tie -= TIE
        best_measured = min(measured.values(), default=math.inf)
        if untried and _UNTRIED_LEAD * min(untried.values()) < best_measured:
            return near_best(untried, untried.__getitem__, tie / 2)
        return near_best(measured, measured.__getitem__, tie)

    def keep_or_beat(self, current: Config) -> Config:
        """The best measured config for a running job: `current`, unless it has been beaten.

        The user's own config wins a tie with heavier ones.
        """
        near = near_best(self._advisor.ranking(), self._seconds, TIE)
        leader = current if current in near else min(near, key=self._seconds, default=current)
        return next((c for c in near if c in (leader, self._space.baseline)), leader)

    def predicted(self, config: Config) -> Pick:
        """`config` with a predicted speed-up, since a running job's windows never confirm one."""
        predict = self._model.predict
        baseline = self._space.baseline
        if self._space.objection(baseline):
            return Pick(config=config)
        speedup = predict(baseline) / predict(config)
        return Pick(config=config, speedup=speedup, predicted=config != baseline)

    def is_step_bound(self, config: Config) -> bool:
        """Whether a trial ran at the step's own pace, so that no loader could do better."""
        model = self._model
        floor = model.floor(config)
        if config not in model.trials or not floor:
            return False
        job = model.measured(config) - model.parts(config).setup
        last = model.trials[config][-1]
        stepping = (last.step_seconds or 0.0) * model.work.total_batches
        # With no reader beside it, the trial's step is itself a timing of the step alone.
        alone = min(floor, stepping) if readers(config) else stepping
        return job <= self._step_bound(config) * alone

    def looks_step_bound(self, config: Config) -> bool:
        """Whether `config` is predicted to run at the step's own pace."""
        return self._model.predict(config) <= self._step_bound(config) * self._model.floor(config)

    def runs(self, config: Config) -> list[float]:
        """The job's seconds in each trial of `config` that can be compared with other configs'.

        Once trials have had to read samples again, those on fresh ones look slow.
        """
        trials = self._model.trials.get(config, [])
        warm = [trial for trial in trials if not trial.fresh]
        return [trial.job_seconds or 0.0 for trial in warm or trials]

    def reported_runs(self, config: Config) -> list[float]:
        """The runs behind a reported time: only the confirming ones, if there are several."""
        confirming = self._advisor.confirming_runs(config)
        return confirming if len(confirming) > 1 else self._all_runs(config)

    def ran_only_cold(self, config: Config) -> bool:
        """Whether every trial of `config` read fresh samples, and some other trial did not."""
        tried = self._model.trials
        went_warm = any(not trial.fresh for trials in tried.values() for trial in trials)
        return went_warm and all(trial.fresh for trial in tried[config])

    def _is_foreseen(self, config: Config) -> bool:
        """Whether each lever in `config` has been tried, or has a gain that can be predicted."""
        model = self._model
        return all(
            on.is_predictable(model) or any(getattr(tried, on.field) for tried in model.trials)
            for on in self._space.levers_in(config)
        )

    def _step_bound(self, config: Config) -> float:
        """How many times its step alone a job may take, and still be called step-bound."""
        costs = self._model.costs
        if readers(config) or not self._model.step_fills_cores:
            return _STEP_BOUND
        return _STEP_BOUND + min(_CORE_BOUND, costs.batch_cpu / (costs.step or 1.0))

    def _all_runs(self, config: Config) -> list[float]:
        return self.runs(config) + self._advisor.confirming_runs(config)

    def _seconds(self, config: Config) -> float:
        return statistics.median(self.runs(config))

    def _reported(self, config: Config) -> float:
        runs = self.reported_runs(config)
        return statistics.median(runs) if runs else self._model.predict(config)

    def _beats_baseline(self, config: Config) -> bool:
        """Whether `config` should replace the user's.

        A heavier one must be faster beyond noise. A lighter one must be no slower.
        """
        model = self._model
        baseline = self._space.baseline
        if config == baseline:
            return True
        lead = self._reported(baseline) / self._reported(config)
        expected = model.structural(baseline) / model.structural(config)
        is_lighter = footprint(config) < footprint(baseline)
        if self.is_step_bound(config) and not changes_step(config):
            # It cannot be slower. So where one noisy run is all there is, the model has a say too.
            gains = math.sqrt(lead * expected) > 1 + TIE
            return lead >= 1 and (gains or is_lighter)
        if config not in model.trials or baseline not in model.trials:
            return lead > lead_needed(model, config)
        if is_lighter:
            return lead >= 1 - TIE / 2
        theirs = self._all_runs(baseline)
        ours = self._all_runs(config)
        # A gain that the model foresaw, and that every pair of runs then showed, is not noise.
        was_foreseen = min(lead, expected) > 1 + TIE and min(len(theirs), len(ours)) > 1
        won_every_pair = all(one > other for one, other in zip(theirs, ours, strict=False))
        return lead > 1 and ((was_foreseen and won_every_pair) or clearly_faster(theirs, ours))
