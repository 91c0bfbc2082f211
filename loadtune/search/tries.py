"""Chooses the config that a live loader tries next, within its regret budget."""

from collections.abc import Iterator, Set
from dataclasses import replace

from loadtune.records.config import Config, batches_in_flight, readers
from loadtune.search.advisor import Advisor, family_of
from loadtune.search.model.cost_model import FULL_CORES
from loadtune.search.model.statistics import TIE
from loadtune.search.moves import MoveCosts
from loadtune.search.regret import RegretBudget

# These are rules of thumb, which the simulated loop shapes and `make bench`'s live jobs check.
# A rough window can be out by this factor.
_ROUGH = 1.4
# A loser this close to the leader on its only window gets another, once the leader has this many.
_CLOSE_LOSER = 1.15
_SETTLED_WINDOWS = 3
# What a try is taken to gain, where the model cannot see the gain.
_UNPREDICTED_GAIN = 0.05
# A loop that waits this share of its time gets a try with this many times the readers.
_STILL_WAITING = 0.08
_MORE_READERS = 1.4
# Costs that were measured in workers flatter other readers, which lack the levers beneath them. On
# the benchmark's datasets that decode, those levers make a sample about this many times as cheap.
_LOST_WITH_WORKERS = 2.0


class TryFinder:
    """Looks for a config that may beat the `leader`, and whose try the budget covers.

    `rough` holds the configs whose only window is a first guess.
    """

    def __init__(
        self,
        advisor: Advisor,
        costs: MoveCosts,
        regret: RegretBudget,
        leader: Config,
        rough: Set[Config],
    ) -> None:
        self._advisor = advisor
        self._model = advisor.model
        self._space = advisor.space
        self._costs = costs
        self._regret = regret
        self._leader = leader
        self._rough = rough

    def find(self, current: Config, own_pace: float) -> Config | None:
        """The next try. `own_pace` is the seconds per batch last seen with the user's config."""
        config = self._advisor.worth_trying(lambda each: self._may_follow(current, each))
        if config is not None or current != self._leader or current in self._rough:
            return config
        return next(self._unpredicted_gains(), None) or next(self._retries(own_pace), None)

    def _may_follow(self, current: Config, config: Config) -> bool:
        """Whether `config` is a rival to consider while `current` runs."""
        model = self._model
        # A loop that never waits gains nothing from more readers, whatever the model says. It may
        # be held up by what the model cannot see, such as another loader.
        keeps_up = current not in self._rough and (model.trials[current][-1].wait_share or 0) < TIE
        if keeps_up and batches_in_flight(config) > batches_in_flight(current):
            return False
        drops_workers = current.num_workers and not config.num_workers
        loses_levers = drops_workers and self._space.facts.workers_are_faster
        best = model.measured(self._leader)
        if loses_levers and model.predict(config) * _LOST_WITH_WORKERS > best:
            return False
        if config in model.trials:
            return True
        return self._with_pinning(config) == config and self._is_affordable(config)

    def _is_affordable(self, config: Config, job_seconds: float | None = None) -> bool:
        """Whether the budget covers a try of `config`. It is expected to take `job_seconds`, or
        else what the model predicts."""
        leader = self._leader
        is_rough = leader in self._rough
        if config == self._space.baseline and not self._costs.switch_seconds(config):
            # Against the user's own config, this can lose nothing.
            return not is_rough
        if job_seconds is None:
            job_seconds = self._model.predict(config)
        risk = self._costs.risk(config, leader)
        is_bet = self._regret.would_bet(risk, self._costs.gain(leader, config, job_seconds))
        if is_rough:
            return is_bet and job_seconds * _ROUGH < self._model.measured(leader)
        return is_bet or self._regret.can_spare(2 * risk)

    def _with_pinning(self, config: Config) -> Config:
        """`config` with `pin_memory`, if that is on offer and has not lost.

        Readers are tried with it first, since a copy from unpinned memory also waits for the
        steps before it, which no prediction shows.
        """
        if config.pin_memory or not readers(config) or "pin_memory" not in self._space.offered:
            return config
        pinned = replace(config, pin_memory=True)
        ranking = self._advisor.ranking()
        has_lost = any(each.pin_memory for each in ranking) and not ranking[0].pin_memory
        return pinned if self._advisor.usable(pinned) and not has_lost else config

    def _unpredicted_gains(self) -> Iterator[Config]:
        """Variants of the leader that may gain, although the model predicts no gain."""
        pinned = self._with_pinning(self._leader)
        variants = [pinned] if self._advisor.is_open(pinned) else []
        if more := self._leader_with_more_readers():
            variants.append(more)
        hoped = self._model.measured(self._leader) * (1 - _UNPREDICTED_GAIN)
        for config in variants:
            if self._is_affordable(config, min(self._model.predict(config), hoped)):
                yield config

    def _leader_with_more_readers(self) -> Config | None:
        """The leader with more readers, if the loop still waits for CPU work while cores are free.

        The model can miss this gain, as in a loop that waits for the GPU after every step. Where
        reading mostly waits, the try is not made: more readers can make storage thrash.
        """
        model = self._model
        leader = self._leader
        last = model.trials[leader][-1]
        cpu = last.batch_cpu_seconds or 0.0
        is_starved = (last.wait_share or 0.0) > _STILL_WAITING and not last.whole_epoch
        has_cores = cpu < FULL_CORES * model.machine.cores * (last.steady_seconds or 0.0)
        if not is_starved or not has_cores or (last.batch_wait_seconds or 0.0) > cpu:
            return None
        alike = (c for c in self._space.allowed() if family_of(c) == family_of(leader))
        larger = [c for c in alike if readers(c) >= _MORE_READERS * readers(leader) > 0]
        if any(config in model.trials for config in larger):
            return None
        return min(larger, key=readers, default=None)

    def _retries(self, own_pace: float) -> Iterator[Config]:
        """Configs that may have lost unfairly. Without a retry, the loader would keep a slower one
        for the rest of the job."""
        model = self._model
        windows = model.trials[self._leader]
        if len(windows) < _SETTLED_WINDOWS:
            return
        # The user's own, if it was not far behind before its windows were forgotten.
        own = self._space.baseline
        was_close = own_pace < _ROUGH * (windows[-1].steady_seconds or 0.0)
        if self._advisor.is_open(own) and was_close and self._is_affordable(own):
            yield own
        # Those that lost narrowly, on a single window.
        for config in self._advisor.ranking():
            margin = _ROUGH if config in self._rough else _CLOSE_LOSER
            is_close = model.measured(config) < margin * model.measured(self._leader)
            if is_close and len(model.trials[config]) == 1 and self._is_affordable(config):
                yield config
