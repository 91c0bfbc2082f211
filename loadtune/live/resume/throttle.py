"""Limits the time spent on calling a sampler's or a dataset's own `state_dict`."""

from collections.abc import Callable
from typing import TypeVar

from loadtune.system.clock import perf_counter, thread_time

# Rules of thumb: what may be spent at first, for each batch, and as a share of the time.
_FIRST_SECONDS = 0.05
_EACH_SECONDS = 0.0002
_SHARE = 0.005

T = TypeVar("T")


class SnapshotThrottle:
    """Takes snapshots only as often as a small budget allows, since one may copy a shuffle buffer.

    Where one is left out, resuming replays the gap. A throttle that `holds_up_loop` has no
    allowance for each batch, since a whole batch may take less.
    """

    def __init__(self, *, holds_up_loop: bool = False) -> None:
        self._allowance = 0.0 if holds_up_loop else _EACH_SECONDS
        self._began = perf_counter()
        self._credit = _FIRST_SECONDS

    def take(self, snapshot: Callable[[], T], *, surely: bool = False) -> T | None:
        """Calls `snapshot` if the budget allows, or `surely`. None if not, or if it raises."""
        if not surely:
            self._credit += self._allowance
            if self._credit + _SHARE * (perf_counter() - self._began) < 0:
                return None
        began = thread_time()
        try:
            return snapshot()
        except Exception:
            # torch's loader never asks for it, so the job must not fail of that.
            return None
        finally:
            self._credit -= thread_time() - began
