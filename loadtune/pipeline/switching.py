"""A transport that can change readers between any two batches, and survives one that fails."""

import math
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple, Protocol

from loadtune.pipeline.events import EventQueue, ReaderFailed, ReaderStarted
from loadtune.pipeline.keys import Keys
from loadtune.pipeline.readers.reader import Plan
from loadtune.pipeline.readers.session import GRACE_SECONDS, PersistentReader
from loadtune.pipeline.stage import FetchedBatch, Stage
from loadtune.pipeline.transport import STALL, Timeouts, Transport
from loadtune.records.config import Config, label, readers
from loadtune.records.errors import cause_of
from loadtune.records.log import log
from loadtune.system.clock import perf_counter
from loadtune.system.process.failures import describe_loss

# Generous, since a reader wrongly taken for hung is never tried again.
_LEAST_TIMEOUT_SECONDS = 30.0
_SPAWNING_SECONDS = 120.0
_TIMEOUT_IN_BATCHES = 20
# Idle workers are left much sooner, since reading the same batch in the loop's process tells
# whether they hung. They did if that takes less than `_QUICK_SHARE` of this, twice in a row.
_LEAST_IDLE_SECONDS = 1.9
_QUICK_SHARE = 0.25
_STALLS_IN_A_HANG = 2


class Settings(NamedTuple):
    """What a loader is to run."""

    config: Config
    # Settings that are trusted: their failures are the user's to see.
    fallback: Config
    # How many more batches the earlier readers are to deliver while these start.
    lead: int = 0
    # Goes up by one each time that the batches already queued must be dropped.
    discards: int = 0


class ReaderHistory:
    """Tells a reader that hangs from one that is slow, by a loader's earlier batches."""

    def __init__(self, slowest: float = 0.0) -> None:
        # The longest that making a batch has taken.
        self.slowest = slowest
        self._stalls = 0

    def timeouts_for(self, plan: Plan, fallback: Config) -> Timeouts:
        """The timeouts for a reader that the user did not ask for."""
        usual = _TIMEOUT_IN_BATCHES * self.slowest
        seconds = max(_LEAST_TIMEOUT_SECONDS, usual)
        if plan.source.method != "fork":
            return Timeouts(seconds, _SPAWNING_SECONDS)
        if plan.config.num_workers and not fallback.num_workers:
            return Timeouts(seconds, idle_seconds=max(_LEAST_IDLE_SECONDS, usual))
        return Timeouts(seconds)

    def note_stall(self, seconds: float) -> bool:
        """Takes the time for a batch that idle workers had owed. Returns whether they hung."""
        is_quick = seconds < _QUICK_SHARE * _LEAST_IDLE_SECONDS
        self._stalls = self._stalls + 1 if is_quick else 0
        return self._stalls >= _STALLS_IN_A_HANG


class EpochControl(Protocol):
    """All that an epoch's transport sees of the loader's supervisor."""

    events: EventQueue
    history: ReaderHistory

    def settings(self) -> Settings:
        """The same object for as long as nothing has changed."""

    def plan(self, config: Config) -> Plan: ...

    def stop_other_reads(self, since: float) -> bool:
        """Ends whatever else of loadtune's reads the data. True if that ran after `since`."""


class _Suspect(NamedTuple):
    """A failure, and the number of the batch that will show whether the settings caused it."""

    failure: ReaderFailed
    number: int


