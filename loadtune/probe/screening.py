"""The first phase: rules out what the screen finds harmful, and learns how to read the data."""

import sys
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from loadtune import levers
from loadtune.probe.probe import Probe
from loadtune.probe.trials.loader import TrialLoader
from loadtune.records.errors import LoadtuneError
from loadtune.records.findings import Finding, Hazard, with_cause
from loadtune.records.options import DiskOptions
from loadtune.screen.checks import static
from loadtune.screen.checks.sampler import sampler_carries_over, sampler_writes
from loadtune.screen.checks.verdict import Verdict
from loadtune.screen.epoch_counter import known_shards
from loadtune.screen.keys import TrialKeys
from loadtune.screen.narrowing import note_verdict
from loadtune.screen.reading.readings import check_readable
from loadtune.screen.screening import ScreenOptions
from loadtune.screen.tensors import plain_tensors
from loadtune.state.files.guard import WriteStopped
from loadtune.state.sandbox import Sandbox

# Shares of the budget. No trial is safe without the screen, and the rest allows a prediction.
_SCREEN_SHARE = 0.8
_GAINS_SHARE = 0.05


def screen(probe: Probe, stack: ExitStack) -> TrialLoader:
    """Narrows the space, and returns the loader for trials, which works until `stack` closes."""
    probe.progress.show("checking that the dataset is safe with workers")
    space = probe.space
    source = probe.data.source
    keys = None
    if not source.iterable:
        keys = stack.enter_context(closing(TrialKeys(probe.data.loader, probe.guards_files)))
    screened_keys, own = _own_verdict(probe, keys)
    verdict = probe.ranks.joint_verdict(own)
    if verdict.refusal:
        raise LoadtuneError(verdict.refusal)
    _narrow_space(probe, verdict)
    sandbox = Sandbox(source, verdict.forkable, probe.guards_files)
    seconds = _GAINS_SHARE * probe.budget.seconds
    own_gains = probe.environment.worker_gains(sandbox, verdict, screened_keys, seconds)
    gains = probe.ranks.from_first(own_gains)
    space.update_facts(gains=gains)
    work = space.work
    loader = TrialLoader(
        probe.environment,
        probe.budget,
        probe.steps.device,
        sandbox=sandbox,
        keys=keys,
        verdict=verdict,
        gains=gains,
        disk=DiskOptions(work.cache_dir, work.max_disk) if work.cache_dir else None,
    )
    if verdict.unreadable and not verdict.stop:
        # If the main process cannot read these either, that is the error to report.
        with loader.stopping_at_a_write(), sandbox.copy() as twin:
            check_readable(twin, screened_keys, probe.budget.deadline)
    return loader


def _own_verdict(probe: Probe, keys: TrialKeys | None) -> tuple[list[Any], Verdict]:
    """Screens this rank's data. Returns the keys that were read, and the verdict."""
    try:
        screened_keys, verdict = _run_screen(probe, keys)
    except WriteStopped as stopped:
        # It came from the copy of the sampler.
        screened_keys = []
        verdict = Verdict(stop=stopped.finding)
    if not verdict.stop:
        _check_room_for_copies(probe, verdict)
    if verdict.stop:
        probe.findings.append(verdict.stop)
        if verdict.stop.code in probe.space.work.ignore:
            verdict.stop = None
    return screened_keys, verdict


def _run_screen(probe: Probe, keys: TrialKeys | None) -> tuple[list[Any], Verdict]:
    space = probe.space
    source = probe.data.source
    cache_trial = levers.cache_trial_for(space)
    options = ScreenOptions(space.baseline, space.work.ignore, cache_trial=cache_trial)
    sampler_state = None
    screened_keys = []
    if keys is not None:
        sampler_state = _sampler_state(probe)
        screened_keys = keys.for_screen()
    seconds = _SCREEN_SHARE * probe.budget.seconds
    verdict = probe.environment.start_screen(source, screened_keys, options, seconds).wait()
    if sampler_state is not None:
        verdict.keep_where_read(sampler_state, space.baseline)
    return screened_keys, verdict


def _sampler_state(probe: Probe) -> Finding | None:
    """Why the sampler must not be read ahead, if it writes to the dataset or keeps a position."""
    data = probe.data
    writes = sampler_writes(data.loader, data.source, probe.guards_files)
    return writes or sampler_carries_over(data.loader, probe.guards_files)


def _check_room_for_copies(probe: Probe, verdict: Verdict) -> None:
    """Rules out the trials that would need a copy of the dataset, if memory has no room for one."""
    source = probe.data.source
    is_plain = plain_tensors(source) is not None
    if is_plain:
        needs_copy = source.method != "fork"
    else:
        needs_copy = "threads" in probe.space.offered or not verdict.forkable
    cause = static.no_room_for_copy(source) if needs_copy else None
    if cause is None:
        return
    if is_plain:
        verdict.hazards.append(Hazard(cause, max_workers=0, harmful=False))
    elif verdict.forkable:
        verdict.hazards.append(Hazard(cause, rules_out=("threads",), harmful=False))
    else:
        verdict.stop = cause


def _narrow_space(probe: Probe, verdict: Verdict) -> None:
    space = probe.space
    verdict.hazards = list(map(_with_our_remedy, verdict.hazards))
    note_verdict(space, verdict)
    if verdict.savings is not None and not verdict.savings.fingerprint:
        space.update_room(cache_sharers=1)
    space.limit_to_shards(known_shards(probe.data.source))
    probe.findings.extend(verdict.notes)
    if verdict.stop:
        probe.findings.append(verdict.stop)


def _with_our_remedy(hazard: Hazard) -> Hazard:
    """Advises loadtune's loader, in place of code to paste, where that avoids the fault."""
    if hazard.is_stock_only and sys.platform == "linux":
        return replace(hazard, finding=with_cause(hazard.finding, "stock-only"))
    return hazard
