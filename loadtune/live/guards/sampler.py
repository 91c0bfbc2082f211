"""Keeps a sampler of the user's own in step with the loop, though workers read it ahead."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

from loadtune.pipeline.keys import NOT_YET
from loadtune.records.findings import Finding, finding
from loadtune.state.graph.cells import ANY_KEY, Cell, Form, is_under, shortest_path
from loadtune.state.graph.walk import SAMPLER, Graph
from loadtune.state.reading import changed_by_loop
from loadtune.state.watch import StateWatch

_END = object()


class Progress(Protocol):
    """An epoch's counts: of the items that the sampler was asked for, and of batches delivered."""

    batches: int

    @property
    def asked(self) -> int: ...


def watched_items(
    items: Iterator[Any],
    sampler: Any,
    dataset: Any,
    progress: Progress | None,
    on_shared: Callable[[Finding], None],
    on_place_kept: Callable[[], None],
) -> Iterator[Any]:
    """Tells `on_shared` if the loop changes the sampler between two of its items, and
    `on_place_kept` if the sampler keeps its place in itself.

    With `progress`, it also does so if the sampler changes the dataset. Such a change is put off
    until the loop has had the batches before it, as it would be with no workers.
    """
    if (item := next(items, _END)) is _END:
        return
    own: set[str] = set()
    if progress is None:
        graph = Graph({"sampler": sampler}, SAMPLER, skipped=own, spared=[dataset])
    else:
        graph = Graph({"dataset": dataset, "sampler": sampler}, SAMPLER, skipped=own)
    watch = StateWatch(graph, compares_large=False, has_modes=False)
    if graph.iterators:
        on_place_kept()
    while item is not _END:
        yield item
        if changes := watch.changes():
            on_shared(changed_by_loop(changes))
            break
        earlier = 0 if progress is None else progress.asked
        item = next(items, _END)
        changes = watch.changes()
        writes = [cell for cell in changes if progress and not is_under(cell.path, "sampler")]
        own.update(cell.path.removesuffix(ANY_KEY) for cell in changes if cell not in writes)
        if own:
            on_place_kept()
        if writes and progress is not None:
            if item is not _END:
                message = f"The sampler changes {shortest_path(writes)} as it goes."
                on_shared(finding("shared-state", message))
            yield from _put_off(writes, progress, earlier)
            yield from () if item is _END else [item]
            break
    yield from items


def _put_off(writes: list[Cell], progress: Progress, earlier: int) -> Iterator[Any]:
    undone = [(cell, cell.read()) for cell in writes if cell.form is not Form.CALL_CACHE]
    for cell, _ in undone:
        cell.undo()
    while progress.batches < earlier:
        yield NOT_YET
    for cell, value in undone:
        cell.put(value)
