"""The worker's half of the guard on shared state: it tells what each batch was made from."""

from collections.abc import Iterable
from contextlib import ExitStack, suppress
from copy import deepcopy
from typing import Any, NamedTuple

from loadtune.pipeline.hooks import Fetch, FetchHook
from loadtune.pipeline.keys import Request
from loadtune.pipeline.source import Source
from loadtune.pipeline.stage import FetchedBatch
from loadtune.records.findings import Finding, finding
from loadtune.state.files.guard import entered_guard
from loadtune.state.graph.stores import are_constant
from loadtune.state.graph.walk import Graph
from loadtune.state.inputs import InputRecorder, Inputs
from loadtune.state.modes import Modes
from loadtune.state.reading import ReadingWatch, not_comparable
from loadtune.state.remake import remake
from loadtune.state.sandbox import unshare_memory
from loadtune.state.values import arrays
from loadtune.state.values.digest import digest_of
from loadtune.state.values.kinds import is_constant
from loadtune.state.values.summary import Summary
from loadtune.state.writes import StateMemo
from loadtune.system.clock import perf_counter

NOTE = "state"
# Of the loop's time: what making samples again may take, unless nothing else can see some state.
_REMAKING_SHARE = 0.0025
# A spawned worker stays in its parent's modes, such as autocast, until it ends.
_worker_modes = ExitStack()


class StateNote(NamedTuple):
    """What a worker sends with a batch."""

    # Why the batch must not be used.
    cause: Finding | None
    # Set where the worker has learnt something new.
    memo: StateMemo | None
    rows: dict[str, int]
    inputs: Inputs
    # The batch's first sample, where the loop's process is to make it again.
    sample: Summary | None


class ParentState(NamedTuple):
    """What a spawned worker does not get with the dataset."""

    modes: Modes
    # Digests of globals, closures and class attributes, by path.
    values: dict[str, int]

    @classmethod
    def of(cls, graph: Graph) -> "ParentState":
        return cls(Modes.now(), _left_behind(graph))


class WorkerStateCheck(FetchHook):
    """In a worker, notes what each batch was made from, and whether making it left any state.

    `remakers` is the count of workers that share the loop's time for remakes; with 0, none is made.
    """

    def __init__(self, memo: StateMemo, parent: ParentState | None, remakers: int) -> None:
        self._memo = memo
        self._parent = parent
        self._remakers = remakers
        # Why this worker's batches must not be used.
        self._cause: Finding | None = None
        self._is_first = True

    def on_worker_start(self, source: Source) -> None:
        graph = Graph.of(source, skipped=self._memo.scratch, shallow=self._memo.caches)
        unshare_memory(graph)
        self._logs = graph.logs
        if self._parent is not None:
            _worker_modes.enter_context(self._parent.modes.entered())
            self._cause = _first_unlike(_left_behind(graph), self._parent.values)

    def after_worker_init(self, source: Source) -> None:
        self._watch = ReadingWatch(source.plain(), self._memo)
        self._inputs = InputRecorder(entered_guard())
        self._sent_memo = deepcopy(self._memo)
        self._remade_at = perf_counter()
        self._remake_seconds: float | None = None

    def around_fetch(self, source: Source, request: Request, fetch: Fetch) -> FetchedBatch:
        rows = {} if source.iterable else self._watch.before(request)
        self._inputs.start()
        try:
            fetched = fetch(request)
        finally:
            flush(self._logs)
        inputs = self._inputs.stop()
        sample = None
        if source.iterable:
            self._cause = self._cause or self._watch.after_iterable_batch(self._is_first)
        elif fetched.failure is None and self._cause is None:
            self._cause = self._watch.after(request, fetched.batch)
            if self._cause is None:
                sample = self._remake_if_due(source, request, fetched)
        self._is_first = False
        fetched.notes[NOTE] = StateNote(self._cause, self._new_memo(), rows, inputs, sample)
        return fetched

    def _new_memo(self) -> StateMemo | None:
        if self._memo == self._sent_memo:
            return None
        self._sent_memo = deepcopy(self._memo)
        return self._sent_memo

    def _remake_if_due(
        self, source: Source, request: Request, fetched: FetchedBatch
    ) -> Summary | None:
        """Makes the batch's first sample again, for the loop's process to compare with its own."""
        opaque = self._watch.watch.graph.opaque
        if self._remake_seconds is None:
            self._remake_seconds = fetched.cost.seconds / len(source.one_by_one(request.keys))
        began = perf_counter()
        is_due = (began - self._remade_at) * _REMAKING_SHARE > self._remake_seconds * self._remakers
        if not self._remakers or not (opaque or is_due):
            return None
        # Reading in the loop's process would leave a cache or a handle there.
        is_traceless = not self._memo.reused
        sample = remake(source.plain(), request, self._watch.draws) if is_traceless else None
        if sample is None and opaque:
            self._cause = not_comparable(opaque[0], "keeps its state where it cannot be compared")
        self._remade_at = perf_counter()
        self._remake_seconds = max(self._remake_seconds, self._remade_at - began)
        return sample


def flush(logs: Iterable[Any]) -> None:
    """Flushes open logs. A fork would write their buffers a second time, and never its own."""
    for log in logs:
        with suppress(OSError, ValueError):
            log.flush()


def _left_behind(graph: Graph) -> dict[str, int]:
    """The plain values that a spawned worker has from its own imports, and not from its parent."""
    values = {}
    for cell in graph.variables:
        # A spawned worker knows the script by another `__name__`.
        is_own = not cell.location.travels and "__" not in cell.path
        if is_own and cell.was is not None and is_constant(type(cell.was)):
            values[cell.path] = digest_of(cell.was)
    for store in graph.stores:
        item = store.item
        if store.location.travels or "__" in store.location.path:
            continue
        members = list(item.values()) if isinstance(item, dict) else item
        if arrays.has_arrays(item) or (isinstance(members, list) and are_constant(members)):
            values[f"{store.location.path}[...]"] = digest_of(item)
    return values


def _first_unlike(own: dict[str, int], parents: dict[str, int]) -> Finding | None:
    for path, digest in own.items():
        if parents.get(path, digest) != digest:
            message = f"Reading uses {path}, and a spawned worker has another value for it."
            return finding("shared-state", message)
    return None
