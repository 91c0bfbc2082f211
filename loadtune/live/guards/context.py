"""What a loader's guards share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from loadtune.pipeline.events import EventQueue
from loadtune.pipeline.source import Source
from loadtune.records.config import Config
from loadtune.records.errors import LoadtuneError
from loadtune.records.findings import Finding, Hazard
from loadtune.screen.checks.static import no_room_for_copy
from loadtune.state.files.guard import WriteStopped
from loadtune.state.graph.cells import Cell
from loadtune.state.graph.walk import Graph
from loadtune.state.reading import learn_row_rules, too_slow_to_compare
from loadtune.state.sandbox import WRITES_FILES, ConnectionUsed, Sandbox, TaskError
from loadtune.state.watch import StateWatch
from loadtune.state.writes import StateMemo
from loadtune.system.clock import perf_counter
from loadtune.system.process import fork
from loadtune.system.process.failures import ReaderLost
from loadtune.system.process.workers import OutOfTime
from loadtune.system.rng import may_borrow_rngs

T = TypeVar("T")

# Rule of thumb: the loop waits for a copy, which reads a few samples.
_COPY_SECONDS = 10.0
_LEARNING_SAMPLES = 16
# One slow look may be chance.
_SLOW_LOOKS = 3


class HazardMet(Exception):
    """Fails a batch, so that it is made again under the user's settings."""


@dataclass
class GuardContext:
    """What one loader's guards know, and the queue on which they report hazards."""

    events: EventQueue
    ignore: tuple[str, ...]
    # The user's own settings.
    asked: Config
    memo: StateMemo = field(default_factory=StateMemo)
    # Set once state has changed between `iter()` and the first batch, so workers then wait.
    starts_late: bool = False
    # The changes by which the loop has made the workers stale.
    loop_changes: list[Cell] = field(default_factory=list)
    _slow_looks: int = 0

    @property
    def watches_state(self) -> bool:
        return "shared-state" not in self.ignore

    @property
    def guards_files(self) -> bool:
        return WRITES_FILES not in self.ignore

    def report(self, hazard: Hazard) -> None:
        self.events.append(hazard)

    def on_copy(
        self, source: Source, task: Callable[[Source], T], seconds: float = _COPY_SECONDS
    ) -> T | None:
        """Runs `task` on a throwaway copy of the dataset. Returns None if no copy could answer."""
        forks = fork.can_isolate(source.method)
        if not forks and (not may_borrow_rngs() or no_room_for_copy(source)):
            return None
        sandbox = Sandbox(source, forks, self.guards_files)
        try:
            return sandbox.run(task, perf_counter() + seconds)
        except (OutOfTime, ReaderLost, ConnectionUsed, TaskError, WriteStopped, LoadtuneError):
            return None

    def needs_row_rules(self, source: Source, graph: Graph) -> bool:
        if self.memo.row_rules is not None or source.iterable:
            return False
        return bool(StateWatch(graph, compares_large=False).large)

    def learn_row_rules(self, source: Source, keys: Any) -> None:
        """Learns which rows of large stores a sample reads, from one batch's keys."""
        first, *rest = source.one_by_one(keys)
        items = [first, *reversed(rest)][:_LEARNING_SAMPLES]
        self.memo.row_rules = self.on_copy(source, partial(learn_row_rules, items, self.memo)) or {}

    def weigh_look(self, watch: StateWatch, seconds: float, batch_seconds: float) -> Finding | None:
        """Returns a finding once comparing state has taken too long for several batches running."""
        cause = too_slow_to_compare(watch, seconds, batch_seconds)
        self._slow_looks = self._slow_looks + 1 if cause else 0
        return cause if self._slow_looks >= _SLOW_LOOKS else None
