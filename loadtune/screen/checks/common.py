"""Turns the evidence into a verdict, with the checks that hold for every kind of dataset."""

import os
import statistics

from loadtune.pipeline.source import Source
from loadtune.records.config import Config
from loadtune.records.errors import cause_of
from loadtune.records.findings import Hazard, finding, stay_where_read
from loadtune.screen.checks import iterable, map_style, workers
from loadtune.screen.checks.static import connection_finding
from loadtune.screen.checks.verdict import Verdict
from loadtune.screen.reading.evidence import Abort, AbortKind, Evidence
from loadtune.screen.reading.in_workers import WorkerEvidence, first_trouble
from loadtune.screen.reading.readings import Reading
from loadtune.screen.reading.side_effects import Effects
from loadtune.state.copies import one_shot_error
from loadtune.system.process.failures import Failure


def judge(evidence: Evidence, source: Source, baseline: Config, verdict: Verdict) -> None:
    """Adds to `verdict` all that `evidence` shows."""
    verdict.costs.stages = evidence.breakdown.stages
    verdict.costs.file_bytes = evidence.breakdown.file_bytes
    verdict.costs.gains = evidence.gains
    verdict.savings = evidence.savings
    verdict.memo = evidence.state.memo
    verdict.stop = evidence.own_error
    if verdict.stop is None and evidence.workers:
        verdict.stop = evidence.workers.report.own_error
    if verdict.stop:
        return
    if evidence.abort is not None:
        _judge_abort(evidence.abort, source, verdict)
        return
    first = evidence.first
    assert first is not None
    if first.uses_device:
        verdict.rule_out_device_data("Making a batch uses the GPU.")
    elif first.failure is not None:
        _judge_failure(first.failure, evidence.workers, verdict)
    else:
        _judge_readable(evidence, first, source, baseline, verdict)


def note_hang(how: str, source: Source, verdict: Verdict) -> None:
    """Notes that reading hangs in a forked child, so that no trial can be run."""
    found = finding("workers-fail", f"In a forked process, {how}.", cause="hang")
    verdict.stop = found
    # A worker_init_fn may make anew what the fork has left without its threads.
    if source.worker_init_fn is None:
        verdict.hazards.append(Hazard(found, max_workers=0))


def _judge_abort(abort: Abort, source: Source, verdict: Verdict) -> None:
    if abort.kind is AbortKind.CONNECTION:
        seen = "a socket or pipe that was opened before the first read"
        verdict.forkable = False
        verdict.rule_out_workers(connection_finding(f"Reading uses {seen}"))
        if source.iterable:
            verdict.refusal = str(one_shot_error(seen))
    elif abort.kind is AbortKind.HANG:
        note_hang(abort.description, source, verdict)
    else:
        crash = abort.description
        verdict.refusal = f"The dataset could not be read: {crash}. Fix that and try again."


def _judge_failure(failure: Failure, in_workers: WorkerEvidence | None, verdict: Verdict) -> None:
    """Judges a dataset that failed without workers: either it needs them, or it cannot be read."""
    cause = cause_of(failure.error)
    if in_workers and in_workers.report.results and not first_trouble(in_workers.report):
        found = finding("needs-workers", f"Without workers, {failure}.", cause=cause)
        verdict.hazards.append(Hazard(found, min_workers=1, rules_out=("threads",)))
        verdict.costs.startup_seconds = in_workers.report.startup_seconds
        verdict.traits.outline = in_workers.report.results[0].outline
        verdict.traits.replays_draws = bool(in_workers.replayed)
    else:
        verdict.forkable = False
        verdict.unreadable = True
        found = finding("workers-fail", f"In a child process, {failure}.", cause=cause)
        verdict.rule_out_workers(found, harmful=False)


def _judge_readable(
    evidence: Evidence, first: Reading, source: Source, baseline: Config, verdict: Verdict
) -> None:
    verdict.costs.sample_seconds = statistics.median(first.seconds)
    verdict.traits.outline = first.outline
    verdict.traits.has_transform_generators = first.has_transform_generators
    verdict.traits.opens_handle = first.effects.opened_handle
    if first.effects.opened_handle and source.method == "fork":
        verdict.notes.append(finding("lazy-handle", "The dataset opens a handle on first use."))
    _check_open_files(first.effects, source, verdict)
    in_workers = evidence.workers
    if in_workers and not workers.check_health(in_workers.report, source, verdict):
        in_workers = None
    readings = in_workers.report.results if in_workers else []
    if in_workers:
        workers.check_generators(in_workers, source, baseline, verdict)
    if source.iterable:
        iterable.check(evidence, first, readings, source, baseline, verdict)
    else:
        map_style.check(evidence, first, readings, source, baseline, verdict)
    if evidence.state.blind_spot and not verdict.hazards:
        verdict.hazards.append(stay_where_read(evidence.state.blind_spot, baseline))
    if in_workers:
        workers.check_batch(in_workers.report, verdict)
        workers.check_cores(first, readings, verdict)


def _check_open_files(effects: Effects, source: Source, verdict: Verdict) -> None:
    sharing = "Workers would share that position and read each other's bytes."
    if effects.moved_files:
        name = os.path.basename(min(effects.moved_files))
        seen = f"Reading moves the position in {name}, which was opened before the first read."
        verdict.rule_out_workers(finding("shared-file", f"{seen} {sharing}"))
    elif effects.prefilled_pools and source.method == "fork":
        seen = f"{min(effects.prefilled_pools)} holds a file that is open already, at a position."
        verdict.rule_out_workers(finding("shared-file", f"{seen} {sharing}"))
    elif effects.unexplained_files and source.method == "fork":
        message = (
            f"{min(effects.unexplained_files)} is a file that is open already. The samples that "
            "were checked do not use it, but workers would share its position if others do."
        )
        verdict.rule_out_workers(finding("shared-file", message), harmful=False)
