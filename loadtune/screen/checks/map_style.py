"""Checks for map-style datasets: is a sample the same whenever and wherever it is read?"""

import statistics
from collections.abc import Sequence

from loadtune.pipeline.source import Source
from loadtune.records.config import Config
from loadtune.records.findings import Hazard, finding
from loadtune.screen.checks.verdict import Verdict
from loadtune.screen.reading.evidence import Evidence, StateEvidence
from loadtune.screen.reading.readings import KeyedReads, Reading, differing_paths
from loadtune.screen.reading.side_effects import ChangeKind
from loadtune.state.graph.cells import is_under_any
from loadtune.state.values.summary import Summary, differing

# A read must take this long before a faster second one is put down to a cache.
_SLOW_READ_SECONDS = 0.001
# Rules of thumb, as shares of the first read's time: a read that the dataset's own cache serves,
# and one that the storage's cache serves.
_CACHED_SHARE = 0.25
_WARM_SHARE = 0.5
_STORED_DATA = (ChangeKind.TENSOR, ChangeKind.ARRAY)


def check(
    evidence: Evidence,
    first: Reading,
    in_workers: Sequence[Reading],
    source: Source,
    baseline: Config,
    verdict: Verdict,
) -> None:
    """Adds the findings to `verdict`. `in_workers` is empty unless both workers could read."""
    state = evidence.state
    second = evidence.second or first
    drift = first.keyed.drift()
    # Parts that differ between two fresh copies come from a clock or an unseeded generator.
    unstable = differing_paths(_summaries(first), _summaries(second))
    for reading in in_workers:
        unstable |= reading.keyed.drift() - drift
    changed = {
        path: kind
        for path, kind in first.effects.changed.items()
        if not is_under_any(path, state.memo.scratch)
    }
    # Where stored data has changed, randomness does not explain a drift away.
    if not any(kind in _STORED_DATA for kind in changed.values()):
        drift -= unstable
    if drift:
        _judge_drift(evidence, first, changed, unstable, source, baseline, verdict)
        return
    if state.left_for_loop:
        verdict.keep_where_read(state.left_for_loop, baseline)
    _check_caches(first, second, changed, state, verdict)
    if state.shares_memory and first.effects.changed:
        message = "Reading writes to shared memory, so a trial with workers would change your data."
        verdict.rule_out_workers(finding("dataset-mutates", message), harmful=False)
    if in_workers:
        _check_fixed_seed(in_workers, baseline, verdict)
        ignored = set(first.keyed.samples[0]) if first.effects.generators else unstable
        _compare_with_workers(first, in_workers, ignored, source, baseline, verdict)


def _summaries(reading: Reading) -> list[Summary]:
    return [*reading.keyed.samples, *reading.keyed.repeats, *reading.collated]


def _judge_drift(
    evidence: Evidence,
    first: Reading,
    changed: dict[str, ChangeKind],
    unstable: set[str],
    source: Source,
    baseline: Config,
    verdict: Verdict,
) -> None:
    """Tells why a sample changed when it was read again: a cursor, wanted state or spoilt data."""
    paths = sorted(changed, key=lambda path: changed[path] not in _STORED_DATA)
    where = f" ({paths[0]})" if paths else ""
    history = f"A sample depends on which were read before it{where}."
    backwards = evidence.backwards or first
    mirrored = evidence.mirrored or first
    by_order = differing_paths(first.keyed.samples, backwards.keyed.samples) - unstable
    if by_order and _ignores_its_key(first.keyed, mirrored.keyed, unstable):
        message = f"{history} Each worker would keep its own count, and repeat or skip data."
        verdict.rule_out_workers(finding("order-dependent", message))
        return
    # A buffer of recent samples, or a count of each one's visits, is there on purpose.
    if by_order or set(changed.values()) == {ChangeKind.COUNT}:
        verdict.keep_where_read(finding("shared-state", history), baseline)
        return
    # Spawned workers get tensors as shared memory, so there the change reaches the original.
    is_tensor = ChangeKind.TENSOR in first.effects.changed.values()
    everywhere = evidence.state.shares_memory or (source.method != "fork" and is_tensor)
    scope = "whatever the settings" if everywhere else "with 0 workers or persistent workers"
    found = finding(
        "dataset-mutates",
        f"Reading a sample changes the stored data{where}, and the change piles up each epoch "
        f"{scope}.",
    )
    limit = 0 if everywhere else None
    verdict.hazards.append(
        Hazard(found, min_workers=1, max_workers=limit, rules_out=("persistent_workers", "threads"))
    )


