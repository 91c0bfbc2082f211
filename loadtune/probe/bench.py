"""Answers the search's questions, with trials that run on every rank at once."""

from collections.abc import Sequence

from loadtune.probe.probe import Probe
from loadtune.probe.trials.runner import TrialRunner
from loadtune.records import units
from loadtune.records.config import Config, label
from loadtune.records.findings import Finding
from loadtune.records.record import Trial
from loadtune.screen.epoch_counter import EpochCounter


class ProbeBench:
    """The search's `Bench`. Every answer is the same on all ranks, so all search alike."""

    def __init__(self, probe: Probe, runner: TrialRunner, counter: EpochCounter | None) -> None:
        self._probe = probe
        self._ranks = probe.ranks
        self._runner = runner
        self._counter = counter
        self._trials_begun = 0

    def elapsed(self) -> float:
        return self._ranks.longest(self._probe.budget.elapsed())

    def measure(self, configs: Sequence[Config]) -> list[Trial]:
        self._begin_trial(label(configs[0]))
        return [self._ranks.slowest_trial(trial) for trial in self._runner.measure(configs)]

    def sample(self, workers: int) -> Trial | None:
        if not self._runner.can_sample():
            return None
        self._begin_trial(f"samples from {units.count(workers, 'worker')}")
        return self._ranks.slowest_trial(self._runner.sample(workers))

    def vet(self, config: Config) -> Finding | None:
        """Why an iterable dataset must not be read with this config's workers, if it must not."""
        counter = self._counter
        if counter is None:
            return None
        probe = self._probe
        probe.progress.show(f"checking that {label(config)} give the same samples")
        workers = config.num_workers
        own = counter.objection(workers) or counter.why_not_recoverable(workers)
        causes = self._ranks.all_findings(own)
        ignore = probe.space.work.ignore
        probe.findings.extend(cause for cause in causes if cause.code in ignore)
        return next((cause for cause in causes if cause.code not in ignore), None)

    def _begin_trial(self, what: str) -> None:
        self._trials_begun += 1
        budget = self._probe.budget
        used = f"{budget.elapsed():.0f} s of at most {budget.seconds:g}"
        self._probe.progress.show(f"trial {self._trials_begun}, {what} ({used})")
        # Ranks start together, so that they compete for cores as they will in training.
        self._ranks.barrier()
