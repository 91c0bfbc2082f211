"""Decides what the live loader runs next. Pure: it sees only windows and the job's progress."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from loadtune.records.config import Config, readers, reading_field
from loadtune.records.log import log
from loadtune.records.record import Costs, Trial
from loadtune.search.advisor import Advisor, near_best
from loadtune.search.changes import ChangeDetector
from loadtune.search.choice import Chooser
from loadtune.search.model.cost_model import CostModel
from loadtune.search.model.observations import costs_in
from loadtune.search.model.statistics import KEPT_WINDOWS, TIE
from loadtune.search.moves import MISPREDICTION, MoveCosts, overlap
from loadtune.search.regret import RegretBudget
from loadtune.search.space import Space
from loadtune.search.tries import TryFinder

# Rule of thumb: it bounds a restless search, until the job changes.
_MOST_TRIES = 10


class BatchesLeft(NamedTuple):
    """The batches that a change could still speed up."""

    in_epoch: int
    # Where the job's length is not given, it is taken to go on for as long again.
    in_job: int
    between_epochs: bool = False


class Move(NamedTuple):
    """A config to change to, and why."""

    config: Config
    reason: str


class _Try(NamedTuple):
    """A config on trial, the one that it must beat, and the seconds that were staked on it."""

    config: Config
    rival: Config
    stake: float


class Controller:
    """Learns from windows of a running job, and says when another config would repay a move."""

    def __init__(self, space: Space, regret: RegretBudget) -> None:
        self.space = space
        self.regret = regret
        # None until there is a window to learn from.
        self.advisor: Advisor | None = None
        self._known_costs: dict[str, Any] = {}
        self._tries = 0
        self._trying: _Try | None = None
        self._changes = ChangeDetector()
        # The configs whose only window is a first guess.
        self._rough: set[Config] = set()
        # These two outlast `forget`. The pace is the seconds per batch of the user's config.
        self._failed: set[Config] = set()
        self._own_pace = math.inf

    def note_costs(self, **known: Any) -> None:
        """Sets those fields of `Costs` that no window shows."""
        self._known_costs |= known
        if self.advisor is not None:
            self.advisor.model.set_costs(replace(self.advisor.model.costs, **known))

    def forget(self) -> None:
        """Drops every window, after something has made them untrue."""
        self.advisor = None
        self._tries = 0
        self._trying = None
        self._changes = ChangeDetector()
        self._rough.clear()

    def start_from(self, costs: Costs, trials: Iterable[Trial] = ()) -> Advisor:
        """Starts again, knowing only `costs` and `trials`."""
        self.forget()
        self.advisor = Advisor(self.space, CostModel(costs, self.space))
        self.advisor.failed = self._failed
        for trial in trials:
            self.advisor.model.learn(trial)
        return self.advisor

    def replan(self, current: Config) -> Move | None:
        """Starts again after a change to the epoch's length or to the cores. Gives a move if
        `current` is now ruled out, or no longer predicted to pay."""
        if self.advisor is None:
            return None
        model = self.start_from(self.advisor.model.costs).model
        own = self.space.safe_start()
        if self.space.objection(current):
            best = near_best(self.space.allowed() or [own], model.predict, TIE)[0]
            return Move(best, "it now shares the cores")
        if current == own or model.predict(current) * (1 + MISPREDICTION) < model.predict(own):
            return None
        # What the choice lost before this was noticed, and the way back.
        shapes = (model.shape(current), model.shape(own))
        self.regret.lost += sum(shape.startup + shape.latency for shape in shapes)
        return Move(own, "the loop has changed, and the choice no longer pays")

    def blame(self, config: Config, reason: str) -> None:
        """Rules out a config that failed. If it added workers, any larger count goes too."""
        self._failed.add(config)
        if config.num_workers > self.space.baseline.num_workers:
            self.space.learn(Trial(config=config, error=reason))

    def has_timed(self, config: Config) -> bool:
        """Whether `config` has a whole window, and not only a rough one."""
        if self.advisor is None:
            return False
        return config in self.advisor.model.trials and config not in self._rough

    def observe(self, trial: Trial, *, is_rough: bool = False, **step: float | None) -> bool:
        """Learns from a window. Returns whether the job has changed, which forgets earlier ones.

        `step` holds fields of `Costs` that were measured with it. A rough window is a first
        guess, which stands only until the next one of its config.
        """
        config = trial.config
        if is_rough and self.has_timed(config):
            return False
        if config == self.space.baseline:
            self._own_pace = trial.steady_seconds or 0.0
        self._drop_rough_window(config)
        if self.advisor is not None:
            self._changes.add(trial, self.advisor.model.trials.get(config, ()))
        if self._changes.is_unsure:
            return False
        has_changed = self._changes.has_changed
        if has_changed:
            log.debug("The step or the batches have changed, so earlier windows are forgotten")
            self.forget()
        model = self._learn(trial, step)
        if is_rough:
            self._rough.add(config)
        else:
            self._update_regret(model, trial)
        return has_changed

    def predicted_saving(self, batches: int) -> tuple[Config, float]:
        """The config that is predicted to be fastest, and the seconds it saves over `batches`."""
        own = self.space.baseline
        if self.advisor is None:
            return own, 0.0
        model = self.advisor.model
        best = min(self.space.allowed(), key=model.structural, default=own)
        saved = model.structural(own) - model.structural(best) * (1 + TIE)
        return best, max(0.0, saved) * batches / model.work.total_batches

    def decide(self, current: Config, progress: BatchesLeft) -> Move | None:
        """A move to try another config, or to go to the fastest measured, if one would pay."""
        advisor = self.advisor
        if advisor is None or current not in advisor.model.trials:
            return None
        model = advisor.model
        costs = MoveCosts(model, progress.in_epoch, progress.in_job, progress.between_epochs)
        leader = Chooser(advisor).keep_or_beat(current)
        if self._tries < _MOST_TRIES:
            finder = TryFinder(advisor, costs, self.regret, leader, self._rough)
            if config := finder.find(current, self._own_pace):
                self._begin(_Try(config, leader, costs.risk(config, leader)))
                ratio = model.measured(leader) / model.predict(config)
                return Move(config, f"trying it: predicted {ratio:.2f} times as fast")
        if leader == current:
            return None
        switching = costs.switch_seconds(leader)
        if costs.gain(current, leader, model.measured(leader)) < switching:
            return None
        self.regret.lost += switching
        return Move(leader, "the fastest measured")

    def lead(self, old: Config, new: Config) -> int:
        """How many more batches to ask of `old` readers while `new` ones start."""
        return 0 if self.advisor is None else overlap(self.advisor.model, old, new)

    def _begin(self, trying: _Try) -> None:
        self._tries += 1
        self._trying = trying
        # It counts as lost until a window shows otherwise, which the loop may leave no time for.
        self.regret.lost += trying.stake

    def _drop_rough_window(self, config: Config) -> None:
        if self.advisor is None or config not in self._rough:
            return
        self._rough.remove(config)
        del self.advisor.model.trials[config]
        if not self.advisor.model.trials:
            self.advisor = None

    def _learn(self, trial: Trial, step: dict[str, float | None]) -> CostModel:
        costs = self._costs_after(trial, step)
        advisor = self.advisor or self.start_from(costs)
        model = advisor.model
        model.set_costs(costs)
        # With this one, the config has at most `KEPT_WINDOWS`.
        del model.trials.get(trial.config, [])[: 1 - KEPT_WINDOWS]
        model.learn(trial)
        return model

    def _costs_after(self, trial: Trial, of_step: dict[str, Any]) -> Costs:
        """The job's costs, as corrected by a window.

        One with no readers gives them all. Any other can only show that the step is shorter than
        was thought, since a step is slower beside readers, never faster.
        """
        step = trial.step_seconds or 0.0
        config = trial.config
        # Readers in this process add their CPU time to the step's.
        shares_process = readers(config) > config.num_workers
        if self.advisor is None or reading_field(config) is None:
            if shares_process:
                of_step = of_step | {"step_cpu": min(of_step.get("step_cpu") or 0.0, step)}
            return costs_in(trial, **of_step, **self._known_costs)
        costs = self.advisor.model.costs
        if step < (costs.step or 0.0) and not shares_process:
            return replace(costs, step=step, **of_step)
        return costs

    def _update_regret(self, model: CostModel, trial: Trial) -> None:
        """Counts what a window won over the user's config, and settles the stake on a try."""
        job = trial.job_seconds or 1.0
        own = self.space.baseline
        if trial.config != own:
            self.regret.won += trial.seconds * (model.predict(own) / job - 1)
        trying = self._trying
        if trying is None or trying.config != trial.config:
            return
        self._trying = None
        lost = trial.seconds * (1 - model.predict(trying.rival) / job)
        if lost > -TIE * trial.seconds:
            self.regret.lost += lost
        else:
            # It won clearly, so the stake comes back.
            self.regret.lost -= trying.stake
