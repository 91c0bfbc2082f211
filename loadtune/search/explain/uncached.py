"""Says why a sample cache that was allowed is not used, and what to do about that."""

from dataclasses import replace

from loadtune.records.config import UNCHANGING
from loadtune.records.findings import Finding, finding
from loadtune.search.space import Space

NO_INDEX = "an iterable dataset has no index"
IN_MEMORY = "the samples are tensors in memory already"

_NOTHING = "Nothing to do."
_ADVICE_FOR_MISFITS = {NO_INDEX: "To use it, read the samples by index.", IN_MEMORY: _NOTHING}
# By `Savings.cause`.
_ADVICE = {
    "draws": "Move that draw into a transform, whose output __getitem__ returns as it is.",
    "output": "Make that work the last step of the transform, and return the output as it is.",
    "batch-draws": "Move the random steps to collate_fn, or to a transform in a Dataset of your "
    "own that reads one sample at a time.",
    "neighbours": "Pad, or take statistics of the batch, in collate_fn.",
    "no-list": "Return a list of samples from __getitems__, and join them in collate_fn.",
    "unsteady": "Draw from torch, NumPy or random, in a transform, and keep no count of reads.",
    "history": "Make a sample depend on its index alone.",
    "fallback": "Fix or remove the samples that cannot be read.",
    "copy": "Return tensors on the CPU, arrays, images or other values that can be pickled.",
    "budget": "Raise budget; or give the loader a Config with sample_cache, which has more time.",
}
_OTHERWISE = "Fix that to use the cache. The job runs without it."


def located(why: str, place: str) -> str:
    """A reason, with the line of the user's code if there is one."""
    return f"{why.rstrip('.')} ({place})" if place else why.rstrip(".")


def why_not_cached(space: Space, *, is_decided: bool) -> Finding | None:
    """Until the settings are decided, only what is already certain is told."""
    savings = space.savings
    place = savings.place if savings else ""
    if why := space.misfits.get(UNCHANGING):
        fitting = (text for start, text in _ADVICE_FOR_MISFITS.items() if why.startswith(start))
        return _finding(f"No sample can be cached: {why}", "", next(fitting, _OTHERWISE))
    if space.work.epoch_count < 2 and (space.work.epochs or space.work.steps):
        return _unused("the job has only one epoch", place, _NOTHING)
    if savings is not None and savings.hit is None:
        advice = _ADVICE.get(savings.cause, _OTHERWISE)
        return _finding(f"No sample can be cached: {savings.why_not_kept}", place, advice)
    if cause := space.stateful_finding():
        return _ruled_out(cause, place)
    return _not_chosen(space, place) if is_decided else None


def _not_chosen(space: Space, place: str) -> Finding:
    if space.work.epoch_count < 2:
        return _unused("only one epoch was scored", place, "Pass epochs or steps.")
    if space.savings is None:
        advice = "Run loadtune check on the dataset to see why."
        return _unused("it could not be tried on a copy of the dataset", place, advice)
    if UNCHANGING not in space.offered:
        return _unused("a trial with it failed", place, "See that trial's error.")
    causes = [cause for config, cause in space.candidates().items() if config.sample_cache]
    if not causes:
        return _unused("there is no room for it", place, "Raise max_cache or the memory limit.")
    if all(causes) and causes[0]:
        return _ruled_out(causes[0], place)
    return _unused("it would not make this job faster", place, _NOTHING)


def _ruled_out(cause: Finding, place: str) -> Finding:
    why = f"[{cause.code}] rules it out. {cause.message}"
    return _unused(why, place, "Fix that first, to use the cache.")


def _unused(why: str, place: str, advice: str) -> Finding:
    return _finding(f"The sample cache is not used: {why}", place, advice)


def _finding(why: str, place: str, advice: str) -> Finding:
    return replace(finding("not-cached", f"{located(why, place)}."), advice=advice)
