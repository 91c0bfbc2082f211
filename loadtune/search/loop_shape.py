"""How much of an epoch a loop really takes, from its last few."""

from collections import deque
from collections.abc import Iterable

# These are rules of thumb, which the simulated loop shapes check.
_REMEMBERED = 4
# A pass this much shorter than the longest is a glance, such as `next(iter(loader))`.
_GLANCE = 4
# Lengths within this factor cost about the same for each batch.
_ALIKE = 1.5


class LoopShape:
    """`length` is the epoch to tune for. It is the `whole` one until the loop shows otherwise."""

    def __init__(
        self, whole: int | None, taken: Iterable[int] = (), length: int | None = None
    ) -> None:
        self._whole = whole
        self.length = length or whole
        self.taken = deque(taken, _REMEMBERED)

    @property
    def glance(self) -> int:
        """After so many batches, an epoch has outlasted the recent glances."""
        return max(filter(self.is_glance, self.taken), default=0)

    def is_glance(self, batches: int) -> bool:
        return self.length is not None and batches * _GLANCE < self.length

    def epoch_ended(self, batches: int) -> None:
        self.taken.append(max(1, batches))
        if list(self.taken) == [1]:
            # Most loops that look at one batch go on to train.
            return
        longest = max(self.taken)
        if self.length is None or not self.length / _ALIKE <= longest <= self.length * _ALIKE:
            self.length = longest

    def epoch_reached(self, batches: int) -> None:
        if self.length is not None and batches > _ALIKE * self.length:
            self.length = self._whole
