"""Decides what the live loader runs next. Pure: it sees only windows and the job's progress."""

import math
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from loadtune.records.config import Config, batches_in_flight, kind_of, readers
from loadtune.records.log import log
from loadtune.records.record import Costs, Trial
from loadtune.search.advisor import Advisor, family_of, near_best
from loadtune.search.choice import Chooser
from loadtune.search.model.cost_model import CostModel
from loadtune.search.model.observations import costs_in
from loadtune.search.model.statistics import KEPT_WINDOWS, SHORTEST_WINDOW_SECONDS, TIE
from loadtune.search.regret import RegretBudget
from loadtune.search.space import Space

# These are rules of thumb, which the simulated loop shapes and `make bench`'s live jobs check.
_MISPREDICTION = 0.1
_MOST_TRIES = 10
# Conditions have changed when this many windows in a row differ by this much.
_CHANGED_WINDOWS = 3
_CHANGE = 0.35
_WORTH_A_SECOND_LOOK = 1.15
# A window that is only a first guess can be out by this factor.
_ROUGH = 1.4
# What a hunch is taken to gain, where the model sees nothing.
_HUNCH = 0.05
# A loop that waits for more of its time than this could use more readers.
_STARVED = 0.08
# Costs that were measured in workers flatter other readers, which lack the levers beneath them. On
# the benchmark's datasets that decode, those levers make a sample about this many times as cheap.
_LOST_WITH_WORKERS = 2.0
# The part of new readers' first round that the old ones cannot cover.
_UNCOVERED = 0.25


class Progress(NamedTuple):
    """The batches that a change could still speed up."""

    in_epoch: int
    # Where the job's length is not given, it is taken to go on for as long again.
    in_job: int
    between_epochs: bool = False


class Move(NamedTuple):
    """Settings to change to, and why."""

    config: Config
    reason: str


