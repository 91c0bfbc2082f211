"""What `iter(loader)` returns."""

import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from loadtune.live.monitors.monitor import TimedEpoch
from loadtune.live.resume.map_style import MapEpoch
from loadtune.live.resume.progress import EpochProgress
from loadtune.pipeline.stage import Stage
from loadtune.records.errors import LoadtuneError


class EpochIterator:
    """Unwraps a pipeline's batches for the loop. `sized` is its sampler, or torch's iterator."""

    def __init__(
        self,
        stage: Stage,
        sized: Any,
        timed: TimedEpoch | None,
        place: EpochProgress,
        on_first: Callable[[], None] | None = None,
    ) -> None:
        self._stage = stage
        self._sized = sized
        self._timed = timed
        self._place = place
        self._pid = os.getpid()
        self._on_first = on_first
        self._was_stopped = False

    def __iter__(self) -> "EpochIterator":
        return self

    def __len__(self) -> int:
        return len(self._sized)

    def __getattr__(self, name: str) -> Any:
        """Code that looks inside torch's iterator finds it, where that is what runs."""
        own = vars(self)
        return getattr(None if isinstance(own.get("_place"), MapEpoch) else own.get("_sized"), name)

    def __next__(self) -> Any:
        place = self._place
        timed = self._timed
        if self._was_stopped:
            raise LoadtuneError("This epoch was ended by close(). Call iter(loader) for another.")
        if not place.is_open:
            raise StopIteration
        if self._on_first is not None:
            on_first = self._on_first
            self._on_first = None
            on_first()
            if timed is not None:
                timed.meter.skip()
        if timed is not None:
            timed.before_batch()
        if (fetched := next(self._stage, None)) is None:
            self._end(complete=True)
            if isinstance(place, MapEpoch) and place.keys.sampler_error is not None:
                raise place.keys.sampler_error
            raise StopIteration
        place.delivered(fetched)
        if fetched.failure is not None:
            raise fetched.take_error()
        if timed is not None:
            timed.after_batch()
        return fetched.batch

    def __reduce__(self) -> Any:
        raise NotImplementedError("a DataLoader's iterator cannot be pickled")

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # By then multiprocessing has ended the workers, and modules may be gone.
        if not is_exiting():
            self._end(complete=False)

    @property
    def _loadtune_is_open(self) -> bool:
        return self._place.is_open

    def _loadtune_stop(self) -> None:
        """A loop that goes on must not take the epoch for complete."""
        self._was_stopped = self._was_stopped or self._place.is_open
        self._end(complete=False)
        self._stage = Stage()
        self._timed = None
        self._on_first = None
        self._sized = self._sized if isinstance(self._place, MapEpoch) else None

    def _end(self, complete: bool) -> None:
        if self._place.is_open and self._pid == os.getpid():
            self._place.is_open = False
            self._stage.close()
            self._place.end(complete)
            if self._timed is not None:
                self._timed.end(complete)


class DeferredIterator:
    """Starts at the first `next()`, since a framework may drop an iterator without using it."""

    def __init__(self, start: Callable[[], Iterator[Any]]) -> None:
        self._start = start
        self._batches: Iterator[Any] | None = None

    def __iter__(self) -> "DeferredIterator":
        return self

    def __next__(self) -> Any:
        if self._batches is None:
            self._batches = self._start()
        return next(self._batches)
