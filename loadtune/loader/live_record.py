"""The record of a loader that has been timed during real training."""

import warnings
from dataclasses import replace
from typing import Literal

from loadtune.records.config import Config, is_stock, stock_part
from loadtune.records.findings import Finding
from loadtune.records.record import Pick, Record, Work
from loadtune.records.version import __version__
from loadtune.screen.evidence import Verdict
from loadtune.screen.stages import scaled_to
from loadtune.search.advisor import Advisor, lightest_near_best
from loadtune.search.notes import explain, hazard_findings, in_order
from loadtune.search.space import Space
from loadtune.search.statistics import TIE


def warn_of(cause: Finding, consequence: str) -> None:
    warnings.warn(f"loadtune: {cause.message} {consequence} {cause.advice}", stacklevel=2)


def live_record(
    mode: Literal["live", "watch"],
    work: Work,
    space: Space,
    advisor: Advisor | None,
    verdict: Verdict,
    config: Config,
) -> Record:
    """Speed-ups here rest on windows of a job, never on confirming runs: they are predictions."""
    findings = [*hazard_findings(space), *verdict.notes, verdict.stop]
    record = Record(
        mode=mode,
        version=__version__,
        work=work,
        machine=space.machine,
        baseline=space.baseline,
        best=Pick(config=config),
        stock=Pick(config=stock_part(config)),
        findings=in_order(findings),
        stages=verdict.stages,
    )
    if advisor is None:
        return record
    model = advisor.model

    def pick(settings: Config) -> Pick:
        if space.objection(space.baseline):
            return Pick(config=settings)
        speedup = model.predict(space.baseline) / model.predict(settings)
        return Pick(config=settings, speedup=speedup, predicted=settings != space.baseline)

    stock = config
    if not is_stock(config):
        choices = [c for c in space.allowed() if is_stock(c)] or [stock_part(config)]
        stock = lightest_near_best(choices, model.predict, TIE)
    explained, skipped = explain(advisor, config)
    trials = [
        replace(t, job_seconds=work.job_seconds(t.first_epoch_seconds, t.later_epoch_seconds))
        for trials in model.trials.values()
        for t in trials
        if t.first_epoch_seconds and t.later_epoch_seconds
    ]
    return replace(
        record,
        best=pick(config),
        stock=pick(stock),
        findings=in_order([*findings, *explained]),
        trials=tuple(trials),
        skipped=tuple(skipped),
        costs=replace(model.costs, copy=None),
        stages=scaled_to(verdict.stages, model.costs, work),
    )
