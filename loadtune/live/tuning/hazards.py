"""Hazards that only a loader in a real job meets: it reads the user's own object, for hours."""

from collections.abc import Set

from loadtune.live.warning import warn_of
from loadtune.pipeline.source import Source
from loadtune.records.config import Config
from loadtune.records.findings import Finding, Hazard, finding, stay_where_read
from loadtune.screen.checks.verdict import Verdict
from loadtune.screen.narrowing import note_verdict
from loadtune.screen.tensors import plain_tensors
from loadtune.search.explain.notes import hazard_findings
from loadtune.search.space import Space
from loadtune.state import modes
from loadtune.state.graph.cells import ANY_KEY, CellForm, is_under_any
from loadtune.state.graph.walk import Graph
from loadtune.state.reading import changed_by_loop
from loadtune.state.watch import StateWatch

# The first step may only set things up. Later changes are caught by the readers that were added.
_WATCHED_STEPS = 2


class ScreenHazards:
    """The hazards that the latest verdict has put in a space. A later verdict replaces them."""

    def __init__(self, space: Space, has_timeout: bool) -> None:
        self._space = space
        self._has_timeout = has_timeout
        self._hazards: list[Hazard] = []

    def replace_with(self, verdict: Verdict) -> None:
        own = self._needs_workers(verdict)
        self._space.retract(*self._hazards)
        self._hazards = [*own, *verdict.hazards]
        self._space.rule_out(*own)
        note_verdict(self._space, verdict)

    def found_since(self) -> tuple[Hazard, ...]:
        """The space's other hazards: those that showed while the job ran."""
        return tuple(hazard for hazard in self._space.hazards if hazard not in self._hazards)

    def warn_of_errors(self, verdict: Verdict) -> None:
        """Warns of each of the verdict's hazards that the user's own settings run into."""
        codes = {hazard.finding.code for hazard in verdict.hazards}
        for cause in hazard_findings(self._space):
            if cause.severity == "error" and cause.code in codes:
                warn_of(cause, "Batches so far may have been wrong.")

    def _needs_workers(self, verdict: Verdict) -> list[Hazard]:
        """The hazard, if any, that keeps reading in workers for a user who has it there."""
        space = self._space
        if verdict.traits.opens_handle and space.machine.start_method == "fork":
            cause = finding("lazy-handle", "The dataset opens a handle on first use.")
        elif self._has_timeout:
            message = "The loader has a timeout, which takes workers."
            cause = finding("needs-workers", message, cause="timeout")
        else:
            return []
        least = min(1, space.baseline.num_workers)
        return [Hazard(cause, min_workers=least, rules_out=("threads",), harmful=False)]


class StateHistory:
    """What the loop has done to the state that reading uses, as far as that bears on a move."""

    def __init__(self, source: Source, baseline: Config, is_watched: bool) -> None:
        self._source = source
        self._baseline = baseline
        self._is_watched = is_watched and plain_tensors(source) is None
        self._steps_left = _WATCHED_STEPS if self._is_watched and not baseline.num_workers else 0
        self._before_step: StateWatch | None = None
        # In a loop that takes one batch and leaves, no step ends, so watching one is wasted.
        self._only_peeks = False
        self._has_stepped = False
        self._changed: set[str] = set()
        # The state that the user's own workers were started with.
        self._workers_have: StateWatch | None = None

    @property
    def is_ready(self) -> bool:
        return not self._steps_left

    def trust_readers(self) -> None:
        """Stops watching steps. Added readers' guards see the same changes, a little later."""
        self._steps_left = 0
        self._before_step = None

    def epoch_begins(self, config: Config) -> None:
        if self._before_step is not None and not self._has_stepped:
            self._only_peeks = True
        self._before_step = None
        self._has_stepped = False
        persists = self._baseline.persistent_workers and self._workers_have is not None
        if self._is_watched and self._baseline.num_workers and not persists:
            self._workers_have = self._watch() if config.num_workers else None

    def step_begins(self) -> None:
        if self._steps_left and not self._only_peeks:
            self._before_step = self._watch()

    def step_ended(self) -> None:
        watch = self._before_step
        self._before_step = None
        self._only_peeks = False
        self._has_stepped = True
        if watch is not None:
            self._steps_left -= 1
            changes = (
                c for c in watch.changes() if not (c.form is CellForm.VARIABLE and c.was_empty)
            )
            self._changed.update(cell.path.removesuffix(ANY_KEY) for cell in changes)

    def shared(self, scratch: Set[str]) -> Finding | None:
        """The finding for what the watched steps changed, leaving out `scratch`."""
        paths = [path for path in self._changed if not is_under_any(path, scratch)]
        return changed_by_loop(min(paths, key=len)) if paths else None

    def missed_by_workers(self) -> Hazard | None:
        """At an epoch's end, the hazard for any change that the user's workers did not see.

        Without those workers, it would have taken effect at once.
        """
        changes = self._workers_have.changes() if self._workers_have else []
        changes = [cell for cell in changes if cell.path != modes.PATH]
        if not changes:
            return None
        return stay_where_read(changed_by_loop(changes), self._baseline)

    def _watch(self) -> StateWatch:
        return StateWatch(Graph.of(self._source), compares_large=False)

    def allows_move(self, verdict: Verdict, between_epochs: bool) -> bool:
        """Whether new workers would repeat no draws, and see no change that old ones missed."""
        if between_epochs and not self._baseline.persistent_workers:
            return self.is_ready
        has_changed = self._workers_have is not None and bool(self._workers_have.changes())
        return self.is_ready and not has_changed and not verdict.traits.replays_draws
