"""`autotune`'s search: try what may win, vet the winners, and measure the speed-up."""

from dataclasses import replace

from loadtune.records.config import (
    Config,
    changes_step,
    is_stock,
    label,
    needs_device,
    stock_part,
)
from loadtune.records.finding_table import Tag
from loadtune.records.findings import Finding, Hazard, has_tag, stay_in_process
from loadtune.records.log import log
from loadtune.records.record import Pick, Trial
from loadtune.search.advisor import Advisor, ConfigFilter, anything
from loadtune.search.choice import CLOSE, Chooser
from loadtune.search.experiment import Bench, Experiment, pool_of
from loadtune.search.model.statistics import NOISY, TIE, clearly_faster, ratio
from loadtune.search.proposer import Proposer

# These are rules of thumb, tried on the simulator. The first two bound a restless search.
_MOST_TRIALS = 30
_MOST_ROUNDS = 5
# These rounds also run the finalists that are not in doubt, for error bars.
_FIRST_ROUNDS = 2
# A lead this large leaves no doubt which config is the faster.
_CLEAR_LEAD = 1.25
_CHEAP_TRIAL_SECONDS = 0.75
# Luck, or one stall, can spoil a pair of trials this short. They get up to so many runs.
_SHORT_PAIR_SECONDS = 5.0
_MOST_RUNS = 3


