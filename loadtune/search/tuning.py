"""The search from first trial to confirmed pick, within a budget."""

import statistics
from collections.abc import Callable
from dataclasses import astuple, replace

from loadtune.records.config import Config, footprint, is_stock
from loadtune.records.findings import Finding
from loadtune.records.hazard import Hazard
from loadtune.records.record import Phase, Pick, Trial
from loadtune.search.advisor import Advisor, lightest_near_best
from loadtune.search.statistics import TIE, clearly_faster, ratio

Measure = Callable[[Config], Trial]
# Returns why a configuration must not be recommended, or None. It may be slow.
Vet = Callable[[Config], Finding | None]

# Each lever beyond workers and prefetch adds to both.
_SEARCH_TRIALS = 6
_ALL_TRIALS = 12
_LEAST_ROUNDS = 2
_MOST_ROUNDS = 5
# A runner-up this close may be the real winner.
_CLOSE = 0.08
# The lead that it takes to replace a baseline that was too costly to run.
_PREDICTED_LEAD = 1.25
_FURTHER = 1.4
_STILL_WAITING = 0.15
# The search leaves the rest of the budget for confirming.
_SEARCH_SHARE = 0.6
# Past this part of the budget, only work that the answer needs is done.
_LEISURE_SHARE = 0.3
# Nor does a short job get much more of that work than it would take to run.
_LEISURE_JOBS = 6
_LEAST_LEISURE_SECONDS = 2.0
_CHEAP_TRIAL_SECONDS = 1.0


