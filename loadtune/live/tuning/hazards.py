"""Hazards that only a loader in a real job meets: it reads the user's own object, for hours."""

from collections.abc import Set

from loadtune.pipeline.source import Source
from loadtune.records.config import Config, batches_in_flight, sends_as_torch
from loadtune.records.findings import Finding, Hazard, finding, stay_where_read
from loadtune.screen.evidence import Verdict
from loadtune.screen.tensors import plain_tensors
from loadtune.search.space import Space
from loadtune.state import modes
from loadtune.state.graph.cells import ANY_KEY, Form, is_under_any
from loadtune.state.graph.walk import Graph
from loadtune.state.reading import changed_by_loop
from loadtune.state.watch import StateWatch
from loadtune.system import limits

# Room for the script's own files, and for stopping the workers.
_SPARE_DESCRIPTORS = 24
# Rule of thumb, so that counting the open descriptors costs a batch next to nothing.
_MOST_BATCHES_UNCHECKED = 256
# The first step may only set things up. Later changes are caught by the readers that were added.
_WATCHED_STEPS = 2


def cautions(verdict: Verdict, space: Space, has_timeout: bool) -> list[Hazard]:
    """Where reading must stay in workers, if that is where the user has it."""
    if verdict.traits.opens_handle and space.machine.start_method == "fork":
        cause = finding("lazy-handle", "The dataset opens a handle on first use.")
    elif has_timeout:
        cause = finding("needs-workers", "The loader has a timeout, which takes workers.")
    else:
        return []
    needs = int(space.baseline.num_workers > 0)
    return [Hazard(cause, min_workers=needs, rules_out=("threads",), harmful=False)]


class StateHistory:
    """What the loop has done to the state that reading uses, as far as that bears on a move."""

    def __init__(self, source: Source, baseline: Config, is_watched: bool) -> None:
        self._source = source
        self._baseline = baseline
        self._is_watched = is_watched and plain_tensors(source) is None
        self._steps_left = _WATCHED_STEPS if self._is_watched and not baseline.num_workers else 0
        self._before_step: StateWatch | None = None
        # In a loop that takes one batch and leaves, no step ends, so watching one is wasted.
        self._only_glances = self._has_stepped = False
        self._changed: set[str] = set()
        # The state that the user's own workers were started with.
        self._workers_have: StateWatch | None = None

    @property
    def is_ready(self) -> bool:
        return not self._steps_left

    def trust_readers(self) -> None:
        """No more steps are watched: added readers see the same changes, a little later."""
        self._steps_left = 0
        self._before_step = None

    def epoch_begins(self, config: Config) -> None:
        self._only_glances |= self._before_step is not None and not self._has_stepped
        self._before_step = None
        self._has_stepped = False
        persists = self._baseline.persistent_workers and self._workers_have is not None
        if self._is_watched and self._baseline.num_workers and not persists:
            self._workers_have = self._watch() if config.num_workers else None

    def step_begins(self) -> None:
        if self._steps_left and not self._only_glances:
            self._before_step = self._watch()

    def step_ended(self) -> None:
        watch = self._before_step
        self._before_step = None
        self._only_glances = False
        self._has_stepped = True
        if watch is not None:
            self._steps_left -= 1
            changes = (c for c in watch.changes() if not (c.form is Form.VARIABLE and c.was_empty))
            self._changed.update(cell.path.removesuffix(ANY_KEY) for cell in changes)

    def shared(self, scratch: Set[str]) -> Finding | None:
        """Scratch may have been written by another loader that reads the same dataset."""
        paths = [path for path in self._changed if not is_under_any(path, scratch)]
        return changed_by_loop(min(paths, key=len)) if paths else None

    def missed_by_workers(self) -> Hazard | None:
        """At an epoch's end. Without the user's workers, a change would take effect at once."""
        changes = self._workers_have.changes() if self._workers_have else []
        if not (changes := [cell for cell in changes if cell.path != modes.PATH]):
            return None
        return stay_where_read(changed_by_loop(changes), self._baseline)

    def _watch(self) -> StateWatch:
        return StateWatch(Graph.of(self._source), compares_large=False)

    def allows_move(self, verdict: Verdict, between_epochs: bool) -> bool:
        """New workers must not see a change that the user's would have missed, or replay draws."""
        if between_epochs and not self._baseline.persistent_workers:
            return self.is_ready
        has_changed = self._workers_have is not None and bool(self._workers_have.changes())
        return self.is_ready and not has_changed and not verdict.traits.replays_draws


class DescriptorWatch:
    """Each tensor that the loop keeps from a worker's batch holds a file descriptor."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self._next_check = 0

    def hazard(self, config: Config, batches: int) -> Hazard | None:
        if not config.num_workers or batches < self._next_check:
            return None
        if not (
            self._space.room.tensors_hold_descriptors and sends_as_torch(self._space.as_run(config))
        ):
            return None
        free = limits.descriptors_free()
        tensors = max(1, self._space.facts.batch_tensors)
        needed = _SPARE_DESCRIPTORS + tensors * (batches_in_flight(config) + 2)
        spare = _MOST_BATCHES_UNCHECKED if free is None else (free - needed) // (2 * tensors)
        self._next_check = batches + min(spare, _MOST_BATCHES_UNCHECKED)
        if spare >= 1 or any(hazard.max_workers == 0 for hazard in self._space.hazards):
            return None
        message = f"Only {free} file descriptors were left, and each tensor kept holds one."
        return Hazard(finding("descriptor-limit", message, free=free or 0), max_workers=0)
