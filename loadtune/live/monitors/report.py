"""Gathers what a monitor has found, for its record."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from loadtune.live.monitors.job import JobState
from loadtune.records.config import Config, is_stock, stock_part
from loadtune.records.findings import Finding, finding
from loadtune.records.projection import StepCost, with_gpu_time, with_job_time
from loadtune.records.record import Choice, Costs, Mode, Pick, Record, Trial, Work
from loadtune.screen.checks.verdict import Verdict
from loadtune.screen.reading.breakdown import scaled_to
from loadtune.search.advisor import Advisor, near_best
from loadtune.search.choice import Chooser
from loadtune.search.explain.disk_cache import disk_cache_hint
from loadtune.search.explain.notes import explain
from loadtune.search.explain.record import JobTotals, Measurements, Recommendation, build_record
from loadtune.search.model.cost_model import CostModel
from loadtune.search.model.statistics import TIE
from loadtune.search.space import Space


class ScriptFacts(NamedTuple):
    """What `loadtune run` knows of a loader beyond what its monitor does."""

    # The line that made it.
    origin: str | None = None
    totals: JobTotals | None = None
    notes: tuple[Finding, ...] = ()
    # Whether the loop is known to want no more.
    is_over: bool = False


NO_SCRIPT = ScriptFacts()


@dataclass
class Report:
    """The parts of a loader's record, while levers and monitors add to them."""

    recommendation: Recommendation
    measurements: Measurements = field(default_factory=Measurements)
    findings: list[Finding | None] = field(default_factory=list)
    totals: JobTotals | None = None
    choices: Sequence[Choice] = ()

    @classmethod
    def untimed(cls, config: Config) -> "Report":
        """The report on `config`, of which nothing has been measured."""
        return cls(Recommendation(Pick(config=config), Pick(config=stock_part(config))))

    @classmethod
    def of(cls, job: JobState, config: Config, advisor: Advisor | None, work: Work) -> "Report":
        """The report that recommends `config`, with all that `job` and `advisor` know."""
        verdict = job.screen.verdict or Verdict()
        totals = job.totals
        report = cls.untimed(config)
        report.findings = [*verdict.notes, verdict.stop, job.fault]
        report.measurements = Measurements(stages=verdict.costs.stages, savings=verdict.savings)
        if totals.batches:
            report.totals = JobTotals(totals.seconds, totals.waited, totals.batches)
        if totals.batches and job.screen.is_owed_to_own_workers:
            note = finding("not-screened", "Your workers have not been checked yet.")
            report.findings.append(note)
        if advisor is not None:
            report._add_timings(job, advisor, work)
        return report

    def set_best(self, best: Pick) -> None:
        self.recommendation = self.recommendation._replace(best=best)

    def relabel_trials(self, as_run: Callable[[Config], Config]) -> None:
        """Gives each trial the levers that were on beneath its settings."""
        trials = [replace(each, config=as_run(each.config)) for each in self.measurements.trials]
        self.measurements = self.measurements._replace(trials=trials)

    def add_worker_levers(self, job: JobState, advisor: Advisor | None) -> None:
        """Names the worker levers that have had anything to do, and what a disk cache would add."""
        usage = job.lever_usage
        usage.update()
        self.findings += usage.findings()
        best = self.recommendation.best
        if advisor is not None:
            file_bytes = (job.screen.verdict or Verdict()).costs.file_bytes
            gains = replace(usage.gains_left, file_bytes=file_bytes)
            self.findings.append(disk_cache_hint(advisor, best.config, gains))
        config = usage.with_used_levers(best.config)
        if config == best.config:
            return
        # All workers were timed with these on, so nothing tells of torch's own.
        stock = Pick(config=self.recommendation.stock.config)
        self.recommendation = self.recommendation._replace(stock=stock)
        if best.config == job.space.baseline:
            # The user's own workers were never timed without them, so there is no speed-up.
            self.set_best(Pick(config=config, job_seconds=best.job_seconds))
        else:
            self.set_best(replace(best, config=config))
        self.relabel_trials(usage.with_used_levers)

    def record(self, mode: Mode, space: Space, work: Work, script: ScriptFacts) -> Record:
        return build_record(
            mode,
            space,
            [*self.findings, *script.notes],
            recommendation=self.recommendation,
            measurements=self.measurements,
            totals=script.totals or self.totals,
            work=work if script.origin is None else replace(work, origin=script.origin),
            choices=self.choices,
        )

    def _add_timings(self, job: JobState, advisor: Advisor, work: Work) -> None:
        model = advisor.model
        config = self.recommendation.best.config
        rivals = [] if is_stock(config) else filter(is_stock, job.space.allowed())
        stock = next(iter(near_best(rivals, model.predict, TIE)), stock_part(config))
        pick = Chooser(advisor).predicted
        findings, skipped = explain(advisor, config)
        self.findings += findings
        self.recommendation = Recommendation(pick(config), pick(stock), skipped=skipped)
        costs = _measured_costs(job, model, config)
        stages = scaled_to(tuple(self.measurements.stages), model.costs, work)
        self.measurements = self.measurements._replace(
            trials=_scored_trials(model, costs, work), costs=costs, stages=stages
        )


def _measured_costs(job: JobState, model: CostModel, config: Config) -> Costs:
    """The model's costs, with the GPU's busy time and without the copy, which was predicted."""
    costs = replace(model.costs, copy=None, copy_pinned=None)
    if config not in model.trials:
        return costs
    busy = job.windows.gpu_timer.busy_seconds(model.trials[config][-1].steady_seconds or 0)
    if busy and costs.step:
        busy = min(busy, costs.step)
    return replace(costs, step_busy=busy)


def _scored_trials(model: CostModel, costs: Costs, work: Work) -> list[Trial]:
    """Every window, scored for `work` and with its GPU time."""
    step = StepCost(costs.step, costs.step_busy)
    found = []
    for trial in itertools.chain.from_iterable(model.trials.values()):
        trial = with_job_time(
            trial, work, trial.first_epoch_seconds or 0, trial.later_epoch_seconds or 0
        )
        found.append(with_gpu_time(trial, work, costs, step))
    return found
