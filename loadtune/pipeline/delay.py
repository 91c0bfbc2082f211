"""Holds a loader's speed-ups back, so that the user's own settings can be timed first.

Workers take them up between two batches, with no restart. Batches are the same either way.
"""

import multiprocessing
from collections.abc import Callable
from typing import Any

from loadtune.pipeline.channels.channel import Channel, Parcel
from loadtune.pipeline.hooks import Fetch, FetchHook
from loadtune.pipeline.keys import Request
from loadtune.pipeline.source import Source
from loadtune.pipeline.stage import FetchedBatch


class Delay:
    """The time at a job's start in which nothing is sped up. Workers see its end at once."""

    def __init__(self) -> None:
        self._is_over = multiprocessing.RawValue("B")

    @property
    def is_over(self) -> bool:
        return bool(self._is_over.value)

    def end(self) -> None:
        self._is_over.value = 1


class DelayedHook(FetchHook):
    """Passes `hook` over until `delay` is over."""

    def __init__(self, hook: FetchHook, delay: Delay) -> None:
        self._hook = hook
        self._delay = delay

    def around_fetch(self, source: Source, request: Request, fetch: Fetch) -> FetchedBatch:
        if self._delay.is_over:
            return self._hook.around_fetch(source, request, fetch)
        return fetch(request)


class DelayedChannel(Channel):
    """Sends as torch does until `delay` is over, and then by the channel from `make`."""

    def __init__(self, make: Callable[[], Channel], delay: Delay) -> None:
        super().__init__()
        self._channel = make()
        self._delay = delay
        self._has_started = False

    def send(self, batch: Any) -> Parcel:
        if not self._delay.is_over:
            return super().send(batch)
        if not self._has_started:
            self._has_started = True
            self._channel.on_worker_start()
        return self._channel.send(batch)
