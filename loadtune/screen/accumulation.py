"""Whether what reading writes is scratch, set-up or a cache, or piles up for the loop to read.

It finds out by spoiling what was written and reading again, so it runs only on a disposable copy.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from loadtune.pipeline.nested import every_part, is_array
from loadtune.pipeline.source import Source
from loadtune.screen.cells import (
    CONTAINERS,
    Binding,
    Cell,
    Contents,
    Owner,
    Values,
    holds,
    is_number,
)
from loadtune.screen.state_watch import StateWatch, is_under, used_by
from loadtune.screen.summary import digests
from loadtune.system.snapshot import generator_state, set_generator_state

# Rule of thumb: an array with rows this long holds samples, and not notes about them.
_SAMPLE_VALUES = 16
_HUGE = 2**60
Read = Callable[[], Any]


class _Used(BaseException):
    """Passes through the `except Exception` of a dataset that retries."""


class _Spoilt:
    """Stands in for a value. It may be overwritten, but any use of it raises."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise _Used

    __getattr__ = __bool__ = __len__ = __iter__ = __getitem__ = __call__ = __index__ = _refuse
    __add__ = __radd__ = __mul__ = __rmul__ = __lt__ = __gt__ = _refuse


_SPOILT = _Spoilt()


class Accumulation:
    """Call `before` and `after` around each read. `scratch` gains the paths that do not count."""

    def __init__(self, source: Source, scratch: set[str], *, quick: bool) -> None:
        self.scratch, self.caches = scratch, set[str]()
        self._look = partial(StateWatch, used_by(source), scratch, quick=quick)
        self.watch = self._look()

    def before(self) -> None:
        self._states = [(each, generator_state(each)) for each in self.watch.generators]

    def after(self, batch: Any, read_first: Read, read_all: Read) -> str | None:
        """The path at which something has piled up. `read_all` makes `batch` again; `read_first`
        does so for its first sample alone, which explains most changes."""
        if not (suspects := _changes(self.watch)):
            return None
        stores = [(cell, store) for cell in suspects if (store := _store_of(cell)) is not None]
        lent = [pair for pair in stores if any(holds(pair[1], part) for part in every_part(batch))]
        reached = [(each, generator_state(each)) for each, _ in self._states]
        start = self._look()
        self._run(read_first)
        # A batch in a reused buffer would be overwritten while it waits for the loop.
        for cell, store in lent:
            if _store_of(cell) is store:
                return cell.place.path
        suspects = self._unexplained(suspects, read_first, rewritten=_changes(start))
        if suspects:
            self._run(read_all)
            suspects = self._unexplained(suspects, read_all, rewritten=None)
        for generator, state in reached:
            set_generator_state(generator, state)
        self.watch = self._look()
        return min((cell.place.path for cell in suspects), default=None)

    def _run(self, read: Read) -> bool:
        """Whether it met nothing spoilt."""
        for generator, state in self._states:
            set_generator_state(generator, state)
        try:
            return not any(part is _SPOILT for part in every_part(read()))
        except (Exception, _Used):
            return False

    def _unexplained(
        self, suspects: list[Cell], read: Read, rewritten: list[Cell] | None
    ) -> list[Cell]:
        """`rewritten` is what one sample has changed since the batch. None for the last word."""
        fresh, is_last = self._look(), rewritten is None
        suspects = self._as_attributes(suspects)
        held = {id(c): _digest(c.probe()) for c in suspects if isinstance(c, Binding)}
        self._run(read)
        moved = self._as_attributes(_changes(fresh))

        def moves(cell: Cell) -> bool:
            if id(cell) in held:
                return held[id(cell)] != _digest(cell.probe())
            return any(is_under(other.place.path, cell.place.path) for other in moved)

        # What was set up may itself have begun to grow.
        known = {(cell.place.path, type(cell)) for cell in suspects}
        suspects = [*suspects, *(c for c in moved if (c.place.path, type(c)) not in known)]
        moving = {id(cell) for cell in suspects if moves(cell)}
        is_cache = any(_holds_samples(cell) for cell in suspects if isinstance(cell, Values))
        bindings = [cell for cell in suspects if isinstance(cell, Binding)]
        touched = {cell.place.path for cell in moved}
        set_up = [b for b in bindings if b.was_empty and b.place.path not in touched]
        rewrites = [binding for binding in bindings if binding not in set_up]
        left: list[Cell] = [*self._judge_bindings(rewrites, moving, read, is_last)]
        # What looks like set-up on first use may be something that few samples add to.
        left += [b for b in set_up if not is_last and (is_number(b.probe()) or _is_data(b.probe()))]
        for cell in (cell for cell in suspects if not isinstance(cell, Binding)):
            path, is_still = cell.place.path, id(cell) not in moving
            if isinstance(cell, Contents):
                harmless = self._is_cache_or_scratch(cell, is_still, read, is_last)
            else:
                is_scratch = any(other.place.path == path for other in rewritten or ())
                harmless = isinstance(cell, Values) and is_still and (is_scratch or is_cache)
                self.caches.update([path] if harmless and not is_scratch else [])
            if harmless or (is_last and is_still and cell.place.owner is not Owner.USER):
                self.scratch.add(path)
            else:
                left.append(cell)
        return [c for c in left if not any(is_under(c.place.path, path) for path in self.scratch)]

    def _as_attributes(self, cells: list[Cell]) -> list[Cell]:
        """A dict whose keys are spelt out in the code is used as an object is."""
        parts: list[Cell] = []
        for cell in cells:
            entries = dict(cell.written()) if isinstance(cell, Contents) else {}
            parts += entries.values() if entries and entries.keys() <= self.watch.names else [cell]
        return parts

    def _judge_bindings(
        self, bindings: list[Binding], moving: set[int], read: Read, is_last: bool
    ) -> list[Binding]:
        """A scratch value does not depend on the one that it replaces."""
        numbers = [binding for binding in bindings if is_number(binding.probe())]
        others = [binding for binding in bindings if _is_data(binding.probe())]
        # A count, a sum or a record high keeps a trace of either extreme.
        lasting = {id(b) for sign in (1, -1) for b in self._lasting_extremes(numbers, sign, read)}
        left = [binding for binding in numbers if id(binding) in lasting]
        was_unused, untouched = self._spoil(others, read)
        doubtful = untouched if was_unused else others
        left += [binding for binding in doubtful if id(binding) in moving or not is_last]
        self.scratch |= {b.place.path for b in bindings} - {b.place.path for b in left}
        return left

    def _lasting_extremes(self, numbers: list[Binding], sign: int, read: Read) -> list[Binding]:
        values = [binding.probe() for binding in numbers]
        for binding, value in zip(numbers, values, strict=True):
            binding.put(sign * (math.inf if isinstance(value, float) else _HUGE))
        if numbers:
            self._run(read)
        lasting = [b for b in numbers if is_number(b.probe()) and not abs(b.probe()) < _HUGE / 2]
        for binding, value in zip(numbers, values, strict=True):
            if binding in lasting:
                binding.put(value)
        return lasting

    def _is_cache_or_scratch(
        self, cell: Contents, is_still: bool, read: Read, is_last: bool
    ) -> bool:
        """A later read uses what a cache holds. Any one sample overwrites all that is scratch."""
        entries = [entry for _, entry in cell.written()]
        if not entries:
            return False
        updates_number = any(is_number(entry.was) for entry in entries)
        was_unused, untouched = self._spoil(entries, read)
        if not was_unused and is_still and not updates_number:
            self.caches.add(cell.place.path)
        return not (untouched or is_last) if was_unused else cell.place.path in self.caches

    def _spoil(self, bindings: list[Binding], read: Read) -> tuple[bool, list[Binding]]:
        """Whether reading does without their values, and those that it leaves as they are."""
        values = [binding.probe() for binding in bindings]
        for binding in bindings:
            binding.put(_SPOILT)
        was_unused, untouched = not bindings or self._run(read), []
        for binding, value in zip(bindings, values, strict=True):
            if binding.probe() is _SPOILT:
                binding.put(value)
                untouched.append(binding)
        return was_unused, untouched


def is_fill(cell: Cell) -> bool:
    """Whether the change only filled empty places in a container, as a cache does."""
    entries = cell.written() if isinstance(cell, Contents) else []
    return bool(entries) and all(entry.was_empty for _, entry in entries)


def _changes(watch: StateWatch) -> list[Cell]:
    """Of an array or a container that is watched both in part and whole, the whole."""
    changed = (c for c in watch.changes(thorough=True) if c.place.owner is not Owner.HIDDEN)
    return list({(cell.place.path, type(cell)): cell for cell in reversed([*changed])}.values())


def _store_of(cell: Cell) -> Any:
    """What has been written in place, or may be from now on."""
    if isinstance(cell, Binding):
        return cell.probe() if cell.was_empty else None
    return cell.array if isinstance(cell, Values) else getattr(cell, "container", None)


def _is_data(value: Any) -> bool:
    return is_array(value) or isinstance(value, (*CONTAINERS, tuple, str, bytes))


def _digest(value: Any) -> Any:
    return list(digests(value).items())


def _holds_samples(cell: Values) -> bool:
    return math.prod(cell.array.shape[1:]) >= _SAMPLE_VALUES
