"""Decides what the live loader runs next. Pure: it sees only timed windows and a position."""

import statistics
from dataclasses import dataclass, replace

from loadtune.records.config import Config, footprint, readers
from loadtune.records.record import Costs, Trial
from loadtune.search.advisor import Advisor
from loadtune.search.cost_model import CostModel, kind_of
from loadtune.search.space import Space
from loadtune.search.statistics import TIE

# With no gain in sight, exploring may cost this share of the time so far.
_RISK_SHARE = 0.02
# A predicted gain must be this many times what trying it costs.
_RETURN_WANTED = 1.5
_MISPREDICTION = 0.15
_MOST_TRIES = 10
_KEPT_WINDOWS = 5
# Conditions have changed when this many windows in a row differ by this much.
_CHANGED_WINDOWS = 3
_CHANGE = 0.35
_WORTH_A_SECOND_LOOK = 1.2
_PAGEABLE_BYTES_PER_SECOND = 8e9


@dataclass(frozen=True)
class Position:
    elapsed: float
    # What a change could still speed up: the rest of the job if that is known, or of the epoch.
    batches_left: int
    between_epochs: bool


@dataclass(frozen=True)
class Move:
    config: Config
    reason: str


class Controller:
    def __init__(self, space: Space) -> None:
        self.space = space
        self.advisor: Advisor | None = None
        self._startup_seconds: float | None = None
        self._spent = 0.0
        self._tries = 0
        self._shifts: list[int] = []
        self._failed: set[Config] = set()

    def note_startup(self, seconds: float | None) -> None:
        """How long the screen's two workers took to start."""
        self._startup_seconds = seconds
        if self.advisor is not None:
            self.advisor.model.set_costs(replace(self.advisor.model.costs, startup=seconds))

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
            self.forget()
        elif self._shifts:
            # Until it is clear whether this is a change or a blip, it is neither.
            return False
        costs = self._costs(trial, step_cpu)
        if self.advisor is None:
            self.advisor = Advisor(
                self.space, CostModel(costs, self.space.work, self.space.machine)
            )
            self.advisor.failed = self._failed
        model = self.advisor.model
        model.set_costs(costs)
        del model.trials.get(trial.config, [])[: 1 - _KEPT_WINDOWS]
        model.learn(trial)
        return changed

    def decide(self, current: Config, position: Position) -> Move | None:
        advisor = self.advisor
        if advisor is None or current not in advisor.model.trials:
            return None
        model, leader = advisor.model, self.leader(current)
        pace = model.measured(leader) / model.work.total_batches

        def gain(config: Config) -> float:
            return (pace - model.predict(config) / model.work.total_batches) * position.batches_left

        def risk(config: Config) -> float:
            slower = max(0.0, model.predict(config) / model.measured(leader) - 1 + _MISPREDICTION)
            return self._switch_seconds(config, position) + slower * self._try_seconds(config)

        def affordable(config: Config) -> bool:
            cost = risk(config)
            in_allowance = self._spent + 2 * cost <= _RISK_SHARE * position.elapsed
            return in_allowance or gain(config) > _RETURN_WANTED * cost

        if self._tries < _MOST_TRIES:
            trying = advisor.worth_trying(lambda c: c in model.trials or affordable(c))
            trying = trying or next(filter(affordable, self._doubtful(current, leader)), None)
            if trying is not None:
                self._tries += 1
                self._spent += 0.0 if gain(trying) > risk(trying) else 2 * risk(trying)
                ratio = model.measured(leader) / model.predict(trying)
                return Move(trying, f"trying it: predicted {ratio:.2f} times as fast")
        loss = (model.measured(current) / model.work.total_batches - pace) * position.batches_left
        if leader != current and loss >= self._switch_seconds(leader, position):
            return Move(leader, "the fastest measured")
        return None

    def leader(self, current: Config) -> Config:
        """The current settings stay unless beaten. The user's own win a tie with heavier ones."""
        assert self.advisor is not None
        ranking, seconds = self.advisor.ranking(), self.advisor.model.measured
        if not ranking:
            return current
        near = [config for config in ranking if seconds(config) <= seconds(ranking[0]) * (1 + TIE)]
        leader, baseline = current if current in near else ranking[0], self.space.baseline
        return baseline if baseline in near and footprint(baseline) < footprint(leader) else leader

    def _doubtful(self, current: Config, leader: Config) -> list[Config]:
        """Close losers, judged on a single window."""
        assert self.advisor is not None
        model = self.advisor.model
        if current != leader or len(model.trials[current]) < 3:
            return []
        limit = model.measured(leader) * _WORTH_A_SECOND_LOOK
        close = [c for c in self.advisor.ranking() if model.measured(c) < limit]
        return [config for config in close if len(model.trials[config]) == 1]

    def _switch_seconds(self, config: Config, position: Position) -> float:
        """Between epochs workers start anyway, and the prediction already counts that."""
        assert self.advisor is not None
        if (position.between_epochs and not config.persistent_workers) or not readers(config):
            return 0.0
        shape = self.advisor.model.shape(config)
        return shape.startup + shape.latency

    def _try_seconds(self, config: Config) -> float:
        assert self.advisor is not None
        return max(0.3, self.advisor.model.trial_seconds(config))

    def _costs(self, trial: Trial, step_cpu: float) -> Costs:
        """The truest window has no workers: a step is slower beside them, never faster."""
        step = trial.step_seconds or 0.0
        size = self.space.work.batch_bytes or 0
        fresh = Costs(
            batch_cpu=trial.batch_cpu_seconds or 0.0,
            batch_wait=trial.batch_wait_seconds or 0.0,
            step=step,
            step_cpu=min(step_cpu, step) if trial.config.threads else step_cpu,
            startup=self._startup_seconds,
            copy=size / _PAGEABLE_BYTES_PER_SECOND if self.space.levers.pin_memory else None,
        )
        if self.advisor is None or kind_of(trial.config) == "inline":
            return fresh
        known = self.advisor.model.costs
        if step < (known.step or 0.0) and not trial.config.threads:
            return replace(known, step=step, step_cpu=step_cpu)
        return known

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
