"""Runs the trials that a search asks for, and keeps the search within its budget."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Protocol

from loadtune.records import units
from loadtune.records.config import Config, label, settings_for
from loadtune.records.findings import Finding
from loadtune.records.log import log
from loadtune.records.record import Phase, Trial
from loadtune.search.advisor import Advisor, anything
from loadtune.search.choice import Chooser

# These are rules of thumb, tried on the simulator. docs/search.md has them as a table.
_EFFORT_SECONDS = 11.0
_EFFORT_SHARE = 0.36
_SPARE_BATCHES = 40
_LEAST_SPARE_SECONDS = 2.5
_SPARE_SHARE = 0.3
_CONFIRMING_SHARE = 0.35


class Bench(Protocol):
    """Where trials are run."""

    def elapsed(self) -> float:
        """Seconds of the budget used so far."""

    def measure(self, configs: Sequence[Config]) -> list[Trial]:
        """Trains under each of `configs`. They differ only after the readers, which they share."""

    def sample(self, workers: int) -> Trial | None:
        """Has `workers` read samples side by side. None if only whole batches can be read."""

    def vet(self, config: Config) -> Finding | None:
        """Why `config` must not be recommended, if there is a reason. It may be slow."""


class Experiment:
    """The trials of one search. The advisor learns from each.

    A trial is begun only if it will end within a limit, in seconds from the start. The less it
    matters, the lower the limit: `budget`, `sweep_limit()`, `effort_limit` or `spare_limit()`.
    """

    def __init__(self, advisor: Advisor, bench: Bench, budget: float) -> None:
        self._advisor = advisor
        self._model = advisor.model
        self._bench = bench
        self.budget = budget
        # For gains of a few percent.
        self.effort_limit = min(budget, max(_EFFORT_SECONDS, _EFFORT_SHARE * budget))
        self.trials: list[Trial] = []
        # A trial that could have changed the answer, and for which the budget had no room.
        self.unaffordable: Config | None = None

    @property
    def is_out_of_time(self) -> bool:
        return any(trial.cause == "budget" for trial in self.trials)

    def sweep_limit(self) -> float:
        """The limit for trying one count after another. It leaves time to measure the speed-up."""
        pair = {self._advisor.space.baseline, Chooser(self._advisor).leader(anything)}
        seconds = sum(map(self._model.trial_seconds, filter(self._advisor.usable, pair)))
        kept = _CONFIRMING_SHARE * self.budget
        return self.budget - kept if seconds <= kept else self.budget

    def spare_limit(self) -> float:
        """The limit for error bars and runners-up. It grows with the cost of a batch."""
        chooser = Chooser(self._advisor)
        wanted = 0.0
        if not chooser.is_step_bound(chooser.leader(anything)):
            costs = self._model.costs
            on_one_core = _SPARE_BATCHES * (costs.batch_cpu + costs.batch_wait)
            wanted = min(on_one_core, _SPARE_SHARE * self.budget)
        return min(self.budget, max(_LEAST_SPARE_SECONDS, wanted))

    def is_brief(self, seconds: float) -> bool:
        """Whether this much more would fit in the least spare time that any search gets."""
        return self.has_time(seconds, _LEAST_SPARE_SECONDS)

    def has_time(self, seconds: float, limit: float) -> bool:
        return self._bench.elapsed() + seconds <= limit

    def can_run(self, configs: Iterable[Config], limit: float) -> bool:
        """Whether a trial of each of `configs` would end within `limit`."""
        return self.has_time(sum(map(self._model.trial_seconds, configs)), limit)

    def run(self, configs: Sequence[Config], why: str, phase: Phase = "search") -> None:
        """Runs a trial of each. Configs that differ only after the workers share one pool."""
        log.debug("Trying %s: %s", "; ".join(map(label, configs)), why)
        pools: dict[tuple[object, ...], list[Config]] = {}
        for config in dict.fromkeys(configs):
            pools.setdefault(pool_of(config), []).append(config)
        for sharing in pools.values():
            for trial in self._bench.measure(sharing):
                self._add(replace(trial, phase=phase))

    def sample(self, workers: int) -> bool:
        """Runs a trial on samples. False if it could not be run, or ran out of time."""
        log.debug("Sampling with %d workers: a round of whole batches would be slow", workers)
        trial = self._bench.sample(workers)
        if trial is None:
            return False
        self._add(trial)
        return trial.cause != "budget"

    def _add(self, trial: Trial) -> None:
        config = trial.config
        expected = units.seconds(self._model.predict(config))
        self.trials.append(trial)
        if trial.cause == "budget":
            self.unaffordable = config
        else:
            self._advisor.learn(trial)
        if trial.error:
            outcome = trial.error
        elif trial.job_seconds:
            outcome = f"a job of {units.seconds(trial.job_seconds)}"
        else:
            outcome = f"a job of {units.seconds(self._model.predict(config))} (predicted)"
        log.debug("With %s: %s; %s was expected", label(config), outcome, expected)


def pool_of(config: Config) -> tuple[object, ...]:
    """A key that is the same for configs that can share one pool of workers."""
    return tuple(settings_for(config, "reading", "making", "queue", "pinning").values())
