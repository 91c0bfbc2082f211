"""Checks for map-style datasets: is a sample the same whenever and wherever it is read?"""

import statistics
from dataclasses import replace

from loadtune.pipeline.source import Source
from loadtune.records.config import Config
from loadtune.records.findings import SPECIAL_ADVICE, Hazard, finding
from loadtune.screen.evidence import Evidence, Verdict
from loadtune.screen.readings import Reading
from loadtune.state.graph.cells import is_under_any
from loadtune.state.summary import Summary, differing

# A read must take this long before a faster second one is put down to a cache.
_SLOW_READ_SECONDS = 0.001
_CACHED_SHARE = 0.25


def drift(reading: Reading) -> set[str]:
    """The parts of a sample that changed on reading it again from the same random state."""
    return _differences(reading.first, reading.again)


def is_quicker_again(reading: Reading) -> bool:
    """Whether a cache may have served the second read, in the dataset or in the storage."""
    return min(reading.seconds_again) < 2 * _CACHED_SHARE * min(reading.seconds)


def check(
    evidence: Evidence,
    first: Reading,
    workers: list[Reading],
    source: Source,
    baseline: Config,
    verdict: Verdict,
) -> None:
    second = evidence.second or first
    # Parts that differ between two fresh copies come from a clock or an unseeded generator.
    unstable = _differences(_everything(first), _everything(second))
    for reading in workers:
        unstable |= drift(reading) - drift(first)
    scratch = evidence.memo.scratch
    changed = {p: kind for p, kind in first.effects.changed.items() if not is_under_any(p, scratch)}
    arrays = [path for path, kind in changed.items() if kind in ("tensor", "array")]
    if drift(first) if arrays else drift(first) - unstable:
        _judge_drift(evidence, first, changed, unstable, source, baseline, verdict)
        return
    if evidence.left_for_loop:
        verdict.keep_where_read(evidence.left_for_loop, baseline)
    _check_caches(first, second, changed, evidence, verdict)
    if evidence.shares_memory and first.effects.changed:
        message = "Reading writes to shared memory, so a trial with workers would change your data."
        verdict.rule_out_workers(finding("dataset-mutates", message), harmful=False)
    if workers:
        ignored = unstable if not first.effects.generators else set(first.first[0])
        _check_workers(first, workers, ignored, source, baseline, verdict)


def _everything(reading: Reading) -> list[Summary]:
    return [*reading.first, *reading.again, *reading.collated]


def _differences(ours: list[Summary], theirs: list[Summary]) -> set[str]:
    pairs = zip(ours, theirs, strict=False)
    return {path for one, other in pairs for path in differing(one, other)}


def _judge_drift(
    evidence: Evidence,
    first: Reading,
    changed: dict[str, str],
    unstable: set[str],
    source: Source,
    baseline: Config,
    verdict: Verdict,
) -> None:
    paths = sorted(changed, key=lambda path: changed[path] not in ("tensor", "array"))
    where = f" ({paths[0]})" if paths else ""
    history = f"A sample depends on which were read before it{where}."
    by_order = _differences(first.first, (evidence.backwards or first).first) - unstable
    if by_order and _ignores_its_key(first, evidence.mirrored or first, unstable):
        message = f"{history} Each worker would keep its own count, and repeat or skip data."
        verdict.rule_out_workers(finding("order-dependent", message))
        return
    # A buffer of recent samples, or a count of each one's visits, is there on purpose.
    if by_order or (changed and set(changed.values()) == {"count"}):
        verdict.keep_where_read(finding("shared-state", history), baseline)
        return
    # Spawned workers get tensors as shared memory, so there the change reaches the original.
    is_tensor = "tensor" in first.effects.changed.values()
    everywhere = evidence.shares_memory or (source.method != "fork" and is_tensor)
    scope = "whatever the settings" if everywhere else "with 0 workers or persistent workers"
    cause = finding(
        "dataset-mutates",
        f"Reading a sample changes the stored data{where}, and the change piles up each epoch "
        f"{scope}.",
    )
    limit = 0 if everywhere else None
    verdict.hazards.append(
        Hazard(cause, min_workers=1, max_workers=limit, rules_out=("persistent_workers", "threads"))
    )


