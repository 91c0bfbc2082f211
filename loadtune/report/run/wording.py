"""The sentences about a script's run that the text and HTML reports share."""

import statistics
from collections.abc import Sequence

from loadtune.records import units
from loadtune.records.config import label
from loadtune.records.finding_table import Tag
from loadtune.records.findings import Finding, has_tag
from loadtune.records.run import Run
from loadtune.report import wording
from loadtune.report.run.verdict import RankedLoader, gpu_time, has_moved, laggards

# More would bury the first few, which are the ones that count.
_NAMED_WAITS = 3
_LINES = 8
_NAMED_RANKS = 3
# Less waiting than either may be the clocks' error.
_LEAST_WAIT_SECONDS = 0.001
_LEAST_WAIT_SHARE = 0.1


def headline(run: Run, loaders: Sequence[RankedLoader]) -> str:
    """The report's first paragraph: how the script ended, its wait, and what is to be gained."""
    text = _ending(run)
    if not loaders:
        return f"{text} It took no batch from a torch DataLoader in its own process."
    whole = max(run.seconds, 1e-9)
    text += f" It waited for data {units.percent(min(1.0, run.waiting_seconds / whole))} of that."
    buggy = [loader for loader in loaders if wording.errors(loader.record)]
    moved = [loader for loader in loaders if has_moved(loader.record)]
    gains = [loader.gain for loader in loaders if loader.gain]
    if buggy:
        text += f" {units.count(len(buggy), 'loader has', 'loaders have')} a bug: fix that first."
    if moved:
        text += f" {units.count(len(moved), 'loader tuned itself', 'loaders tuned themselves')}."
    if gains:
        changing = f"Changing {units.count(len(gains), 'loader')}"
        share = units.percent(min(1.0, sum(gains) / whole))
        return f"{text} {changing} is predicted to save {units.seconds(sum(gains))}, or {share}."
    all_were_timed = all(loader.record.costs for loader in loaders if loader.matters)
    if all_were_timed and not (buggy or moved or laggards(run)):
        text += " No change of settings is advised."
    return text


def _ending(run: Run) -> str:
    name = f"Rank {run.rank} of {run.script}" if run.ranks > 1 else run.script
    took = units.seconds(run.seconds)
    most = max((t.batches for t in run.loaders), default=0)
    after = f" after {run.signal}" if run.signal else ""
    code = f", and exited with code {run.exit_code}{after}" if run.exit_code or after else ""
    return {
        "running": f"{name} had run for {took} at this snapshot, and had not ended.",
        "exited": f"{name} ran for {took}{code}.",
        "stopped": f"{name} was stopped after {units.count(most, 'batch', 'batches')}, in {took}.",
        "interrupted": f"{name} was interrupted after {took}.",
        "killed": f"{name} was ended by {run.signal} after {took}.",
    }[run.ending]


def named_waits(loaders: Sequence[RankedLoader]) -> list[tuple[str, list[int]]]:
    """The longest waits by name, and the others together. Each with its loaders' indices."""
    longest = sorted(loaders, key=lambda loader: -loader.time.waiting_seconds)
    named = longest if len(longest) <= _NAMED_WAITS + 1 else longest[:_NAMED_WAITS]
    waits = [(f"waiting for {loader.name}", [loader.index]) for loader in named]
    others = [loader.index for loader in longest[len(named) :]]
    if others:
        waits.append((f"waiting for {len(others)} other loaders", others))
    return waits


def parts(run: Run, loaders: Sequence[RankedLoader]) -> list[tuple[str, float, float]]:
    """Name, seconds and share of each part of the wall time."""
    waits = [
        (name, sum(run.loaders[index].waiting_seconds for index in indices))
        for name, indices in named_waits(loaders)
    ]
    every = [("start-up", run.startup_seconds), *waits]
    every += [("the steps", run.step_seconds), ("the rest", run.rest_seconds)]
    return [(name, part, min(1.0, part / max(run.seconds, 1e-9))) for name, part in every]


def remarks(run: Run, loaders: Sequence[RankedLoader]) -> list[str]:
    """The paragraphs about the GPU and the other ranks."""
    return [*filter(None, [_gpu(run, loaders)]), *_ranks(run)]


def _gpu(run: Run, loaders: Sequence[RankedLoader]) -> str | None:
    if (shares := gpu_time(run)) is None:
        on_gpu = any(loader.record.work.on_cuda for loader in loaders)
        return f"GPU time: {units.NOT_MEASURED}." if on_gpu else None
    data, busy, launches = map(units.percent, shares)
    if shares.busy is None:
        return f"GPU time in the loops: {data} waiting for data. Busy time and launches: {busy}."
    return (
        f"GPU time in the loops: {busy} busy, {data} waiting for data, {launches} waiting for the "
        "host's launches."
    )


