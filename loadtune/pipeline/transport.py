"""The stage that brings batches from where they are fetched to the loop's thread."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from loadtune.pipeline.hooks import Action
from loadtune.pipeline.keys import Keys, RequestQueue
from loadtune.pipeline.readers.reader import Plan, Seed
from loadtune.pipeline.readers.session import GRACE_SECONDS, PersistentReader, ReaderSession
from loadtune.pipeline.stage import NO_COST, FetchedBatch, Stage
from loadtune.records.config import Config
from loadtune.system import torch_internals
from loadtune.system.clock import perf_counter
from loadtune.system.process import hangs
from loadtune.system.process.failures import ReaderLost
from loadtune.system.process.workers import NOTHING, POLL_SECONDS, OutOfTime
from loadtune.system.stopwatch import Stopwatch

# The cause of a loss that may be a hang, or only cold storage.
STALL = "stall"


class Timeouts(NamedTuple):
    """How long the loop waits for a batch."""

    seconds: float = math.inf
    # How much longer each worker's first batch may take.
    starting: float = 0.0
    # The time at which all waiting ends.
    deadline: float = math.inf
    # How long it waits for workers that use no CPU.
    idle_seconds: float = math.inf


class Transport(Stage):
    """Delivers what one reader fetches in one epoch, and calls that reader's hooks.

    New workers are seeded from `keys`, unless a `seed` is given.
    """

    def __init__(
        self,
        keys: Keys,
        plan: Plan,
        timeouts: Timeouts,
        kept: PersistentReader,
        seed: Seed | None = None,
    ) -> None:
        self.plan = plan
        self.timeouts = timeouts
        self.requests = RequestQueue(keys, for_workers=plan.config.num_workers > 0)
        self._kept = kept
        self._seed = seed
        self._session: ReaderSession | None = None
        self._delivered = 0
        self._is_closed = False
        self._keys_were_held = False

    @property
    def needs_start(self) -> bool:
        return self._session is None and not self._is_closed

    def start(self) -> bool:
        """Begins the epoch, and returns whether that took a new reader. It can be retried."""
        keys = self.requests.keys
        kept = self._kept.take(self.plan.config)
        session = kept or ReaderSession(self.plan, self._seed or keys.reader_seed())
        self._session = session
        self._keys_were_held = keys.is_held
        try:
            session.start_epoch(self.requests)
        except BaseException:
            self.abandon(0.0)
            self.requests = RequestQueue(keys, for_workers=self.plan.config.num_workers > 0)
            self._is_closed = False
            raise
        return kept is None

    def __next__(self) -> FetchedBatch:
        if self.needs_start:
            self.start()
        session = self._session
        if session is None:
            raise StopIteration
        if self._keys_were_held:
            self._keys_were_held = False
            session.release_keys(self.requests)
        fetched = self._take_through_hooks(session) if session.hooks else self._take(session)
        request = self.requests.outstanding.pop(fetched.number, None)
        fetched.keys = None if request is None else request.keys
        fetched.config = self.plan.config
        self._delivered += 1
        session.has_delivered = True
        return fetched

    def is_ready(self) -> bool:
        session = self._session
        if (
            session is None
            or session.reader is None
            or session.request_source.has_ended(self.requests)
        ):
            return False
        return session.reader.is_ready()

    def is_stale(self) -> bool:
        return self._session is not None and any(hook.is_stale() for hook in self._session.hooks)

    def close(self) -> None:
        session = self._session
        if session is not None and self.plan.keeps_reader and session.end_epoch(self.requests):
            self._kept.put(self.plan.config, session)
            self._session = None
        self.abandon(GRACE_SECONDS)

    def abandon(self, grace: float) -> None:
        """Ends the reader, and gives back the requests that it had not delivered."""
        session = self._session
        self._session = None
        self._is_closed = True
        self.requests.give_back()
        if session is not None:
            session.close(grace)

    def _take_through_hooks(self, session: ReaderSession) -> FetchedBatch:
        while True:
            for hook in session.hooks:
                hook.before_batch()
            try:
                fetched = self._take(session)
            except StopIteration:
                raise
            except Exception:
                for hook in session.hooks:
                    hook.on_error()
                raise
            action = max(hook.on_batch(fetched, self.requests) for hook in session.hooks)
            if action is not Action.RESTART:
                return fetched
            session.restart(self.requests)

    def _take(self, session: ReaderSession) -> FetchedBatch:
        """Waits for the reader's next batch, within the timeouts."""
        reader = session.reader
        assert reader is not None
        if session.request_source.has_ended(self.requests):
            session.request_source.after_last_batch(reader, self.requests)
            raise StopIteration
        timeouts = self.timeouts
        limit = timeouts.seconds
        if self._delivered < self.plan.config.num_workers:
            limit += timeouts.starting
        now = perf_counter()
        until = min(now + limit, timeouts.deadline)
        idle = hangs.IdleWatch(reader.pids)
        while True:
            if self.requests.send_error is not None:
                raise ReaderLost(f"a worker cannot be sent its keys: {self.requests.send_error}")
            fetched = reader.take(max(0.0, min(POLL_SECONDS, until - now)))
            if fetched is not NOTHING:
                return fetched
            now = perf_counter()
            if now > timeouts.deadline:
                raise OutOfTime
            if now > until:
                message = f"DataLoader timed out after {limit:.4g} seconds, in which no batch came"
                # The user's own workers cannot be asked where they stand.
                if location := hangs.waiting_location(reader.pids):
                    message += f", and a worker stood{location}"
                raise ReaderLost(message, "hang")
            if timeouts.idle_seconds < math.inf and idle.idle_seconds() > timeouts.idle_seconds:
                raise ReaderLost(f"a worker hangs{hangs.waiting_location(reader.pids)}", STALL)


class StockTransport(Stage):
    """Runs torch's own iterator: for an iterable dataset, or a loader that is only watched."""

    def __init__(self, iterator: Iterator[Any], config: Config) -> None:
        self._iterator = iterator
        self._config = config
        self._delivered = 0
        # While a tokenizer's threads work, the loop's own waits, but not for storage.
        self._stopwatch = Stopwatch(alone=True)

    def __next__(self) -> FetchedBatch:
        self._stopwatch.start()
        fetched = self._take()
        fetched.cost = self._stopwatch.stop()
        fetched.number = self._delivered
        fetched.config = self._config
        self._delivered += 1
        return fetched

    def is_ready(self) -> bool:
        return bool(torch_internals.arrived_next(self._iterator))

    def is_stale(self) -> bool:
        return False

    def close(self) -> None:
        """Does nothing: torch ends its own workers, once nothing holds their iterator."""

    def _take(self) -> FetchedBatch:
        return FetchedBatch(0, next(self._iterator), NO_COST)
