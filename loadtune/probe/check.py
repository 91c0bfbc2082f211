"""The screen alone: are these settings safe for this data?"""

import math
import threading
from collections import deque
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from loadtune.pipeline.source import Source, describe_work
from loadtune.probe.arguments import Data
from loadtune.records.config import Config
from loadtune.records.errors import LoadtuneError
from loadtune.records.findings import Finding, Hazard, finding
from loadtune.records.record import Pick, Record
from loadtune.records.version import __version__
from loadtune.screen.checks.common import note_hang
from loadtune.screen.epoch_counter import EpochCounter
from loadtune.screen.evidence import Verdict
from loadtune.screen.keys import KEYS_WANTED, TrialKeys
from loadtune.screen.readings import check_readable
from loadtune.screen.screening import Screening, ScreenOptions
from loadtune.search.explain.notes import in_order
from loadtune.state.files.guard import WriteStopped
from loadtune.state.sandbox import WRITES_FILES, Sandbox
from loadtune.system.clock import perf_counter
from loadtune.system.machine import look_at_machine
from loadtune.system.process.failures import Failure

# Of the budget, for reading a stream to its end with and without workers.
_COUNTING_SHARE = 0.2
# Rule of thumb: if the screen's samples take this share of the budget, its copies were not slow.
_QUICK_SHARE = 0.05
# Tuning lets the user's own settings stand in spite of these. They still change the samples.
_SPOILING = ("batch-changes", "private-generator")
# These rule out only what tuning would try.
_FOR_TRIALS = ("dataset-mutates", "needs-workers")


def check(data: Data, ignore: tuple[str, ...], budget: float) -> Record:
    """Raises LoadtuneError where the data cannot be read at all."""
    began = perf_counter()
    source, own = (data.source, data.baseline)
    try:
        verdict = _screened(data, ignore, budget)
    except WriteStopped as stopped:
        verdict = Verdict(stop=stopped.finding)
    faults, doubts = _weighed(verdict, own)
    if source.iterable and own.num_workers > 1 and not _standing([*faults, *doubts], ignore):
        seconds = _COUNTING_SHARE * budget
        counter = EpochCounter(source, verdict, 0, seconds, began + budget, ignore)
        _count_epochs(counter, own.num_workers, faults, doubts)
        doubts += filter(None, [counter.stopped])
    seen = [*(hazard.finding for hazard in verdict.hazards), *verdict.notes]
    errors = [replace(item, severity="error") for item in faults]
    unsure = [replace(item, severity="warning") for item in doubts]
    return Record(
        mode="check",
        version=__version__,
        work=describe_work(data.loader, source, ignore=ignore),
        machine=look_at_machine(source.method),
        baseline=own,
        best=Pick(config=own),
        stock=Pick(config=own),
        findings=in_order([*errors, *unsure, *(replace(f, severity="info") for f in seen)], ignore),
        safe=False if _standing(faults, ignore) else None if _standing(doubts, ignore) else True,
        seconds=perf_counter() - began,
    )


def _screened(data: Data, ignore: tuple[str, ...], budget: float) -> Verdict:
    source = data.source
    deadline = perf_counter() + budget
    sandbox = Sandbox(source, forks=False, guards_files=WRITES_FILES not in ignore)
    keys = []
    if not source.iterable:
        with closing(TrialKeys(data.loader, sandbox.guards_files)) as sampled:
            keys = sampled.for_screen()
    verdict = Screening(source, keys, ScreenOptions(data.baseline, ignore), budget).wait()
    if verdict.refusal and not source.iterable:
        raise LoadtuneError(verdict.refusal)
    if verdict.unreadable and not verdict.stop:
        with sandbox.copy() as twin:
            check_readable(twin, keys, deadline)
            _check_start(twin)
    if verdict.stalled_at and _is_quick_here(sandbox, keys, _QUICK_SHARE * budget):
        note_hang(f"reading hangs{verdict.stalled_at}", source, verdict)
    return verdict


def _is_quick_here(sandbox: Sandbox, keys: list[Any], seconds: float) -> bool:
    """Whether this process reads in `seconds` the samples that a fork did not finish."""
    has_read = threading.Event()

    def read(source: Source) -> None:
        with suppress(BaseException):
            check_readable(source, keys, math.inf)
            _check_start(source)
            has_read.set()

    with sandbox.copy() as twin:
        threading.Thread(target=read, args=(twin,), daemon=True).start()
        return has_read.wait(seconds)


def _check_start(source: Source) -> None:
    try:
        deque(islice(source.dataset if source.iterable else (), KEYS_WANTED), 0)
    except Exception as error:
        raise Failure(error, "reading the stream").as_loadtune_error() from error


def _standing(findings: list[Finding], ignore: tuple[str, ...]) -> bool:
    return any(item.code not in ignore for item in findings)


def _weighed(verdict: Verdict, own: Config) -> tuple[list[Finding], list[Finding]]:
    """What is wrong under the user's settings, and what leaves them unproven."""

    def is_fault(hazard: Hazard) -> bool:
        return hazard.harmful or hazard.finding.code in _SPOILING or verdict.unreadable

    met = [hazard for hazard in verdict.hazards if hazard.covers(own)]
    faults = [hazard.finding for hazard in met if is_fault(hazard)]
    faults += [note for note in verdict.notes if note.code in _SPOILING]
    doubts = [h.finding for h in met if not is_fault(h) and h.finding.code not in _FOR_TRIALS]
    doubts += filter(None, [verdict.stop])
    if verdict.same_seed is not None:
        (faults if own.num_workers > 1 else verdict.notes).append(verdict.same_seed)
    if verdict.refusal:
        cause, _, advice = verdict.refusal.rpartition(". ")
        doubts.append(replace(finding("not-screened", f"{cause}."), advice=advice))
    return faults, doubts


def _count_epochs(
    counter: EpochCounter, workers: int, faults: list[Finding], doubts: list[Finding]
) -> None:
    """A stream can start well in each worker, and still lose samples by its end."""
    objection = counter.objection(workers)
    notes = counter.verdict.notes
    if objection is None:
        notes += filter(None, [counter.order_note(workers)])
    elif objection.code == "samples-change" and counter.loses_or_repeats(workers):
        faults.append(objection)
    elif objection.code == "samples-change":
        message = (
            f"With {workers} workers, the stream gives samples that it does not give with none. "
            "That is right only if each worker packs or batches its own."
        )
        doubts.append(replace(objection, message=message))
    elif objection.code == "unverified-shards":
        message = "Only the start of the stream was compared between workers, not a whole epoch."
        notes.append(replace(objection, message=message, advice="Raise --budget to compare one."))
    else:
        notes.append(objection)
