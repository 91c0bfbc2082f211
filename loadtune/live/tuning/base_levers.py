"""The levers that a live loader turns on once, by prediction, beneath whatever it is trying.

What they gain shows only in a later epoch, so no window of this one could judge them.
"""

from dataclasses import replace
from typing import Any

from loadtune import levers
from loadtune.records.config import ABOUT, Config, is_rewired, is_stock, stock_part, without
from loadtune.records.record import Costs, Pick, Record, Savings
from loadtune.search.advisor import near_best
from loadtune.search.explain.notes import cache_finding, in_order
from loadtune.search.model.cost_model import CostModel
from loadtune.search.model.statistics import TIE
from loadtune.search.space import Space

# Rule of thumb: a predicted gain must be clear of the prediction's own error.
_WORTH_TURNING_ON = 0.08
# A user who allows a cache expects at least this many epochs after the first.
_LEAST_EPOCHS_LEFT = 2
_FIELDS = frozenset(lever.field for lever in levers.LEVERS if lever.is_standing)


class BaseLevers:
    """Takes these levers out of `space`, which is then the controller's."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self._offered = space.offered & _FIELDS
        space.withdraw(*_FIELDS)
        self._on: dict[str, Any] = {}
        # Of the user's own code, as they were before any of these was on.
        self._costs: Costs | None = None
        self._dressed: dict[Config, Config] = {}

    @property
    def is_due(self) -> bool:
        return bool(self._offered) and self._costs is None

    @property
    def needs_screen(self) -> bool:
        """Whether any could make samples cheaper."""
        return any(ABOUT[name].acts_on in ("making", "reading") for name in self._offered)

    def is_too_early(self, epochs: int, sample_wait: float) -> bool:
        """For a job of unknown length: whether filling the cache would cost more than it saves in
        as many epochs again as have begun."""
        savings = self._space.facts.savings
        if savings is None or savings.hit is None:
            return False
        saved = max(epochs, _LEAST_EPOCHS_LEFT) * (savings.plain - savings.hit + sample_wait)
        return savings.miss - savings.plain > saved > 0

    def choose(self, costs: Costs, model: CostModel) -> Config | None:
        """The best settings to go with them, if any is now on. `costs` are as measured."""
        self._costs = costs
        space = self._whole_space().with_savings(
            model.savings if self._space.facts.savings else None
        )
        best = near_best(space.allowed(), model.structural, _WORTH_TURNING_ON)
        fastest = next(iter(near_best(best, model.structural, TIE / 2)), Config())
        needed = {n for n in _FIELDS if best and all(vars(config)[n] for config in best)}
        # Making batches ahead costs nothing more, where the readers have to start again anyway.
        free = (name for name in self._offered if needed and ABOUT[name].acts_on != "making")
        self._on = {n: vars(fastest)[n] for n in needed} | dict.fromkeys(free, True)
        self._dressed = {}
        return self.bare(fastest) if needed else None

    def look_again(self) -> None:
        """After a new hazard."""
        self._dressed = {}

    def drop(self) -> None:
        self._on = {}
        self._offered = frozenset()
        self._dressed = {}

    def dressed(self, config: Config) -> Config:
        if config not in self._dressed:
            dressed = config
            space = self._space
            for lever in (lever for lever in levers.LEVERS if lever.field in self._on):
                trying = replace(dressed, **{lever.field: self._on[lever.field]})
                why_not = lever.why_not_with(trying, space.facts.savings or Savings())
                dressed = dressed if why_not or lever.objection(trying, space, 1.0) else trying
            self._dressed[config] = dressed
        return self._dressed[config]

    def bare(self, config: Config) -> Config:
        return without(config, _FIELDS) if self._costs is not None else config

    def told_in(self, record: Record) -> Record:
        """The controller has seen only the costs with these levers on."""
        space = self._whole_space()
        config = self.dressed(record.best.config)
        model = None if self._costs is None else CostModel(self._costs, space)
        hits = model.parts(config).hits if model else None
        findings = in_order([*record.findings, cache_finding(space, hits)], space.work.ignore)
        trials = tuple(replace(t, config=self.dressed(t.config)) for t in record.trials)
        record = replace(record, findings=findings, trials=trials)
        if model is None or not is_rewired(config):
            return replace(record, best=replace(record.best, config=config))
        plain = [c for c in self._space.allowed() if is_stock(c)]
        stock = next(iter(near_best(plain, model.structural, TIE)), stock_part(config))

        def pick(chosen: Config) -> Pick:
            gain = model.structural(space.baseline) / model.structural(chosen)
            return Pick(config=chosen, speedup=record.best.speedup and gain, predicted=True)

        return replace(record, best=pick(config), stock=pick(stock), costs=self._costs)

    def _whole_space(self) -> Space:
        return replace(self._space, offered=self._space.offered | self._offered)
