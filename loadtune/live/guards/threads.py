"""Threads for reading that the user had on the loop's own thread."""

from typing import Any

from loadtune.live.guards.terms import GuardTerms
from loadtune.pipeline.keys import RequestQueue
from loadtune.pipeline.readers import MakeReader, Plan, ReaderWrapper
from loadtune.records.findings import stay_in_process
from loadtune.state.graph.cells import ANY_KEY, Cell, Form
from loadtune.state.graph.walk import Graph
from loadtune.state.reading import changed_by_loop
from loadtune.state.watch import StateWatch
from loadtune.system.process.workers import NOTHING


class ThreadStateGuard(ReaderWrapper):
    """Tells when the loop has changed what the threads made their next batches from.

    They read the user's own dataset, so nothing that they write is lost.
    """

    def __init__(self, terms: GuardTerms, make: MakeReader, plan: Plan, seed: Any) -> None:
        self._terms = terms
        self._source = plan.source
        # The paths that the threads themselves write.
        self._written = terms.memo.harmless | terms.memo.set_up
        self._watch: StateWatch | None = None
        self._has_delivered = False
        self.inner = make(plan, seed)

    def take(self, seconds: float) -> Any:
        fetched = self.inner.take(seconds)
        if fetched is not NOTHING and not self._has_delivered:
            # The loop has been waiting, so this is what the threads have set up.
            self._has_delivered = True
            self._note_written(self._watch.changes() if self._watch else [])
        return fetched

    def begin(self, feed: RequestQueue) -> None:
        self._keys = feed.keys
        self._watch = None
        if not feed.keys.is_held:
            self._look()
        super().begin(feed)

    def hand_out(self) -> None:
        self._look()
        super().hand_out()

    def is_stale(self) -> bool:
        changes = [] if self._watch is None else self._watch.changes(paced=True)
        fills = [cell for cell in changes if cell.form is Form.ENTRY and cell.was_empty]
        self._note_written(fills)
        changes = [cell for cell in changes if cell not in fills]
        if changes:
            self._terms.on_harm(stay_in_process(changed_by_loop(changes)))
        return bool(changes)

    def _look(self) -> None:
        # The sampler's first item may come with a change to the dataset.
        self._keys.peek()
        self._watch = StateWatch(Graph.of(self._source, skipped=self._written))

    def _note_written(self, cells: list[Cell]) -> None:
        self._written.update(cell.path.removesuffix(ANY_KEY) for cell in cells)
