"""Judges what a batch wrote: scratch and caches are harmless, and the rest is for the loop to read.

It undoes or spoils what was written and reads again, so it runs only on a disposable copy.
"""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from loadtune.state.digest import digest_of, estimate_digest
from loadtune.state.graph.cells import ANY_KEY, MISSING, Cell, Form, is_same, set_entry
from loadtune.state.replay import Outcome, Replay, Spoilt
from loadtune.state.rows import RowRules


@dataclass
class StateMemo:
    """What is known of the state that reading uses. The sets hold paths that it writes."""

    # Overwritten before they are read.
    scratch: set[str] = field(default_factory=set)
    # Read again by later samples, which would otherwise make the same values again.
    caches: set[str] = field(default_factory=set)
    # The same, but filled only once. A second write is judged anew.
    set_up: set[str] = field(default_factory=set)
    row_rules: RowRules | None = None

    @property
    def harmless(self) -> set[str]:
        return self.scratch | self.caches

    @property
    def reused(self) -> set[str]:
        """The paths where reading leaves something for later samples."""
        return self.caches | self.set_up

    def update(self, other: "StateMemo") -> None:
        self.scratch |= other.scratch
        self.caches |= other.caches
        self.set_up |= other.set_up
        if other.row_rules is not None:
            self.row_rules = other.row_rules


class Write:
    """The cells under one path that a batch has changed."""

    def __init__(self, cells: list[Cell]) -> None:
        self.cells = cells
        self.path = cells[0].path
        self.form = cells[0].form
        self.in_library = cells[0].place.in_library
        self.values = self.read()

    @property
    def holds_handle(self) -> bool:
        """Such as a file, a thread or a generator, which no loop would take for a result."""
        is_value = self.form in (Form.VARIABLE, Form.ENTRY)
        return is_value and estimate_digest(self.values).has_handle

    @property
    def is_fill(self) -> bool:
        """Whether it only filled empty places. A full cache also drops an entry for each."""
        pairs = zip(self.cells, self.values, strict=True)
        return all(cell.was_empty or value is MISSING for cell, value in pairs)

    @property
    def is_written(self) -> bool:
        """Whether it now holds anything but what it held before the batch."""
        return any(map(_differs_from_before, self.cells))

    def read(self) -> list[Any]:
        return [cell.read() for cell in self.cells]

    def put(self, values: Iterable[Any]) -> None:
        for cell, value in zip(self.cells, values, strict=True):
            cell.put(value)

    def undo(self) -> None:
        for cell in self.cells:
            cell.undo()

    def digests(self) -> list[int | None]:
        """None for a cell that has not been written."""
        return [digest_of(c.read()) if _differs_from_before(c) else None for c in self.cells]

    def spoil(self) -> None:
        for cell in filter(_differs_from_before, self.cells):
            if cell.form is Form.ARRAYS:
                cell.put(list(map(_with_changes_spoilt, cell.read(), cell.was)))
            elif cell.form in (Form.VARIABLE, Form.ENTRY) and cell.read() is not MISSING:
                cell.put(Spoilt(self.path))


