"""Keeps a sampler of the user's own in step with the loop, though workers read it ahead."""

from collections.abc import Iterator
from typing import Any, Protocol

from torch.utils.data import DataLoader

from loadtune.live.guards.context import GuardContext
from loadtune.pipeline.keys import NOT_YET
from loadtune.pipeline.samplers import is_safe_to_read_ahead, layers_of
from loadtune.pipeline.source import sampler_length
from loadtune.records.config import Config, batches_in_flight
from loadtune.records.findings import Finding, Hazard, finding
from loadtune.screen.checks.sampler import sampler_carries_over
from loadtune.state.graph.cells import ANY_KEY, Cell, CellForm, is_under, shortest_path
from loadtune.state.graph.walk import SAMPLER, Graph
from loadtune.state.reading import changed_by_loop
from loadtune.state.watch import StateWatch
from loadtune.system import torch_internals
from loadtune.system.process.workers import QuietLoader

_END = object()
# Old and new workers together then stay well within one epoch of the loop.
_READ_AHEADS_IN_AN_EPOCH = 4


class EpochCounts(Protocol):
    """An epoch's counts: of batches delivered, and of items that the sampler was asked for."""

    batches: int

    @property
    def asked(self) -> int: ...


class SamplerGuard:
    """Reports a hazard if reading the sampler further ahead than the user would changes the job.

    That is so if the loop changes the sampler, if the sampler changes the dataset, or if it carries
    its position from one pass to the next.
    """

    def __init__(self, context: GuardContext, loader: DataLoader[Any], fallback: Config) -> None:
        sampler = torch_internals.index_sampler(loader)
        self._context = context
        self._own_depth = batches_in_flight(fallback)
        # A plain loader with the same sampler, until that has been tried.
        self._untried: QuietLoader | None = None
        if not is_safe_to_read_ahead(sampler):
            self._untried = QuietLoader(loader.dataset, batch_sampler=sampler)
        self._check_set_epoch(loader, sampler)

    def try_sampler(self) -> None:
        """Finds out, once and on a copy, whether the sampler carries its position over."""
        loader = self._untried
        self._untried = None
        if loader is None:
            return
        if cause := sampler_carries_over(loader, self._context.guards_files):
            self._report(cause)

    def watch(
        self, items: Iterator[Any], sampler: Any, dataset: Any, counts: EpochCounts
    ) -> Iterator[Any]:
        """Returns the sampler's `items`, watched for changes between any two."""
        if is_safe_to_read_ahead(sampler):
            return items
        # The user's own workers miss what their sampler writes, as torch's do.
        watches_dataset = not self._context.asked.num_workers
        return self._watched(items, sampler, dataset, counts if watches_dataset else None)

    def _check_set_epoch(self, loader: DataLoader[Any], sampler: Any) -> None:
        """A subclass may cut its epochs from one endless pass, which hears of each only late."""
        has_set_epoch = any(hasattr(layer, "set_epoch") for layer in layers_of(sampler))
        if not has_set_epoch or sampler_length(sampler):
            return
        if length := sampler_length(loader):
            cause = finding("shared-state", "The loop's set_epoch reaches an endless sampler.")
            self._report(cause, length // _READ_AHEADS_IN_AN_EPOCH)

    def _report(self, cause: Finding, harmless_depth: int = 0) -> None:
        """Rules out reading further ahead than the user's workers, or `harmless_depth`, do."""
        most = max(harmless_depth, self._own_depth) if self._own_depth else 0
        hazard = Hazard(cause, max_in_flight=most, rules_out=("threads",), harmful=False)
        self._context.report(hazard)

    def _watched(
        self, items: Iterator[Any], sampler: Any, dataset: Any, counts: EpochCounts | None
    ) -> Iterator[Any]:
        """With `counts`, the sampler's writes to the dataset are watched too, and put off."""
        item = next(items, _END)
        if item is _END:
            return
        # The paths at which the sampler keeps its own position.
        own: set[str] = set()
        if counts is None:
            graph = Graph({"sampler": sampler}, SAMPLER, skipped=own, spared=[dataset])
        else:
            graph = Graph({"dataset": dataset, "sampler": sampler}, SAMPLER, skipped=own)
        watch = StateWatch(graph, compares_large=False, has_modes=False)
        if graph.iterators:
            self.try_sampler()
        while item is not _END:
            yield item
            if changes := watch.changes():
                self._report(changed_by_loop(changes))
                break
            earlier = 0 if counts is None else counts.asked
            item = next(items, _END)
            writes = []
            for cell in watch.changes():
                if counts is None or is_under(cell.path, "sampler"):
                    own.add(cell.path.removesuffix(ANY_KEY))
                else:
                    writes.append(cell)
            if own:
                self.try_sampler()
            if writes and counts is not None:
                if item is not _END:
                    message = f"The sampler changes {shortest_path(writes)} as it goes."
                    self._report(finding("shared-state", message))
                yield from _put_off(writes, counts, earlier)
                if item is not _END:
                    yield item
                break
        yield from items


def _put_off(writes: list[Cell], counts: EpochCounts, earlier: int) -> Iterator[object]:
    """Undoes `writes` until the loop has had the `earlier` batches, as it would with no workers."""
    undone = [(cell, cell.read()) for cell in writes if cell.form is not CellForm.CALL_CACHE]
    for cell, _ in undone:
        cell.undo()
    while counts.batches < earlier:
        yield NOT_YET
    for cell, value in undone:
        cell.put(value)