class SwitchingTransport(Stage):
    """Follows the supervisor's settings. A batch that fails is made again under the fallback."""

    def __init__(
        self, keys: Keys, control: EpochControl, timeouts: Timeouts, kept: PersistentReader
    ) -> None:
        self._keys = keys
        self._control = control
        self._timeouts = timeouts
        self._kept = kept
        self._settings = control.settings()
        self._discards = self._settings.discards
        # Set after a failure: the fallback runs until there are new settings.
        self._has_fallen_back = False
        self._running: deque[Transport] = deque()
        # Those that ran beside another, which may be why one fails.
        self._overlapped: set[Transport] = set()
        self._suspect: _Suspect | None = None
        self._has_restarted = False
        self._add(self._settings.config)

    def __next__(self) -> FetchedBatch:
        if self._has_more() and self.is_stale():
            self.recall()
        self._read_settings()
        if self._running and self._suspect is None:
            self._follow_settings()
        while self._running:
            transport = self._running[0]
            try:
                fetched = self._take(transport)
            except StopIteration:
                self._retire_first()
            except Exception as error:
                if not self._recover(transport, error):
                    raise
            else:
                if fetched.failure is None or self._is_users_own(transport, fetched):
                    self._note_delivery(fetched)
                    return fetched
                self._put_back([fetched])
                failure = fetched.failure
                self._fall_back(transport, str(failure), cause_of(failure.error), fetched.number)
        raise StopIteration

    def is_ready(self) -> bool:
        return bool(self._running) and self._running[0].is_ready()

    def is_stale(self) -> bool:
        return any(map(Transport.is_stale, self._running))

    def recall(self, taken: Sequence[FetchedBatch] = ()) -> None:
        self._abandon_all(0.0)
        self._put_back(taken)
        self._read_settings()
        self._discards = self._settings.discards
        self._has_fallen_back = True
        self._suspect = None
        self._add(self._settings.fallback)

    def close(self) -> None:
        with ExitStack() as stack:
            # The supervisor has yet to hear of what the last batch has shown.
            stack.callback(self._read_settings)
            # Only the newest reader may be kept for the next epoch.
            if self._running:
                stack.callback(self._running.pop().close)
            stack.callback(self._abandon_all, 0.0)
            self._abandon_all(GRACE_SECONDS)

    def _read_settings(self) -> None:
        settings = self._control.settings()
        if settings is not self._settings:
            self._settings = settings
            self._has_fallen_back = False

    def _wanted_config(self) -> Config:
        return self._settings.fallback if self._has_fallen_back else self._settings.config

    def _follow_settings(self) -> None:
        if self._settings.discards != self._discards:
            self.recall()
            return
        config = self._wanted_config()
        last = self._running[-1]
        if config is last.plan.config or config == last.plan.config or self._keys.peek() is None:
            return
        # New workers cannot be forked until threads have ended, so those get no lead.
        last.requests.cut(0 if last.plan.config.threads else self._settings.lead)
        if self._keys.peek() is not None:
            self._add(config)

    def _add(self, config: Config) -> None:
        """Queues a reader for `config`. Workers start while the old ones finish their requests."""
        transport = Transport(self._keys, self._control.plan(config), self._timeouts, self._kept)
        # Forking beside running threads could copy a lock that one of them holds.
        has_threads = any(other.plan.config.threads for other in self._running)
        busy = [other for other in self._running if other.requests.owes]
        self._running.append(transport)
        if has_threads or (busy and not config.num_workers):
            return
        if busy:
            self._overlapped.update((*busy, transport))
        try:
            self._start(transport)
        except Exception as error:
            if not self._recover(transport, error):
                raise

    def _start(self, transport: Transport) -> None:
        began = perf_counter()
        if transport.start():
            event = ReaderStarted(transport.plan.config, began, perf_counter() - began)
            self._control.events.append(event)

    def _take(self, transport: Transport) -> FetchedBatch:
        if transport.needs_start:
            self._start(transport)
        plan = transport.plan
        fallback = self._settings.fallback
        is_added = readers(plan.config) > 0 and plan.config != fallback
        if is_added and self._timeouts.seconds == math.inf:
            transport.timeouts = self._control.history.timeouts_for(plan, fallback)
        return next(transport)

    def _retire_first(self) -> None:
        transport = self._running.popleft()
        if self._running:
            transport.abandon(GRACE_SECONDS)
            return
        transport.close()
        # The sampler may have had to wait for the loop.
        has_more = self._keys.peek() is not None
        self._read_settings()
        if has_more:
            self._add(self._wanted_config())

    def _note_delivery(self, fetched: FetchedBatch) -> None:
        history = self._control.history
        suspect = self._suspect
        if suspect is not None and suspect.number == fetched.number:
            self._suspect = None
            if fetched.failure is None:
                self._blame(suspect.failure, fetched.cost.seconds)
        history.slowest = max(history.slowest, fetched.cost.seconds)
        self._has_restarted = False

    def _blame(self, failure: ReaderFailed, seconds: float) -> None:
        """Reports a failure, now that the fallback has made the same batch in `seconds`."""
        if failure.cause == STALL:
            if not self._control.history.note_stall(seconds):
                # The storage was cold, or may just have woken. The same settings start again.
                return
            failure = failure._replace(cause="hang")
        self._has_fallen_back = True
        self._control.events.append(failure)

    def _has_more(self) -> bool:
        return any(each.requests.owes or not each.requests.is_cut for each in self._running)

    def _put_back(self, batches: Sequence[FetchedBatch]) -> None:
        self._keys.put_back(self._keys.request(each.number, each.keys) for each in batches)

    def _is_users_own(self, transport: Transport, failed: FetchedBatch) -> bool:
        """Whether a batch's failure would have come without loadtune too."""
        self._read_settings()
        # Storage may have refused it only because the screen was reading too.
        had_company = self._control.stop_other_reads(failed.cost.began)
        return not had_company and self._is_trusted(transport)

    def _is_trusted(self, transport: Transport) -> bool:
        is_fallback = transport.plan.config == self._settings.fallback
        return is_fallback and transport not in self._overlapped

    def _recover(self, transport: Transport, error: Exception) -> bool:
        """Falls back after a reader's error. Returns False if the error is the user's to see."""
        self._read_settings()
        plan = transport.plan
        if self._is_trusted(transport):
            # Where the user's own settings were unsafe, even these workers are loadtune's.
            if plan.is_asked_for or not plan.config.num_workers or self._has_restarted:
                return False
            self._has_restarted = True
        self._fall_back(transport, *describe_loss(error))
        return True

    def _fall_back(
        self, failed: Transport, reason: str, cause: str | None, number: int | None = None
    ) -> None:
        """Ends all readers, and starts the fallback.

        `number` is given for a batch that failed in a reader that still works.
        """
        fallback = self._settings.fallback
        log.debug("Back to %s: with %s, %s", label(fallback), label(failed.plan.config), reason)
        configs = [each.plan.config for each in (failed, *self._running)]
        culprits = [config for config in configs if config != fallback]
        self._abandon_all(0.0 if number is None else GRACE_SECONDS)
        upcoming = self._keys.peek() if culprits else None
        if upcoming is not None:
            failure = ReaderFailed(culprits[0], reason, cause)
            self._suspect = _Suspect(failure, upcoming.number if number is None else number)
        self._add(fallback)

    def _abandon_all(self, grace: float) -> None:
        while self._running:
            self._running.popleft().abandon(grace)
