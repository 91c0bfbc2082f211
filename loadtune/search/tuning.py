"""Decides which trials to run: on samples first, then on whole batches, then to confirm."""

import math
from collections.abc import Sequence
from dataclasses import astuple, replace
from typing import Protocol

from loadtune.records.config import Config, is_stock, needs_device, reading_part, stock_part
from loadtune.records.findings import Finding
from loadtune.records.hazard import Hazard
from loadtune.records.record import Phase, Pick, Trial
from loadtune.search.advisor import Advisor, lightest_near_best
from loadtune.search.choice import Among, Chooser
from loadtune.search.statistics import TIE, clearly_faster, ratio

# Each lever beyond workers and prefetch adds two trials to the search.
_SEARCH_TRIALS = 6
_SAMPLE_TRIALS = 4
_MOST_ROUNDS = 5
# Workers whose first batches may take longer than this are first tried on samples.
_DEAR_ROUND_SECONDS = 0.3
# A count this close to a sampled one, as a ratio, would show nothing new.
_SAMPLED_NEARBY = 1.3
# A lead this large needs no second look; nor, if it is only predicted, one of several times.
_CLEAR_LEAD = 1.25
_SEVERAL_TIMES = 3.0
# A runner-up this close may be the real winner.
_CLOSE = 0.08
# One run this many times its prediction may have been a stall, as of a step's threads.
_SURPRISE = 1.4
_FURTHER = 1.4
_STILL_WAITING = 0.15
_CHEAP_TRIAL_SECONDS = 0.75

# The budget is a ceiling. Gains of a few percent are chased for only this long, or for this share
# of a larger budget.
_EFFORT_SECONDS = 11.0
_EFFORT_SHARE = 0.36
_LARGE_GAIN = 1.15
_HEAVY_BATCH_SECONDS = 1.2
# Error bars and second opinions get as long as one core needs for this many batches, or the least.
_LEISURE_BATCHES = 40
_LEAST_LEISURE_SECONDS = 2.5
_LEISURE_SHARE = 0.3


class Bench(Protocol):
    """Where trials are run."""

    def elapsed(self) -> float:
        """Seconds of the budget used so far."""

    def measure(self, configs: Sequence[Config]) -> list[Trial]:
        """Trains under each of `configs`, which have the same `reading_part`, on one pool."""

    def sample(self, workers: int) -> Trial | None:
        """Has `workers` read samples side by side. None if only whole batches can be read."""

    def vet(self, config: Config) -> Finding | None:
        """Why `config` must not be recommended, if there is a reason. It may be slow."""


def anything(config: Config) -> bool:
    return True


