"""The time that one call of `autotune` may take."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from loadtune.system.clock import perf_counter

# Rule of thumb: kept for stopping the last trial's workers, and putting the model back.
_RESERVE_SHARE = 0.1
_MOST_RESERVE_SECONDS = 1.5


class Budget:
    """Counts from when it is made. Trials may take `usable` seconds, and must end by `deadline`."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._began = perf_counter()
        self.usable = seconds - min(_MOST_RESERVE_SECONDS, _RESERVE_SHARE * seconds)
        self.deadline = self._began + self.usable

    def elapsed(self) -> float:
        return perf_counter() - self._began

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Time in this block does not count, and has no deadline."""
        stopped = perf_counter()
        self.deadline = math.inf
        try:
            yield
        finally:
            self._began += perf_counter() - stopped
            self.deadline = self._began + self.usable