class Tuning:
    """`clock` gives the seconds of `budget` used so far."""

    def __init__(
        self,
        advisor: Advisor,
        measure: Measure,
        *,
        budget: float,
        clock: Callable[[], float],
        vet: Vet = lambda config: None,
    ) -> None:
        self.advisor, self.model, self.space = advisor, advisor.model, advisor.space
        self._measure, self._budget, self._clock, self._vet = measure, budget, clock, vet
        self.trials: list[Trial] = []
        self.objections: list[Finding] = []
        self.out_of_time = False
        self._confirmed: dict[Config, list[float]] = {}
        self._extra_levers = sum(astuple(self.space.levers))

    def run(self) -> None:
        # Optuna is imported here, so that workers and the live loader never pay for it.
        from loadtune.search.study import run_study

        trials = _SEARCH_TRIALS + 2 * self._extra_levers
        run_study(self._propose, lambda config: self._try(config, "search"), trials)
        self._confirm(self._finalists())

    def picks(self) -> tuple[Pick, Pick]:
        """The best settings, and the best that the stock loader can express."""
        done = [config for config in self._confirmed if self.advisor.usable(config)]
        if not done and not self.advisor.usable(self.space.baseline):
            # The user's own settings cannot stand, so an unconfirmed answer is better than none.
            done = [c for c in self.advisor.ranking() if not self._needs_vetting(c)]
        best = self._choose(done)
        return best, best if is_stock(best.config) else self._choose(list(filter(is_stock, done)))

    def aside(self, config: Config) -> Trial | None:
        """Measures settings that are not candidates, if there is time to spare."""
        if self._clock() + 2 * self.model.trial_seconds(config) > self._leisure():
            return None
        self.trials.append(self._measure(config))
        return self.trials[-1]

    def _try(self, config: Config, phase: Phase) -> Trial:
        trial = replace(self._measure(config), phase=phase)
        self.trials.append(trial)
        self.out_of_time |= not trial.at_fault
        if trial.at_fault:
            self.advisor.learn(trial)
        return trial

    def _leisure(self) -> float:
        job = min(map(self.model.measured, self.model.trials), default=0.0)
        return min(_LEISURE_SHARE * self._budget, max(_LEAST_LEISURE_SECONDS, _LEISURE_JOBS * job))

    def _propose(self) -> Config | None:
        if self.out_of_time:
            return None
        if not self.trials and self.advisor.usable(Config()):
            return Config()
        left = _SEARCH_SHARE * self._budget - self._clock()

        def affordable(config: Config) -> bool:
            return config in self.model.trials or self.model.trial_seconds(config) <= left

        # What the stock loader can do is a second answer, so it gets its own search.
        for among in (affordable, lambda config: affordable(config) and is_stock(config)):
            if config := self.advisor.worth_trying(among):
                return config
        if self.advisor.worth_trying(lambda config: True):
            self.out_of_time = True
        return self._witness(left) or self._one_step_further()

    def _one_step_further(self) -> Config | None:
        """If the loop still waits and there is time to spare, checks the model on more workers."""
        ranking = [config for config in self.advisor.ranking() if config.num_workers]
        if not ranking or ranking[0] != self.advisor.ranking()[0]:
            return None
        best, most = ranking[0], max(config.num_workers for config in ranking)
        more = [c for c in self.advisor.untried() if c.num_workers >= _FURTHER * most]
        waits = self.model.trials[best][-1].wait_share or 0.0
        if not more or best.num_workers < most or waits < _STILL_WAITING:
            return None
        config = min(more, key=self.model.predict)
        confirming = sum(map(self.model.trial_seconds, (best, self.space.baseline)))
        done = self._clock() + self.model.trial_seconds(config) + _LEAST_ROUNDS * confirming
        close = self.model.predict(config) < (1 + _CLOSE) * self.model.measured(best)
        return config if close and done < self._leisure() else None

    def _witness(self, left: float) -> Config | None:
        """Workers that are sure to lose still get one cheap trial, so the report can show it."""
        untried = [config for config in self.advisor.untried() if config.num_workers]
        if not untried or any(trial.config.num_workers for trial in self.trials):
            return None
        config = lightest_near_best(untried, self.model.predict, TIE)
        return (
            config if self.model.trial_seconds(config) < min(left, _CHEAP_TRIAL_SECONDS) else None
        )

    def _needs_vetting(self, config: Config) -> bool:
        return self.space.work.iterable and config.num_workers > 1

    def _finalists(self) -> list[Config]:
        while True:
            finalists = self._shortlist()
            objections = ((config, self._vet(config)) for config in finalists)
            config, cause = next(((c, o) for c, o in objections if o), (Config(), None))
            if cause is None:
                return finalists
            self.objections.append(cause)
            self.advisor.failed |= {
                tried for tried in self.model.trials if tried.num_workers == config.num_workers
            }
            if cause.code == "unverified-shards":
                self.space.hazards.append(Hazard(cause, max_workers=1, harmful=False))

    def _shortlist(self) -> list[Config]:
        ranking, baseline, seconds = (
            self.advisor.ranking(),
            self.space.baseline,
            self.model.measured,
        )
        chosen: list[Config] = []
        if ranking:
            chosen = [lightest_near_best(ranking, seconds, self.advisor.tie), ranking[0]]
            if chosen[0] == chosen[1]:
                limit = seconds(ranking[0]) * (1 + _CLOSE)
                close = [config for config in ranking[1:] if seconds(config) < limit]
                chosen += sorted(close, key=footprint)[:1]
            # The runner-up is at most a few percent better, which is not worth a long wait.
            rounds = _LEAST_ROUNDS * sum(map(self.model.trial_seconds, {*chosen, baseline}))
            if self.space.work.iterable or self._clock() + rounds > _LEISURE_SHARE * self._budget:
                chosen = chosen[:1]
            if (stock := list(filter(is_stock, ranking))) and not is_stock(chosen[0]):
                chosen.append(lightest_near_best(stock, seconds, self.advisor.tie))
            if self._cache_went_warm() and Config() in ranking:
                chosen.append(Config())
        if self.advisor.usable(baseline):
            chosen.append(baseline)
        return list(dict.fromkeys(chosen))

    def _cache_went_warm(self) -> bool:
        """Whether later trials had to read samples again, which makes the first look slow."""
        return len({trial.fresh for trial in self.trials if trial.job_seconds}) > 1

    def _confirm(self, finalists: list[Config]) -> None:
        baseline = self.space.baseline
        if len(finalists) == 1 and finalists[0] in self.model.trials:
            self._confirmed[finalists[0]] = [self.model.measured(finalists[0])]
            return
        running = self._affordable(finalists)
        for done in range(_MOST_ROUNDS):
            running = [config for config in running if self.advisor.usable(config)]
            seconds = sum(map(self.model.trial_seconds, running))
            needed = done < _LEAST_ROUNDS
            room = len(self.trials) + len(running) <= _ALL_TRIALS + 4 * self._extra_levers
            if not needed and (self._is_clear(running) or not room):
                return
            if self._clock() + seconds > (self._budget if needed else self._leisure()):
                self.out_of_time |= needed
                return
            # Alternating the order cancels a steady drift, such as a warming cache.
            for config in running[:: -1 if done % 2 else 1]:
                if (measured := self._try(config, "confirm").job_seconds) is not None:
                    self._confirmed.setdefault(config, []).append(measured)
            if done and (losers := self._losers(running)):
                running = [c for c in running if c not in losers or c == baseline]

    def _affordable(self, finalists: list[Config]) -> list[Config]:
        """Drops the costliest until two rounds fit. A dropped baseline is predicted instead."""
        left, running = self._budget - self._clock(), list(finalists)
        baseline, cost = self.space.baseline, self.model.trial_seconds
        while len(running) > 1 and _LEAST_ROUNDS * sum(map(cost, running)) > left:
            costliest = max(running[1:], key=cost)
            hopeless = self.model.predict(baseline) > 2 * self.model.predict(running[0])
            others = [config for config in running[1:] if config != baseline]
            if costliest == baseline and not hopeless:
                if not others:
                    break
                costliest = max(others, key=cost)
            running.remove(costliest)
        return running

    def _losers(self, running: list[Config]) -> list[Config]:
        runs = [self._confirmed[config] for config in running if config in self._confirmed]
        best = min(runs, key=statistics.median, default=[])
        return [
            c for c in running if c in self._confirmed and clearly_faster(self._confirmed[c], best)
        ]

    def _is_clear(self, running: list[Config]) -> bool:
        runs = [self._confirmed[config] for config in running if config in self._confirmed]
        best = min(runs, key=statistics.median, default=[])
        for other in runs:
            value, error = ratio(other, best)
            steady = error is not None and error / value < TIE / 2
            precise = error is not None and error / value < 2 * TIE
            if other is not best and not (steady or (precise and clearly_faster(other, best))):
                return False
        return True

    def _runs(self, config: Config) -> list[float]:
        """Every comparable run decides the pick. The reported speed-up uses confirm runs only."""
        if self._cache_went_warm() and config in self._confirmed:
            return self._confirmed[config]
        return [trial.job_seconds or 0.0 for trial in self.model.trials[config]]

    def _seconds(self, config: Config) -> float:
        return statistics.median(self._runs(config))

    def _choose(self, configs: list[Config]) -> Pick:
        baseline = self.space.baseline
        can_stand = self.advisor.usable(baseline)
        if configs:
            limit = min(map(self._seconds, configs)) * (1 + self.advisor.tie)
            for config in sorted(configs, key=footprint):
                if self._seconds(config) <= limit and (not can_stand or self._beats(config)):
                    return self._pick(config, can_stand)
        if can_stand:
            return self._pick(baseline, can_stand)
        safe = [config for config in self.space.allowed() if is_stock(config)]
        return Pick(config=min(filter(self.advisor.usable, safe), key=footprint, default=baseline))

    def _beats(self, config: Config) -> bool:
        """Heavier settings must be faster beyond noise. Lighter ones must be no slower."""
        baseline = self.space.baseline
        if config == baseline:
            return True
        if baseline not in self._confirmed:
            return self.model.predict(baseline) > _PREDICTED_LEAD * self._seconds(config)
        confirmed = ratio(self._confirmed[baseline], self._confirmed[config])[0]
        if footprint(config) < footprint(baseline):
            return confirmed >= 1 - TIE / 2
        return confirmed > 1 and clearly_faster(self._runs(baseline), self._runs(config))

    def _pick(self, config: Config, has_baseline: bool) -> Pick:
        baseline = self.space.baseline
        ours = self._confirmed.get(config)
        known = ours or [t.job_seconds or 0.0 for t in self.model.trials.get(config, ())]
        pick = Pick(config=config, job_seconds=statistics.median(known) if known else None)
        if not has_baseline:
            return pick
        if config == baseline or ours is None:
            return replace(pick, speedup=1.0)
        theirs = self._confirmed.get(baseline)
        speedup, error = ratio(theirs or [self.model.predict(baseline)], ours)
        return replace(pick, speedup=speedup, speedup_error=error, predicted=theirs is None)
