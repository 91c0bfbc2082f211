"""Makes a batch's first sample again from its seed, to find a change whatever caused it."""

from loadtune.pipeline.keys import Request
from loadtune.pipeline.source import ReadError, Source
from loadtune.state.draws import DrawDetector
from loadtune.state.values.summary import Summary, differing, summarise


def remake(source: Source, request: Request, draws: DrawDetector) -> Summary | None:
    """Makes the request's first sample again, and leaves every generator as it was.

    Returns None if the sample could not be compared with another process's.
    """
    before = draws.entropy, draws.looks_at_process
    with draws.generators_kept():
        request.seed_rngs()
        draws.seed_own("remake")
        try:
            with draws.tracing_calls():
                sample = source.read(source.one_by_one(request.keys)[0])
        except ReadError:
            return None
    is_repeatable = (draws.entropy, draws.looks_at_process) == before
    return summarise(sample) if is_repeatable else None


def differs_when_remade(
    source: Source, request: Request, draws: DrawDetector, theirs: Summary
) -> bool:
    """Whether this process's sample differs from `theirs`.

    A part that also differs between two readings here does not count.
    """
    ours = remake(source, request, draws)
    if ours is None:
        return False
    parts = differing(ours, theirs, exact=False)
    if not parts:
        return False
    again = remake(source, request, draws)
    return again is not None and bool(parts - differing(ours, again))
