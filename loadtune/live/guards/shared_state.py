"""Guards workers that read what the user had in their own process, where it may share state."""

import enum

from loadtune.live.guards.context import GuardContext, HazardMet
from loadtune.live.guards.state_check import NOTE, ParentState, StateNote, WorkerStateCheck, flush
from loadtune.pipeline.hooks import Action, FetchHook, ReaderHook
from loadtune.pipeline.keys import Keys, Request, RequestQueue
from loadtune.pipeline.source import Source
from loadtune.pipeline.stage import FetchedBatch
from loadtune.records.config import Config
from loadtune.records.findings import Finding, finding, stay_in_process
from loadtune.state.draws import DrawDetector
from loadtune.state.graph.cells import Cell
from loadtune.state.graph.walk import Graph
from loadtune.state.reading import blind_spot, changed_by_loop, not_comparable
from loadtune.state.remake import differs_when_remade
from loadtune.state.rows import BatchRows
from loadtune.state.watch import StateWatch, outside_of
from loadtune.state.writes import StateMemo
from loadtune.system.clock import thread_time
from loadtune.system.process.failures import Failure
from loadtune.system.rng import may_borrow_rngs

_CANNOT_BE_COMPARED = "keeps its state where it cannot be compared"


class _Phase(enum.Enum):
    """How far the workers are with the present epoch."""

    # They have not begun it.
    WAITING = enum.auto()
    # They have begun it, but have had no keys.
    HELD = enum.auto()
    RUNNING = enum.auto()


class _ForkState:
    """Watches the loop's copy of the state that the workers were started with."""

    def __init__(self, graph: Graph, source: Source, memo: StateMemo) -> None:
        self._source = source
        self._rules = memo.row_rules or {}
        self.watch = StateWatch(graph, by_row=self._rules.keys())
        self._rows = BatchRows(graph, source)

    def changed_input(self, request: Request | None, note: StateNote) -> Finding | None:
        """Whether the rows, files and variables that a batch was made from have changed."""
        if request is not None and note.rows:
            for path, digest in self._rows.digests(self._rules, request.keys).items():
                if note.rows.get(path, digest) != digest:
                    return changed_by_loop(path)
        changed = note.inputs.first_changed()
        return None if changed is None else changed_by_loop(changed)

    def changed_sample(self, request: Request | None, note: StateNote) -> Finding | None:
        """Whether the sample that a worker sent along comes out otherwise in this process."""
        if note.sample is None or request is None or not may_borrow_rngs():
            return None
        draws = DrawDetector(self.watch.graph.generators)
        if not differs_when_remade(self._source, request, draws, note.sample):
            return None
        message = "A sample from a worker was not the same when it was made again in your process."
        return finding("shared-state", message)


class SharedStateGuard(ReaderHook):
    """Holds back any batch that is not what the loop's own process would make now.

    It watches the state that its workers were forked with, and checks what each says that its batch
    was made from.
    """

    def __init__(self, context: GuardContext, source: Source, config: Config) -> None:
        self._context = context
        self._source = source
        self._config = config
        self._phase = _Phase.WAITING
        # None while there are no workers.
        self._state: _ForkState | None = None
        # Walked already for the workers that are about to start.
        self._next_graph: Graph | None = None
        self._has_delivered = False
        self._look_seconds = 0.0
        self._last_batch: tuple[Request | None, StateNote] | None = None

    def on_epoch_start(self, requests: RequestQueue) -> Action:
        self._last_batch = None
        self._phase = _Phase.WAITING
        if requests.keys.is_held and self._context.starts_late:
            return Action.WAIT
        return self._prepare_workers(requests.keys)

    def on_keys_released(self, requests: RequestQueue) -> Action:
        # The sampler's first item may come with a change to the dataset.
        requests.keys.peek()
        if self._phase is _Phase.HELD:
            if not self._changes():
                self._phase = _Phase.RUNNING
                return Action.CONTINUE
            self._context.starts_late = True
        return self._prepare_workers(requests.keys)

    def on_reader_start(self) -> list[FetchHook]:
        source = self._source
        graph = self._next_graph or self._graph()
        self._next_graph = None
        self._state = _ForkState(graph, source, self._context.memo)
        cause = blind_spot(self._state.watch)
        if cause is None and graph.opaque and (source.iterable or not may_borrow_rngs()):
            cause = not_comparable(graph.opaque[0], _CANNOT_BE_COMPARED)
        if cause is not None:
            self._context.report(stay_in_process(cause))
            raise HazardMet(cause.message)
        flush(graph.logs)
        parent = None if source.method == "fork" else ParentState.of(graph)
        # The sample cache is the user's word that nothing changes.
        may_remake = may_borrow_rngs() and not self._config.sample_cache
        remakers = self._config.num_workers if may_remake else 0
        return [WorkerStateCheck(self._context.memo, parent, remakers)]

    def on_batch(self, fetched: FetchedBatch, requests: RequestQueue) -> Action:
        note: StateNote = fetched.notes.pop(NOTE)
        if note.memo is not None:
            self._context.memo.update(note.memo)
        state = self._state_for_batch()
        request = requests.outstanding.get(fetched.number)
        self._last_batch = request, note
        began = thread_time()
        cause = note.cause or state.changed_input(request, note)
        seconds = self._look_seconds + thread_time() - began
        cause = cause or state.changed_sample(request, note)
        cause = cause or self._context.weigh_look(state.watch, seconds, fetched.cost.seconds)
        if cause is not None:
            self._context.report(stay_in_process(cause))
            fetched.failure = Failure(HazardMet(cause.message), "watching the dataset")
        return Action.CONTINUE

    def is_stale(self) -> bool:
        if self._phase is not _Phase.RUNNING or self._state is None:
            return False
        began = thread_time()
        changes = self._changes()
        self._look_seconds = thread_time() - began
        cause = changed_by_loop(changes) if changes else None
        if cause is None and self._config.device_prefetch and self._last_batch is not None:
            # That batch may still be waiting on the device.
            cause = self._state.changed_input(*self._last_batch)
        if cause is None:
            return False
        self._context.loop_changes = changes
        self._context.report(stay_in_process(cause))
        return True

    def on_reader_close(self) -> None:
        self._state = None
        self._has_delivered = False

    def _prepare_workers(self, keys: Keys) -> Action:
        """Asks for new workers, unless those that there are have missed no change."""
        action = Action.CONTINUE
        if self._state is None or self._state.watch.changes():
            graph = self._graph()
            if self._context.needs_row_rules(self._source, graph):
                request = keys.peek()
                if request is None and keys.is_held:
                    return Action.WAIT
                if request is not None:
                    self._context.learn_row_rules(self._source, request.keys)
                    graph = self._graph()
            self._next_graph = graph
            action = Action.RESTART
        self._phase = _Phase.HELD if keys.is_held else _Phase.RUNNING
        return action

    def _state_for_batch(self) -> _ForkState:
        """At the first batch, takes in the caches that the loop's process has filled meanwhile."""
        assert self._state is not None
        if not self._has_delivered and self._state.watch.changes() and not self._changes():
            self._state = _ForkState(self._graph(), self._source, self._context.memo)
        self._has_delivered = True
        return self._state

    def _graph(self) -> Graph:
        memo = self._context.memo
        return Graph.of(self._source, skipped=memo.scratch, shallow=memo.caches)

    def _changes(self) -> list[Cell]:
        """The changes that the workers have missed."""
        assert self._state is not None
        changes = self._state.watch.changes()
        if self._has_delivered:
            return changes
        # Until the workers deliver, the loop's process may still read, and fill caches.
        return outside_of(self._context.memo.reused, changes)