def _ignores_its_key(first: Reading, mirrored: Reading, unstable: set[str]) -> bool:
    """Whether the bulk of a sample is decided by its turn alone."""
    varied = _differences(first.first, first.first[1:]) - unstable
    sizes = {path: leaf.size for path, leaf in first.first[0].items() if path in varied}
    bulk = {path for path, size in sizes.items() if size == max(sizes.values())}
    return bool(bulk) and not bulk & _differences(first.first, mirrored.first)


def _check_caches(
    first: Reading, second: Reading, changed: dict[str, str], evidence: Evidence, verdict: Verdict
) -> None:
    cold = statistics.median(first.seconds)
    fresh = statistics.median(second.seconds)
    repeat = statistics.median(first.seconds_again)
    verdict.storage_warms = cold > _SLOW_READ_SECONDS and fresh < 2 * _CACHED_SHARE * cold
    kept = (path for path, kind in changed.items() if kind not in ("value", "count"))
    # What only a rare sample writes may not have been judged, and is as likely to be scratch.
    proved = (path for path in kept if is_under_any(path, evidence.memo.reused))
    stores = [] if evidence.left_for_loop else list(proved)
    hidden = fresh > _SLOW_READ_SECONDS and repeat < _CACHED_SHARE * min(cold, fresh)
    if hidden or (stores and not first.effects.opened_handle):
        verdict.caches = True
        where = f" in {stores[0]}" if stores else ""
        message = f"The dataset keeps what it reads{where}, so later epochs can differ in speed."
        verdict.notes.append(finding("dataset-caches", message))


def _check_workers(
    first: Reading,
    workers: list[Reading],
    ignored: set[str],
    source: Source,
    baseline: Config,
    verdict: Verdict,
) -> None:
    aware = any(r.init_changed_dataset or r.effects.asked_worker_info for r in workers)
    # What two like workers disagree on, such as a process's id, is not their start method's doing.
    if not (aware or source.worker_init_fn):
        ignored = ignored | _differences(*map(_everything, workers))
    differs = False
    for reading in workers:
        pairs = list(zip(first.first, reading.first, strict=False))
        if not ignored:
            pairs += zip(first.collated, reading.collated, strict=False)
        differs |= any(differing(ours, theirs, exact=False) - ignored for ours, theirs in pairs)
    is_restarted = baseline.num_workers and not baseline.persistent_workers
    if is_restarted and any(reading.has_fixed_seed for reading in workers):
        message = "worker_init_fn sets the same seeds in each epoch, which takes new workers."
        levers = "threads", "persistent_workers"
        cause = replace(finding("needs-workers", message), advice=SPECIAL_ADVICE["fixed-seed"])
        verdict.hazards.append(Hazard(cause, min_workers=1, rules_out=levers, harmful=False))
    set_up_differs = differs and source.worker_init_fn and source.method == "fork"
    if baseline.num_workers and (aware or set_up_differs):
        cause = finding("needs-workers", "The dataset uses worker_init_fn or get_worker_info().")
        hazard = Hazard(cause, min_workers=1, rules_out=("threads",), harmful=False)
        # A sample that asks for its worker may use the answer where these few did not.
        is_asked = any(reading.effects.asked_worker_info for reading in workers)
        is_compared = not ignored >= set(first.first[0])
        agrees = is_compared and not (differs or is_asked)
        verdict.hazards.append(replace(hazard, samples_agree=agrees))
    elif differs:
        cause = finding(
            "samples-differ",
            f"With the same index and random state, a worker (under {source.method}) gives a "
            "different sample from the main process.",
        )
        verdict.hazards.append(Hazard(cause, max_workers=0))
