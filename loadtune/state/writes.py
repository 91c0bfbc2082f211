"""Judges what a batch wrote: scratch and caches are harmless, and the loop could read the rest.

It undoes or poisons what was written and reads again, so it runs only on a disposable copy.
"""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from loadtune.state.graph.cells import ANY_KEY, MISSING, Cell, CellForm, set_entry
from loadtune.state.replay import Poison, Replay, ReplayOutcome
from loadtune.state.rows import RowRules
from loadtune.state.values.digest import digest_of, estimate_digest


@dataclass
class StateMemo:
    """What is known of the state that reading uses. The sets hold paths that it writes."""

    # Overwritten before they are read.
    scratch: set[str] = field(default_factory=set)
    # Read again by later samples, which would otherwise make the same values again.
    caches: set[str] = field(default_factory=set)
    # Like caches, but filled only once. A second write is judged anew.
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
        self.in_library = cells[0].location.in_library
        # As the batch left them.
        self.values = self.read()

    @property
    def holds_handle(self) -> bool:
        """Whether it holds a file, a thread or the like, which no loop takes for a result."""
        is_value = self.form in (CellForm.VARIABLE, CellForm.ENTRY)
        return is_value and estimate_digest(self.values).has_handle

    @property
    def is_fill(self) -> bool:
        """Whether it only filled empty cells. A full cache also drops an entry for each."""
        pairs = zip(self.cells, self.values, strict=True)
        return all(cell.was_empty or value is MISSING for cell, value in pairs)

    @property
    def is_written(self) -> bool:
        """Whether it now holds anything but what it held before the batch."""
        return any(map(_differs_from_before, self.cells))

    def read(self) -> list[Any]:
        return [cell.read() for cell in self.cells]

    def put(self, values: Iterable[object]) -> None:
        for cell, value in zip(self.cells, values, strict=True):
            cell.put(value)

    def undo(self) -> None:
        for cell in self.cells:
            cell.undo()

    def digests(self) -> list[int | None]:
        """The digest of each cell, or None for one that holds what it held before the batch."""
        return [
            digest_of(cell.read()) if _differs_from_before(cell) else None for cell in self.cells
        ]

    def poison(self) -> None:
        """Corrupts what has been written, so that a sample that uses it fails or differs."""
        for cell in filter(_differs_from_before, self.cells):
            if cell.form is CellForm.ARRAYS:
                cell.put(list(map(_with_changes_flipped, cell.read(), cell.was)))
            elif cell.form in (CellForm.VARIABLE, CellForm.ENTRY) and cell.read() is not MISSING:
                cell.put(Poison(self.path))


