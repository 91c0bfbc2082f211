"""Checks for iterable datasets: does each sample reach the loop once?"""

from loadtune.pipeline.source import Source, length_of
from loadtune.records.findings import Hazard, finding
from loadtune.screen.evidence import Evidence, Verdict
from loadtune.screen.readings import Reading
from loadtune.state.summary import whole_digest


def check(
    evidence: Evidence, first: Reading, workers: list[Reading], source: Source, verdict: Verdict
) -> None:
    second = evidence.second or first
    repeatable = _same_start(_digests(first), _digests(second))
    verdict.random = first.draws_random or not repeatable or bool(first.effects.generators)
    again = [whole_digest(sample) for sample in first.sequence_again]
    restarts = bool(again) and _same_start(_digests(first), again)
    if first.sequence and repeatable and not restarts and not first.effects.generators:
        cause = finding(
            "order-dependent",
            "A second epoch starts differently from the first. Fresh workers would forget that, "
            "and repeat the first.",
        )
        verdict.rule_out_workers(cause, harmful=False)
    asking = (r.init_changed_dataset or r.effects.asked_worker_info for r in (first, *workers))
    verdict.knows_worker = any(asking) or source.worker_init_fn is not None or not workers
    if workers and first.sequence:
        _check_sharding(first, workers, source, verdict)


def _check_sharding(
    first: Reading, workers: list[Reading], source: Source, verdict: Verdict
) -> None:
    one, other = (_digests(worker) for worker in workers)
    aware = any(r.init_changed_dataset or r.effects.asked_worker_info for r in workers)
    all_ended = first.ended and all(worker.ended for worker in workers)
    if all_ended and not verdict.random:
        certain = len(one) + len(other) > len(first.sequence) + 1 and bool(set(one) & set(other))
    else:
        certain = len(set(one[: len(other)])) > 1 and _same_start(one, other)
    if not aware and not certain:
        # An endless run of random draws needs no sharding. Anything else does.
        finite = first.ended or length_of(source.dataset) is not None
        certain = finite or not verdict.random or _share_a_part(*workers)
    if certain:
        message = "Workers repeat each other: with N workers, every sample comes N times an epoch."
        cause = finding("duplicate-samples", message)
        verdict.hazards.append(Hazard(cause, max_workers=1))
    elif not aware:
        message = "The dataset never asks which worker it is in, so each reads all of it."
        cause = finding("duplicate-samples", message)
        verdict.hazards.append(Hazard(cause, max_workers=1, harmful=False))
    if not verdict.random and source.method != "fork" and _digests(first)[0] not in one + other:
        message = "No worker gives the sample that the main process starts with."
        cause = finding("samples-differ", message)
        verdict.hazards.append(Hazard(cause, max_workers=0, harmful=not aware))


def _digests(reading: Reading) -> list[int]:
    return [whole_digest(sample) for sample in reading.sequence]


def _same_start(one: list[int], other: list[int]) -> bool:
    return all(a == b for a, b in zip(one, other, strict=False))


def _share_a_part(one: Reading, other: Reading) -> bool:
    """Whether some part, such as the label, runs through the same values in both workers."""
    for path in one.sequence[0] if one.sequence else ():
        ours, theirs = ([sample.get(path, 0) for sample in r.sequence] for r in (one, other))
        if len(set(ours[: len(theirs)])) > 2 and _same_start(ours, theirs):
            return True
    return False
