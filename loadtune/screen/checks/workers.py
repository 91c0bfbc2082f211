"""Checks of the two workers, for every kind of dataset: their health, draws and batches."""

from collections.abc import Sequence

from loadtune.pipeline.seeding import same_seed_finding
from loadtune.pipeline.source import Source
from loadtune.records.config import Config
from loadtune.records.errors import LONG_SOCKET_PATH
from loadtune.records.findings import Finding, Hazard, finding
from loadtune.screen.checks.seed_worker import worker_init_code
from loadtune.screen.checks.verdict import Verdict
from loadtune.screen.reading.in_workers import WorkerEvidence, first_trouble
from loadtune.screen.reading.readings import Reading
from loadtune.screen.reading.worker_check import WorkerReport
from loadtune.state.values.summary import differing

# Half-way between one busy thread and two.
_BUSY_THREADS = 1.5


def check_health(report: WorkerReport[Reading], source: Source, verdict: Verdict) -> bool:
    """Returns whether both workers started and read. If not, notes why as a hazard."""
    worker_error = report.trouble or report.batch_trouble
    if error := report.cannot_send:
        message = f"Under {source.method}, the dataset cannot be sent to a worker: {error}."
        found = finding("unpicklable-dataset", message, cause=error.cause)
        verdict.hazards.append(Hazard(found, max_workers=0))
    elif worker_error and worker_error.cause == LONG_SOCKET_PATH:
        message = (
            "The path of the temporary folder (TMPDIR) is too long for the socket through which "
            "workers pass tensors."
        )
        verdict.hazards.append(Hazard(finding("long-temp-folder", message), max_workers=0))
    elif trouble := first_trouble(report):
        # One worker may do where two do not, as with storage that takes a single reader.
        message = f"With 2 workers, {str(trouble).rstrip('.')}."
        found = finding("workers-fail", message, cause=trouble.cause)
        verdict.hazards.append(Hazard(found, max_workers=1))
        verdict.rule_out_workers(found, harmful=False)
    elif report.timed_out and source.method != "fork":
        message = f"Under {source.method}, two workers did not start within the budget. Double it."
        found = finding("too-slow", message, cause="budget")
        verdict.hazards.append(Hazard(found, max_workers=0, harmful=False))
    elif report.timed_out:
        message = "Two workers gave no answer in the time that they had"
        waiting = f", and one waited{report.location}" if report.location else ""
        found = finding("workers-fail", f"{message}{waiting}.", cause="hang")
        verdict.rule_out_workers(found, harmful=False)
    else:
        verdict.costs.startup_seconds = report.startup_seconds
        verdict.costs.worker_bytes = report.worker_bytes or 0
        return True
    return False


def check_generators(
    evidence: WorkerEvidence, source: Source, baseline: Config, verdict: Verdict
) -> None:
    """Checks that workers repeat neither each other's draws nor those of the last epoch."""
    one, other = evidence.report.results
    verdict.same_seed = _same_seed(one, other)
    drawn = one.effects.generators
    copied = [path for path in drawn if drawn[path] == other.effects.generators.get(path)]
    # loadtune's loader seeds these for each batch.
    of_transforms = one.setup.unseeded_transforms
    if copied:
        what = "Each worker gets a copy, so all workers and epochs repeat the same random numbers."
        found = _generator_finding(copied, what, source)
        if not of_transforms.issuperset(copied):
            verdict.rule_out_workers(found)
            return
        verdict.hazards.append(Hazard(found, max_workers=0, is_stock_only=True))
    replayed = [path for path in evidence.replayed if path not in of_transforms]
    if replayed:
        verdict.traits.replays_draws = True
        what = "Each epoch's new workers seed it alike, so epochs repeat the same random numbers."
        found = _generator_finding(replayed, what, source)
        if not baseline.num_workers:
            verdict.hazards.append(Hazard(found, max_workers=0, harmful=False))
        elif not baseline.persistent_workers:
            verdict.notes.append(found)


def check_batch(report: WorkerReport[Reading], verdict: Verdict) -> None:
    """Checks that worker 0's batch arrived as it was made."""
    if report.batch_trouble:
        verdict.forkable = False
        message = f"A batch cannot leave a worker: {report.batch_trouble}."
        found = finding("unpicklable-batch", message, cause=report.batch_trouble.cause)
        verdict.hazards.append(Hazard(found, max_workers=0))
        return
    made = report.results[0].collated
    changed = differing(made[-1], report.batch or {}) if made else set()
    if changed:
        verdict.forkable = False
        where = min(changed) or "its top level"
        found = finding("batch-changes", f"A batch from a worker arrives changed at {where}.")
        verdict.hazards.append(Hazard(found, max_workers=0, harmful=False))


def check_cores(first: Reading, in_workers: Sequence[Reading], verdict: Verdict) -> None:
    """Notes workers that are all bound to one core, or that each keep several threads busy."""
    shared = frozenset.union(*(reading.effects.cores for reading in in_workers))
    if len(shared) == 1 and len(first.effects.cores) > 1:
        message = "Every worker is bound to the same core, so more workers add no CPU."
        verdict.notes.append(finding("workers-one-core", message, cores=1))
    ratio = min(reading.thread_ratio for reading in in_workers)
    if ratio > _BUSY_THREADS:
        share = 1 - 1 / ratio
        message = (
            f"In each worker, other threads use {share:.0%} of the CPU time. With several "
            "workers they compete for the same cores."
        )
        verdict.notes.append(finding("library-threads", message, share=share))


def _same_seed(one: Reading, other: Reading) -> Finding | None:
    """A finding if both workers have the same seed for a global generator that reading uses."""
    ours = one.setup.rng_digests
    theirs = other.setup.rng_digests
    alike = [index for index in one.keyed.drawn_from if ours[index] == theirs[index]]
    return same_seed_finding(alike) if alike else None


def _generator_finding(paths: list[str], what: str, source: Source) -> Finding:
    more = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
    message = f"The dataset uses its own random generator, {min(paths, key=len)}{more}. {what}"
    if code := worker_init_code(source):
        return finding("private-generator", message, cause="reseedable", fill={"code": code})
    return finding("private-generator", message)
