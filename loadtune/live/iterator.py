"""What `iter(loader)` returns."""

import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from loadtune.live.monitor import TimedEpoch
from loadtune.pipeline.keys import Keys
from loadtune.pipeline.samplers import SamplerEpoch
from loadtune.pipeline.stage import Stage


class Order(NamedTuple):
    """Where a map-style epoch's keys come from."""

    sampler: SamplerEpoch
    keys: Keys


class EpochIterator:
    """Unwraps a pipeline's batches for the loop. `sized` is its sampler, or torch's iterator."""

    def __init__(
        self, stage: Stage, sized: Any, timed: TimedEpoch | None, order: Order | None = None
    ) -> None:
        self._stage, self._sized, self._timed, self._order = stage, sized, timed, order
        self._pid, self._delivered, self._is_open = os.getpid(), 0, True

    def __iter__(self) -> "EpochIterator":
        return self

    def __len__(self) -> int:
        return len(self._sized)

    def __getattr__(self, name: str) -> Any:
        """Code that looks inside torch's iterator finds it, where that is what runs."""
        return getattr(None if vars(self).get("_order") else vars(self).get("_sized"), name)

    def __next__(self) -> Any:
        if not self._is_open:
            raise StopIteration
        order = self._order
        if order is not None:
            # The sampler's first draw comes now, as it does in torch's loader with no workers.
            order.keys.is_held = False
        if self._timed is not None:
            self._timed.before_batch()
        if (fetched := next(self._stage, None)) is None:
            self._close(complete=True)
            if order is not None and order.keys.sampler_error is not None:
                raise order.keys.sampler_error
            raise StopIteration
        self._delivered += 1
        if order is not None:
            order.sampler.delivered(fetched.number)
        if fetched.failure is not None:
            raise fetched.take_error()
        if self._timed is not None:
            self._timed.after_batch()
        return fetched.batch

    def __reduce__(self) -> Any:
        raise NotImplementedError("a DataLoader's iterator cannot be pickled")

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # By then multiprocessing has ended the workers, and modules may be gone.
        if not is_exiting():
            self._close(complete=False)

    def _close(self, complete: bool) -> None:
        if self._is_open and self._pid == os.getpid():
            self._is_open = False
            self._stage.close()
            if self._order is not None:
                sampler = self._order.sampler
                sampler.finished() if complete else sampler.broken_off()
            if self._timed is not None:
                self._timed.end(complete)