class WriteJudge:
    """Judges the writes of one batch, and adds the harmless ones to `memo`.

    `other` is the place in `replay` of a sample that may well have nothing to do with them.
    `loaded` holds the names that the user's code reads.
    """

    def __init__(
        self, cells: list[Cell], replay: Replay, other: int, memo: StateMemo, loaded: Set[str]
    ) -> None:
        by_path: dict[tuple[str, Form], list[Cell]] = {}
        for cell in cells:
            by_path.setdefault((cell.path, cell.form), []).append(cell)
        self._writes = list(map(Write, by_path.values()))
        self._replay = replay
        self._other = other
        self._memo = memo
        self._loaded = loaded
        self._whole = range(replay.size)

    def first_harmful(self) -> Write | None:
        """If there is none, the state is left as the batch left it."""
        left = self._without_settled(self._writes)
        if lasting := [write for write in left if write.cells[0].write is None]:
            return lasting[0]
        if not all(write.holds_handle for write in left):
            left = self._without_scratch(left)
        harmful = self._first_that_is_no_cache(left) if left else None
        if harmful is None:
            for write in left:
                self._note_cache(write)
            for write in self._writes:
                write.put(write.values)
        return harmful

    def _undo_all(self) -> None:
        for write in self._writes:
            write.undo()

    def _without_settled(self, writes: list[Write]) -> list[Write]:
        """A library's native state cannot be undone. It is set-up if reading again leaves it."""
        native = [write for write in writes if write.form is Form.SIGN and write.in_library]
        if not native or self._replay.in_turn(self._whole).has_failed:
            return writes
        settled = [write for write in native if write.read() == write.values]
        self._memo.set_up.update(write.path for write in settled)
        return [write for write in writes if write not in settled]

    def _without_scratch(self, writes: list[Write]) -> list[Write]:
        variables = [w for w in writes if w.form is Form.VARIABLE and not w.holds_handle]
        common = self._overwritten(self._overwritten(variables, [0]), [self._other], True)
        scratch = [write for write in common if not self._is_flag(write)]
        scratch += self._random_ones([write for write in variables if write not in common])
        buffers = (write for write in writes if _could_be_a_buffer(write))
        scratch += filter(self._is_rewritten_whole, buffers)
        self._memo.scratch.update(write.path.removesuffix(ANY_KEY) for write in scratch)
        return [write for write in writes if write not in scratch]

    def _overwritten(
        self, writes: list[Write], places: Sequence[int], reseeded: bool = False
    ) -> list[Write]:
        """Those that these samples overwrite without reading them first."""
        while writes:
            self._undo_all()
            for write in writes:
                write.put([Spoilt(write.path)] * len(write.cells))
            outcome = self._replay.in_turn(places, reseeded=reseeded)
            if not outcome.has_failed:
                return [write for write in writes if type(write.read()[0]) is not Spoilt]
            if any(write.path == outcome.used for write in writes):
                writes = [write for write in writes if write.path != outcome.used]
            elif len(writes) == 1:
                return []
            else:
                return [w for w in writes if self._overwritten([w], places, reseeded)]
        return []

    def _is_flag(self, write: Write) -> bool:
        """Whether reading sets it to True, and leaves it to others to look."""
        name = write.path.rpartition(".")[2]
        is_unread = name.isidentifier() and name not in self._loaded and not write.in_library
        return write.values[0] is True and is_unread

    def _random_ones(self, writes: list[Write]) -> list[Write]:
        """Of variables that only some samples write: those that keep a draw, and not a note."""
        writes = self._overwritten(writes, self._whole)
        before = {write.path: write.digests() for write in writes}
        again = self._overwritten(writes, self._whole, reseeded=True)
        return [w for w in writes if w not in again or w.digests() != before[w.path]]

    def _is_rewritten_whole(self, write: Write) -> bool:
        """Whether any one sample leaves the same in it, whatever it held."""
        if self._other == 0:
            return False
        for place in (0, self._other):
            self._undo_all()
            fresh = self._replay.each_alike([place])
            expected = write.digests()
            self._undo_all()
            write.put(write.values)
            used = self._replay.each_alike([place])
            if write.digests() != expected or not self._are_alike(fresh, used, [place]):
                return False
        return True

    def _first_that_is_no_cache(self, writes: list[Write]) -> Write | None:
        data = [write for write in writes if not write.holds_handle]
        if not data:
            return None
        for places in dict.fromkeys([self._whole[:2], self._whole]):
            cold = self._cold(places)
            if not cold.has_failed and all(write.is_written for write in writes):
                break
        else:
            # Some databases cannot be opened twice, so what came with one cannot be made again.
            if cold.has_failed and len(data) < len(writes):
                return next((write for write in data if not write.is_fill), None)
            return next((write for write in data if not write.is_written), data[0])
        filled = [write.read() for write in writes]
        unsteady = self._first_unsteady(data, places, cold, counts_entropy=data == writes)
        unused = (w for w in data if not self._is_needed(w, writes, filled, places, cold))
        return unsteady or next(unused, None)

    def _cold(self, places: Sequence[int]) -> Outcome:
        self._undo_all()
        return self._replay.each_alike(places)

    def _first_unsteady(
        self, writes: list[Write], places: Sequence[int], cold: Outcome, counts_entropy: bool
    ) -> Write | None:
        """A cache holds the same, and gives the same samples, however it was filled."""
        made = [write.digests() for write in writes]

        def first_changed(among: list[Write]) -> Write | None:
            pairs = zip(writes, made, strict=True)
            return next((w for w, was in pairs if w in among and _conflict(was, w.digests())), None)

        warm = self._replay.each_alike(places)
        if growing := first_changed(writes):
            return growing
        has_drawn = warm.marks != cold.marks or (counts_entropy and cold.entropy > warm.entropy)
        if has_drawn or not self._are_alike(cold, warm, places):
            return writes[0]
        backwards = self._cold(places[::-1])
        if by_order := first_changed([write for write in writes if write.form is Form.ENTRY]):
            return by_order
        if not self._are_alike(cold, backwards, places):
            return writes[0]
        self._undo_all()
        # A value such as `len(table)` shows in no other order if there is only one new entry.
        tables = [write.cells[0].store for write in writes if _fills_a_dict(write)]
        for table in tables:
            set_entry(table, Spoilt, None)
        has_failed = self._replay.in_turn(places, reseeded=True).has_failed
        for table in tables:
            set_entry(table, Spoilt, MISSING)
        return writes[0] if has_failed else first_changed(writes)

    def _is_needed(
        self,
        write: Write,
        writes: list[Write],
        filled: list[list[Any]],
        places: Sequence[int],
        cold: Outcome,
    ) -> bool:
        """Whether later samples use it. `filled` holds the values that `places` leave in each."""
        if write.form is Form.CALL_CACHE or write.in_library:
            return True

        def fill(chosen: list[Write]) -> None:
            self._undo_all()
            for each, values in zip(writes, filled, strict=True):
                if each in chosen:
                    each.put(values)

        def samples_change() -> bool:
            # Backwards, reading begins with the sample that wrote last.
            outcome = self._replay.each_alike(places[::-1])
            return not self._are_alike(cold, outcome, places)

        if write.is_fill or write.form is Form.ARRAYS:
            fill(writes)
            write.spoil()
            if samples_change():
                return True
        # It may only say what another holds, or be valid only where another says so.
        others = [each for each in writes if each is not write]
        if not others:
            return False
        fill([write])
        if samples_change() or not all(each.is_written for each in others):
            return True
        fill(others)
        return samples_change()

    def _are_alike(self, one: Outcome, other: Outcome, places: Sequence[int]) -> bool:
        """But for the parts that differ anyway, such as those from an unseeded generator."""
        if one.has_failed or other.has_failed:
            return False
        if not (differing := one.differing_parts(other)):
            return True
        if not one.entropy:
            return False
        values = [write.read() for write in self._writes]
        self._cold(places)
        unsteady = self._replay.each_alike(places).differing_parts(self._replay.each_alike(places))
        for write, own in zip(self._writes, values, strict=True):
            write.put(own)
        return differing <= unsteady

    def _note_cache(self, write: Write) -> None:
        if write.form is Form.VARIABLE and write.is_fill and not write.holds_handle:
            self._memo.set_up.add(write.path)
        else:
            self._memo.caches.add(write.path.removesuffix(ANY_KEY))