class Controller:
    """Learns from windows of a running job, and says when other settings would repay a move."""

    def __init__(self, space: Space, regret: RegretBudget) -> None:
        self.space = space
        self.regret = regret
        self.advisor: Advisor | None = None
        self._known: dict[str, Any] = {}
        self._tries = 0
        # The try under way: its settings, those that it must beat, and what was staked on it.
        self._trying: tuple[Config, Config, float] | None = None
        self._shifts: list[int] = []
        self._failed: set[Config] = set()
        self._rough: set[Config] = set()
        # The pace of the user's own settings when last seen, which outlasts the windows.
        self._own_pace = math.inf

    def note_costs(self, **known: Any) -> None:
        """Those fields of `Costs` that no window shows."""
        self._known |= known
        if self.advisor is not None:
            self.advisor.model.set_costs(replace(self.advisor.model.costs, **known))

    def forget(self) -> None:
        self.advisor = None
        self._tries = 0
        self._shifts = []
        self._trying = None
        self._rough.clear()

    def start_from(self, costs: Costs, trials: Iterable[Trial] = ()) -> Advisor:
        self.forget()
        self.advisor = Advisor(self.space, CostModel(costs, self.space))
        self.advisor.failed = self._failed
        for trial in trials:
            self.advisor.model.learn(trial)
        return self.advisor

    def reshape(self, current: Config) -> Move | None:
        """After a change to the epoch's length or to the cores, no window holds any more."""
        if self.advisor is None:
            return None
        model = self.start_from(self.advisor.model.costs).model
        own = self.space.safe_start()
        if self.space.objection(current):
            best = near_best(self.space.allowed() or [own], model.predict, TIE)[0]
            return Move(best, "it now shares the cores")
        if current == own or model.predict(current) * (1 + _MISPREDICTION) < model.predict(own):
            return None
        # What the choice lost before this was noticed, and the way back.
        self.regret.lost += sum(sum(model.shape(each)[:2]) for each in (current, own))
        return Move(own, "the loop has changed, and the choice no longer pays")

    def blame(self, config: Config, reason: str) -> None:
        self._failed.add(config)
        if config.num_workers > self.space.baseline.num_workers:
            self.space.learn(Trial(config=config, error=reason))

    def has_timed(self, config: Config) -> bool:
        trials = self.advisor.model.trials if self.advisor else {}
        return config in trials and config not in self._rough

    def observe(self, trial: Trial, *, is_rough: bool = False, **step: float | None) -> bool:
        """Takes in a window, with what else it shows of the step. True if conditions have changed.

        A rough one stands only until the next.
        """
        if is_rough and self.has_timed(trial.config):
            return False
        if trial.config == self.space.baseline:
            self._own_pace = _pace(trial)
        if self.advisor is not None and trial.config in self._rough:
            del self.advisor.model.trials[trial.config]
            self._rough.remove(trial.config)
            self.advisor = self.advisor if self.advisor.model.trials else None
        changed = self.advisor is not None and self._has_changed(self.advisor.model, trial)
        if changed:
            log.debug("The step or the batches have changed, so earlier windows are forgotten")
            self.forget()
        elif self._shifts:
            # Until it is clear whether this is a change or a blip, it is neither.
            return False
        costs = self._costs(trial, step)
        model = (self.advisor or self.start_from(costs)).model
        model.set_costs(costs)
        del model.trials.get(trial.config, [])[: 1 - KEPT_WINDOWS]
        model.learn(trial)
        self._rough.update([trial.config] * is_rough)
        if not is_rough:
            self._settle_up(model, trial)
        return changed

    def promise(self, batches: int) -> tuple[Config, float]:
        """The settings that are predicted to be the fastest, and the seconds that they save."""
        own = self.space.baseline
        if self.advisor is None:
            return own, 0.0
        model = self.advisor.model
        best = min(self.space.allowed(), key=model.structural, default=own)
        saved = model.structural(own) - model.structural(best) * (1 + TIE)
        return best, max(0.0, saved) * batches / model.work.total_batches

    def decide(self, current: Config, progress: Progress) -> Move | None:
        advisor = self.advisor
        if advisor is None or current not in advisor.model.trials:
            return None
        model = advisor.model
        leader = Chooser(advisor).keep_or_beat(current)
        if self._tries < _MOST_TRIES and (trying := self._next_try(current, leader, progress)):
            self._tries += 1
            self._trying = trying, leader, self._risk(trying, leader, progress)
            # Until a window shows otherwise, which the loop may leave no time for.
            self.regret.lost += self._trying[2]
            ratio = model.measured(leader) / model.predict(trying)
            return Move(trying, f"trying it: predicted {ratio:.2f} times as fast")
        saving = self._gain(model.measured(leader), leader, current, progress)
        if leader != current and saving >= self._switch_seconds(leader, progress):
            self.regret.lost += self._switch_seconds(leader, progress)
            return Move(leader, "the fastest measured")
        return None

    def lead(self, old: Config, new: Config) -> int:
        """How many more batches `old` readers can deliver before `new` ones have their first."""
        if self.advisor is None or not new.num_workers:
            return 0
        model = self.advisor.model
        shape = model.shape(new)
        forks = model.machine.start_method == "fork"
        # A fork is made by the loop itself, which takes no batch meanwhile.
        seconds = shape.latency + shape.startup * (not forks)
        return max(0, round(seconds / model.shape(old).steady) - batches_in_flight(old))

    def _next_try(self, current: Config, leader: Config, progress: Progress) -> Config | None:
        assert self.advisor is not None
        advisor = self.advisor
        model = self.advisor.model
        regret = self.regret
        best = model.measured(leader)
        is_rough = leader in self._rough

        def affordable(config: Config, hunch: float = 0.0) -> bool:
            seconds = min(model.predict(config), best * (1 - hunch) if hunch else float("inf"))
            risk = self._risk(config, leader, progress)
            if config == self.space.baseline and not self._switch_seconds(config, progress):
                # Against the user's own settings, this can lose nothing.
                return not is_rough
            is_bet = regret.would_bet(risk, self._gain(seconds, config, leader, progress))
            if is_rough:
                return is_bet and seconds * _ROUGH < best
            return is_bet or regret.can_spare(2 * risk)

        # The loop may be held up by what the model cannot see, such as another loader.
        is_fed = self.has_timed(current) and (model.trials[current][-1].wait_share or 0.0) < TIE

        def is_open(config: Config) -> bool:
            if is_fed and batches_in_flight(config) > batches_in_flight(current):
                return False
            drops_workers = current.num_workers and not config.num_workers
            loses_levers = drops_workers and self.space.facts.workers_are_faster
            if loses_levers and model.predict(config) * _LOST_WITH_WORKERS > best:
                return False
            return config in model.trials or (self._pinned(config) == config and affordable(config))

        trying = advisor.worth_trying(is_open)
        if trying is None and current == leader and not is_rough:
            hunches = (c for c in self._hunches(leader) if affordable(c, _HUNCH))
            trying = next(hunches, None) or next(filter(affordable, self._doubts(leader)), None)
        return trying

    def _pinned(self, config: Config) -> Config:
        """For a GPU, readers are tried with pinning first: an unpinned copy also waits for the
        steps before it, which no prediction shows."""
        if config.pin_memory or not readers(config) or "pin_memory" not in self.space.offered:
            return config
        assert self.advisor is not None
        twin = replace(config, pin_memory=True)
        tried = self.advisor.ranking()
        has_lost = any(each.pin_memory for each in tried) and not tried[0].pin_memory
        return twin if self.advisor.usable(twin) and not has_lost else config

    def _hunches(self, leader: Config) -> Iterator[Config]:
        """What the model cannot see a gain in, and the loop may."""
        assert self.advisor is not None
        advisor = self.advisor
        model = self.advisor.model
        if advisor.is_open(pinned := self._pinned(leader)):
            yield pinned
        last = model.trials[leader][-1]
        family = family_of(leader)
        has_cores = (last.batch_cpu_seconds or 0.0) < 0.75 * model.machine.cores * _pace(last)
        more = [c for c in self.space.allowed() if family_of(c) == family]
        more = [c for c in more if readers(c) >= 1.4 * readers(leader) > 0]
        is_starved = (last.wait_share or 0.0) > _STARVED and not last.whole_epoch
        if is_starved and has_cores and more and not any(c in model.trials for c in more):
            yield min(more, key=readers)

    def _doubts(self, leader: Config) -> Iterator[Config]:
        """Close losers that were judged on a single window, or on one that is forgotten."""
        assert self.advisor is not None
        advisor = self.advisor
        model = self.advisor.model
        if len(model.trials[leader]) < 3:
            return
        own = self.space.baseline
        pace = _pace(model.trials[leader][-1])
        if advisor.is_open(own) and self._own_pace < _ROUGH * pace:
            yield own
        for config in advisor.ranking():
            near = _ROUGH if config in self._rough else _WORTH_A_SECOND_LOOK
            is_close = model.measured(config) < near * model.measured(leader)
            if is_close and len(model.trials[config]) == 1:
                yield config

    def _gain(self, seconds: float, config: Config, over: Config, progress: Progress) -> float:
        """Of moving to settings that take `seconds` for the whole job."""
        assert self.advisor is not None
        model = self.advisor.model
        left = progress.in_job
        if self._switch_seconds(config, progress) and not model.parts(config).persists:
            # The next epoch could have them for nothing.
            left = progress.in_epoch - batches_in_flight(over) - self.lead(over, config)
        return (model.measured(over) - seconds) / model.work.total_batches * max(0, left)

    def _risk(self, config: Config, leader: Config, progress: Progress) -> float:
        assert self.advisor is not None
        model = self.advisor.model
        slower = max(0.0, model.predict(config) / model.measured(leader) - 1) + _MISPREDICTION
        trying = max(SHORTEST_WINDOW_SECONDS, model.trial_seconds(config))
        return self._switch_seconds(config, progress) + slower * trying

    def _switch_seconds(self, config: Config, progress: Progress) -> float:
        """Between epochs workers start anyway, and the prediction already counts that."""
        assert self.advisor is not None
        parts = self.advisor.model.parts(config)
        shape = self.advisor.model.shape(config)
        is_free = (progress.between_epochs and not parts.persists) or not parts.readers
        return 0.0 if is_free else shape.startup + _UNCOVERED * shape.latency

    def _settle_up(self, model: CostModel, trial: Trial) -> None:
        job = trial.job_seconds or 1.0
        own = self.space.baseline
        if trial.config != own:
            self.regret.won += trial.seconds * (model.predict(own) / job - 1)
        if self._trying is not None and self._trying[0] == trial.config:
            _, rival, staked = self._trying
            self._trying = None
            lost = trial.seconds * (1 - model.predict(rival) / job)
            self.regret.lost += lost if lost > -TIE * trial.seconds else -staked

    def _costs(self, trial: Trial, seen: dict[str, float | None]) -> Costs:
        """The truest window has no workers: a step is slower beside them, never faster."""
        step = trial.step_seconds or 0.0
        config = trial.config
        # Readers in this process add their CPU time to the step's.
        shares_process = readers(config) > config.num_workers
        if self.advisor is None or kind_of(config) is None:
            if shares_process:
                seen = seen | {"step_cpu": min(seen.get("step_cpu") or 0.0, step)}
            return costs_in(trial, **seen, **self._known)
        known: Any = self.advisor.model.costs
        is_truer = step < (known.step or 0.0) and not shares_process
        return replace(known, step=step, **seen) if is_truer else known

    def _has_changed(self, model: CostModel, trial: Trial) -> bool:
        def parts(window: Trial) -> tuple[float, float]:
            making = (window.batch_cpu_seconds or 0.0) + (window.batch_wait_seconds or 0.0)
            return making / max(1, readers(window.config)), window.step_seconds or 0.0

        earlier = [parts(window) for window in model.trials.get(trial.config, ())]
        shift = 0
        for place, now in enumerate(parts(trial) if earlier else ()):
            was = statistics.median(window[place] for window in earlier)
            if abs(now - was) > _CHANGE * max(now, was, 0.7 * _pace(trial)):
                shift = (place + 1) * (1 if now > was else -1)
        self._shifts = [*(s for s in self._shifts if s == shift), shift] if shift else []
        return len(self._shifts) >= _CHANGED_WINDOWS


def _pace(trial: Trial) -> float:
    return trial.steady_seconds or 0.0
