"""From evidence to a verdict: the checks that hold for every kind of dataset."""

import os
import statistics

from loadtune.pipeline.seeding import same_seed_finding
from loadtune.pipeline.source import Source
from loadtune.records.config import Config
from loadtune.records.findings import (
    Finding,
    Hazard,
    finding,
    own_fault,
    stay_where_read,
    with_advice_for,
    with_code,
)
from loadtune.screen.checks import iterable, map_style
from loadtune.screen.checks.static import connection_finding
from loadtune.screen.evidence import Evidence, Verdict
from loadtune.screen.in_workers import WorkerReport
from loadtune.screen.readings import Reading
from loadtune.screen.reseeding import worker_init_code
from loadtune.screen.side_effects import Effects
from loadtune.state.copies import one_shot_error
from loadtune.state.summary import differing

# Half-way between one busy thread and two.
_BUSY_THREADS = 1.5


def judge(evidence: Evidence, source: Source, baseline: Config, verdict: Verdict) -> None:
    verdict.stages = evidence.stages
    verdict.savings = evidence.savings
    first = evidence.first
    report = evidence.workers
    verdict.memo = evidence.memo
    if own_error := evidence.own_error or (report and report.own_error):
        verdict.stop = own_fault(own_error)
    elif evidence.used_connection:
        seen = "a socket or pipe that was opened before the first read"
        verdict.forkable = False
        verdict.rule_out_workers(connection_finding(f"Reading uses {seen}"))
        verdict.refusal = str(one_shot_error(seen)) if source.iterable else None
    elif evidence.hang:
        note_hang(evidence.hang, source, verdict)
    elif first is None:
        crash = evidence.crash
        verdict.refusal = f"The dataset could not be read: {crash}. Fix that and try again."
    elif first.uses_device:
        verdict.rule_out_device_data("Making a batch uses the GPU.")
    elif first.failure is not None:
        _judge_failure(first, report, verdict)
    else:
        _judge_readable(evidence, first, source, baseline, verdict)


def note_hang(how: str, source: Source, verdict: Verdict) -> None:
    """Reading hangs in a forked child, so no trial can be run."""
    cause = with_advice_for("hang", finding("workers-fail", f"In a forked process, {how}."))
    verdict.stop = cause
    # A worker_init_fn may make anew what the fork has left without its threads.
    if source.worker_init_fn is None:
        verdict.hazards.append(Hazard(cause, max_workers=0))


def _judge_failure(first: Reading, report: WorkerReport | None, verdict: Verdict) -> None:
    if report is not None and report.readings and not _trouble(report):
        cause = finding("needs-workers", f"Without workers, {first.failure}.")
        verdict.hazards.append(Hazard(cause, min_workers=1, rules_out=("threads",)))
        verdict.startup_seconds = report.startup_seconds
        verdict.outline = report.readings[0].outline
        verdict.replays_draws = bool(report.replayed)
    else:
        verdict.forkable = False
        verdict.unreadable = True
        cause = finding("workers-fail", f"In a child process, {first.failure}.")
        verdict.rule_out_workers(cause, harmful=False)


def _judge_readable(
    evidence: Evidence, first: Reading, source: Source, baseline: Config, verdict: Verdict
) -> None:
    verdict.sample_seconds = statistics.median(first.seconds)
    verdict.outline = first.outline
    verdict.has_transform_generators = first.has_transform_generators
    verdict.opens_handle = first.effects.opened_handle
    if verdict.opens_handle and source.method == "fork":
        verdict.notes.append(finding("lazy-handle", "The dataset opens a handle on first use."))
    _check_open_files(first.effects, source, verdict)
    workers = _working_readings(evidence.workers, source, verdict)
    if workers and evidence.workers:
        _check_generators(evidence.workers, source, baseline, verdict)
        verdict.same_seed = _same_seed(workers)
    if source.iterable:
        if evidence.left_for_loop:
            verdict.keep_where_read(evidence.left_for_loop, baseline)
        iterable.check(evidence, first, workers, source, verdict)
    else:
        map_style.check(evidence, first, workers, source, baseline, verdict)
    if evidence.blind_spot and not verdict.hazards:
        verdict.hazards.append(stay_where_read(evidence.blind_spot, baseline))
    if workers and evidence.workers:
        _check_batch(evidence.workers, workers[0], verdict)
        _check_cores(first, workers, verdict)


def _check_open_files(effects: Effects, source: Source, verdict: Verdict) -> None:
    sharing = "Workers would share that position and read each other's bytes."
    if effects.moved_files:
        name = os.path.basename(min(effects.moved_files))
        seen = f"Reading moves the position in {name}, which was opened before the first read."
        verdict.rule_out_workers(finding("shared-file", f"{seen} {sharing}"))
    elif effects.open_readers and source.method == "fork":
        seen = f"{min(effects.open_readers)} holds a file that is open already, at a position."
        verdict.rule_out_workers(finding("shared-file", f"{seen} {sharing}"))
    elif effects.unused_files and source.method == "fork":
        message = (
            f"{min(effects.unused_files)} is a file that is open already. The samples that were "
            "checked do not use it, but workers would share its position if others do."
        )
        verdict.rule_out_workers(finding("shared-file", message), harmful=False)


