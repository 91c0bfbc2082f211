"""`loadtune check`: runs the screen alone, and says whether the user's settings are safe."""

import math
import threading
from collections import deque
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from loadtune.pipeline.source import Source, describe_work
from loadtune.probe.arguments import Data
from loadtune.records.config import Config
from loadtune.records.errors import LoadtuneError
from loadtune.records.finding_table import Tag
from loadtune.records.findings import Finding, finding, has_tag
from loadtune.records.record import Record
from loadtune.screen.checks.common import note_hang
from loadtune.screen.checks.verdict import Verdict
from loadtune.screen.epoch_counter import EpochCounter
from loadtune.screen.keys import KEYS_WANTED, TrialKeys
from loadtune.screen.reading.readings import check_readable
from loadtune.screen.screening import Screening, ScreenOptions
from loadtune.search.explain.record import JobTotals, build_record
from loadtune.search.space import Space
from loadtune.state.files.guard import WriteStopped
from loadtune.state.sandbox import WRITES_FILES, Sandbox
from loadtune.system.clock import perf_counter
from loadtune.system.machine import look_at_machine
from loadtune.system.process.failures import Failure

# The share of the budget for reading an iterable dataset to its end, with and without workers.
_COUNTING_SHARE = 0.2
# Rule of thumb: if the screen's samples take this share of the budget, its copies were not slow.
_QUICK_SHARE = 0.05


@dataclass
class _Assessment:
    """Findings, sorted by what they say of the user's own settings."""

    # These settings do harm.
    faults: list[Finding] = field(default_factory=list)
    # They could not be shown to be safe.
    doubts: list[Finding] = field(default_factory=list)
    # It concerns other settings, or does no harm.
    notes: list[Finding] = field(default_factory=list)

    def is_safe(self, ignore: tuple[str, ...]) -> bool | None:
        """None where there is a doubt, but no fault."""
        if any(item.code not in ignore for item in self.faults):
            return False
        if any(item.code not in ignore for item in self.doubts):
            return None
        return True

    def findings(self) -> list[Finding]:
        return [
            *(replace(item, severity="error") for item in self.faults),
            *(replace(item, severity="warning") for item in self.doubts),
            *(replace(item, severity="info") for item in self.notes),
        ]


def check(data: Data, ignore: tuple[str, ...], budget: float) -> Record:
    """Checks the settings of `data`. Raises LoadtuneError if it cannot be read at all."""
    began = perf_counter()
    source = data.source
    workers = data.baseline.num_workers
    try:
        verdict = _screen(data, ignore, budget)
    except WriteStopped as stopped:
        verdict = Verdict(stop=stopped.finding)
    assessment = _assess(verdict, data.baseline)
    if source.iterable and workers > 1 and assessment.is_safe(ignore):
        counter = EpochCounter(source, verdict, 0, _COUNTING_SHARE * budget, began + budget, ignore)
        _compare_epochs(counter, workers, assessment)
    work = describe_work(data.loader, source, ignore=ignore)
    # It has no levers, and no hazards: those are in the assessment, each with its own severity.
    space = Space(work, look_at_machine(source.method), data.baseline, (), frozenset())
    return build_record(
        "check",
        space,
        assessment.findings(),
        totals=JobTotals(perf_counter() - began),
        safe=assessment.is_safe(ignore),
    )


def _screen(data: Data, ignore: tuple[str, ...], budget: float) -> Verdict:
    source = data.source
    deadline = perf_counter() + budget
    sandbox = Sandbox(source, forks=False, guards_files=WRITES_FILES not in ignore)
    keys = []
    if not source.iterable:
        with closing(TrialKeys(data.loader, sandbox.guards_files)) as trial_keys:
            keys = trial_keys.for_screen()
    verdict = Screening(source, keys, ScreenOptions(data.baseline, ignore), budget).wait()
    if verdict.refusal and not source.iterable:
        raise LoadtuneError(verdict.refusal)
    if verdict.unreadable and not verdict.stop:
        with sandbox.copy() as twin:
            _read_first_samples(twin, keys, deadline)
    if verdict.stalled_at and _is_quick_here(sandbox, keys, _QUICK_SHARE * budget):
        note_hang(f"reading hangs{verdict.stalled_at}", source, verdict)
    return verdict


def _is_quick_here(sandbox: Sandbox, keys: list[Any], seconds: float) -> bool:
    """Whether this process reads in `seconds` the samples that a fork did not finish."""
    has_read = threading.Event()

    def read(source: Source) -> None:
        with suppress(BaseException):
            _read_first_samples(source, keys, math.inf)
            has_read.set()

    with sandbox.copy() as twin:
        threading.Thread(target=read, args=(twin,), daemon=True).start()
        return has_read.wait(seconds)


def _read_first_samples(source: Source, keys: list[Any], deadline: float) -> None:
    """Reads the screen's samples in this process. Raises LoadtuneError if that fails."""
    check_readable(source, keys, deadline)
    if source.iterable:
        try:
            deque(islice(source.dataset, KEYS_WANTED), maxlen=0)
        except Exception as error:
            raise Failure(error, "reading the stream").as_loadtune_error() from error


def _assess(verdict: Verdict, own: Config) -> _Assessment:
    assessment = _Assessment()
    for hazard in verdict.hazards:
        item = hazard.finding
        if not hazard.covers(own):
            assessment.notes.append(item)
        elif hazard.harmful or has_tag(item, Tag.SPOILS_SAMPLES) or verdict.unreadable:
            assessment.faults.append(item)
        elif has_tag(item, Tag.TRIALS_ONLY):
            assessment.notes.append(item)
        else:
            assessment.doubts.append(item)
    for item in verdict.notes:
        if has_tag(item, Tag.SPOILS_SAMPLES):
            assessment.faults.append(item)
        else:
            assessment.notes.append(item)
    if verdict.stop is not None:
        assessment.doubts.append(verdict.stop)
    if verdict.same_seed is not None:
        if own.num_workers > 1:
            assessment.faults.append(verdict.same_seed)
        else:
            assessment.notes.append(verdict.same_seed)
    if verdict.refusal:
        assessment.doubts.append(finding("not-screened", verdict.refusal, cause="refused"))
    return assessment


def _compare_epochs(counter: EpochCounter, workers: int, assessment: _Assessment) -> None:
    """Compares a whole epoch of an iterable dataset with and without workers.

    It can start well in each worker, and still lose samples by its end.
    """
    objection = counter.objection(workers)
    if objection is None:
        if note := counter.order_note(workers):
            assessment.notes.append(note)
    elif objection.code == "samples-change" and counter.loses_or_repeats(workers):
        assessment.faults.append(objection)
    elif objection.code == "samples-change":
        message = (
            f"With {workers} workers, the stream gives samples that it does not give with none. "
            "That is right only if each worker packs or batches its own."
        )
        assessment.doubts.append(replace(objection, message=message))
    elif objection.code == "unverified-shards":
        message = "Only the start of the stream was compared between workers, not a whole epoch."
        assessment.notes.append(finding(objection.code, message, cause="check", workers=workers))
    else:
        assessment.notes.append(objection)
    if counter.stopped is not None:
        assessment.doubts.append(counter.stopped)