class WriteJudge:
    """Judges the writes of one batch, and adds the harmless ones to `memo`.

    `unrelated` is the position in `replay` of a sample that may well have nothing to do with them.
    `loaded` holds the names that the user's code reads.
    """

    def __init__(
        self, cells: list[Cell], replay: Replay, unrelated: int, memo: StateMemo, loaded: Set[str]
    ) -> None:
        by_path: dict[tuple[str, CellForm], list[Cell]] = {}
        for cell in cells:
            by_path.setdefault((cell.path, cell.form), []).append(cell)
        self._writes = list(map(Write, by_path.values()))
        self._replay = replay
        self._unrelated = unrelated
        self._memo = memo
        self._loaded = loaded
        self._whole = range(replay.size)

    def first_harmful(self) -> Write | None:
        """Returns the first write that is neither scratch nor a cache.

        If there is none, the state is left as the batch left it.
        """
        left = self._without_settled(self._writes)
        if irreversible := [write for write in left if write.cells[0].write is None]:
            return irreversible[0]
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
        """Leaves out writes to a library's native state that a second reading keeps.

        They cannot be undone, and are noted as set-up.
        """
        native = [write for write in writes if write.form is CellForm.SIGN and write.in_library]
        if not native or self._replay.in_turn(self._whole).has_failed:
            return writes
        settled = [write for write in native if write.read() == write.values]
        self._memo.set_up.update(write.path for write in settled)
        return [write for write in writes if write not in settled]

    def _without_scratch(self, writes: list[Write]) -> list[Write]:
        """Leaves out the writes that are overwritten before they are read, and notes them."""
        variables = [
            each for each in writes if each.form is CellForm.VARIABLE and not each.holds_handle
        ]
        by_first = self._overwritten(variables, [0])
        by_any = self._overwritten(by_first, [self._unrelated], reseeded=True)
        scratch = [write for write in by_any if not self._is_flag(write)]
        scratch += self._keeping_draws([write for write in variables if write not in by_any])
        buffers = filter(_could_be_a_buffer, writes)
        scratch += filter(self._is_rewritten_whole, buffers)
        self._memo.scratch.update(write.path.removesuffix(ANY_KEY) for write in scratch)
        return [write for write in writes if write not in scratch]

    def _overwritten(
        self, writes: list[Write], positions: Sequence[int], reseeded: bool = False
    ) -> list[Write]:
        """The writes that these samples overwrite without reading them first."""
        while writes:
            self._undo_all()
            for write in writes:
                write.put([Poison(write.path)] * len(write.cells))
            outcome = self._replay.in_turn(positions, reseeded=reseeded)
            if not outcome.has_failed:
                return [write for write in writes if type(write.read()[0]) is not Poison]
            if any(write.path == outcome.used for write in writes):
                writes = [write for write in writes if write.path != outcome.used]
            elif len(writes) == 1:
                return []
            else:
                return [
                    write for write in writes if self._overwritten([write], positions, reseeded)
                ]
        return []

    def _is_flag(self, write: Write) -> bool:
        """Whether reading sets it to True, and leaves it to others to look."""
        name = write.path.rpartition(".")[2]
        is_unread = name.isidentifier() and name not in self._loaded and not write.in_library
        return write.values[0] is True and is_unread

    def _keeping_draws(self, writes: list[Write]) -> list[Write]:
        """Of variables that only some samples write, those that depend on the random draws.

        The others are notes about those samples, which the loop could read.
        """
        writes = self._overwritten(writes, self._whole)
        before = {write.path: write.digests() for write in writes}
        again = self._overwritten(writes, self._whole, reseeded=True)
        return [each for each in writes if each not in again or each.digests() != before[each.path]]

    def _is_rewritten_whole(self, write: Write) -> bool:
        """Whether any one sample leaves the same in it, whatever it held."""
        if self._unrelated == 0:
            return False
        for position in (0, self._unrelated):
            fresh = self._read_cold([position])
            expected = write.digests()
            self._undo_all()
            write.put(write.values)
            used = self._replay.each_alike([position])
            if write.digests() != expected or not self._are_alike(fresh, used, [position]):
                return False
        return True

    def _first_that_is_no_cache(self, writes: list[Write]) -> Write | None:
        data = [write for write in writes if not write.holds_handle]
        if not data:
            return None
        # Two samples are quicker than the batch, and often make the same writes.
        for positions in dict.fromkeys([self._whole[:2], self._whole]):
            cold = self._read_cold(positions)
            if not cold.has_failed and all(write.is_written for write in writes):
                break
        else:
            # Some databases cannot be opened twice, so what came with one cannot be made again.
            if cold.has_failed and len(data) < len(writes):
                return next((write for write in data if not write.is_fill), None)
            return next((write for write in data if not write.is_written), data[0])
        filled = [write.read() for write in writes]
        unsteady = self._first_unsteady(data, positions, cold, counts_entropy=data == writes)
        if unsteady is not None:
            return unsteady
        for write in data:
            if not self._is_needed(write, writes, filled, positions, cold):
                return write
        return None

    def _read_cold(self, positions: Sequence[int]) -> ReplayOutcome:
        """Reads these samples from the state that the batch began with."""
        self._undo_all()
        return self._replay.each_alike(positions)

    def _first_unsteady(
        self,
        writes: list[Write],
        positions: Sequence[int],
        cold: ReplayOutcome,
        counts_entropy: bool,
    ) -> Write | None:
        """The first write that depends on how it was filled: on order, draws or repeats.

        A cache holds the same, and gives the same samples, however it was filled.
        """
        made = [write.digests() for write in writes]

        def first_changed(among: list[Write]) -> Write | None:
            for write, was in zip(writes, made, strict=True):
                if write in among and _conflict(was, write.digests()):
                    return write
            return None

        warm = self._replay.each_alike(positions)
        if growing := first_changed(writes):
            return growing
        has_drawn = warm.marks != cold.marks or (counts_entropy and cold.entropy > warm.entropy)
        if has_drawn or not self._are_alike(cold, warm, positions):
            return writes[0]
        backwards = self._read_cold(positions[::-1])
        if by_order := first_changed([write for write in writes if write.form is CellForm.ENTRY]):
            return by_order
        if not self._are_alike(cold, backwards, positions):
            return writes[0]
        self._undo_all()
        # A value such as `len(table)` shows in no other order if there is only one new entry.
        # So each dict gets one more, under a key that no code uses.
        tables = [write.cells[0].store for write in writes if _fills_a_dict(write)]
        for table in tables:
            set_entry(table, Poison, None)
        has_failed = self._replay.in_turn(positions, reseeded=True).has_failed
        for table in tables:
            set_entry(table, Poison, MISSING)
        return writes[0] if has_failed else first_changed(writes)

    def _is_needed(
        self,
        write: Write,
        writes: list[Write],
        filled: list[list[Any]],
        positions: Sequence[int],
        cold: ReplayOutcome,
    ) -> bool:
        """Whether later samples use it. `filled` holds what `positions` leave in each write."""
        if write.form is CellForm.CALL_CACHE or write.in_library:
            return True

        def fill(chosen: list[Write]) -> None:
            self._undo_all()
            for each, values in zip(writes, filled, strict=True):
                if each in chosen:
                    each.put(values)

        def samples_change() -> bool:
            # Backwards, reading begins with the sample that wrote last.
            outcome = self._replay.each_alike(positions[::-1])
            return not self._are_alike(cold, outcome, positions)

        if write.is_fill or write.form is CellForm.ARRAYS:
            fill(writes)
            write.poison()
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

    def _are_alike(
        self, one: ReplayOutcome, other: ReplayOutcome, positions: Sequence[int]
    ) -> bool:
        """Whether two replays gave the same samples.

        Parts that differ anyway, such as those from an unseeded generator, do not count.
        """
        if one.has_failed or other.has_failed:
            return False
        if not (differing := one.differing_parts(other)):
            return True
        if not one.entropy:
            return False
        values = [write.read() for write in self._writes]
        self._read_cold(positions)
        first = self._replay.each_alike(positions)
        second = self._replay.each_alike(positions)
        unsteady = first.differing_parts(second)
        for write, own in zip(self._writes, values, strict=True):
            write.put(own)
        return differing <= unsteady

    def _note_cache(self, write: Write) -> None:
        if write.form is CellForm.VARIABLE and write.is_fill and not write.holds_handle:
            self._memo.set_up.add(write.path)
        else:
            self._memo.caches.add(write.path.removesuffix(ANY_KEY))