class Tuning:
    """One search. `picks` has an answer at any moment, and each trial improves it."""

    def __init__(self, advisor: Advisor, bench: Bench, *, budget: float) -> None:
        self.advisor, self.model, self.space = advisor, advisor.model, advisor.space
        self._bench, self._budget, self._chooser = bench, budget, Chooser(advisor)
        self._effort = min(budget, max(_EFFORT_SECONDS, _EFFORT_SHARE * budget))
        self.trials: list[Trial] = []
        self.objections: list[Finding] = []
        # A trial that could have changed the answer, and for which the budget had no room.
        self.unaffordable: Config | None = None

    def run(self) -> None:
        if self._is_answered():
            return
        self._search(anything)
        # What the stock loader can do is a second answer.
        if not is_stock(self._leader(anything)):
            self._search(is_stock)
        self._vet()
        self._run_baseline()
        self._run_witness()
        self._confirm()
        self._vet()

    def picks(self) -> tuple[Pick, Pick, Pick | None]:
        """The best settings; the best for the stock loader; and the best that need no device."""
        choose = self._chooser.pick
        best = choose(anything)
        stock = best if is_stock(best.config) else choose(is_stock)
        return best, stock, choose(_needs_no_device) if needs_device(best.config) else None

    def _is_answered(self) -> bool:
        """Where the user's settings already keep up with a long step, a trial only waits for it."""
        model, baseline = self.model, self.space.baseline
        if self.space.levers.compile or not self.advisor.usable(baseline):
            return False
        seconds = model.trial_seconds(baseline)
        is_dear = seconds > _CHEAP_TRIAL_SECONDS and not self._fits(seconds, _LEAST_LEISURE_SECONDS)
        return is_dear and self._chooser.looks_step_bound(baseline)

    def _leader(self, among: Among) -> Config:
        return next(iter(self._chooser.leaders(among)), self.space.baseline)

    def _fits(self, seconds: float, limit: float) -> bool:
        return self._bench.elapsed() + seconds <= limit

    def _leisure(self) -> float:
        costs = self.model.costs
        batches = _LEISURE_BATCHES * (costs.batch_cpu + costs.batch_wait)
        if self._chooser.is_step_bound(self._leader(anything)):
            batches = 0.0
        wanted = max(_LEAST_LEISURE_SECONDS, min(batches, _LEISURE_SHARE * self._budget))
        return min(self._budget, wanted)

    def _try(self, configs: Sequence[Config], phase: Phase) -> None:
        """Settings that differ only after the workers share them."""
        pools: dict[Config, list[Config]] = {}
        for config in dict.fromkeys(configs):
            pools.setdefault(reading_part(config), []).append(config)
        for sharing in pools.values():
            for trial in self._bench.measure(sharing):
                self._note(replace(trial, phase=phase))

    def _note(self, trial: Trial) -> None:
        self.trials.append(trial)
        if trial.cause == "budget":
            self.unaffordable = trial.config
        else:
            self.advisor.learn(trial)

    def _search(self, among: Among) -> None:
        # Optuna is imported here, so that workers and the live loader never pay for it.
        from loadtune.search.study import run_study

        def measure(config: Config) -> float | None:
            self._try([config, *self._companions(config)], "search")
            return self.model.measured(config) if config in self.model.trials else None

        trials = _SEARCH_TRIALS + 2 * sum(astuple(self.space.levers))
        run_study(lambda: self._propose(among), measure, trials)

    def _companions(self, config: Config) -> list[Config]:
        """The same workers without our own levers, which is likely the best stock setting."""
        stock = stock_part(config)
        shares = reading_part(stock) == reading_part(config) and stock not in self.model.trials
        seconds = 2 * self.model.trial_seconds(config)
        return [stock] if shares and self._fits(seconds, self._effort) else []

    def _propose(self, among: Among) -> Config | None:
        if any(trial.cause == "budget" for trial in self.trials):
            return None
        ranking = list(filter(among, self.advisor.ranking()))
        is_step_bound = bool(ranking) and self._chooser.is_step_bound(ranking[0])
        # Gather needs no core, so it can still beat reading that workers could not.
        if is_step_bound and not (self.space.levers.compile or self.space.levers.gather):
            return None
        wanted = self._wanted(among)
        if wanted is None:
            return self._second_look(ranking) or self._one_step_further(ranking)
        model = self.model
        limit = self._budget if self._is_needed(wanted, ranking) else self._effort
        if self._fits(model.trial_seconds(wanted), limit):
            return wanted
        if limit == self._budget:
            self.unaffordable = wanted
        left = self._effort - self._bench.elapsed()
        nearly = _LARGE_GAIN * model.predict(wanted)

        def is_cheaper_and_near(config: Config) -> bool:
            fits = model.trial_seconds(config) <= left and model.predict(config) < nearly
            return among(config) and (config in model.trials or fits)

        return self.advisor.worth_trying(is_cheaper_and_near)

    def _is_needed(self, config: Config, ranking: list[Config]) -> bool:
        """Whether a trial may take longer than the usual effort. One of light batches may only
        while the workers have been timed in no way at all."""
        model = self.model
        if model.costs.batch_cpu + model.costs.batch_wait < _HEAVY_BATCH_SECONDS:
            return not (model.sampled or model.trials)
        best = model.measured(ranking[0]) if ranking else math.inf
        return not model.trials or _LARGE_GAIN * model.predict(config) < best < math.inf

    def _wanted(self, among: Among) -> Config | None:
        """The trial most worth running, once samples have corrected the prediction behind it."""
        model, baseline = self.model, self.space.baseline
        while True:
            wanted = self.advisor.worth_trying(among)
            if wanted is None:
                return None
            is_open = self.advisor.is_open(baseline) and among(baseline)
            as_good = model.predict(baseline) <= (1 + TIE) * model.predict(wanted)
            if is_open and (as_good or self._chooser.looks_step_bound(baseline)):
                # The user's settings have to be run anyway, and may settle the matter.
                wanted = baseline
            if not self._sample(wanted):
                return wanted

    def _sample(self, config: Config) -> bool:
        model, workers = self.model, config.num_workers
        parts = model.parts(config)
        # Storage that takes only a few readers at once would make a round this long.
        worst_round = parts.cpu + parts.wait * max(1.0, workers / 4)
        known = [t.config.num_workers for t in self.trials if t.config.num_workers and not t.error]
        if (
            workers < 2
            or worst_round < _DEAR_ROUND_SECONDS
            or any(max(workers, count) < _SAMPLED_NEARBY * min(workers, count) for count in known)
            or sum(trial.phase == "sample" for trial in self.trials) >= _SAMPLE_TRIALS
        ):
            return False
        # Where starting is most of a trial's cost, only storage that may be full is worth a look.
        is_cheaper = model.sampling_seconds(workers) < model.trial_seconds(config) / 2
        if not is_cheaper and parts.wait < parts.cpu:
            return False
        limit = self._effort if model.trials else self._budget
        # Where not all of them can be started in time, as many as can say the most.
        while workers > 1 and not self._fits(1.25 * model.sampling_seconds(workers), limit):
            workers = workers * 3 // 4
        if workers < 2 or (workers < config.num_workers and workers <= max(known, default=0)):
            return False
        if (trial := self._bench.sample(workers)) is not None:
            self._note(trial)
        return trial is not None and trial.cause != "budget"

    def _second_look(self, ranking: list[Config]) -> Config | None:
        """Settings that should have won, and lost on one wild run, get up to two more."""
        model = self.model
        for config in ranking[1:]:
            runs, expected = self._chooser.runs(config), model.structural(config)
            to_beat = model.measured(ranking[0]) / (1 + _CLOSE)
            surprised = len(runs) == 1 and expected < to_beat and runs[0] > _SURPRISE * expected
            disagree = len(runs) == 2 and min(runs) < to_beat
            if (surprised or disagree) and self._fits(model.trial_seconds(config), self._effort):
                return config
        return None

    def _one_step_further(self, ranking: list[Config]) -> Config | None:
        """If the loop still waits and there is time to spare, checks the model on more workers."""
        if not ranking or not ranking[0].num_workers:
            return None
        best, most = ranking[0], max(config.num_workers for config in ranking)
        more = [
            config
            for config in self.advisor.untried()
            if config.num_workers >= _FURTHER * most and replace(config, num_workers=most) == best
        ]
        if not more or (self.model.trials[best][-1].wait_share or 0.0) < _STILL_WAITING:
            return None
        config = min(more, key=self.model.predict)
        close = self.model.predict(config) < (1 + _CLOSE) * self.model.measured(best)
        fits = self._fits(self.model.trial_seconds(config), self._leisure())
        return config if close and fits else None

    def _vet(self) -> None:
        """An iterable dataset may give other samples at the count that won."""
        while True:
            finalists = {self._leader(anything), *(p.config for p in self.picks() if p)}
            objections = ((c, self._bench.vet(c)) for c in sorted(finalists, key=str))
            config, cause = next(((c, o) for c, o in objections if o), (Config(), None))
            if cause is None or config in self.advisor.failed:
                return
            self.objections.append(cause)
            self.advisor.failed |= {
                other for other in self.space.allowed() if other.num_workers == config.num_workers
            }
            if cause.code == "unverified-shards":
                self.space.hazards.append(Hazard(cause, max_workers=1, harmful=False))
            self._search(anything)

    def _run_baseline(self) -> None:
        model, baseline, leader = self.model, self.space.baseline, self._leader(is_stock)
        if not self.advisor.is_open(baseline):
            return
        behind = model.predict(baseline) / model.predict(leader)
        seconds, is_step_bound = model.trial_seconds(baseline), self._chooser.is_step_bound(leader)
        if behind < _CLEAR_LEAD and not is_step_bound:
            limit = self._budget if leader != baseline else self._effort
        elif seconds < _CHEAP_TRIAL_SECONDS:
            limit = self._effort
        elif behind < _SEVERAL_TIMES:
            limit = self._leisure() if is_step_bound else self._effort
        else:
            return
        if self._fits(seconds, limit):
            self._try([baseline], "search")
        elif limit == self._budget and behind < _CLEAR_LEAD:
            self.unaffordable = baseline

    def _run_witness(self) -> None:
        """Workers that are sure to lose still get one cheap trial, so the report can show it."""
        untried = [config for config in self.advisor.untried() if config.num_workers]
        if untried and not any(trial.config.num_workers for trial in self.trials):
            config = lightest_near_best(untried, self.model.predict, TIE)
            seconds = self.model.trial_seconds(config)
            if seconds < _CHEAP_TRIAL_SECONDS and self._fits(seconds, self._leisure()):
                self._try([config], "search")

    def _confirm(self) -> None:
        """Runs the finalists side by side: while a pick is in doubt, then while time is spare."""
        for done in range(_MOST_ROUNDS):
            doubts = [pair for among in (anything, is_stock) for pair in self._in_doubt(among)]
            running = list(dict.fromkeys(config for pair in doubts for config in pair))
            limit = self._effort if done < 2 else self._leisure()
            spares = [self._finalists(runner_up) for runner_up in (True, False) if done < 2]
            spare = next((s for s in spares if self._round_fits(s, self._leisure())), [])
            running = list(dict.fromkeys([*spare, *running]))
            if len(running) < 2 or not self._round_fits(running, limit):
                return
            # Alternating the order cancels a steady drift, such as a warming cache.
            self._try(running[:: -1 if done % 2 else 1], "confirm")

    def _round_fits(self, configs: list[Config], limit: float) -> bool:
        return self._fits(sum(map(self.model.trial_seconds, configs)), limit)

    def _finalists(self, runner_up: bool) -> list[Config]:
        ranking, seconds = self.advisor.ranking(), self.model.measured
        leaders = [self._leader(anything), self._leader(is_stock), self.space.baseline]
        close = [c for c in ranking[:2] if seconds(c) < (1 + _CLOSE) * seconds(ranking[0])]
        # Another count of an iterable's workers would have to be vetted first.
        wanted = [*leaders, *(close if runner_up and not self.space.work.iterable else [])]
        return [config for config in dict.fromkeys(wanted) if config in ranking]

    def _in_doubt(self, among: Among) -> list[tuple[Config, Config]]:
        """The leader with the user's settings, if the runs so far cannot tell them apart."""
        leader, baseline, ranking = self._leader(among), self.space.baseline, self.advisor.ranking()
        if leader == baseline or leader not in ranking or baseline not in ranking:
            return []
        theirs, ours = self._chooser.runs(baseline), self._chooser.runs(leader)
        lead, error = ratio(theirs, ours)
        if self._chooser.cache_went_warm() and not any(
            trial.phase == "confirm" for trial in self.trials
        ):
            return [(leader, baseline)]
        if lead > _CLEAR_LEAD or self._chooser.is_step_bound(leader):
            return []
        if error is not None and (error / lead < TIE / 2 or clearly_faster(theirs, ours)):
            return []
        return [(leader, baseline)] if lead > 1 else []


def _needs_no_device(config: Config) -> bool:
    return not needs_device(config)
