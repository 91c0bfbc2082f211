"""Reuses a saved result when the work and the machine are the same. It never stops a run."""

import os
from dataclasses import replace

from loadtune.records import storage
from loadtune.records.errors import LoadtuneError
from loadtune.records.findings import Finding, finding
from loadtune.records.record import Record
from loadtune.screen.evidence import Verdict
from loadtune.search.explain.notes import in_order
from loadtune.search.space import Space

# An answer that more time would have changed is not worth keeping.
_UNFINISHED = {"too-slow", "too-large-to-copy", "interrupted", "writes-files"}
# Raise it when picks made before a change to the method should be made again.
_METHOD = 5


def cache_key(
    space: Space, verdict: Verdict, step: str, try_compile: bool | None
) -> dict[str, str]:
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
        "device": (work.device, machine.gpu and machine.gpu.name),
        "torch": machine.torch,
        "hazards": sorted({hazard.finding.code for hazard in verdict.hazards}),
    }
    # Left out where it is not given, so that a result saved without it still fits.
    parts |= {} if work.max_workers is None else {"max_workers": work.max_workers}
    return {name: str(value) for name, value in parts.items()}


def reuse(path: storage.PathLike, key: dict[str, str], space: Space) -> Record | None:
    try:
        record = storage.read_record(path)
    except LoadtuneError:
        return None
    sized = replace(space, work=record.work)
    if record.key != key or any(sized.objection(p.config) for p in (record.best, record.stock)):
        return None
    note = finding("cache-reused", f"This result was reused from {os.fspath(path)}.")
    # A fresh rehearsal knows the dataset's code as it is now.
    return replace(record, findings=in_order([*record.findings, note]), savings=space.savings)


def store(path: storage.PathLike, record: Record) -> Finding | None:
    if _UNFINISHED & {item.code for item in record.findings}:
        return None
    try:
        if os.path.exists(path):
            storage.read_record(path)
        storage.write_text(path, storage.to_json(record))
    except LoadtuneError as error:
        return finding("cache-unusable", f"The result was not cached, and no file changed. {error}")
    return None