def _trouble(report: WorkerReport) -> str | None:
    failures = [str(reading.failure) for reading in report.readings if reading.failure]
    return report.trouble or next(iter(failures), None)


def _working_readings(
    report: WorkerReport | None, source: Source, verdict: Verdict
) -> list[Reading]:
    if report is None:
        return []
    if report.cannot_send:
        message = f"Under {source.method}, the dataset cannot be sent to a worker"
        cause = finding("unpicklable-dataset", f"{message}: {report.cannot_send}.")
        verdict.hazards.append(Hazard(cause, max_workers=0))
    elif too_long := _temp_folder_finding(report):
        verdict.hazards.append(Hazard(too_long, max_workers=0))
    elif trouble := _trouble(report):
        # One worker may do where two do not, as with storage that takes a single reader.
        cause = finding("workers-fail", f"With 2 workers, {trouble.rstrip('.')}.")
        cause = with_advice_for(report.cause, cause)
        verdict.hazards.append(Hazard(cause, max_workers=1))
        verdict.rule_out_workers(cause, harmful=False)
    elif report.timed_out and source.method != "fork":
        message = f"Under {source.method}, two workers did not start within the budget. Double it."
        verdict.hazards.append(Hazard(finding("too-slow", message), max_workers=0, harmful=False))
    elif report.timed_out:
        message = "Two workers gave no answer in the time that they had"
        waiting = f", and one waited{report.location}" if report.location else ""
        cause = finding("workers-fail", f"{message}{waiting}.")
        verdict.rule_out_workers(cause, harmful=False)
    else:
        verdict.startup_seconds = report.startup_seconds
        verdict.worker_bytes = report.worker_bytes or 0
        return report.readings
    return []


def _temp_folder_finding(report: WorkerReport) -> Finding | None:
    if "AF_UNIX path too long" not in f"{report.trouble} {report.batch_trouble}":
        return None
    message = (
        "The path of the temporary folder (TMPDIR) is too long for the socket through which "
        "workers pass tensors."
    )
    return finding("long-temp-folder", message)


def _check_generators(
    report: WorkerReport, source: Source, baseline: Config, verdict: Verdict
) -> None:
    one, other = (worker.effects.generators for worker in report.readings)
    copied = [path for path in one if one[path] == other.get(path)]
    seeded_by_batch = report.readings[0].transform_paths
    replayed = [path for path in report.replayed if path not in seeded_by_batch]
    what = "Each worker gets a copy, so every worker, and every epoch, repeats the same draws."
    if not seeded_by_batch.issuperset(copied):
        verdict.rule_out_workers(_generator_finding(copied, what, source))
        return
    if copied:
        cause = _generator_finding(copied, what, source)
        verdict.hazards.append(Hazard(cause, max_workers=0, is_stock_only=True))
    if replayed:
        verdict.replays_draws = True
        what = "Its seed is the same for each epoch's new workers, so they repeat the last's draws."
        cause = _generator_finding(replayed, what, source)
        if not baseline.num_workers:
            verdict.hazards.append(Hazard(cause, max_workers=0, harmful=False))
        elif not baseline.persistent_workers:
            verdict.notes.append(cause)


def _same_seed(workers: list[Reading]) -> Finding | None:
    one, other = workers
    alike = [place for place in one.drawn_from if one.seeded[place] == other.seeded[place]]
    return same_seed_finding(alike) if alike else None


def _generator_finding(paths: list[str], what: str, source: Source) -> Finding:
    more = f" and {len(paths) - 1} more" if paths[1:] else ""
    message = f"The dataset draws from its own generator, {min(paths, key=len)}{more}. {what}"
    cause = finding("private-generator", message)
    code = worker_init_code(source)
    return with_code(cause, "Pass worker_init_fn=seed_worker:", code) if code else cause


def _check_batch(report: WorkerReport, sender: Reading, verdict: Verdict) -> None:
    if report.batch_trouble:
        verdict.forkable = False
        message = f"A batch cannot leave a worker: {report.batch_trouble}."
        cause = with_advice_for(report.cause, finding("unpicklable-batch", message))
        verdict.hazards.append(Hazard(cause, max_workers=0))
    elif sender.collated and (changed := differing(sender.collated[-1], report.batch or {})):
        verdict.forkable = False
        where = min(changed) or "its top level"
        cause = finding("batch-changes", f"A batch from a worker arrives changed at {where}.")
        verdict.hazards.append(Hazard(cause, max_workers=0, harmful=False))


def _check_cores(first: Reading, workers: list[Reading], verdict: Verdict) -> None:
    shared = frozenset.union(*(worker.effects.cores for worker in workers))
    if len(shared) == 1 < len(first.effects.cores):
        message = "Every worker is bound to the same core, so more workers add no CPU."
        verdict.notes.append(finding("workers-one-core", message, cores=1))
    ratio = min(worker.thread_ratio for worker in workers)
    if ratio > _BUSY_THREADS:
        message = (
            f"In each worker, other threads use {1 - 1 / ratio:.0%} of the CPU time. With several "
            "workers they compete for the same cores."
        )
        verdict.notes.append(finding("library-threads", message, share=1 - 1 / ratio))