def _ranks(run: Run) -> list[str]:
    if run.ranks == 1 or run.rank:
        return []
    if len(run.peers) < 2:
        return [f"The other {units.count(run.ranks - 1, 'rank')}: {units.NOT_MEASURED} here."]
    late = laggards(run)
    lines = []
    others = [peer.waiting_seconds for peer in run.peers if peer not in late]
    for peer in late[:_NAMED_RANKS]:
        line = (
            f"Rank {peer.rank}, on {peer.host}, holds the others back: it waited "
            f"{units.seconds(peer.waiting_seconds)} for data, and a usual rank "
            f"{units.seconds(statistics.median(others))}. Their steps include the wait for it."
        )
        if peer.change:
            line += f" It is predicted to gain from {peer.change}."
        lines.append(line)
    if more := late[_NAMED_RANKS:]:
        lines.append(f"So do these ranks: {', '.join(str(peer.rank) for peer in more)}.")
    if not late:
        lines.append(f"None of {len(run.peers)} ranks waits for data much longer than the others.")
    if unheard := run.ranks - len(run.peers):
        lines.append(f"{units.count(unheard, 'rank')} gave no figures.")
    return lines


def title(loader: RankedLoader) -> str:
    start = f"DataLoader at {loader.name}"
    if wording.errors(loader.record):
        return f"{start}: not safe"
    if loader.gain:
        bound = "at most " if loader.time.in_thread else ""
        return f"{start}: predicted to save {bound}{units.seconds(loader.gain)}"
    return start


def as_run(loader: RankedLoader) -> str:
    """The loader's data and settings, and how long the script waited for it."""
    work = loader.record.work
    time = loader.time
    data = [work.dataset]
    if work.samples is not None:
        data.append(units.count(work.samples, "sample"))
    data.append(label(loader.record.baseline))
    text = f"{', '.join(data)}: waited {units.seconds(time.waiting_seconds)} for {_passes(loader)}."
    if time.in_thread:
        text += " Another thread reads it, so the loop may have waited less."
    return text


def _passes(loader: RankedLoader) -> str:
    time = loader.time
    kinds = []
    if time.epochs:
        kinds.append(units.count(time.epochs, "epoch"))
    if time.passes > time.epochs:
        kinds.append(units.count(time.passes - time.epochs, "partial pass", "partial passes"))
    batches = units.count(time.batches, "batch", "batches")
    return f"{batches}, in {' and '.join(kinds)}" if kinds else batches


def change(loader: RankedLoader) -> str:
    """What to change in the script for this loader, or why there is nothing."""
    record = loader.record
    changes = loader.changes
    if loader.time.maker == "loadtune":
        return "It is a loadtune.DataLoader, whose own result says more."
    edits = ", and ".join(f"{name}={old} to {name}={new}" for name, old, new in changes)
    where = "In TrainingArguments, change" if loader.time.maker == "trainer" else "Change"
    also = ""
    if record.baseline.num_workers and not record.stock.config.num_workers:
        also = " Leave out any prefetch_factor, timeout or multiprocessing_context."
    if wording.errors(record):
        return f"{where} {edits}, or fix the bug.{also}" if edits else "No setting avoids the bug."
    if loader.gain:
        return f"{where} {edits}.{also}"
    if has_moved(record):
        to_start = f" To start near that: {where[0].lower()}{where[1:]} {edits}." if edits else ""
        return f"It tuned itself to {label(record.best.config)}.{to_start}"
    if record.costs is None:
        return "Too little of it ran for any advice."
    return "Keep its settings."


def reason(loader: RankedLoader) -> str | None:
    """The measurements behind a gain."""
    record = loader.record
    costs = loader.record.costs
    if not (loader.gain and costs and record.trials) or wording.errors(record):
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
    """The loader's bugs; or else what limits it, if no change of settings comes first."""
    record = loader.record
    if bugs := wording.errors(record):
        return bugs
    diagnosis = wording.limit(record)
    runs_at_its_best = record.best.config == record.baseline or has_moved(record)
    return [diagnosis] if diagnosis is not None and runs_at_its_best else []


def cautions(loader: RankedLoader) -> list[Finding]:
    """The loader's warnings, and the notes that bear on its advice."""
    others = wording.other_findings(loader.record)
    return [
        item for item in others if item.severity == "warning" or has_tag(item, Tag.QUALIFIES_ADVICE)
    ]


def one_liners(loaders: Sequence[RankedLoader]) -> list[str]:
    """A line for each loader that has no paragraph."""
    rest = [loader for loader in loaders if not loader.matters]
    lines = [
        f"Nothing to gain at {loader.name}: waited {units.seconds(loader.time.waiting_seconds)} "
        f"for {_passes(loader)}."
        for loader in rest[:_LINES]
    ]
    if len(rest) > _LINES:
        lines.append(f"Nor at {units.count(len(rest) - _LINES, 'other loader')}.")
    return lines
