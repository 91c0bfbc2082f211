"""Decides what the live loader runs next. Pure: it sees only windows and the job's progress."""

import statistics
from dataclasses import replace
from typing import Any, NamedTuple

from loadtune.records.config import Config, kind_of, readers
from loadtune.records.log import log
from loadtune.records.record import Costs, Trial
from loadtune.search.advisor import Advisor
from loadtune.search.choice import Chooser
from loadtune.search.cost_model import CostModel
from loadtune.search.observations import costs_in
from loadtune.search.space import Space
from loadtune.search.statistics import KEPT_WINDOWS

# These are rules of thumb, which `make bench`'s live jobs check.
# With no gain in sight, exploring may cost this share of the time so far.
_RISK_SHARE = 0.02
# A predicted gain must be this many times what trying it costs.
_RETURN_WANTED = 1.5
_MISPREDICTION = 0.15
_MOST_TRIES = 10
# Conditions have changed when this many windows in a row differ by this much.
_CHANGED_WINDOWS = 3
_CHANGE = 0.35
_WORTH_A_SECOND_LOOK = 1.2


class Progress(NamedTuple):
    """Where a running job stands."""

    elapsed: float
    # What a change could still speed up: the rest of the job if that is known, or of the epoch.
    batches_left: int
    between_epochs: bool


class Move(NamedTuple):
    """Settings to change to, and why."""

    config: Config
    reason: str


class Controller:
    """Learns from windows of a running job, and says when other settings would repay a move."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self.advisor: Advisor | None = None
        self._known: dict[str, Any] = {}
        self._spent, self._tries = 0.0, 0
        self._shifts: list[int] = []
        self._failed: set[Config] = set()

    def note_costs(self, **known: Any) -> None:
        """Those fields of `Costs` that no window shows."""
        self._known |= known
        if self.advisor is not None:
            self.advisor.model.set_costs(replace(self.advisor.model.costs, **known))

    def forget(self) -> None:
        self.advisor, self._tries, self._shifts = None, 0, []

    def blame(self, config: Config, reason: str) -> None:
        self._failed.add(config)
        if config.num_workers > self.space.baseline.num_workers:
            self.space.learn(Trial(config=config, error=reason))

    def observe(self, trial: Trial, step_cpu: float) -> bool:
        """Takes in a window. True if it shows that conditions have changed."""
        changed = self.advisor is not None and self._has_changed(self.advisor.model, trial)
        if changed:
            log.debug("The step or the batches have changed, so earlier windows are forgotten")
            self.forget()
        elif self._shifts:
            # Until it is clear whether this is a change or a blip, it is neither.
            return False
        costs = self._costs(trial, step_cpu)
        if self.advisor is None:
            self.advisor = Advisor(self.space, CostModel(costs, self.space))
            self.advisor.failed = self._failed
        model = self.advisor.model
        model.set_costs(costs)
        del model.trials.get(trial.config, [])[: 1 - KEPT_WINDOWS]
        model.learn(trial)
        return changed

    def decide(self, current: Config, progress: Progress) -> Move | None:
        advisor = self.advisor
        if advisor is None or current not in advisor.model.trials:
            return None
        model, leader = advisor.model, Chooser(advisor).keep_or_beat(current)
        pace = model.measured(leader) / model.work.total_batches

        def gain(config: Config) -> float:
            return (pace - model.predict(config) / model.work.total_batches) * progress.batches_left

        def risk(config: Config) -> float:
            slower = max(0.0, model.predict(config) / model.measured(leader) - 1 + _MISPREDICTION)
            trying = max(0.3, model.trial_seconds(config))
            return self._switch_seconds(config, progress) + slower * trying

        def affordable(config: Config) -> bool:
            cost = risk(config)
            in_allowance = self._spent + 2 * cost <= _RISK_SHARE * progress.elapsed
            return in_allowance or gain(config) > _RETURN_WANTED * cost

        if self._tries < _MOST_TRIES:
            trying = advisor.worth_trying(lambda c: c in model.trials or affordable(c))
            trying = trying or next(filter(affordable, self._doubtful(current, leader)), None)
            if trying is not None:
                self._tries += 1
                self._spent += 0.0 if gain(trying) > risk(trying) else 2 * risk(trying)
                ratio = model.measured(leader) / model.predict(trying)
                return Move(trying, f"trying it: predicted {ratio:.2f} times as fast")
        loss = (model.measured(current) / model.work.total_batches - pace) * progress.batches_left
        if leader != current and loss >= self._switch_seconds(leader, progress):
            return Move(leader, "the fastest measured")
        return None

    def _doubtful(self, current: Config, leader: Config) -> list[Config]:
        """Close losers, judged on a single window."""
        assert self.advisor is not None
        model = self.advisor.model
        if current != leader or len(model.trials[current]) < 3:
            return []
        limit = model.measured(leader) * _WORTH_A_SECOND_LOOK
        close = [c for c in self.advisor.ranking() if model.measured(c) < limit]
        return [config for config in close if len(model.trials[config]) == 1]

    def _switch_seconds(self, config: Config, progress: Progress) -> float:
        """Between epochs workers start anyway, and the prediction already counts that."""
        assert self.advisor is not None
        parts, shape = self.advisor.model.parts(config), self.advisor.model.shape(config)
        is_free = (progress.between_epochs and not parts.persists) or not parts.readers
        return 0.0 if is_free else shape.startup + shape.latency

    def _costs(self, trial: Trial, step_cpu: float) -> Costs:
        """The truest window has no workers: a step is slower beside them, never faster."""
        step, config = trial.step_seconds or 0.0, trial.config
        # Readers in this process add their CPU time to the step's.
        shares_process = readers(config) > config.num_workers
        if self.advisor is None or kind_of(config) is None:
            step_cpu = min(step_cpu, step) if shares_process else step_cpu
            return costs_in(trial, step_cpu=step_cpu, **self._known)
        known = self.advisor.model.costs
        is_truer = step < (known.step or 0.0) and not shares_process
        return replace(known, step=step, step_cpu=step_cpu) if is_truer else known

    def _has_changed(self, model: CostModel, trial: Trial) -> bool:
        def parts(window: Trial) -> tuple[float, float]:
            making = (window.batch_cpu_seconds or 0.0) + (window.batch_wait_seconds or 0.0)
            return making / max(1, readers(window.config)), window.step_seconds or 0.0

        earlier = [parts(window) for window in model.trials.get(trial.config, ())]
        shift = 0
        for place, now in enumerate(parts(trial) if earlier else ()):
            was = statistics.median(window[place] for window in earlier)
            if abs(now - was) > _CHANGE * max(now, was, 0.7 * (trial.steady_seconds or 0.0)):
                shift = (place + 1) * (1 if now > was else -1)
        self._shifts = [*(s for s in self._shifts if s == shift), shift] if shift else []
        return len(self._shifts) >= _CHANGED_WINDOWS
