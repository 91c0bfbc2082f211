"""The first step: what the screen finds is ruled out, and it says how the data may be read."""

import sys
from dataclasses import replace
from typing import Any

from loadtune import levers
from loadtune.probe import all_ranks
from loadtune.probe.probe import Probe
from loadtune.records.errors import LoadtuneError
from loadtune.records.findings import SPECIAL_ADVICE, Hazard
from loadtune.records.record import WorkerGains
from loadtune.screen.checks import static
from loadtune.screen.epoch_counter import known_shards
from loadtune.screen.evidence import Verdict
from loadtune.screen.narrowing import note_verdict
from loadtune.screen.readings import check_readable
from loadtune.screen.screening import ScreenOptions
from loadtune.screen.tensors import plain_tensors
from loadtune.state.files.guard import WriteStopped

# Of the budget. The rest is enough for a prediction, and no trial is safe without the screen.
_SHARE = 0.8
_GAINS_SHARE = 0.05


def screen(probe: Probe) -> Verdict:
    probe.progress.show("checking that the dataset is safe with workers")
    space = probe.space
    source = probe.data.source
    runner = probe.runner
    cache_trial = levers.cache_trial_for(space, advises=True)
    terms = ScreenOptions(space.baseline, space.work.ignore, cache_trial=cache_trial)
    try:
        keys, verdict = _first_verdict(probe, terms)
    except WriteStopped as stopped:
        keys = []
        verdict = Verdict(stop=stopped.finding)
    if not verdict.stop:
        _check_room_for_copies(probe, verdict)
    probe.findings.append(verdict.stop)
    if verdict.stop and verdict.stop.code in terms.ignore:
        verdict.stop = None
    verdict = runner.verdict = all_ranks.joint_verdict(probe.ranks, verdict)
    if verdict.refusal:
        raise LoadtuneError(verdict.refusal)
    verdict.hazards = list(map(_with_our_remedy, verdict.hazards))
    note_verdict(space, verdict)
    if verdict.savings is not None and not verdict.savings.fingerprint:
        space.cache_sharers = 1
    space.gains = runner.gains = _gains(probe, verdict, keys)
    space.limit_to_shards(known_shards(source))
    probe.findings += [*verdict.notes, verdict.stop]
    if verdict.unreadable and not verdict.stop:
        # If the main process cannot read these either, that is the error to report.
        try:
            with runner.sandbox.copy() as twin:
                check_readable(twin, keys, probe.budget.deadline)
        except WriteStopped as stopped:
            runner.stopped = stopped.finding
    return verdict


def _gains(probe: Probe, verdict: Verdict, keys: list[Any]) -> WorkerGains | None:
    """None where workers are not to be tried with levers beneath the user's code."""
    ranks = probe.ranks
    seconds = _GAINS_SHARE * probe.budget.seconds
    gains = probe.environment.worker_gains(probe.runner.sandbox, verdict, keys, seconds)
    probe.space.decode_room = min(ranks.exchange(probe.space.decode_room))
    return ranks.exchange(gains)[0]


def _with_our_remedy(hazard: Hazard) -> Hazard:
    """There is no code to paste, where loadtune's loader avoids the fault by itself."""
    if not (hazard.is_stock_only and sys.platform == "linux"):
        return hazard
    return replace(hazard, finding=replace(hazard.finding, advice=SPECIAL_ADVICE["reseeded"]))


def _first_verdict(probe: Probe, terms: ScreenOptions) -> tuple[list[Any], Verdict]:
    """With the keys that were read. The sampler's copy may raise WriteStopped."""
    source = probe.data.source
    sampled = probe.runner.keys
    writes = (sampled.writes_to(source) or sampled.carries_over()) if sampled else None
    keys = sampled.for_screen() if sampled else []
    verdict = probe.environment.start_screen(
        source, keys, terms, _SHARE * probe.budget.seconds
    ).wait()
    if writes is not None:
        verdict.keep_where_read(writes, terms.baseline)
    return keys, verdict


def _check_room_for_copies(probe: Probe, verdict: Verdict) -> None:
    source = probe.data.source
    has_threads = "threads" in probe.space.offered
    is_plain = plain_tensors(source) is not None
    spawns = source.method != "fork"
    needs_copy = spawns if is_plain else has_threads or not verdict.forkable
    if not needs_copy or (cause := static.no_room_for_copy(source)) is None:
        return
    if is_plain:
        verdict.hazards.append(Hazard(cause, max_workers=0, harmful=False))
    elif verdict.forkable:
        verdict.hazards.append(Hazard(cause, rules_out=("threads",), harmful=False))
    else:
        verdict.stop = cause
