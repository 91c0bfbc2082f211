"""Checks for iterable datasets: does each sample reach the loop once?"""

from collections.abc import Sequence

from loadtune.pipeline.source import Source, length_of
from loadtune.records.config import Config
from loadtune.records.findings import Hazard, finding
from loadtune.screen.checks.verdict import Verdict
from loadtune.screen.reading.evidence import Evidence
from loadtune.screen.reading.readings import IteratedReads, Reading
from loadtune.state.values.digest import joined_checksum


def check(
    evidence: Evidence,
    first: Reading,
    in_workers: Sequence[Reading],
    source: Source,
    baseline: Config,
    verdict: Verdict,
) -> None:
    """Adds the findings to `verdict`. `in_workers` is empty unless both workers could read."""
    if evidence.state.left_for_loop:
        verdict.keep_where_read(evidence.state.left_for_loop, baseline)
    samples = _digests(first)
    is_repeatable = _same_start(samples, _digests(evidence.second or first))
    is_steady = is_repeatable and not first.effects.generators
    verdict.traits.random = first.iterated.draws_random or not is_steady
    repeats = [joined_checksum(sample) for sample in first.iterated.repeats]
    restarts = bool(repeats) and _same_start(samples, repeats)
    if samples and is_steady and not restarts:
        found = finding(
            "order-dependent",
            "A second epoch starts differently from the first. Fresh workers would forget that, "
            "and repeat the first.",
        )
        verdict.rule_out_workers(found, harmful=False)
    has_asked = any(reading.knows_worker for reading in (first, *in_workers))
    verdict.traits.knows_worker = has_asked or source.worker_init_fn is not None or not in_workers
    if in_workers and samples:
        _check_sharding(first, in_workers, source, verdict)


def _check_sharding(
    first: Reading, in_workers: Sequence[Reading], source: Source, verdict: Verdict
) -> None:
    is_random = verdict.traits.random
    knows_worker = any(reading.knows_worker for reading in in_workers)
    repeats = _workers_overlap(first, in_workers, is_random)
    if not knows_worker and not repeats:
        # An endless run of random draws needs no sharding. Anything else does.
        is_finite = first.iterated.ended or length_of(source.dataset) is not None
        one, other = in_workers
        repeats = is_finite or not is_random or _share_a_part(one.iterated, other.iterated)
    if repeats:
        message = "Workers repeat each other: with N workers, every sample comes N times an epoch."
        found = finding("duplicate-samples", message)
        verdict.hazards.append(Hazard(found, max_workers=1))
    elif not knows_worker:
        message = "The dataset never asks which worker it is in, so each reads all of it."
        found = finding("duplicate-samples", message)
        verdict.hazards.append(Hazard(found, max_workers=1, harmful=False))
    if is_random or source.method == "fork":
        return
    opening = _digests(first)[0]
    if not any(opening in _digests(reading) for reading in in_workers):
        message = "No worker gives the sample that the main process starts with."
        found = finding("samples-differ", message)
        verdict.hazards.append(Hazard(found, max_workers=0, harmful=not knows_worker))


def _workers_overlap(first: Reading, in_workers: Sequence[Reading], is_random: bool) -> bool:
    """Whether the two workers were seen to give the same samples."""
    one, other = map(_digests, in_workers)
    all_ended = all(reading.iterated.ended for reading in (first, *in_workers))
    if all_ended and not is_random:
        # One sample more may be padding, so that the shards are of one length.
        has_too_many = len(one) + len(other) > len(first.iterated.samples) + 1
        return has_too_many and not set(one).isdisjoint(other)
    return len(set(one[: len(other)])) > 1 and _same_start(one, other)


def _digests(reading: Reading) -> list[int]:
    return [joined_checksum(sample) for sample in reading.iterated.samples]


def _same_start(one: list[int], other: list[int]) -> bool:
    return all(a == b for a, b in zip(one, other, strict=False))


def _share_a_part(one: IteratedReads, other: IteratedReads) -> bool:
    """Whether some part, such as the label, runs through the same values in both workers."""
    if not one.samples:
        return False
    for path in one.samples[0]:
        ours = [sample.get(path, 0) for sample in one.samples]
        theirs = [sample.get(path, 0) for sample in other.samples]
        if len(set(ours[: len(theirs)])) > 2 and _same_start(ours, theirs):
            return True
    return False
