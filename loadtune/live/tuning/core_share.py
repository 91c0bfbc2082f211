"""One budget of cores for all of a process's live loaders."""

import math
import weakref
from typing import ClassVar, NamedTuple

# Rule of thumb: a loader that hands over to validation and back takes fewer turns than this.
_TURNS_SIDE_BY_SIDE = 2


class _Use(NamedTuple):
    """How often a loader has followed another, and the CPU time that its batches took."""

    turns: int = 0
    cpu: float = 0.0


class CoreShare:
    """One loader's share of the cores. Loaders that the loop reads in turn split them by need."""

    _all: ClassVar["weakref.WeakSet[CoreShare]"] = weakref.WeakSet()
    # How many batches all of them have delivered.
    _batches = 0

    def __init__(self) -> None:
        self._turns = 0
        self._cpu = 0.0
        self._last_batch = CoreShare._batches
        self._all.add(self)
        self._seen = self._uses()

    @property
    def others_since(self) -> int:
        """The batches that other loaders have delivered since this one's last."""
        return CoreShare._batches - self._last_batch

    def batch_arrived(self, cpu: float) -> None:
        if self.others_since:
            self._turns += 1
        self._cpu += cpu
        CoreShare._batches += 1
        self._last_batch = CoreShare._batches

    def cores(self, total: float) -> float:
        """This loader's part of `total`, by what each has done since it last asked."""
        before = self._seen
        self._seen = self._uses()
        own = self._cpu - before[self].cpu
        others = 0.0
        for other, now in self._seen.items():
            was = before.get(other, _Use())
            if other is not self and now.turns - was.turns > _TURNS_SIDE_BY_SIDE:
                others += now.cpu - was.cpu
        return max(min(1.0, total), total * own / (own + others)) if others else total

    def _uses(self) -> "weakref.WeakKeyDictionary[CoreShare, _Use]":
        return weakref.WeakKeyDictionary({one: _Use(one._turns, one._cpu) for one in self._all})


def most_readers(cores: float, cpu: float, wait: float) -> int:
    """The readers that fill `cores`. Any more could gain only by taking cores from another."""
    return math.ceil(cores * (cpu + wait) / max(cpu, 1e-9) - 0.25) or 1