def _differs_from_before(cell: Cell) -> bool:
    if cell.form in (CellForm.VARIABLE, CellForm.ENTRY):
        return cell.has_changed()
    if cell.form is CellForm.CALL_CACHE:
        return bool(cell.read())
    return digest_of(cell.read()) != digest_of(cell.was)


def _conflict(one: list[int | None], other: list[int | None]) -> bool:
    """Whether two fillings put different values in one entry. They may fill different entries."""
    return any(None not in pair and pair[0] != pair[1] for pair in zip(one, other, strict=True))


def _could_be_a_buffer(write: Write) -> bool:
    if write.form not in (CellForm.ARRAYS, CellForm.ENTRY, CellForm.MEMBERS) or write.holds_handle:
        return False
    # Sets and deques are for keeping things.
    return write.form is not CellForm.MEMBERS or isinstance(write.cells[0].store, list)


def _fills_a_dict(write: Write) -> bool:
    return write.path.endswith(ANY_KEY) and isinstance(write.cells[0].store, dict)


def _with_changes_flipped(array: np.ndarray, before: np.ndarray) -> np.ndarray:
    """A copy of `array`, with a bit flipped in each byte that differs from `before`."""
    if array.dtype.hasobject:
        return array
    now = _copy_as_bytes(array)
    now[now != _copy_as_bytes(before)] ^= 1
    return now.view(array.dtype).reshape(array.shape)


def _copy_as_bytes(array: np.ndarray) -> np.ndarray:
    return np.array(array, order="C").reshape(-1).view(np.uint8)
