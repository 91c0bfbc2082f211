"""One pass over a user's sampler or iterable dataset, as torch's loader makes it."""

from collections.abc import Iterable, Iterator
from typing import Any


class OnePass(Iterator[Any]):
    """Calls `iter` once, and `next` no more after the end.

    `islice`, `chain`, `for` and `yield from` each call `iter` again, which rewinds an object that
    is its own iterator. A `next` after the end may begin its next pass.
    """

    def __init__(self, iterable: Iterable[Any]) -> None:
        self.iterator = iter(iterable)
        self._has_ended = False

    def __next__(self) -> Any:
        if self._has_ended:
            raise StopIteration
        try:
            return next(self.iterator)
        except StopIteration:
            self._has_ended = True
            raise
