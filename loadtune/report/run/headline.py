"""The opening of a script's report: what `--tune` has gained, or what is still to be gained."""

from collections.abc import Sequence

from loadtune.records import units
from loadtune.records.run import Run, Throughput
from loadtune.report import wording
from loadtune.report.run import advice
from loadtune.report.run.verdict import RankedLoader, laggards

# Rule of thumb: two stretches of one job differ by this much with nothing changed.
_NOISE = 1.1
_MOSTLY = 0.5
# More would bury the rest of the report.
_MOST_COMPARED = 3
# Of the time in all loops.
_WORTH_THE_OPENING = 0.2


def headline(run: Run, loaders: Sequence[RankedLoader]) -> str:
    """The report's first paragraph."""
    if not loaders:
        return f"{_ending(run)} It took no batch from a torch DataLoader in its own process."
    sentences = [*_comparisons(loaders), _ending(run), _waiting(run)]
    buggy = [loader for loader in loaders if wording.errors(loader.record)]
    if buggy:
        have = units.count(len(buggy), "loader has", "loaders have")
        sentences.append(f"{have} a bug: fix that first.")
    gains = [*_edit_gain(run, loaders), *_tune_gains(run, loaders)]
    was_tuned = any(loader.record.mode == "live" for loader in loaders)
    all_were_timed = all(loader.record.costs for loader in loaders if loader.matters)
    if all_were_timed and not (gains or buggy or was_tuned or laggards(run)):
        gains.append("No change of settings is advised.")
    return " ".join([*sentences, *gains])


def keeping_code(loaders: Sequence[RankedLoader]) -> list[tuple[str, str]]:
    """The lines that keep what `--tune` has gained, each after its caption."""
    gainers = [
        loader
        for loader in _compared(loaders)
        if loader.time.throughput and _has_gained(loader.time.throughput)
    ]
    by_code = {code: caption for caption, code in map(advice.keeping_code, reversed(gainers))}
    return [(caption, code) for code, caption in reversed(by_code.items())]


def _compared(loaders: Sequence[RankedLoader]) -> list[RankedLoader]:
    """The tuned loaders that the opening tells of: the longest loop's, and other long ones."""
    tuned = [loader for loader in loaders if loader.record.mode == "live"]
    tuned.sort(key=lambda loader: -loader.loop_seconds)
    least = _WORTH_THE_OPENING * sum(loader.loop_seconds for loader in loaders)
    others = [each for each in tuned[1:] if each.loop_seconds > least and each.time.throughput]
    return [*tuned[:1], *others][:_MOST_COMPARED]


def _comparisons(loaders: Sequence[RankedLoader]) -> list[str]:
    compared = _compared(loaders)
    return [_comparison(loader, is_named=len(loaders) > 1) for loader in compared]


def _comparison(loader: RankedLoader, *, is_named: bool) -> str:
    subject = f"the loop over {loader.name}" if is_named else "the loop"
    speeds = loader.time.throughput
    if speeds is None:
        return f"Too little of {subject} ran to time it both before and after tuning."
    early = units.count(speeds.batches_before, "early batch", "early batches")
    ratio = speeds.after / speeds.before
    outcome = f"{ratio:.2f} times as fast" if _has_changed(speeds) else "the same, within noise"
    measured = (
        f"Tuning took {subject} from {units.rate(speeds.before)} to {units.rate(speeds.after)} "
        f"samples per second, measured on {early} and the last {speeds.batches_after:,}: {outcome}."
    )
    return " ".join(filter(None, [measured, _whole_run(speeds), _other_cause(speeds)]))


def _whole_run(speeds: Throughput) -> str | None:
    """What the run has gained or lost against the pace of its start."""
    saved = speeds.untuned_seconds - speeds.tuned_seconds
    if speeds.tuned_seconds > _NOISE * speeds.untuned_seconds:
        return f"It lost time: an estimated {units.seconds(-saved)} over the whole run."
    if not _has_gained(speeds) or _other_cause(speeds):
        return None
    if saved <= 0:
        return "The run was too short for that to repay the tuning."
    return f"That saved an estimated {units.seconds(saved)}."


def _other_cause(speeds: Throughput) -> str | None:
    """What else may lie behind a change of pace."""
    if not _has_changed(speeds):
        return None
    if speeds.has_warmed and _has_gained(speeds):
        return "Its data is quicker to read a second time, so not all of that is tuning's doing."
    each_batch = speeds.batch_size / speeds.before - speeds.batch_size / speeds.after
    if (speeds.step_before - speeds.step_after) / each_batch < _MOSTLY:
        return None
    steps = f"from {units.seconds(speeds.step_before)} to {units.seconds(speeds.step_after)}"
    return f"Most of that is in the step, which went {steps}, and may not be tuning's doing."


def _has_gained(speeds: Throughput) -> bool:
    return speeds.after > _NOISE * speeds.before


def _has_changed(speeds: Throughput) -> bool:
    return _has_gained(speeds) or speeds.before > _NOISE * speeds.after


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


def _share(seconds: float, run: Run) -> str:
    """`seconds` as a share of the run; at --max-batches, of its loops, as in the whole job."""
    if run.ending == "stopped":
        return f"{units.percent(min(1.0, seconds / _loop_seconds(run)))} of the time in its loops"
    return f"{units.percent(min(1.0, seconds / max(run.seconds, 1e-9)))} of the time"


def _loop_seconds(run: Run) -> float:
    return max(run.waiting_seconds + run.step_seconds, 1e-9)


def _waiting(run: Run) -> str:
    return f"It waited for data {_share(run.waiting_seconds, run)}."


def _edit_gain(run: Run, loaders: Sequence[RankedLoader]) -> list[str]:
    gains = [loader.gain for loader in loaders if loader.gain]
    if not gains:
        return []
    changing = f"Changing {units.count(len(gains), 'loader')}"
    saved = f"{units.seconds(sum(gains))}, or {_share(sum(gains), run)}"
    return [f"{changing} is predicted to save {saved}."]


def _tune_gains(run: Run, loaders: Sequence[RankedLoader]) -> list[str]:
    """What `--tune` is predicted to do to all of the loops' time, and then with the cache too."""
    looping = _loop_seconds(run)
    tuned = looping
    cached = looping
    for loader in loaders:
        seconds = loader.loop_seconds
        tuned -= seconds - seconds / loader.tune_gain
        cached -= seconds - seconds / (loader.tune_gain * loader.cache_gain)
    first = max(loaders, key=lambda loader: loader.loop_seconds)
    # A job that was cut short is predicted at a length that it may not have.
    lengths = (item.numbers.get("epochs") for item in first.tuning_hints.values())
    epochs = None if run.ending == "exited" else next(lengths, None)
    span = f" over {units.count(epochs, 'epoch')}" if epochs else ""
    sentences = []
    if looping > _NOISE * tuned:
        flags = advice.tune_flags(first.record.work)
        sentences.append(
            f"With {flags}, its loops are predicted to be "
            f"{looping / tuned:.2f} times as fast{span}."
        )
    if tuned > _NOISE * cached:
        sentences.append(
            f"With {advice.cache_flags(first)}, its loops are predicted to be up to "
            f"{looping / cached:.2f} times as fast{span}."
        )
    return sentences
