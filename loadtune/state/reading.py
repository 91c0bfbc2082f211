"""Watches a disposable copy of the dataset while it makes batches, for what they leave behind."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from loadtune.pipeline.keys import Request
from loadtune.pipeline.nested import every_part
from loadtune.pipeline.source import ReadError, Source
from loadtune.records.findings import Finding, finding
from loadtune.state.draws import DrawDetector
from loadtune.state.graph.cells import ANY_KEY, Cell, CellForm, shortest_path
from loadtune.state.graph.walk import Graph
from loadtune.state.replay import Replay
from loadtune.state.rows import BatchRows, RowRules
from loadtune.state.values import arrays
from loadtune.state.values.kinds import CONTAINERS
from loadtune.state.watch import StateWatch, outside_of, without_explained
from loadtune.state.writes import StateMemo, WriteJudge

# Rules of thumb. A worker and the loop each compare, so beyond this share of the time that making a
# batch takes, two workers would gain nothing. A shorter time than the second figure may be noise.
_MOST_SHARE = 0.25
_NOTABLE_SECONDS = 1e-3


def changed_by_loop(what: str | list[Cell]) -> Finding:
    """The finding for state that the loop changes, given its path or its cells."""
    path = what if isinstance(what, str) else shortest_path(what)
    return finding("shared-state", f"The loop changes {path}, which reading uses.")


def left_for_loop(path: str) -> Finding:
    """The finding for state that reading writes."""
    return finding("shared-state", f"Reading leaves something in {path} that the loop could read.")


def not_comparable(path: str, why: str) -> Finding:
    """The finding for state that cannot be watched."""
    message = f"Reading uses {path}, which {why}. So a change to it would be missed."
    return finding("shared-state", message)


def blind_spot(watch: StateWatch) -> Finding | None:
    """The finding for the first state that `watch` cannot compare, if there is any."""
    too_large = dict.fromkeys(watch.too_large, "is too large to compare before every batch")
    unseen = watch.graph.unseen | too_large
    if not unseen:
        return None
    path, why = next(iter(unseen.items()))
    return not_comparable(path, why)


def too_slow_to_compare(watch: StateWatch, seconds: float, batch_seconds: float) -> Finding | None:
    """A finding, if comparing for `seconds` before each batch could cost more than workers gain."""
    if seconds < max(_NOTABLE_SECONDS, _MOST_SHARE * batch_seconds):
        return None
    largest = max(watch.large, key=lambda path: watch.large[path].seconds, default="dataset")
    return not_comparable(largest, "takes too long to compare before every batch")


class ReadingWatch:
    """Finds and judges what each batch writes. `memo` gains the writes that prove harmless.

    Call `before` and `after` around each batch.
    """

    def __init__(self, source: Source, memo: StateMemo) -> None:
        self._source = source
        self._memo = memo
        self._rules = memo.row_rules or {}
        # A sample of an earlier batch, as the sampler would give it alone.
        self._earlier: list[Any] = []
        self._start_over()

    def before(self, request: Request) -> dict[str, int]:
        """Begins a batch, and returns the digests of its own rows."""
        self._start = self.draws.save_own()
        digests, self._changed_rows = self._rows.compare(self._rules, request.keys)
        return digests

    def records_of(self, request: Request) -> list[Any]:
        """For each store that is compared by row, the batch's own members."""
        return self._rows.members(self._rules, request.keys)

    def changes(self) -> list[Cell]:
        """The cells that have changed since `before`, but for those known to be harmless."""
        cells = without_explained([*self.watch.changes(), *self._changed_rows()])
        return outside_of(self._memo.harmless, cells) if cells else cells

    def after(self, request: Request, batch: Any) -> Finding | None:
        """Ends a batch. Returns why it must be made in the loop's own process, if it must."""
        cause = None
        if cells := self.changes():
            unknown = [cell for cell in cells if not self.is_set_up(cell)]
            if unknown:
                cause = self._judge(unknown, request, batch)
            self._start_over()
        if not self._earlier:
            self._earlier = self._source.one_by_one(request.keys)[:1]
        return cause

    def after_iterable_batch(self, is_first: bool) -> Finding | None:
        """As `after`, for an iterable dataset, which cannot be read again.

        The screen has seen that its usual writes are harmless: the first batch's, and libraries'.
        """
        if not (cells := self.watch.changes()):
            return None
        unusual = [cell for cell in cells if not (is_first or cell.location.in_library)]
        if unusual:
            return left_for_loop(shortest_path(unusual))
        self._memo.scratch.update(cell.path.removesuffix(ANY_KEY) for cell in cells)
        self._start_over()
        return None

    def is_set_up(self, cell: Cell) -> bool:
        """Whether the change is the one filling of something that is known as set-up."""
        return cell.path in self._memo.set_up and (cell.was_empty or cell.form is CellForm.SIGN)

    def _start_over(self) -> None:
        """Walks the dataset again, and watches it from how it stands now."""
        graph = Graph.of(self._source, skipped=self._memo.harmless)
        self.watch = StateWatch(graph, by_row=self._rules.keys())
        self.draws = DrawDetector(graph.generators)
        self._rows = BatchRows(graph, self._source)

    def _judge(self, cells: list[Cell], request: Request, batch: Any) -> Finding | None:
        reached = self.draws.save()
        replay = Replay(self._source, request, self.draws, self._start)
        if reused := _reused_buffer(cells, batch, replay):
            return left_for_loop(reused.path.removesuffix(ANY_KEY))
        unrelated = replay.add(self._earlier[0]) if self._earlier else replay.size - 1
        judge = WriteJudge(cells, replay, unrelated, self._memo, self.watch.graph.loaded)
        harmful = judge.first_harmful()
        reached.restore()
        return None if harmful is None else left_for_loop(harmful.path.removesuffix(ANY_KEY))


