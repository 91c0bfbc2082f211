"""Times each `iter()` and `next()` that a script calls on a loader."""

import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import wrapt

from loadtune.measure.passes import OpenPass
from loadtune.run.loader_group import LoaderGroup
from loadtune.run.loaders import ScriptLoaders
from loadtune.system.clock import perf_counter


class MaxBatchesExit(BaseException):
    """Ends the script at --max-batches. Its `except Exception` cannot swallow this."""


class LoopTimer:
    """Makes the script's calls into its loaders, and tells the wall clock and the timeline of each.

    `on_batch` is given the time after each batch.
    """

    def __init__(
        self, loaders: ScriptLoaders, max_batches: int | None, on_batch: Callable[[float], None]
    ) -> None:
        self._loaders = loaders
        self._clock = loaders.clock
        self._max_batches = max_batches
        self._on_batch = on_batch
        self._pid = os.getpid()
        self._last_group: LoaderGroup | None = None

    def call_iter(self, group: LoaderGroup, start: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        """Calls `start` for a loader's iterator, and returns that wrapped."""
        timeline = self._loaders.timeline()
        is_other_loader = group is not self._last_group
        self._last_group = group
        step = self._clock.enter_iter(group.account)
        try:
            if step is not None:
                timeline.step_ended(step)
            timeline.cut_if_due(perf_counter(), is_other_loader=is_other_loader)
            if group.comparison is not None:
                group.comparison.pass_begins(group.batches, group.account)
            batches = start()
        finally:
            self._leave(group)
        return _TimedIterator(batches, self, group, group.begin_pass())

    def call_next(self, group: LoaderGroup, open_pass: OpenPass, batches: Iterator[Any]) -> Any:
        """Returns the next of `batches`, or ends the script at --max-batches."""
        if os.getpid() != self._pid:
            return next(batches)
        timeline = self._loaders.timeline()
        step = self._clock.enter_next(group.account)
        has_batch = False
        try:
            if step is not None:
                timeline.step_ended(step)
            timeline.cut_if_due(perf_counter())
            if group.batches == self._max_batches:
                raise MaxBatchesExit
            batch = next(batches)
            has_batch = True
        except StopIteration:
            group.passes.end(open_pass, is_exhausted=True)
            raise
        finally:
            now = self._leave(group, with_batch=has_batch)
        group.batches += 1
        open_pass.batches += 1
        if group.comparison is not None:
            group.comparison.batch_arrived(group.batches, group.account)
        timeline.cut_if_due(now)
        self._on_batch(now)
        timeline.step_begins()
        return batch

    def call_del(self, group: LoaderGroup, open_pass: OpenPass, drop: Callable[[], None]) -> None:
        """Calls `drop` to let go of a loader's iterator. torch then waits for its workers."""
        group.passes.end(open_pass, is_exhausted=False)
        self._clock.enter_del(group.account)
        try:
            drop()
        finally:
            self._leave(group)

    def _leave(self, group: LoaderGroup, *, with_batch: bool = False) -> float:
        """Ends a call into the loader, and returns the time now."""
        now = self._clock.leave(group.account, with_batch=with_batch)
        if group.monitor is not None:
            self._clock.move_overhead(group.account, group.monitor.take_own_seconds())
        return now


class _TimedIterator(wrapt.ObjectProxy):
    """Stands in for a loader's iterator, with all its attributes, and has a `LoopTimer` call it."""

    def __init__(
        self, batches: Iterator[Any], timer: LoopTimer, group: LoaderGroup, open_pass: OpenPass
    ) -> None:
        super().__init__(batches)
        # wrapt keeps only names that begin with `_self_` on the proxy.
        self._self_timer = timer
        self._self_group = group
        self._self_pass = open_pass

    def __iter__(self) -> "_TimedIterator":
        return self

    def __next__(self) -> Any:
        return self._self_timer.call_next(self._self_group, self._self_pass, self.__wrapped__)

    # The default keeps the function at hand while the interpreter clears this module.
    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        def drop() -> None:
            self.__wrapped__ = iter(())

        if not is_exiting():
            self._self_timer.call_del(self._self_group, self._self_pass, drop)
