"""Guards reading in the loop's process, for a user whose workers would have lost its writes."""

from contextlib import nullcontext
from functools import partial

from loadtune.live.guards.context import GuardContext, HazardMet
from loadtune.pipeline.hooks import Fetch, FetchHook
from loadtune.pipeline.keys import Request
from loadtune.pipeline.nested import attributes, every_part
from loadtune.pipeline.source import Source
from loadtune.pipeline.stage import FetchedBatch
from loadtune.records.findings import Finding, Hazard, finding
from loadtune.state.graph.cells import Cell, CellForm, shortest_path
from loadtune.state.graph.stores import ContainerStore, are_constant
from loadtune.state.graph.walk import Graph
from loadtune.state.modes import Modes
from loadtune.state.reading import ReadingWatch, blind_spot, judge_batch
from loadtune.state.values import arrays
from loadtune.system.clock import perf_counter, thread_time
from loadtune.system.process.failures import Failure
from loadtune.system.snapshot import Snapshot
from loadtune.system.stopwatch import Cost

# A batch is made again once its writes have proved harmless, and may then meet others.
_ATTEMPTS = 3


class DroppedWorkersGuard(FetchHook):
    """Undoes any write to the user's dataset that is not harmless, and fails that batch.

    It reads under `modes`, which the user's workers would have had.
    """

    def __init__(self, context: GuardContext, modes: Modes) -> None:
        self._context = context
        self._modes = modes
        self._watch: ReadingWatch | None = None

    def around_fetch(self, source: Source, request: Request, fetch: Fetch) -> FetchedBatch:
        with nullcontext() if Modes.now() == self._modes else self._modes.entered():
            outcome = self._fetch_unless_it_writes(source, request, fetch)
        if isinstance(outcome, FetchedBatch):
            return outcome
        note = finding("keeps-state", outcome.message)
        self._context.report(Hazard(note, min_workers=1, harmful=False))
        failure = Failure(HazardMet(note.message), "watching the dataset")
        return FetchedBatch(request.number, None, Cost(perf_counter(), 0, 0, 0), failure)

    def _fetch_unless_it_writes(
        self, source: Source, request: Request, fetch: Fetch
    ) -> FetchedBatch | Finding:
        """Returns the batch, or why it must be made in a worker."""
        for _ in range(_ATTEMPTS):
            began = thread_time()
            if self._watch is None or self._watch.watch.changes():
                self._watch = self._start_watch(source, request)
                began = thread_time()
            watch = self._watch
            if cause := blind_spot(watch.watch):
                return cause
            watch.before(request)
            records = _snapshot_of(watch.records_of(request))
            seconds = thread_time() - began
            fetched = fetch(request)
            cells = [cell for cell in watch.changes() if not watch.is_set_up(cell)]
            if not cells:
                return (
                    self._context.weigh_look(watch.watch, seconds, fetched.cost.seconds) or fetched
                )
            self._undo(cells, records)
            task = partial(judge_batch, request, self._context.memo)
            judgement = self._context.on_copy(source, task)
            if judgement is None or judgement.cause or judgement.memo == self._context.memo:
                break
            self._context.memo.update(judgement.memo)
            self._watch = None
        message = f"Reading changes {shortest_path(cells)}, which lasts only as long as a worker."
        return finding("keeps-state", message)

    def _start_watch(self, source: Source, request: Request) -> ReadingWatch:
        """Starts to watch the dataset, and saves what a write could not be undone without."""
        memo = self._context.memo
        if self._context.needs_row_rules(source, Graph.of(source, skipped=memo.harmless)):
            self._context.learn_row_rules(source, request.keys)
        watch = ReadingWatch(source, memo)
        whole = [
            s for s in watch.watch.graph.stores if s.location.path not in (memo.row_rules or ())
        ]
        deep = [
            store.item for store in whole if isinstance(store, ContainerStore) and store.is_deep
        ]
        self._records = _snapshot_of([] if watch.watch.too_large else deep)
        stores = (store.item for store in watch.watch.graph.stores)
        self._frames = {id(f): arrays.frame_restorer(f) for f in filter(arrays.is_frame, stores)}
        return watch

    def _undo(self, cells: list[Cell], records: Snapshot) -> None:
        for cell in cells:
            cell.undo()
        # A digest tells that a record or a frame has changed, but not how.
        if signs := [cell for cell in cells if cell.form in (CellForm.SIGN, CellForm.OUTLINE)]:
            records.restore()
            self._records.restore()
            for store in self._frames.keys() & {id(cell.store) for cell in signs}:
                self._frames[store]()


def _snapshot_of(collections: list[object]) -> Snapshot:
    snapshot = Snapshot()
    for collection in collections:
        members = list(collection.values() if isinstance(collection, dict) else collection)  # type: ignore[call-overload]
        for part in () if are_constant(members) else every_part(members):
            snapshot.keep(part)
            snapshot.keep(attributes(part))
    return snapshot
