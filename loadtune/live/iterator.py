"""What `iter(loader)` returns."""

import os
from typing import Any

from loadtune.live.monitor import TimedEpoch
from loadtune.pipeline.keys import Keys
from loadtune.pipeline.stage import Stage


class EpochIterator:
    """Unwraps a pipeline's batches for the loop. `origin` is its keys, or torch's own iterator."""

    def __init__(
        self, stage: Stage, origin: Keys | Any, length: int | None, timed: TimedEpoch | None
    ) -> None:
        self._stage, self._origin, self._length, self._timed = stage, origin, length, timed
        self._pid, self._delivered, self._is_open = os.getpid(), 0, True

    def __iter__(self) -> "EpochIterator":
        return self

    def __len__(self) -> int:
        if self._length is not None:
            return self._length
        if isinstance(self._origin, Keys):
            raise TypeError("the sampler has no len()")
        return len(self._origin)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_origin"), name)

    def __next__(self) -> Any:
        if not self._is_open:
            raise StopIteration
        if self._timed is not None:
            self._timed.before_batch()
        if (fetched := next(self._stage, None)) is None:
            self._close(complete=True)
            if isinstance(self._origin, Keys) and self._origin.sampler_error is not None:
                raise self._origin.sampler_error
            raise StopIteration
        self._delivered += 1
        if fetched.failure is not None:
            raise fetched.take_error()
        return fetched.batch

    def __reduce__(self) -> Any:
        raise NotImplementedError("a DataLoader's iterator cannot be pickled")

    def _close(self, complete: bool = False) -> None:
        if self._is_open and self._pid == os.getpid():
            self._is_open = False
            self._stage.close()
            if self._timed is not None:
                # A loop that stops at len() never asks for the end.
                self._timed.end(complete or self._delivered == self._length)

    __del__ = _close
