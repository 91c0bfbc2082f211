"""Says why a sample cache that was allowed is not used."""

from loadtune.records.config import UNCHANGING
from loadtune.records.findings import Finding, finding
from loadtune.search.space import Space


def located(why: str, place: str) -> str:
    """A reason, with the line of the user's code if there is one."""
    return f"{why.rstrip('.')} ({place})" if place else why.rstrip(".")


def why_not_cached(space: Space, *, is_decided: bool) -> Finding | None:
    """The `not-cached` finding. Until the settings are decided, it tells only what is certain."""
    work = space.work
    savings = space.facts.savings
    place = savings.place if savings else ""
    if why := space.facts.misfits.get(UNCHANGING):
        # The only map-style dataset that the lever does not fit is one of tensors in memory.
        return _uncacheable(why, "", "no-index" if work.iterable else "no-gain")
    if work.epoch_count < 2 and (work.epochs or work.steps):
        return _unused("the job has only one epoch", place, "no-gain")
    if savings is not None and savings.hit is None:
        return _uncacheable(str(savings.why_not_kept), place, savings.cause)
    if objection := space.stateful_finding():
        return _ruled_out(objection, place)
    return _not_chosen(space, place) if is_decided else None


def _not_chosen(space: Space, place: str) -> Finding:
    if space.work.epoch_count < 2:
        return _unused("only one epoch was scored", place, "job-length")
    if space.facts.savings is None:
        return _unused("it could not be tried on a copy of the dataset", place, "not-tried")
    if UNCHANGING not in space.offered:
        return _unused("a trial with it failed", place, "trial-failed")
    objections = [item for config, item in space.candidates().items() if config.sample_cache]
    if not objections:
        return _unused("there is no room for it", place, "no-room")
    if all(objections) and objections[0]:
        return _ruled_out(objections[0], place)
    return _unused("it would not make this job faster", place, "no-gain")


def _ruled_out(objection: Finding, place: str) -> Finding:
    return _unused(f"[{objection.code}] rules it out. {objection.message}", place, "ruled-out")


def _unused(why: str, place: str, cause: str) -> Finding:
    message = f"The sample cache is not used: {located(why, place)}."
    return finding("not-cached", message, cause=cause)


def _uncacheable(why: str, place: str, cause: str) -> Finding:
    return finding("not-cached", f"No sample can be cached: {located(why, place)}.", cause=cause)
