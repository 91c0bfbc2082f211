"""Guards threads that read what the user had on the loop's own thread."""

from loadtune.live.guards.context import GuardContext
from loadtune.pipeline.hooks import Action, ReaderHook
from loadtune.pipeline.keys import RequestQueue
from loadtune.pipeline.source import Source
from loadtune.pipeline.stage import FetchedBatch
from loadtune.records.findings import stay_in_process
from loadtune.state.graph.cells import ANY_KEY, Cell, CellForm
from loadtune.state.graph.walk import Graph
from loadtune.state.reading import changed_by_loop
from loadtune.state.watch import StateWatch


class ThreadStateGuard(ReaderHook):
    """Tells when the loop has changed what the threads made their next batches from.

    They read the user's own dataset, so nothing that they write is lost.
    """

    def __init__(self, context: GuardContext, source: Source) -> None:
        self._context = context
        self._source = source
        # The paths that the threads themselves write.
        self._written = context.memo.harmless | context.memo.set_up
        self._watch: StateWatch | None = None
        self._has_delivered = False

    def on_epoch_start(self, requests: RequestQueue) -> Action:
        self._watch = None
        return Action.CONTINUE if requests.keys.is_held else self.on_keys_released(requests)

    def on_keys_released(self, requests: RequestQueue) -> Action:
        # The sampler's first item may come with a change to the dataset.
        requests.keys.peek()
        self._watch = StateWatch(Graph.of(self._source, skipped=self._written))
        return Action.CONTINUE

    def on_batch(self, fetched: FetchedBatch, requests: RequestQueue) -> Action:
        if not self._has_delivered and self._watch is not None:
            # The loop has been waiting, so this is what the threads have set up.
            self._note_written(self._watch.changes())
        self._has_delivered = True
        return Action.CONTINUE

    def is_stale(self) -> bool:
        changes = [] if self._watch is None else self._watch.changes(paced=True)
        fills = [cell for cell in changes if cell.form is CellForm.ENTRY and cell.was_empty]
        self._note_written(fills)
        changes = [cell for cell in changes if cell not in fills]
        if changes:
            self._context.report(stay_in_process(changed_by_loop(changes)))
        return bool(changes)

    def _note_written(self, cells: list[Cell]) -> None:
        self._written.update(cell.path.removesuffix(ANY_KEY) for cell in cells)
