"""Hazards that only a loader in a real job meets: it reads the user's own object, for hours."""

from loadtune.records.config import Config, batches_in_flight
from loadtune.records.findings import Hazard, finding
from loadtune.screen.evidence import Verdict
from loadtune.search.space import Space
from loadtune.system import limits

# Room for the script's own files, and for stopping the workers.
_SPARE_DESCRIPTORS = 24
# Rule of thumb, so that counting the open descriptors costs a batch next to nothing.
_MOST_BATCHES_UNCHECKED = 256


def cautions(verdict: Verdict, space: Space, has_timeout: bool) -> list[Hazard]:
    """Where reading must stay in workers, if that is where the user has it."""
    if verdict.opens_handle and space.machine.start_method == "fork":
        cause = finding("lazy-handle", "The dataset opens a handle on first use.")
    elif has_timeout:
        cause = finding("needs-workers", "The loader has a timeout, which takes workers.")
    else:
        return []
    needs = int(space.baseline.num_workers > 0)
    return [Hazard(cause, min_workers=needs, rules_out=("threads",), harmful=False)]


class DescriptorWatch:
    """Each tensor that the loop keeps from a worker's batch holds a file descriptor."""

    def __init__(self, space: Space) -> None:
        self._space, self._next_check = space, 0

    def hazard(self, config: Config, batches: int) -> Hazard | None:
        if not config.num_workers or batches < self._next_check:
            return None
        free, tensors = limits.descriptors_free(), max(1, self._space.batch_tensors)
        needed = _SPARE_DESCRIPTORS + tensors * (batches_in_flight(config) + 2)
        spare = _MOST_BATCHES_UNCHECKED if free is None else (free - needed) // (2 * tensors)
        self._next_check = batches + min(spare, _MOST_BATCHES_UNCHECKED)
        if spare >= 1 or any(hazard.max_workers == 0 for hazard in self._space.hazards):
            return None
        message = f"Only {free} file descriptors were left, and each tensor kept holds one."
        return Hazard(finding("descriptor-limit", message, free=free or 0), max_workers=0)
