"""Takes an object's own state as often as that costs next to nothing."""

import pickle
import time
from collections.abc import Callable
from typing import Any

# Rules of thumb: what may be spent at first, for each batch, and as a share of the time.
_FIRST_SECONDS, _EACH_SECONDS, _SHARE = 0.05, 0.0002, 0.005


class Pacer:
    """A state may hold a whole shuffle buffer. Where one is left out, resuming replays the gap."""

    def __init__(self) -> None:
        self._began, self._credit = time.perf_counter(), _FIRST_SECONDS

    def take(self, state: Callable[[], Any], *, surely: bool = False) -> bytes | None:
        self._credit += _EACH_SECONDS
        if not surely and self._credit + _SHARE * (time.perf_counter() - self._began) < 0:
            return None
        began = time.thread_time()
        try:
            return pickle.dumps(state())
        except Exception:
            # torch's loader never asks for it, so the job must not fail of that.
            return None
        finally:
            self._credit -= time.thread_time() - began