def _differs_from_before(cell: Cell) -> bool:
    if cell.form in (Form.VARIABLE, Form.ENTRY):
        return not is_same(cell.read(), cell.was)
    if cell.form is Form.CALL_CACHE:
        return bool(cell.read())
    return digest_of(cell.read()) != digest_of(cell.was)


def _conflict(one: list[int | None], other: list[int | None]) -> bool:
    """Which entries a cache fills may differ. What it puts in each may not."""
    return any(None not in pair and pair[0] != pair[1] for pair in zip(one, other, strict=True))


def _could_be_a_buffer(write: Write) -> bool:
    """Sets and deques are for keeping things."""
    is_part = write.form in (Form.ARRAYS, Form.ENTRY, Form.MEMBERS) and not write.holds_handle
    return is_part and (write.form is not Form.MEMBERS or isinstance(write.cells[0].store, list))


def _fills_a_dict(write: Write) -> bool:
    return write.path.endswith(ANY_KEY) and isinstance(write.cells[0].store, dict)


def _with_changes_spoilt(array: Any, before: Any) -> Any:
    if array.dtype.hasobject:
        return array
    now, was = (np.array(each, order="C").reshape(-1).view(np.uint8) for each in (array, before))
    now[now != was] ^= 1
    return now.view(array.dtype).reshape(array.shape)
