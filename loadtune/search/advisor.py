"""Which configuration leads, and which one is worth measuring next."""

import math
from collections.abc import Callable, Iterable
from functools import lru_cache

from loadtune.records.config import Config, footprint, kind_of, readers, settings_for
from loadtune.records.record import Trial
from loadtune.search.model.cost_model import CostModel
from loadtune.search.model.statistics import DELIVERY_TIE, TIE
from loadtune.search.space import Space

Among = Callable[[Config], bool]


def near_best(
    configs: Iterable[Config], seconds: Callable[[Config], float], tie: float
) -> list[Config]:
    """Those within `tie` of the fastest, lightest first. Every choice of a winner starts here."""
    timed = {config: seconds(config) for config in configs}
    limit = min(timed.values(), default=0.0) * (1 + tie)
    return sorted((config for config in timed if timed[config] <= limit), key=footprint)


class Advisor:
    """Ranks the settings that have been tried, and proposes the next from the predictions."""

    def __init__(self, space: Space, model: CostModel) -> None:
        self.space = space
        self.model = model
        self.tie = TIE if space.work.has_step else DELIVERY_TIE
        # The first trial may be the only one, and a worker too few costs more than one too many.
        self._first_tie = TIE / 4 if space.work.has_step else DELIVERY_TIE / 2
        self.failed: set[Config] = set()
        self._lost: set[Config] = set()

    def learn(self, trial: Trial) -> None:
        self.space.learn(trial)
        self.model.learn(trial)
        if trial.error:
            # The step that ran out of GPU memory is no sign that the user's loader is at fault.
            stands = trial.cause == "gpu-memory" and trial.config == self.space.baseline
            (self._lost if stands else self.failed).add(trial.config)

    def usable(self, config: Config) -> bool:
        return config not in self.failed and self.space.objection(config) is None

    def is_open(self, config: Config) -> bool:
        """Usable, and not yet tried."""
        return self.usable(config) and config not in self.model.trials and config not in self._lost

    def ranking(self) -> list[Config]:
        """The usable measured configurations, fastest first."""
        return sorted(filter(self.usable, self.model.trials), key=self.model.measured)

    def untried(self) -> list[Config]:
        done = self.model.trials.keys() | self.failed | self._lost
        most = self._most_to_risk()
        return [
            config
            for config in self.space.allowed()
            if config not in done
            and config.num_workers <= most
            and all(on.is_worth_trying(config, self.model) for on in self.space.levers_in(config))
        ]

    def _most_to_risk(self) -> float:
        """After a count has failed, the next is at most half-way up from one that worked."""
        hazards = (h for h in self.space.hazards if h.finding.code == "worker-failure")
        failed = [hazard.max_workers + 1 for hazard in hazards if hazard.max_workers is not None]
        worked = [config.num_workers for config in self.ranking()]
        return (min(failed) + max(worked, default=0)) / 2 if failed else math.inf

    def contenders(self, among: Among) -> list[Config]:
        """The untried configurations that the trials so far do not already speak for."""
        ranking = [config for config in self.ranking() if among(config)]
        untried = [c for c in self.untried() if among(c) and not self._settled(c, ranking)]
        counts = {0, *(config.num_workers for config in ranking)}
        # Until workers have been trained on, even a wrong model knows more than no model.
        is_trusted = not self.model.is_contradicted or not any(counts)
        return [config for config in untried if is_trusted or config.num_workers in counts]

    def worth_trying(self, among: Among) -> Config | None:
        """An untried configuration that could be faster than the best, or as fast and lighter."""
        model = self.model
        ranking = [config for config in self.ranking() if among(config)]
        untried = self.contenders(among)
        if not ranking:
            return near_best(untried, model.predict, self._first_tie)[0] if untried else None
        best = model.measured(ranking[0])
        hopeful = [config for config in untried if model.best_case(config) < best / (1 + TIE)]
        if hopeful:
            return near_best(hopeful, model.predict, TIE / 2)[0]
        leader = near_best(ranking, model.measured, self.tie)[0]
        lighter = [
            config
            for config in untried
            if config.num_workers <= 0.75 * leader.num_workers - 0.5
            and model.predict(config) < best * (1 + self.tie / 2)
        ]
        return min(lighter, key=footprint, default=None)

    def _settled(self, config: Config, ranking: list[Config]) -> bool:
        """Time falls and then rises with the count, so nothing past a loser can win."""
        family = [tried for tried in ranking if family_of(tried) == family_of(config)]
        if not family:
            return False
        best = family[0]
        low, high = sorted((readers(best), readers(config)))
        limit = self.model.measured(best) * (1 + TIE)
        return any(low < readers(t) < high and self.model.measured(t) > limit for t in family)


@lru_cache(maxsize=4096)
def family_of(config: Config) -> tuple[object, ...]:
    """The same for settings that differ only in their count of readers."""
    rest = settings_for(config, "queue", "pinning", "device", "step").values()
    return kind_of(config), *rest, *map(bool, settings_for(config, "making").values())
