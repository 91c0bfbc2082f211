"""Takes an object's own state as often as that costs next to nothing."""

from collections.abc import Callable
from typing import TypeVar

from loadtune.system.clock import perf_counter, thread_time

# Rules of thumb: what may be spent at first, for each batch, and as a share of the time.
_FIRST_SECONDS = 0.05
_EACH_SECONDS = 0.0002
_SHARE = 0.005

T = TypeVar("T")


class SnapshotThrottle:
    """A state may hold a whole shuffle buffer. Where one is left out, resuming replays the gap.

    One that `holds_up_loop` has no allowance for each batch, since a batch may take less.
    """

    def __init__(self, *, holds_up_loop: bool = False) -> None:
        self._each = 0.0 if holds_up_loop else _EACH_SECONDS
        self._began = perf_counter()
        self._credit = _FIRST_SECONDS

    def take(self, state: Callable[[], T], *, surely: bool = False) -> T | None:
        self._credit += 0.0 if surely else self._each
        if not surely and self._credit + _SHARE * (perf_counter() - self._began) < 0:
            return None
        began = thread_time()
        try:
            return state()
        except Exception:
            # torch's loader never asks for it, so the job must not fail of that.
            return None
        finally:
            self._credit -= thread_time() - began
