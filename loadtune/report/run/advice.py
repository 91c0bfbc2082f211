"""What a script's report says of each loader: what it has gained, and what to do next."""

import shlex
from dataclasses import replace

from loadtune.records import units
from loadtune.records.config import UNCHANGING, label
from loadtune.records.finding_table import Tag
from loadtune.records.findings import Finding, has_tag
from loadtune.records.record import Work
from loadtune.report import wording
from loadtune.report.run.verdict import RankedLoader, has_moved

# Less waiting than either may be the clocks' error.
_LEAST_WAIT_SECONDS = 0.001
_LEAST_WAIT_SHARE = 0.1
# What a tuned loader says of its caches.
_CACHE_CODES = ("not-cached", "cache-partial", "cache-stopped", "disk-cache")


def tune_flags(work: Work, *more_allowed: str) -> str:
    """The options of `loadtune run` that tune a loader with those of `work`."""
    words = ["--tune"]
    for name, value in _options(work, more_allowed).items():
        text = ",".join(value) if isinstance(value, tuple) else str(value)
        words += [f"--{name.replace('_', '-')}", text]
    return shlex.join(words)


def keeping_code(loader: RankedLoader) -> tuple[str, str]:
    """How to keep what `--tune` has gained: a caption, and the lines to paste."""
    work = loader.record.work
    if loader.time.maker != "torch":
        caption = f"A library makes the loader at {loader.name}, so keep the gain by starting with:"
        return caption, f"loadtune run {tune_flags(work)} ..."
    arguments = {name: new for name, _, new in loader.changes} | _options(work, ())
    code = "from loadtune import DataLoader  # in place of torch's"
    if arguments:
        keywords = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
        code += f"\nDataLoader(..., {keywords})"
    return f"To keep the gain without loadtune run, make the loader at {loader.name} with:", code


def _options(work: Work, more_allowed: tuple[str, ...]) -> dict[str, object]:
    """The options that the user gave, by their names in `loadtune.DataLoader`."""
    sizes = {"max_cache": work.max_cache, "max_disk": work.max_disk}
    options = {
        "allow": (*work.allow, *more_allowed) or None,
        "ignore": work.ignore or None,
        "max_workers": work.max_workers,
        "cache_dir": work.cache_dir,
        **{
            name: None if size is None else units.size_argument(size)
            for name, size in sizes.items()
        },
    }
    return {name: value for name, value in options.items() if value is not None}


def change(loader: RankedLoader) -> str:
    """What to change in the script for this loader, or why there is nothing."""
    record = loader.record
    if loader.time.maker == "loadtune":
        return "It is a loadtune.DataLoader, whose own result says more."
    edits = ", and ".join(f"{name}={old} to {name}={new}" for name, old, new in loader.changes)
    where = "In TrainingArguments, change" if loader.time.maker == "trainer" else "Change"
    also = ""
    if record.baseline.num_workers and not record.stock.config.num_workers:
        also = " Leave out any prefetch_factor, timeout or multiprocessing_context."
    if wording.errors(record):
        return f"{where} {edits}, or fix the bug.{also}" if edits else "No setting avoids the bug."
    if loader.gain:
        return f"{where} {edits}.{also}"
    if has_moved(record):
        return f"It tuned itself to {label(record.best.config)}."
    if record.costs is None:
        return "Too little of it ran for any advice."
    if record.mode == "live" and loader.time.throughput is None:
        return "It kept your settings: too little of it ran to try others."
    if record.mode == "live":
        return "It kept your settings: tuning found nothing faster."
    if loader.tuning_hints:
        return "No other setting of torch's loader is predicted to help, but loadtune's loader is."
    return "Keep its settings."


def reason(loader: RankedLoader) -> str | None:
    """The measurements behind a gain."""
    record = loader.record
    costs = loader.record.costs
    if not (_has_advice(loader) and costs and record.trials) or wording.errors(record):
        return None
    text = f"A batch takes {units.seconds(costs.batch_cpu)} of CPU"
    if costs.batch_wait > max(_LEAST_WAIT_SECONDS, _LEAST_WAIT_SHARE * costs.batch_cpu):
        text += f" and waits {units.seconds(costs.batch_wait)} on storage"
    text += f"; the step takes {units.seconds(costs.step)}."
    if startup := record.trials[0].startup_seconds:
        text += f" Starting and stopping the workers takes {units.seconds(startup)}."
    workers = record.best.config.num_workers
    if costs.batch_wait > costs.batch_cpu and workers > max(1, record.baseline.num_workers):
        text += f" The gain needs storage that can serve {workers} readers at once."
    return text


def causes(loader: RankedLoader) -> list[Finding]:
    """The loader's bugs; or else what limits it, if no change of settings or flags comes first."""
    record = loader.record
    if bugs := wording.errors(record):
        return bugs
    diagnosis = wording.limit(record)
    runs_at_its_best = record.best.config == record.baseline or has_moved(record)
    if diagnosis is None or not runs_at_its_best or _has_advice(loader):
        return []
    return [diagnosis]


def cautions(loader: RankedLoader) -> list[Finding]:
    """The loader's warnings, and the notes that bear on its advice or tell of its caches."""
    record = loader.record
    if not causes(loader):
        # A hint would be left out if the diagnosis had its advice, and that is not shown.
        others = (item for item in record.findings if not has_tag(item, Tag.LIMIT))
        record = replace(record, findings=tuple(others))
    return [
        item
        for item in wording.other_findings(record)
        if item.severity == "warning"
        or has_tag(item, Tag.QUALIFIES_ADVICE)
        or item.code in _CACHE_CODES
    ]


def cache_flags(loader: RankedLoader) -> str:
    return tune_flags(loader.record.work, UNCHANGING)


def _has_advice(loader: RankedLoader) -> bool:
    """Whether an edit, or `--tune`, is predicted to gain on a loader that has not tuned itself."""
    return bool(loader.gain or loader.tuning_hints)
