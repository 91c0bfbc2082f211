"""Where the search runs its trials: on every rank at once, with one answer for them all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from loadtune.probe import agreement
from loadtune.probe.compiling import Compiler
from loadtune.probe.progress import Progress
from loadtune.probe.trials import Prober
from loadtune.records import units
from loadtune.records.config import Config, label
from loadtune.records.findings import Finding
from loadtune.records.record import Trial
from loadtune.screen.census import Census
from loadtune.search.cost_model import CostModel
from loadtune.system.team import Team


@dataclass
class ProbeBench:
    """The search's `Bench`. `clock` gives the seconds of `budget` that this rank has used."""

    prober: Prober
    model: CostModel
    compiler: Compiler | None
    census: Census | None
    team: Team
    progress: Progress
    clock: Callable[[], float]
    budget: float
    _begun: int = 0

    def elapsed(self) -> float:
        return max(self.team.gather(self.clock()))

    def measure(self, configs: Sequence[Config]) -> list[Trial]:
        self._announce(label(configs[0]))
        trials = self.prober.measure(configs, self.model, self.compiler)
        return [agreement.slowest_trial(self.team, trial) for trial in trials]

    def sample(self, workers: int) -> Trial | None:
        if not self.prober.can_sample(self.model):
            return None
        self._announce(f"samples from {units.count(workers, 'worker')}")
        return agreement.slowest_trial(self.team, self.prober.sample(workers, self.model))

    def vet(self, config: Config) -> Finding | None:
        if self.census is None:
            return None
        self.progress.show(f"checking that {label(config)} give the same samples")
        return next(filter(None, self.team.gather(self.census.objection(config.num_workers))), None)

    def _announce(self, what: str) -> None:
        self._begun += 1
        self.progress.show(
            f"trial {self._begun}, {what} ({self.clock():.0f} s of at most {self.budget:g})"
        )
        # Ranks start together, so that they compete for cores as they will in training.
        self.team.gather(None)