def _ignores_its_key(first: KeyedReads, mirrored: KeyedReads, unstable: set[str]) -> bool:
    """Whether a sample's largest varying parts depend only on its turn, and not on its key."""
    varied = differing_paths(first.samples, first.samples[1:]) - unstable
    sizes = {path: leaf.size for path, leaf in first.samples[0].items() if path in varied}
    if not sizes:
        return False
    largest = max(sizes.values())
    by_key = differing_paths(first.samples, mirrored.samples)
    return not any(size == largest and path in by_key for path, size in sizes.items())


def _check_caches(
    first: Reading,
    second: Reading,
    changed: dict[str, ChangeKind],
    state: StateEvidence,
    verdict: Verdict,
) -> None:
    """Notes whether the storage, or the dataset itself, makes a second read quicker."""
    cold = statistics.median(first.seconds)
    fresh = statistics.median(second.seconds)
    repeat = statistics.median(first.keyed.repeat_seconds)
    verdict.traits.storage_warms = cold > _SLOW_READ_SECONDS and fresh < _WARM_SHARE * cold
    kept = (
        path for path, kind in changed.items() if kind not in (ChangeKind.VALUE, ChangeKind.COUNT)
    )
    # What only a rare sample writes may not have been judged, and is as likely to be scratch.
    proved = (path for path in kept if is_under_any(path, state.memo.reused))
    stores = [] if state.left_for_loop else list(proved)
    is_quicker = fresh > _SLOW_READ_SECONDS and repeat < _CACHED_SHARE * min(cold, fresh)
    if is_quicker or (stores and not first.effects.opened_handle):
        verdict.traits.caches = True
        where = f" in {stores[0]}" if stores else ""
        message = f"The dataset keeps what it reads{where}, so later epochs can differ in speed."
        verdict.notes.append(finding("dataset-caches", message))


def _check_fixed_seed(in_workers: Sequence[Reading], baseline: Config, verdict: Verdict) -> None:
    """Keeps new workers for each epoch, where the user's draws depend on getting them."""
    is_restarted = baseline.num_workers and not baseline.persistent_workers
    if is_restarted and any(reading.setup.has_fixed_seed for reading in in_workers):
        message = "worker_init_fn sets the same seeds in each epoch, which takes new workers."
        levers = "threads", "persistent_workers"
        found = finding("needs-workers", message, cause="fixed-seed")
        verdict.hazards.append(Hazard(found, min_workers=1, rules_out=levers, harmful=False))


def _compare_with_workers(
    first: Reading,
    in_workers: Sequence[Reading],
    ignored: set[str],
    source: Source,
    baseline: Config,
    verdict: Verdict,
) -> None:
    """Checks that workers give the main process's samples, but for the `ignored` parts."""
    knows_worker = any(reading.knows_worker for reading in in_workers)
    # What two like workers disagree on, such as a process's id, is not their start method's doing.
    if not (knows_worker or source.worker_init_fn):
        one, other = in_workers
        ignored = ignored | differing_paths(_summaries(one), _summaries(other))
    differs = any(_differs(first, reading, ignored) for reading in in_workers)
    differs_by_init = differs and source.worker_init_fn and source.method == "fork"
    if baseline.num_workers and (knows_worker or differs_by_init):
        found = finding("needs-workers", "The dataset uses worker_init_fn or get_worker_info().")
        # A sample that asks for its worker may use the answer where these few did not.
        has_asked = any(reading.effects.asked_worker_info for reading in in_workers)
        is_compared = not ignored.issuperset(first.keyed.samples[0])
        agrees = is_compared and not (differs or has_asked)
        verdict.hazards.append(
            Hazard(
                found, min_workers=1, rules_out=("threads",), harmful=False, samples_agree=agrees
            )
        )
    elif differs:
        found = finding(
            "samples-differ",
            f"With the same index and random state, a worker (under {source.method}) gives a "
            "different sample from the main process.",
        )
        verdict.hazards.append(Hazard(found, max_workers=0))


def _differs(one: Reading, other: Reading, ignored: set[str]) -> bool:
    pairs = list(zip(one.keyed.samples, other.keyed.samples, strict=False))
    # A batch's paths are not its samples', so nothing could be ignored in it.
    if not ignored:
        pairs += zip(one.collated, other.collated, strict=False)
    return any(differing(ours, theirs, exact=False) - ignored for ours, theirs in pairs)
