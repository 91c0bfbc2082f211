"""Reuses a saved result when the work and the machine are the same. It never stops a run."""

import os
from dataclasses import replace

from loadtune.records import storage
from loadtune.records.errors import LoadtuneError, cause_of
from loadtune.records.finding_table import Tag
from loadtune.records.findings import Finding, finding, has_tag
from loadtune.records.record import Record
from loadtune.screen.checks.verdict import Verdict
from loadtune.search.explain.record import with_findings
from loadtune.search.space import Space

# Raise it when picks made before a change to the method should be made again.
_METHOD = 5


def cache_key(
    space: Space, verdict: Verdict, step: str, try_compile: bool | None
) -> dict[str, str]:
    """Everything that must be unchanged for a saved result to be reused."""
    work = space.work
    machine = space.machine
    parts = {
        "method": _METHOD,
        "dataset": (work.dataset, work.samples),
        "sample": verdict.traits.outline,
        "batches": (work.batch_size, work.epoch_batches),
        "step": step,
        "baseline": space.baseline,
        "allow": work.allow,
        "ignore": work.ignore,
        "max_cache": work.max_cache,
        "try_compile": try_compile,
        "job length": (work.epochs, work.steps),
        "cores": (machine.cpu, machine.cores, work.ranks),
        "start method": machine.start_method,
        "device": (work.device, machine.gpu.name if machine.gpu else None),
        "torch": machine.torch,
        "hazards": sorted({hazard.finding.code for hazard in verdict.hazards}),
    }
    if work.max_workers is not None:
        parts["max_workers"] = work.max_workers
    if work.cache_dir is not None:
        parts["disk cache"] = (work.cache_dir, work.max_disk)
    return {name: str(value) for name, value in parts.items()}


def load(path: storage.PathLike, key: dict[str, str], space: Space) -> Record | None:
    """The record in `path`, if it has this key and its picks are still within every limit."""
    try:
        record = storage.read_record(path)
    except LoadtuneError:
        return None
    if record.key != key:
        return None
    # Only the saved work knows the size of a batch.
    sized = replace(space, work=record.work)
    if any(sized.objection(pick.config) for pick in (record.best, record.stock)):
        return None
    note = finding("cache-reused", f"This result was reused from {os.fspath(path)}.")
    # The new cache trial knows the dataset's code as it is now.
    return with_findings(replace(record, savings=space.facts.savings), note)


def store(path: storage.PathLike, record: Record) -> Finding | None:
    """Saves `record`, unless more time would have changed it. Returns why that failed, if so."""
    if any(has_tag(item, Tag.UNFINISHED) for item in record.findings):
        return None
    try:
        if os.path.exists(path):
            # This raises for a file that is not a result, which must not be overwritten.
            storage.read_record(path)
        storage.write_text(path, storage.to_json(record))
    except LoadtuneError as error:
        message = f"The result was not cached, and no file changed. {error}"
        return finding("cache-unusable", message, cause=cause_of(error))
    return None
