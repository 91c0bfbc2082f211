"""Workers for reading that the user had in their own process, where it may share state."""

import enum
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from loadtune.live.guards.state_check import NOTE, ParentState, StateCheck, StateNote, flush
from loadtune.live.guards.terms import GuardTerms, HazardMet
from loadtune.pipeline.keys import Request, RequestQueue
from loadtune.pipeline.readers import MakeReader, Plan, Reader, ReaderWrapper
from loadtune.records.findings import Finding, finding, stay_in_process
from loadtune.state.draws import Draws
from loadtune.state.graph.cells import Cell
from loadtune.state.graph.walk import Graph
from loadtune.state.reading import blind_spot, changed_by_loop, not_comparable
from loadtune.state.remake import is_made_otherwise
from loadtune.state.rows import BatchRows
from loadtune.state.watch import StateWatch, outside_of
from loadtune.system.clock import thread_time
from loadtune.system.process.failures import Failure
from loadtune.system.process.workers import NOTHING
from loadtune.system.rng import may_borrow_rngs


class _Phase(enum.Enum):
    """How far the workers are with the present epoch."""

    # They have not begun it.
    DEFERRED = enum.auto()
    # They have begun it, but have had no keys.
    HELD = enum.auto()
    RUNNING = enum.auto()


class _NoWorkers(Reader):
    """Stands in for workers that have not been made yet."""

    def __init__(self) -> None:
        pass


class SharedStateGuard(ReaderWrapper):
    """Holds back any batch that is not what the loop's own process would make now.

    It watches the state that its workers were forked with, and checks what each says that its batch
    was made from.
    """

    def __init__(self, terms: GuardTerms, make: MakeReader, plan: Plan, seed: Any) -> None:
        self._terms = terms
        self._make = make
        self._plan = plan
        self._seed = seed
        self.inner = _NoWorkers()
        # None until the workers have been made.
        self._watch: StateWatch | None = None
        self._phase = _Phase.DEFERRED
        self._has_delivered = False
        self._look_seconds = 0.0
        self._last: tuple[Request | None, StateNote] | None = None

    def begin(self, feed: RequestQueue) -> None:
        self._feed = feed
        self._last = None
        self._phase = _Phase.DEFERRED
        if not (feed.keys.is_held and self._terms.starts_late):
            self._start()

    def hand_out(self) -> None:
        # The sampler's first item may come with a change to the dataset.
        self._feed.keys.peek()
        if self._phase is _Phase.HELD and self._changes():
            self._terms.starts_late = True
        elif self._phase is not _Phase.DEFERRED:
            self._phase = _Phase.RUNNING
            return self.inner.hand_out()
        self._start()

    def take(self, seconds: float) -> Any:
        fetched = self.inner.take(seconds)
        if fetched is NOTHING:
            return fetched
        assert self._watch is not None
        note: StateNote = fetched.notes.pop(NOTE)
        if note.memo is not None:
            self._terms.memo.update(note.memo)
        if not self._has_delivered and self._watch.changes() and not self._changes():
            self._look(self._graph())
        self._has_delivered = True
        request = self._feed.outstanding.get(fetched.number)
        self._last = request, note
        began = thread_time()
        cause = note.cause or self._changed_input(request, note)
        seconds = self._look_seconds + thread_time() - began
        cause = cause or self._changed_sample(request, note)
        cause = cause or self._terms.weigh_look(self._watch, seconds, fetched.cost.seconds)
        if cause is not None:
            self._terms.on_harm(stay_in_process(cause))
            fetched.failure = Failure(HazardMet(cause.message), "watching the dataset")
        return fetched

    def is_ready(self) -> bool:
        return self._phase is _Phase.RUNNING and self.inner.is_ready()

    def is_stale(self) -> bool:
        if self._phase is not _Phase.RUNNING:
            return False
        began = thread_time()
        changes = self._changes()
        self._look_seconds = thread_time() - began
        cause = changed_by_loop(changes) if changes else None
        if cause is None and self._plan.looks_ahead and self._last is not None:
            # That batch may still be waiting on the device.
            cause = self._changed_input(*self._last)
        if cause is not None:
            self._terms.loop_changes = changes
            self._terms.on_harm(stay_in_process(cause))
        return cause is not None

    def _start(self) -> None:
        """Persistent workers are made anew if they would miss a change."""
        if self._watch is None or self._watch.changes():
            graph = self._graph()
            if self._terms.needs_row_rules(self._plan.source, graph):
                if (request := self._feed.keys.peek()) is None and self._feed.keys.is_held:
                    return
                if request is not None:
                    self._terms.learn_row_rules(self._plan.source, request.keys)
                    graph = self._graph()
            self._make_workers(graph)
        self._phase = _Phase.HELD if self._feed.keys.is_held else _Phase.RUNNING
        super().begin(self._feed)

    def _make_workers(self, graph: Graph) -> None:
        plan = self._plan
        if self._has_delivered:
            self._seed = self._feed.keys.reader_seed()
        self.inner.close()
        watch = self._look(graph)
        cause = blind_spot(watch)
        if cause is None and graph.opaque and (plan.source.iterable or not may_borrow_rngs()):
            cause = not_comparable(graph.opaque[0], "keeps its state where it cannot be compared")
        if cause is not None:
            self._refuse(cause)
        flush(graph.logs)
        parent = None if plan.source.method == "fork" else ParentState.of(graph)
        # The sample cache is the user's word that nothing changes.
        may_remake = may_borrow_rngs() and not plan.config.sample_cache
        remakers = plan.config.num_workers if may_remake else 0
        fetcher = partial(StateCheck, plan.fetcher, self._terms.memo, parent, remakers)
        self.inner = self._make(replace(plan, fetcher=fetcher), self._seed)

    def _refuse(self, cause: Finding) -> NoReturn:
        self._terms.on_harm(stay_in_process(cause))
        raise HazardMet(cause.message)

    def _graph(self) -> Graph:
        memo = self._terms.memo
        return Graph.of(self._plan.source, skipped=memo.scratch, shallow=memo.caches)

    def _look(self, graph: Graph) -> StateWatch:
        self._rules = self._terms.memo.row_rules or {}
        self._watch = StateWatch(graph, by_row=self._rules.keys())
        self._rows = BatchRows(graph, self._plan.source)
        return self._watch

    def _changes(self) -> list[Cell]:
        """Until the workers deliver, the loop's process may still read, and fill caches."""
        assert self._watch is not None
        changes = self._watch.changes()
        return changes if self._has_delivered else outside_of(self._terms.memo.reused, changes)

    def _changed_input(self, request: Request | None, note: StateNote) -> Finding | None:
        own = self._rows.digests(self._rules, request.keys) if request and note.rows else {}
        paths = (path for path, digest in own.items() if note.rows.get(path, digest) != digest)
        what = next(paths, None) or note.inputs.first_changed()
        return None if what is None else changed_by_loop(what)

    def _changed_sample(self, request: Request | None, note: StateNote) -> Finding | None:
        if note.sample is None or request is None or not may_borrow_rngs():
            return None
        assert self._watch is not None
        draws = Draws(self._watch.graph.generators)
        if not is_made_otherwise(self._plan.source, request, draws, note.sample):
            return None
        message = "A sample from a worker was not the same when it was made again in your process."
        return finding("shared-state", message)