class Judgement(NamedTuple):
    """Why one batch must be made in the loop's process, if it must, and what was learnt."""

    cause: Finding | None
    memo: StateMemo


def judge_batch(request: Request, memo: StateMemo, source: Source) -> Judgement:
    """Makes one batch, and judges what that wrote. Run it in a sandbox."""
    watch = ReadingWatch(source, memo)
    watch.before(request)
    request.seed_rngs()
    batch = None
    # The dataset's errors are for other readings to report.
    with suppress(ReadError):
        batch = source.collate_some(source.read(request.keys))
    return Judgement(watch.after(request, batch), memo)


def learn_row_rules(items: Sequence[Any], memo: StateMemo, source: Source) -> RowRules:
    """Learns which large stores are read by row. Run it in a sandbox.

    Each of `items` is what the sampler would give for one sample.
    """
    graph = Graph.of(source, skipped=memo.harmless)
    large = StateWatch(graph, compares_large=False).large
    return BatchRows(graph, source).learn(large, items) if large else {}


def _reused_buffer(cells: list[Cell], batch: Any, replay: Replay) -> Cell | None:
    """The cell of a buffer that the batch is a view of, if there is one.

    Such a batch would be overwritten while it waits for the loop.
    """
    parts = list(every_part(batch))
    for cell in cells:
        if cell.form is not CellForm.VARIABLE and _has_view(parts, cell.store):
            return cell
    # One that was made for this batch is a buffer only if the next batch does not replace it.
    made = [(cell, cell.read()) for cell in cells if cell.form is CellForm.VARIABLE]
    made = [(cell, value) for cell, value in made if _has_view(parts, value)]
    if made:
        replay.in_turn(range(replay.size))
    return next((cell for cell, value in made if cell.read() is value), None)


def _has_view(parts: list[object], store: object) -> bool:
    return any(_is_view(part, store) for part in parts)


def _is_view(part: object, store: object) -> bool:
    if arrays.has_arrays(part) and arrays.has_arrays(store):
        return arrays.may_overlap(part, store)
    return part is store and isinstance(part, CONTAINERS) and not isinstance(part, tuple)