class OfflineSearch:
    """One search. `picks` has an answer at any moment, and each trial improves it."""

    def __init__(self, advisor: Advisor, bench: Bench, *, budget: float) -> None:
        self.advisor = advisor
        self.model = advisor.model
        self.space = advisor.space
        # Why the bench refused each winner that it did.
        self.objections: list[Finding] = []
        self._bench = bench
        self._chooser = Chooser(advisor)
        self._experiment = Experiment(advisor, bench, budget)
        self._proposer = Proposer(advisor, self._experiment)

    @property
    def trials(self) -> list[Trial]:
        return self._experiment.trials

    @property
    def unaffordable(self) -> Config | None:
        """A trial that could have changed the answer, and for which the budget had no room."""
        return self._experiment.unaffordable

    def run(self) -> None:
        if self._needs_no_trial():
            log.debug("No trial: your settings are predicted to keep up with a long step")
            return
        self._search(anything)
        # What the stock loader can do is a second answer.
        if not is_stock(self._chooser.leader(anything)):
            self._search(is_stock)
        self._vet()
        self._run_baseline()
        self._run_untried_leaders()
        self._compare_finalists()
        self._confirm()
        self._vet()
        chosen = self._chooser.pick(anything).config
        tied = self._chooser.leaders(anything)
        why = "the lightest of the fastest" if chosen in tied else "nothing clearly beats yours"
        log.debug("Chosen: %s: %s", label(chosen), why)

    def picks(self) -> tuple[Pick, Pick, Pick | None]:
        """The best config; the best for the stock loader; and the best that needs no device."""
        best = self._chooser.pick(anything)
        stock = best if is_stock(best.config) else self._next_best(is_stock, best)
        if not needs_device(best.config):
            return best, stock, None
        return best, stock, self._next_best(lambda config: not needs_device(config), best)

    def _next_best(self, among: ConfigFilter, best: Pick) -> Pick:
        """The pick among some of the configs. It gets no speed-up if that would pass the winner's.

        It lost to the winner, and only the winner's luck has been corrected by confirming runs.
        """
        pick = self._chooser.pick(among)
        if pick.speedup and best.speedup and pick.speedup > max(1.0, best.speedup):
            return replace(pick, speedup=None, speedup_error=None)
        return pick

    def _needs_no_trial(self) -> bool:
        """Whether the user's config keeps up with a step so long that a trial would only wait."""
        baseline = self.space.baseline
        if any(map(changes_step, self.space.allowed())) or not self.advisor.usable(baseline):
            return False
        seconds = self.model.trial_seconds(baseline)
        is_long = seconds > _CHEAP_TRIAL_SECONDS and not self._experiment.is_brief(seconds)
        return is_long and self._chooser.looks_step_bound(baseline)

    def _search(self, among: ConfigFilter) -> None:
        for _ in range(_MOST_TRIALS):
            if self._experiment.is_out_of_time:
                log.debug("Stopping: the budget has run out")
                return
            config, why = self._proposer.propose(among)
            if config is None:
                log.debug("Stopping: %s", why)
                return
            self._experiment.run(self._with_stock_form(config), why)

    def _with_stock_form(self, config: Config) -> list[Config]:
        """Adds `config` without loadtune's own levers, if the two can share their workers.

        That is likely to be the best stock config.
        """
        experiment = self._experiment
        stock = stock_part(config)
        if stock == config or stock in self.model.trials or pool_of(stock) != pool_of(config):
            return [config]
        if not experiment.has_time(2 * self.model.trial_seconds(config), experiment.effort_limit):
            return [config]
        return [config, stock]

    def _vet(self) -> None:
        """Searches again for as long as the bench refuses a winner.

        An iterable dataset may give other samples at the count that won.
        """
        while refusal := self._first_refusal():
            config, cause = refusal
            if config in self.advisor.failed:
                return
            self._refuse(config, cause)
            self._search(anything)

    def _first_refusal(self) -> tuple[Config, Finding] | None:
        finalists = {
            self._chooser.leader(anything),
            *(pick.config for pick in self.picks() if pick),
        }
        # Sorted, so that every rank vets them in the same order.
        for config in sorted(finalists, key=str):
            if cause := self._bench.vet(config):
                return config, cause
        return None

    def _refuse(self, config: Config, cause: Finding) -> None:
        log.debug("Refusing %s: %s", label(config), cause.message)
        self.objections.append(cause)
        alike = (c for c in self.space.allowed() if c.num_workers == config.num_workers)
        self.advisor.failed.update(alike)
        own = self.space.baseline.num_workers
        if has_tag(cause, Tag.UNPROVEN_COUNT):
            self.space.rule_out(Hazard(cause, max_workers=min(own, 1), harmful=False))
        elif cause.code == "shared-state" and config.num_workers < own:
            self.space.rule_out(Hazard(cause, min_workers=1, harmful=False))
        elif cause.code == "shared-state":
            self.space.rule_out(stay_in_process(cause))

    def _run_baseline(self) -> None:
        """Runs the user's config if the budget has room, since the speed-up is counted from it."""
        experiment = self._experiment
        baseline = self.space.baseline
        if not self.advisor.is_open(baseline):
            return
        leader = self._chooser.leader(is_stock)
        behind = self.model.predict(baseline) / self.model.predict(leader)
        if experiment.can_run([baseline], experiment.budget):
            experiment.run([baseline], "they are your own settings")
        elif behind < _CLEAR_LEAD and leader != baseline:
            experiment.unaffordable = baseline

    def _run_untried_leaders(self) -> None:
        """Runs each config that leads by prediction alone, while the budget has room."""
        experiment = self._experiment
        for _ in range(_MOST_ROUNDS):
            leader = self._chooser.pick(anything).config
            has_time = experiment.can_run([leader], experiment.budget)
            if not (has_time and self.advisor.is_open(leader)):
                return
            experiment.run([leader], "they would win on a prediction alone")

    def _confirm(self) -> None:
        """Runs the winner and the user's config again, until the runs behind the speed-up agree."""
        experiment = self._experiment
        for _ in range(_MOST_ROUNDS):
            pair = [self._chooser.pick(anything).config, self.space.baseline]
            if pair[0] == pair[1] or not set(pair) <= set(self.advisor.ranking()):
                return
            unconfirmed = [config for config in pair if not self._is_confirmed(config)]
            is_short = sum(map(self.model.trial_seconds, pair)) < _SHORT_PAIR_SECONDS
            has_time = experiment.can_run(unconfirmed, experiment.budget)
            if not (unconfirmed and is_short and has_time):
                return
            experiment.run(unconfirmed, "to measure the speed-up", "confirm")

    def _is_confirmed(self, config: Config) -> bool:
        """Whether two runs agree, or a median has enough of them to pass over a wild one."""
        if self._may_have_been_lucky(config):
            runs = self.advisor.confirming_runs(config)
        else:
            runs = self._chooser.reported_runs(config)
        agree = len(runs) > 1 and max(runs) < (1 + NOISY) * min(runs)
        return agree or len(runs) >= _MOST_RUNS

    def _may_have_been_lucky(self, config: Config) -> bool:
        """Whether `config` was chosen over a close rival, so that its runs so far may flatter."""
        seconds = self.model.measured
        rivals = (other for other in self.advisor.ranking() if other != config)
        is_close = any(seconds(rival) < _CLEAR_LEAD * seconds(config) for rival in rivals)
        return is_close and config != self.space.baseline

    def _compare_finalists(self) -> None:
        """Runs the finalists side by side: while a pick is in doubt, and while time is spare."""
        experiment = self._experiment
        for done in range(_MOST_ROUNDS):
            wanted = [*self._in_doubt(anything), *self._in_doubt(is_stock)]
            if done < _FIRST_ROUNDS:
                wanted = [*self._affordable_finalists(), *wanted]
                limit = experiment.effort_limit
            else:
                limit = experiment.spare_limit()
            running = list(dict.fromkeys(wanted))
            if len(running) < 2 or not experiment.can_run(running, limit):
                return
            if done % 2:
                # Alternating the order cancels a steady drift, such as a warming cache.
                running.reverse()
            experiment.run(running, "side by side, to compare them")
            self._run_untried_leaders()

    def _affordable_finalists(self) -> list[Config]:
        """The leaders, the user's config and a close runner-up, as far as time is spare."""
        ranking = self.advisor.ranking()
        seconds = self.model.measured
        leader = self._chooser.leader
        leaders = [leader(anything), leader(is_stock), self.space.baseline]
        close = [c for c in ranking[:2] if seconds(c) < (1 + CLOSE) * seconds(ranking[0])]
        if self.space.work.iterable:
            # Another count of an iterable's workers would have to be vetted first.
            close = []
        for wanted in (leaders + close, leaders):
            finalists = [config for config in dict.fromkeys(wanted) if config in ranking]
            if self._experiment.can_run(finalists, self._experiment.spare_limit()):
                return finalists
        return []

    def _in_doubt(self, among: ConfigFilter) -> list[Config]:
        """The leader and the user's config, if the runs so far cannot tell them apart."""
        leader = self._chooser.leader(among)
        baseline = self.space.baseline
        ranking = self.advisor.ranking()
        if leader == baseline or leader not in ranking or baseline not in ranking:
            return []
        if self._chooser.ran_only_cold(leader) or self._chooser.ran_only_cold(baseline):
            return [leader, baseline]
        theirs = self._chooser.runs(baseline)
        ours = self._chooser.runs(leader)
        lead, error = ratio(theirs, ours)
        if not 1 < lead <= _CLEAR_LEAD or self._chooser.is_step_bound(leader):
            return []
        if error is not None and (error / lead < TIE / 2 or clearly_faster(theirs, ours)):
            return []
        return [leader, baseline]
