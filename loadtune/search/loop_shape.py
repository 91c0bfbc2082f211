"""Tracks how many batches of each epoch a loop really takes."""

from collections import deque
from collections.abc import Iterable

# These are rules of thumb, which the simulated loop shapes check.
_REMEMBERED_PASSES = 4
# A pass this many times shorter than an epoch is a peek, such as `next(iter(loader))`.
_PEEK = 4
# Lengths within this factor cost about the same for each batch.
_ALIKE = 1.5


class LoopShape:
    """The lengths of a loop's last few passes, and from them the `length` of epoch to tune for.

    That is the loader's `whole` length until the loop shows otherwise.
    """

    def __init__(
        self, whole: int | None, taken: Iterable[int] = (), length: int | None = None
    ) -> None:
        self._whole = whole
        self.length = length or whole
        self.taken = deque(taken, _REMEMBERED_PASSES)

    def is_peek(self, batches: int) -> bool:
        return self.length is not None and batches * _PEEK < self.length

    def epoch_ended(self, batches: int) -> None:
        self.taken.append(max(1, batches))
        if list(self.taken) == [1]:
            # Most loops that look at one batch go on to train.
            return
        longest = max(self.taken)
        if self.length is None or not self.length / _ALIKE <= longest <= self.length * _ALIKE:
            self.length = longest

    def epoch_reached(self, batches: int) -> None:
        """Goes back to the whole length if the current pass has far outlasted the recent ones."""
        if self.length is not None and batches > _ALIKE * self.length:
            self.length = self._whole
