"""Decides which trials to run: on samples first, then on whole batches, then to confirm."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from loadtune.records import units
from loadtune.records.config import (
    Config,
    changes_step,
    is_rewired,
    is_stock,
    label,
    needs_device,
    settings_for,
    stock_part,
)
from loadtune.records.findings import Finding, Hazard, stay_in_process
from loadtune.records.log import log
from loadtune.records.record import Phase, Pick, Trial
from loadtune.search.advisor import Advisor, Among, near_best
from loadtune.search.choice import Chooser
from loadtune.search.model.errors import SLOWDOWN, ModelErrors
from loadtune.search.model.statistics import TIE, clearly_faster, ratio
from loadtune.search.study import suggest_count

# These are rules of thumb, tried on the simulator. The first three bound a restless search.
_MOST_TRIALS = 30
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
# A loop that waits this share of its time gets a try with this many times the workers.
_STILL_WAITING = 0.15
_FURTHER = 1.4
_CHEAP_TRIAL_SECONDS = 0.75
# A contradiction this many times the least that counts is worth all of the budget.
_STRONG = 1.1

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
        """Trains under each of `configs`. They differ only after the readers, which they share."""

    def sample(self, workers: int) -> Trial | None:
        """Has `workers` read samples side by side. None if only whole batches can be read."""

    def vet(self, config: Config) -> Finding | None:
        """Why `config` must not be recommended, if there is a reason. It may be slow."""


def anything(config: Config) -> bool:
    return True


class Tuning:
    """One search. `picks` has an answer at any moment, and each trial improves it."""

    def __init__(self, advisor: Advisor, bench: Bench, *, budget: float) -> None:
        self.advisor = advisor
        self.model = advisor.model
        self.space = advisor.space
        self._bench = bench
        self._budget = budget
        self._chooser = Chooser(advisor)
        self._effort = min(budget, max(_EFFORT_SECONDS, _EFFORT_SHARE * budget))
        self.trials: list[Trial] = []
        self.objections: list[Finding] = []
        # A trial that could have changed the answer, and for which the budget had no room.
        self.unaffordable: Config | None = None

    def run(self) -> None:
        if self._is_answered():
            return log.debug("No trial: your settings are predicted to keep up with a long step")
        self._search(anything)
        # What the stock loader can do is a second answer.
        if not is_stock(self._leader(anything)):
            self._search(is_stock)
        self._vet()
        self._run_baseline()
        self._run_witness()
        self._confirm()
        self._vet()
        chosen = self._chooser.pick(anything).config
        tied = self._chooser.leaders(anything)
        why = "the lightest of the fastest" if chosen in tied else "nothing clearly beats yours"
        log.debug("Chosen: %s: %s", label(chosen), why)

    def picks(self) -> tuple[Pick, Pick, Pick | None]:
        """The best settings; the best for the stock loader; and the best that need no device."""
        choose = self._chooser.pick
        best = choose(anything)
        stock = best if is_stock(best.config) else choose(is_stock)
        plain = choose(lambda c: not needs_device(c)) if needs_device(best.config) else None
        return best, stock, plain

    def _is_answered(self) -> bool:
        """Where the user's settings already keep up with a long step, a trial only waits for it."""
        model = self.model
        baseline = self.space.baseline
        if any(map(changes_step, self.space.allowed())) or not self.advisor.usable(baseline):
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

    def _try(self, configs: Sequence[Config], why: str, phase: Phase = "search") -> None:
        """Settings that differ only after the workers share them."""
        log.debug("Trying %s: %s", "; ".join(map(label, configs)), why)
        pools: dict[object, list[Config]] = {}
        for config in dict.fromkeys(configs):
            pools.setdefault(_reading_part(config), []).append(config)
        for sharing in pools.values():
            for trial in self._bench.measure(sharing):
                self._note(replace(trial, phase=phase))

    def _note(self, trial: Trial) -> None:
        before = units.seconds(self.model.predict(trial.config))
        self.trials.append(trial)
        if trial.cause == "budget":
            self.unaffordable = trial.config
        else:
            self.advisor.learn(trial)
        job = units.seconds(trial.job_seconds or self.model.predict(trial.config))
        seen = trial.error or f"a job of {job}{'' if trial.job_seconds else ' (predicted)'}"
        log.debug("With %s: %s; %s was expected", label(trial.config), seen, before)

    def _search(self, among: Among) -> None:
        for _ in range(_MOST_TRIALS):
            if any(trial.cause == "budget" for trial in self.trials):
                return log.debug("Stopping: the budget has run out")
            config, why = self._propose(among)
            if config is None:
                return log.debug("Stopping: %s", why)
            # The same workers without our own levers are likely the best stock setting.
            stock = stock_part(config)
            seconds = 2 * self.model.trial_seconds(config)
            is_new = stock != config and stock not in self.model.trials
            shares = _reading_part(stock) == _reading_part(config)
            both = is_new and shares and self._fits(seconds, self._effort)
            self._try([config, stock] if both else [config], why)

    def _propose(self, among: Among) -> tuple[Config | None, str]:
        """The next trial and its reason; or none, and why."""
        model = self.model
        ranking = list(filter(among, self.advisor.ranking()))
        is_step_bound = bool(ranking) and self._chooser.is_step_bound(ranking[0])
        if is_step_bound and not any(on.helps_step_bound for on in self.space.offered_levers()):
            return None, f"{label(ranking[0])} ran at the step's own pace"
        if (proposal := self._ask_optuna(ranking)) is not None:
            return proposal
        if (wanted := self.advisor.worth_trying(among)) is None:
            if again := self._second_look(ranking):
                return again, "it should have won, and one wild run may be why it did not"
            if more := self._one_step_further(ranking):
                return more, "the loop still waits, and there is time to check the model"
            return None, "nothing untried is predicted to win"
        baseline = self.space.baseline
        as_good = model.predict(baseline) <= (1 + TIE) * model.predict(wanted)
        as_good = as_good or self._chooser.looks_step_bound(baseline)
        if as_good and self.advisor.is_open(baseline) and among(baseline):
            # The user's settings have to be run anyway, and may settle the matter.
            wanted = baseline
        if self._sample(wanted):
            return self._propose(among)
        limit = self._budget if self._is_needed(wanted, ranking) else self._effort
        if self._fits(model.trial_seconds(wanted), limit):
            return wanted, "the cost model expects most of it"
        if limit == self._budget:
            self.unaffordable = wanted
        return None, f"there is no time for {label(wanted)}"

    def _plain_twin(self, ranking: list[Config]) -> tuple[Config, str] | None:
        """A rewired sample's cost is known only roughly, so it cannot show what workers do."""
        model = self.model
        for config in (config for config in ranking if config.num_workers):
            twin = stock_part(config)
            times = model.measured(config) / model.structural(config)
            fits = self._fits(model.trial_seconds(twin), self._budget)
            if times > SLOWDOWN and fits and self.advisor.is_open(twin):
                return twin, f"with our own levers, it took {times:.1f} times the prediction"
        return None

    def _ask_optuna(self, ranking: list[Config]) -> tuple[Config, str] | None:
        """Only where the model is wrong. Another count of an iterable's would have to be vetted."""
        tried = [*ranking, *(trial.config for trial in self.model.sampled)]
        like = next((c for c in tried if c.num_workers and not is_rewired(c)), None)
        if self.space.work.iterable:
            return None
        is_trained = any(c.num_workers and not is_rewired(c) for c in ranking)
        if (twin := None if is_trained else self._plain_twin(ranking)) or like is None:
            return twin
        surprises = ModelErrors(self.advisor, like)
        size, what = surprises.largest()
        self.model.is_contradicted = size > 1
        limit = self._budget if size > _STRONG else self._effort
        wanted = list(map(surprises.at, surprises.open_counts(ranking) if size > 1 else []))
        if counts := [c.num_workers for c in wanted if self._round_fits([c], limit)]:
            count = suggest_count(surprises.seconds(), counts)
            return surprises.at(count), f"Optuna's choice, since {what}"
        if wanted and wanted[0] not in ranking and limit == self._budget:
            self.unaffordable = wanted[0]
        return None

    def _is_needed(self, config: Config, ranking: list[Config]) -> bool:
        """Whether a trial may take longer than the usual effort. One of light batches may only
        while the workers have been timed in no way at all."""
        model = self.model
        if model.costs.batch_cpu + model.costs.batch_wait < _HEAVY_BATCH_SECONDS:
            return not (model.sampled or model.trials)
        best = model.measured(ranking[0]) if ranking else math.inf
        return not model.trials or _LARGE_GAIN * model.predict(config) < best < math.inf

    def _sample(self, config: Config) -> bool:
        model = self.model
        workers = config.num_workers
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
        log.debug("Sampling with %d workers: a round of whole batches would be slow", workers)
        if (trial := self._bench.sample(workers)) is not None:
            self._note(trial)
        return trial is not None and trial.cause != "budget"

    def _second_look(self, ranking: list[Config]) -> Config | None:
        """Settings that should have won, and lost on one wild run, get up to two more."""
        model = self.model
        for config in ranking[1:]:
            runs = self._chooser.runs(config)
            expected = model.structural(config)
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
        best = ranking[0]
        most = max(config.num_workers for config in ranking)
        untried = (c for c in self.advisor.untried() if c.num_workers >= _FURTHER * most)
        more = [config for config in untried if replace(config, num_workers=most) == best]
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
            log.debug("Refusing %s: %s", label(config), cause.message)
            self.objections.append(cause)
            alike = (c for c in self.space.allowed() if c.num_workers == config.num_workers)
            self.advisor.failed.update(alike)
            own = self.space.baseline.num_workers
            if cause.code in ("unverified-shards", "unrecoverable-stream"):
                self.space.rule_out(Hazard(cause, max_workers=min(own, 1), harmful=False))
            elif cause.code == "shared-state" and config.num_workers < own:
                self.space.rule_out(Hazard(cause, min_workers=1, harmful=False))
            elif cause.code == "shared-state":
                self.space.rule_out(stay_in_process(cause))
            self._search(anything)

    def _run_baseline(self) -> None:
        model = self.model
        baseline = self.space.baseline
        leader = self._leader(is_stock)
        if not self.advisor.is_open(baseline):
            return
        behind = model.predict(baseline) / model.predict(leader)
        seconds = model.trial_seconds(baseline)
        is_step_bound = self._chooser.is_step_bound(leader)
        if behind < _CLEAR_LEAD and not is_step_bound:
            limit = self._budget if leader != baseline else self._effort
        elif seconds < _CHEAP_TRIAL_SECONDS:
            limit = self._effort
        elif behind < _SEVERAL_TIMES:
            limit = self._leisure() if is_step_bound else self._effort
        else:
            return log.debug("Your settings are not run: predicted %.1f times slower", behind)
        if self._fits(seconds, limit):
            self._try([baseline], "they are your own settings")
        elif limit == self._budget and behind < _CLEAR_LEAD:
            self.unaffordable = baseline

    def _run_witness(self) -> None:
        """Workers that are sure to lose still get one cheap trial, so the report can show it."""
        untried = [config for config in self.advisor.untried() if config.num_workers]
        if untried and not any(trial.config.num_workers for trial in self.trials):
            config = near_best(untried, self.model.predict, TIE)[0]
            seconds = self.model.trial_seconds(config)
            if seconds < _CHEAP_TRIAL_SECONDS and self._fits(seconds, self._leisure()):
                self._try([config], "to show what workers would cost")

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
            self._try(running[:: -1 if done % 2 else 1], "side by side, to confirm", "confirm")

    def _round_fits(self, configs: list[Config], limit: float) -> bool:
        return self._fits(sum(map(self.model.trial_seconds, configs)), limit)

    def _finalists(self, runner_up: bool) -> list[Config]:
        ranking = self.advisor.ranking()
        seconds = self.model.measured
        leaders = [self._leader(anything), self._leader(is_stock), self.space.baseline]
        close = [c for c in ranking[:2] if seconds(c) < (1 + _CLOSE) * seconds(ranking[0])]
        # Another count of an iterable's workers would have to be vetted first.
        wanted = [*leaders, *(close if runner_up and not self.space.work.iterable else [])]
        return [config for config in dict.fromkeys(wanted) if config in ranking]

    def _in_doubt(self, among: Among) -> list[tuple[Config, Config]]:
        """The leader with the user's settings, if the runs so far cannot tell them apart."""
        leader = self._leader(among)
        baseline = self.space.baseline
        ranking = self.advisor.ranking()
        if leader == baseline or leader not in ranking or baseline not in ranking:
            return []
        theirs = self._chooser.runs(baseline)
        ours = self._chooser.runs(leader)
        lead, error = ratio(theirs, ours)
        if self._chooser.cache_went_warm() and all(t.phase != "confirm" for t in self.trials):
            return [(leader, baseline)]
        if lead > _CLEAR_LEAD or self._chooser.is_step_bound(leader):
            return []
        if error is not None and (error / lead < TIE / 2 or clearly_faster(theirs, ours)):
            return []
        return [(leader, baseline)] if lead > 1 else []


def _reading_part(config: Config) -> object:
    return tuple(settings_for(config, "reading", "making", "queue", "pinning").values())
