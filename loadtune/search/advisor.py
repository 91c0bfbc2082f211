"""Which config leads, and which one is worth measuring next."""

import math
from collections.abc import Callable, Iterable
from functools import lru_cache

from loadtune.records.config import Config, footprint, readers, reading_field, settings_for
from loadtune.records.record import Trial
from loadtune.search.model.cost_model import CostModel
from loadtune.search.model.statistics import DELIVERY_TIE, TIE
from loadtune.search.space import Space

ConfigFilter = Callable[[Config], bool]


def anything(config: Config) -> bool:
    """The filter that every config passes."""
    return True


def near_best(
    configs: Iterable[Config], seconds: Callable[[Config], float], tie: float
) -> list[Config]:
    """The configs within `tie` of the fastest, lightest first."""
    timed = {config: seconds(config) for config in configs}
    limit = min(timed.values(), default=0.0) * (1 + tie)
    return sorted((config for config in timed if timed[config] <= limit), key=footprint)


class Advisor:
    """Ranks the configs that have been tried, and proposes the next from the predictions."""

    def __init__(self, space: Space, model: CostModel) -> None:
        self.space = space
        self.model = model
        self.tie = TIE if space.work.has_step else DELIVERY_TIE
        # The first trial may be the only one, and a worker too few costs more than one too many.
        self._first_tie = TIE / 4 if space.work.has_step else DELIVERY_TIE / 2
        self.failed: set[Config] = set()
        # Those whose trial was lost through no fault of theirs. They stay usable, but unmeasured.
        self._unmeasurable: set[Config] = set()
        # Runs made after the choice. They stay out of the ranking, which would choose lucky ones.
        self._confirming: list[Trial] = []

    def learn(self, trial: Trial) -> None:
        self.space.learn(trial)
        if trial.phase == "confirm":
            self._confirming.append(trial)
        else:
            self.model.learn(trial)
        if not trial.error:
            return
        if trial.cause == "gpu-memory" and trial.config == self.space.baseline:
            # A step that ran out of GPU memory is no sign that the user's loader is at fault.
            self._unmeasurable.add(trial.config)
        else:
            self.failed.add(trial.config)

    def confirming_runs(self, config: Config) -> list[float]:
        """The job's seconds in each run of `config` that was made after the choice."""
        return [t.job_seconds for t in self._confirming if t.config == config and t.job_seconds]

    def usable(self, config: Config) -> bool:
        """Whether `config` has neither failed nor been ruled out."""
        return config not in self.failed and self.space.objection(config) is None

    def is_open(self, config: Config) -> bool:
        """Whether `config` is usable, and has not been tried."""
        is_tried = config in self.model.trials or config in self._unmeasurable
        return not is_tried and self.usable(config)

    def ranking(self) -> list[Config]:
        """The usable measured configs, fastest first."""
        return sorted(filter(self.usable, self.model.trials), key=self.model.measured)

    def untried(self) -> list[Config]:
        """The allowed configs that have not been tried, and that their levers think worth it."""
        done = self.model.trials.keys() | self.failed | self._unmeasurable
        most = self._most_workers_to_risk()
        return [
            config
            for config in self.space.allowed()
            if config not in done
            and config.num_workers <= most
            and all(on.is_worth_trying(config, self.model) for on in self.space.levers_in(config))
        ]

    def contenders(self, among: ConfigFilter) -> list[Config]:
        """The untried configs that could still win, given the trials so far."""
        ranking = list(filter(among, self.ranking()))
        untried = [c for c in self.untried() if among(c) and not self._is_past_a_loser(c, ranking)]
        counts = {0, *(config.num_workers for config in ranking)}
        # A wrong model cannot vouch for other counts. But until workers have been trained on,
        # even a wrong model knows more than none.
        if self.model.is_contradicted and any(counts):
            return [config for config in untried if config.num_workers in counts]
        return untried

    def worth_trying(self, among: ConfigFilter) -> Config | None:
        """An untried config that could be faster than the best, or as fast and lighter."""
        model = self.model
        ranking = list(filter(among, self.ranking()))
        untried = self.contenders(among)
        if not ranking:
            return near_best(untried, model.predict, self._first_tie)[0] if untried else None
        best = model.measured(ranking[0])
        hopeful = [config for config in untried if model.best_case(config) < best / (1 + TIE)]
        if hopeful:
            return near_best(hopeful, model.predict, TIE / 2)[0]
        leader = near_best(ranking, model.measured, self.tie)[0]
        # Saving less than a quarter of the workers is not worth a trial.
        most_workers = 0.75 * leader.num_workers - 0.5
        lighter = [
            config
            for config in untried
            if config.num_workers <= most_workers
            and model.predict(config) < best * (1 + self.tie / 2)
        ]
        return min(lighter, key=footprint, default=None)

    def _most_workers_to_risk(self) -> float:
        """Half-way from the largest count that worked to the smallest that failed."""
        hazards = (h for h in self.space.hazards if h.finding.code == "worker-failure")
        failed = [hazard.max_workers + 1 for hazard in hazards if hazard.max_workers is not None]
        if not failed:
            return math.inf
        worked = max((config.num_workers for config in self.ranking()), default=0)
        return (min(failed) + worked) / 2

    def _is_past_a_loser(self, config: Config, ranking: list[Config]) -> bool:
        """Whether a slower count of readers lies between `config` and the best of its family.

        Time falls and then rises with the count, so such a config cannot win.
        """
        family = [tried for tried in ranking if family_of(tried) == family_of(config)]
        if not family:
            return False
        best = family[0]
        low, high = sorted((readers(best), readers(config)))
        limit = self.model.measured(best) * (1 + TIE)
        return any(low < readers(t) < high and self.model.measured(t) > limit for t in family)


@lru_cache(maxsize=4096)
def family_of(config: Config) -> tuple[object, ...]:
    """A key that is the same for configs that differ only in their count of readers."""
    rest = settings_for(config, "queue", "pinning", "device", "step").values()
    return reading_field(config), *rest, *map(bool, settings_for(config, "making").values())
