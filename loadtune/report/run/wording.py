"""The sentences on where a script's time went, which the text and HTML reports share."""

import statistics
from collections.abc import Sequence

from loadtune.records import units
from loadtune.records.config import label
from loadtune.records.run import Run
from loadtune.report import wording
from loadtune.report.run.verdict import RankedLoader, gpu_time, laggards

# More would bury the first few, which are the ones that count.
_NAMED_WAITS = 3
_LINES = 8
_NAMED_RANKS = 3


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
    """The paragraphs about the GPU, the other ranks, and loaders that could not be timed."""
    unseen = [
        f"{name} has an __iter__ of its own, which never called torch's. So it could be neither "
        "timed nor tuned, and any wait for it counts as start-up or the rest."
        for name in run.unseen
    ]
    return [*filter(None, [_gpu(run, loaders)]), *_ranks(run), *unseen]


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
