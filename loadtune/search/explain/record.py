"""Builds the record of a probe, a check, a live loader or a watched one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from loadtune.records.config import Config, stock_part
from loadtune.records.finding_table import Tag
from loadtune.records.findings import Finding, has_tag
from loadtune.records.record import (
    Choice,
    Compilation,
    Costs,
    Layout,
    Mode,
    Pick,
    Record,
    SamplePart,
    Savings,
    Skip,
    Trial,
    Work,
)
from loadtune.records.version import __version__
from loadtune.search.explain.next_step import with_next_step
from loadtune.search.explain.notes import hazard_findings
from loadtune.search.space import Space


class Recommendation(NamedTuple):
    """The settings to use, and the faster ones that were ruled out."""

    best: Pick
    # The best that torch's own loader can run.
    stock: Pick
    without_device: Pick | None = None
    skipped: Sequence[Skip] = ()


class Measurements(NamedTuple):
    """What was timed. Each field is the record's of the same name."""

    trials: Sequence[Trial] = ()
    costs: Costs | None = None
    stages: Sequence[SamplePart] = ()
    compilation: Compilation | None = None
    layout: Layout | None = None
    savings: Savings | None = None


class JobTotals(NamedTuple):
    """How long the call or the loop has run, and for a loop, its wait for data and its batches."""

    seconds: float | None = None
    waited_seconds: float | None = None
    delivered_batches: int | None = None


def build_record(
    mode: Mode,
    space: Space,
    findings: Iterable[Finding | None] = (),
    *,
    recommendation: Recommendation | None = None,
    measurements: Measurements | None = None,
    totals: JobTotals | None = None,
    work: Work | None = None,
    baseline: Config | None = None,
    choices: Sequence[Choice] = (),
    safe: bool | None = None,
    key: Mapping[str, str] | None = None,
) -> Record:
    """Builds a record, with the findings of the space's hazards and `findings` in report order.

    With no `recommendation`, it recommends the user's settings if they can stand. `work` and
    `baseline` are the space's, unless they are given.
    """
    work = work or space.work
    recommendation = recommendation or _safe_start(space)
    measurements = measurements or Measurements()
    totals = totals or JobTotals()
    record = Record(
        mode=mode,
        version=__version__,
        work=work,
        machine=space.machine,
        baseline=baseline or space.baseline,
        best=recommendation.best,
        stock=recommendation.stock,
        without_device=recommendation.without_device,
        skipped=tuple(recommendation.skipped),
        findings=_in_order([*hazard_findings(space), *findings], work.ignore),
        trials=tuple(measurements.trials),
        costs=measurements.costs,
        stages=tuple(measurements.stages),
        compilation=measurements.compilation,
        layout=measurements.layout,
        savings=measurements.savings,
        choices=tuple(choices),
        seconds=totals.seconds,
        waited_seconds=totals.waited_seconds,
        delivered_batches=totals.delivered_batches,
        safe=safe,
        key=dict(key or {}),
    )
    return with_next_step(record, space)


def with_findings(record: Record, *findings: Finding | None) -> Record:
    """Adds findings about what became of a finished record, such as that it was reused."""
    return replace(record, findings=_in_order([*record.findings, *findings], record.work.ignore))


def _safe_start(space: Space) -> Recommendation:
    config = space.safe_start()
    return Recommendation(Pick(config=config), Pick(config=stock_part(config)))


def _in_order(findings: Iterable[Finding | None], ignore: Sequence[str]) -> tuple[Finding, ...]:
    """One finding for each code: errors, then the diagnosis, then warnings, then the rest.

    Those in `ignore` become notes. Of several with one code, the first of the gravest is kept.
    """
    weighed = [
        replace(item, severity="info") if item.code in ignore else item
        for item in findings
        if item is not None
    ]
    by_code: dict[str, Finding] = {}
    for item in sorted(weighed, key=_rank):
        by_code.setdefault(item.code, item)
    return tuple(by_code.values())


def _rank(item: Finding) -> int:
    if has_tag(item, Tag.LIMIT):
        return 1
    return {"error": 0, "warning": 2, "info": 3}[item.severity]
