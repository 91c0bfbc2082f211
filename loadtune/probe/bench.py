"""The last step: the search, with its trials run on every rank at once and one answer for all."""

from collections.abc import Sequence

from loadtune.probe import all_ranks
from loadtune.probe.probe import Probe
from loadtune.records import units
from loadtune.records.config import Config, label
from loadtune.records.findings import Finding
from loadtune.records.record import Trial
from loadtune.search.advisor import Advisor
from loadtune.search.model.cost_model import CostModel
from loadtune.search.offline import Tuning


def search(probe: Probe, model: CostModel) -> None:
    probe.batches, bench = [], _Bench(probe, model)
    probe.tuning = Tuning(Advisor(probe.space, model), bench, budget=probe.budget.usable)
    probe.tuning.run()


class _Bench:
    """The search's `Bench`, on this machine."""

    def __init__(self, probe: Probe, model: CostModel) -> None:
        self._probe = probe
        self._ranks = probe.ranks
        self._model = model
        self._begun = 0

    def elapsed(self) -> float:
        return max(self._ranks.exchange(self._probe.budget.elapsed()))

    def measure(self, configs: Sequence[Config]) -> list[Trial]:
        self._announce(label(configs[0]))
        trials = self._probe.runner.measure(configs, self._model)
        return [all_ranks.slowest_trial(self._ranks, trial) for trial in trials]

    def sample(self, workers: int) -> Trial | None:
        if not self._probe.runner.can_sample(self._model):
            return None
        self._announce(f"samples from {units.count(workers, 'worker')}")
        return all_ranks.slowest_trial(self._ranks, self._probe.runner.sample(workers, self._model))

    def vet(self, config: Config) -> Finding | None:
        if (counter := self._probe.counter) is None:
            return None
        self._probe.progress.show(f"checking that {label(config)} give the same samples")
        workers = config.num_workers
        own = counter.objection(workers) or counter.why_not_recoverable(workers)
        causes = list(filter(None, self._ranks.exchange(own)))
        ignore = self._probe.work.ignore
        self._probe.findings += [cause for cause in causes if cause.code in ignore]
        return next((cause for cause in causes if cause.code not in ignore), None)

    def _announce(self, what: str) -> None:
        self._begun = self._begun + 1
        budget = self._probe.budget
        used = f"{budget.elapsed():.0f} s of at most {budget.seconds:g}"
        self._probe.progress.show(f"trial {self._begun}, {what} ({used})")
        # Ranks start together, so that they compete for cores as they will in training.
        self._ranks.exchange(None)
