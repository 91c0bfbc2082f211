"""The levers that a live loader turns on once, by prediction, beneath whatever it is trying.

What they gain shows only in a later epoch, so no window of this one could judge them.
"""

from dataclasses import replace
from typing import Any

from loadtune import levers
from loadtune.live.monitors.report import Report
from loadtune.records.config import (
    FIELD_TRAITS,
    UNCHANGING,
    Config,
    changes_sample_cost,
    is_stock,
    stock_part,
    without,
)
from loadtune.records.record import Costs, Pick, Savings
from loadtune.screen.reading.breakdown import scaled_to
from loadtune.search.advisor import Advisor, near_best
from loadtune.search.explain.diagnosis import BlockedGain
from loadtune.search.explain.locked_levers import cache_gains
from loadtune.search.explain.notes import cache_finding
from loadtune.search.lever import SearchLever
from loadtune.search.model.cost_model import CostModel
from loadtune.search.model.statistics import TIE
from loadtune.search.space import Space

# Rule of thumb: a predicted gain must be clear of the prediction's own error.
_WORTH_TURNING_ON = 0.08
# A user who allows a cache expects at least this many epochs after the first.
_LEAST_EPOCHS_LEFT = 2
_LEVERS = [lever for lever in levers.LEVERS if lever.is_base]
_FIELDS = frozenset(lever.field for lever in _LEVERS)


class BaseLevers:
    """Chooses the base levers and adds them to settings. It takes them out of `space`."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self._offered = space.offered & _FIELDS
        space.withdraw(*_FIELDS)
        self._on: dict[str, Any] = {}
        # Of the user's own code, as they were before any of these was on.
        self._costs: Costs | None = None
        self._with_base: dict[Config, Config] = {}
        self._without_base: dict[Config, Config] = {}

    @property
    def is_due(self) -> bool:
        return bool(self._offered) and self._costs is None

    @property
    def needs_screen(self) -> bool:
        """Whether any could make samples cheaper."""
        return any(FIELD_TRAITS[name].acts_on in ("making", "reading") for name in self._offered)

    def is_too_early(self, epochs: int, sample_wait: float) -> bool:
        """For a job of unknown length: whether filling the cache would cost more than it saves in
        as many epochs again as have begun."""
        savings = self._space.facts.savings
        if UNCHANGING not in self._offered or savings is None or savings.hit is None:
            return False
        saved = max(epochs, _LEAST_EPOCHS_LEFT) * (savings.plain - savings.hit + sample_wait)
        return savings.miss - savings.plain > saved > 0

    def choose(self, costs: Costs, model: CostModel) -> Config | None:
        """Turns on those that pay by `model`, and returns the best settings to go with them.

        Returns None if none pays. `costs` are as they were measured.
        """
        self._costs = costs
        space = self._whole_space().with_savings(
            model.savings if self._space.facts.savings else None
        )
        best = near_best(space.allowed(), model.structural, _WORTH_TURNING_ON)
        fastest = next(iter(near_best(best, model.structural, TIE / 2)), Config())
        needed = {n for n in _FIELDS if best and all(getattr(config, n) for config in best)}
        # Making batches ahead costs nothing more, where the readers have to start again anyway.
        free = (name for name in self._offered if needed and FIELD_TRAITS[name].acts_on != "making")
        self._on = {n: getattr(fastest, n) for n in needed} | dict.fromkeys(free, True)
        self._with_base = {}
        return self.without_base(fastest) if needed else None

    def look_again(self) -> None:
        """Forgets which of them go with which settings, after a new hazard."""
        self._with_base = {}

    def drop(self) -> None:
        """Turns them off for good."""
        self._on = {}
        self._offered = frozenset()
        self._with_base = {}

    def with_base(self, config: Config) -> Config:
        """`config`, with each of the levers that is on and goes with it."""
        if config not in self._with_base:
            space = self._space
            whole = config
            for lever in _LEVERS:
                if lever.field in self._on:
                    trying = replace(whole, **{lever.field: self._on[lever.field]})
                    why_not = lever.why_not_with(trying, space.facts.savings or Savings())
                    if not why_not and not lever.objection(trying, space, 1.0):
                        whole = trying
            self._with_base[config] = whole
        return self._with_base[config]

    def without_base(self, config: Config) -> Config:
        if self._costs is None:
            return config
        if config not in self._without_base:
            self._without_base[config] = without(config, _FIELDS)
        return self._without_base[config]

    def cache_gains(
        self, model: CostModel, config: Config, epochs: int | None = None
    ) -> dict[SearchLever, BlockedGain]:
        """What allowing the sample cache would gain on `config`, whose costs `model` has.

        With `epochs`, that is for a job of so many.
        """
        space = self._whole_space()
        if epochs is not None:
            space = replace(space, work=replace(space.work, epochs=epochs, steps=None))
        savings = model.savings
        if not savings.plain:
            return {}
        # The cache trial ran without the levers in workers, which have made a sample cheaper since.
        plain = min(savings.plain, model.costs.batch_cpu / (space.work.batch_size or 1))
        savings = replace(savings, plain=plain, miss=max(0.0, savings.miss - savings.plain + plain))
        space = space.with_savings(savings)
        return cache_gains(Advisor(space, CostModel(model.costs, space)), self.with_base(config))

    def add_to(self, report: Report) -> None:
        """Names them in a report. The controller has seen only the costs with them on."""
        space = self._whole_space()
        best = report.recommendation.best
        config = self.with_base(best.config)
        model = None if self._costs is None else CostModel(self._costs, space)
        report.findings.append(cache_finding(space, model.parts(config).hits if model else None))
        report.relabel_trials(self.with_base)
        if model is None or not changes_sample_cost(config):
            report.set_best(replace(best, config=config))
            return
        plain = filter(is_stock, self._space.allowed())
        stock = next(iter(near_best(plain, model.structural, TIE)), stock_part(config))

        def pick(chosen: Config) -> Pick:
            gain = model.structural(space.baseline) / model.structural(chosen)
            return Pick(config=chosen, speedup=gain if best.speedup else None, predicted=True)

        report.recommendation = report.recommendation._replace(best=pick(config), stock=pick(stock))
        stages = scaled_to(tuple(report.measurements.stages), self._costs, space.work)
        report.measurements = report.measurements._replace(costs=self._costs, stages=stages)

    def _whole_space(self) -> Space:
        return replace(self._space, offered=self._space.offered | self._offered)
