"""What `iter(loader)` returns."""

import os
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from loadtune.live.monitors.monitor import EpochTimer
from loadtune.live.resume.checkpoint import Checkpointer
from loadtune.live.resume.map_style import MapEpoch
from loadtune.live.resume.progress import EpochProgress
from loadtune.measure.loop_stats import LoopCounter
from loadtune.pipeline.build import stages_after
from loadtune.pipeline.device import CopyStream
from loadtune.pipeline.stage import Stage
from loadtune.records.errors import LoadtuneError


class EpochIterator:
    """Unwraps a pipeline's batches for the loop.

    `sized` is its sampler, or torch's iterator. `begin` is called at the first `next()`.
    """

    def __init__(
        self,
        stage: Stage,
        sized: Any,
        timer: EpochTimer | None,
        progress: EpochProgress,
        counter: LoopCounter,
        begin: Callable[[], None] | None = None,
    ) -> None:
        self._stage = stage
        self._sized = sized
        self._timer = timer
        self._progress = progress
        self._counter = counter
        self._begin = begin
        self._pid = os.getpid()
        self._was_stopped = False

    def __iter__(self) -> "EpochIterator":
        return self

    def __len__(self) -> int:
        return len(self._sized)

    def __getattr__(self, name: str) -> Any:
        """Lets code that looks inside torch's iterator find it, where that is what runs."""
        # Through `vars`, since a missing attribute would come back here.
        own = vars(self)
        is_map_style = isinstance(own.get("_progress"), MapEpoch)
        return getattr(None if is_map_style else own.get("_sized"), name)

    def __next__(self) -> Any:
        if self._was_stopped:
            raise LoadtuneError("This epoch was ended by close(). Call iter(loader) for another.")
        if not self._progress.is_open:
            raise StopIteration
        self._counter.begin("waiting")
        try:
            return self._next_batch()
        finally:
            self._counter.begin("stepping" if self._progress.is_open else None)

    def _next_batch(self) -> Any:
        progress = self._progress
        timer = self._timer
        if self._begin is not None:
            begin = self._begin
            self._begin = None
            begin()
            if timer is not None:
                timer.meter.skip()
        if timer is not None:
            timer.before_batch()
        fetched = next(self._stage, None)
        if fetched is None:
            self._end(is_complete=True)
            if isinstance(progress, MapEpoch) and progress.keys.sampler_error is not None:
                raise progress.keys.sampler_error
            raise StopIteration
        progress.delivered(fetched)
        if fetched.failure is not None:
            raise fetched.take_error()
        self._counter.count(fetched)
        if timer is not None:
            timer.after_batch()
        return fetched.batch

    def __reduce__(self) -> NoReturn:
        raise NotImplementedError("a DataLoader's iterator cannot be pickled")

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # By then multiprocessing has ended the workers, and modules may be gone.
        if not is_exiting():
            self._end(is_complete=False)

    @property
    def _loadtune_is_open(self) -> bool:
        return self._progress.is_open

    def _loadtune_stop(self) -> None:
        """Ends the epoch. A loop that goes on gets an error, and cannot take it for complete."""
        if self._progress.is_open:
            self._was_stopped = True
        self._end(is_complete=False)
        self._stage = Stage()
        self._timer = None
        self._begin = None
        if not isinstance(self._progress, MapEpoch):
            self._sized = None

    def _end(self, is_complete: bool) -> None:
        if self._progress.is_open and self._pid == os.getpid():
            self._progress.is_open = False
            self._counter.begin("waiting")
            self._stage.close()
            self._progress.end(is_complete)
            if self._timer is not None:
                self._timer.end(is_complete)
            self._counter.begin(None)


class EpochIterators:
    """Makes a loader's iterators, and knows those that are still in use."""

    def __init__(self, checkpointer: Checkpointer, device: torch.device | None) -> None:
        self.counter = LoopCounter()
        self._checkpointer = checkpointer
        self._copy_stream = None if device is None else CopyStream(device)
        self._in_use = weakref.WeakSet[EpochIterator]()

    @property
    def has_open_epoch(self) -> bool:
        return any(iterator._loadtune_is_open for iterator in self._in_use)

    def make(
        self,
        transport: Stage,
        sized: Any,
        timer: EpochTimer | None,
        progress: EpochProgress,
        begin: Callable[[], None],
    ) -> EpochIterator:
        meter = None if timer is None else timer.meter.around
        stage = stages_after(transport, meter, self._copy_stream)
        iterator = EpochIterator(stage, sized, timer, progress, self.counter, begin)
        self._in_use.add(iterator)
        self._checkpointer.add(progress)
        return iterator

    def stop_all(self) -> None:
        for iterator in list(self._in_use):
            iterator._loadtune_stop()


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
