"""The stage that brings batches from where they are fetched to the loop's thread."""

import math
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from loadtune.pipeline.keys import Keys, RequestQueue
from loadtune.pipeline.readers import Plan, Reader
from loadtune.pipeline.stage import FetchedBatch, Stage
from loadtune.records.config import Config
from loadtune.system import torch_internals
from loadtune.system.clock import perf_counter
from loadtune.system.process import hangs
from loadtune.system.process.failures import ReaderLost
from loadtune.system.process.workers import NOTHING, POLL_SECONDS, OutOfTime
from loadtune.system.stopwatch import Stopwatch

# As long as the stock loader gives one worker to stop.
GRACE_SECONDS = 5.0
# The cause of a loss that may be a hang, or only cold storage.
STALL = "stall"


class Timeouts(NamedTuple):
    """How long a batch may take, how much longer each worker's first, and when all must end.

    Workers that use no CPU are waited for only `idle_seconds`.
    """

    seconds: float = math.inf
    starting: float = 0.0
    deadline: float = math.inf
    idle_seconds: float = math.inf


class PersistentReader(torch_internals.PersistentSlot):
    """Holds a loader's persistent workers between epochs."""

    def __init__(self) -> None:
        self._held: dict[Config, Reader] = {}
        # torch's own iterator, for an iterable dataset. It ends its workers when it is dropped.
        self.stock: list[Any] = []
        self._pid = os.getpid()

    def take(self, config: Config) -> Reader | None:
        reader = self._held.pop(config, None)
        self.clear()
        return reader

    def put(self, config: Config, reader: Reader) -> None:
        self.clear()
        self._held[config] = reader

    def clear(self) -> None:
        self.stock.clear()
        if self._held and self._pid == os.getpid():
            self._held.popitem()[1].close(GRACE_SECONDS)

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # By then multiprocessing has ended the workers, and modules may be gone.
        if not is_exiting():
            self.clear()


class Transport(Stage):
    """Delivers what one reader fetches."""

    def __init__(self, keys: Keys, plan: Plan, timeouts: Timeouts, kept: PersistentReader) -> None:
        self.plan = plan
        self.timeouts = timeouts
        self.feed = RequestQueue(keys)
        self._kept = kept
        self.on_start: Callable[[Config, float], None] = lambda config, began: None
        self._reader: Reader | None = None
        self._delivered = 0
        self._is_closed = False
        self._began_held = False

    def start(self) -> None:
        """After an error, it can be started again."""
        began = perf_counter()
        plan = self.plan
        keys = self.feed.keys
        kept = self._kept.take(self.plan.config)
        self._reader = kept or plan.reader(plan, keys.reader_seed())
        self._began_held = keys.is_held
        try:
            self._reader.begin(self.feed)
        except BaseException:
            self.abandon(0.0)
            self.feed = RequestQueue(keys)
            self._is_closed = False
            raise
        if kept is None:
            self.on_start(plan.config, began)

    def __next__(self) -> FetchedBatch:
        if self._reader is None and not self._is_closed:
            self.start()
        if self._reader is None:
            raise StopIteration
        if self._began_held:
            self._began_held = False
            self._reader.hand_out()
        plan = self.plan
        limit, starting, deadline, idle_seconds = self.timeouts
        limit += starting if self._delivered < plan.config.num_workers else 0.0
        now = perf_counter()
        until = min(now + limit, deadline)
        idle = hangs.IdleWatch(self._reader.pids)
        while (fetched := self._reader.take(max(0.0, min(POLL_SECONDS, until - now)))) is NOTHING:
            if (now := perf_counter()) > deadline:
                raise OutOfTime
            if now > until:
                message = f"DataLoader timed out after {limit:.4g} seconds, in which no batch came"
                raise ReaderLost(message + self._location(", and a worker stood"), "hang")
            if idle_seconds < math.inf and idle.idle_seconds() > idle_seconds:
                raise ReaderLost(f"a worker hangs{self._location('')}", STALL)
        request = self.feed.outstanding.pop(fetched.number, None)
        fetched.keys = None if request is None else request.keys
        fetched.config = plan.config
        fetched.looks_ahead = plan.looks_ahead
        self._delivered += 1
        return fetched

    def _location(self, opening: str) -> str:
        """The user's own workers cannot be asked."""
        location = hangs.waiting_location(self._reader.pids) if self._reader else ""
        return location and opening + location

    def is_ready(self) -> bool:
        return self._reader is not None and self._reader.is_ready()

    def is_stale(self) -> bool:
        return self._reader is not None and self._reader.is_stale()

    def close(self) -> None:
        if self._reader is not None and self.plan.keeps_reader and self._reader.end_epoch():
            self._kept.put(self.plan.config, self._reader)
            self._reader = None
        self.abandon(GRACE_SECONDS)

    def abandon(self, grace: float) -> None:
        """Ends the reader, and gives back the requests that it had not delivered."""
        reader = self._reader
        self._reader = None
        self._is_closed = True
        self.feed.give_back()
        if reader is not None:
            reader.close(grace)


class StockTransport(Stage):
    """torch's own iterator, unchanged: for iterable datasets, and loaders that are only watched."""

    def __init__(self, iterator: Iterator[Any], plan: Plan) -> None:
        self._iterator = iterator
        self._plan = plan
        self._drawn = 0
        # While a tokenizer's threads work, the loop's own waits, but not for storage.
        self._stopwatch = Stopwatch(alone=True)

    def __next__(self) -> FetchedBatch:
        self._stopwatch.start()
        fetched = FetchedBatch(self._drawn, next(self._iterator), self._stopwatch.stop())
        fetched.config = self._plan.config
        fetched.looks_ahead = self._plan.looks_ahead
        self._drawn += 1
        return fetched

    def is_ready(self) -> bool:
        return bool(torch_internals.arrived_next(self._iterator))

    def is_stale(self) -> bool:
        return False

    def close(self) -> None:
        """torch ends its own workers, once nothing holds their iterator."""
