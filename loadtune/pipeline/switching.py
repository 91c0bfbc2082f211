"""A transport that can change readers between any two batches, and survives one that fails."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

from loadtune.pipeline.keys import Keys
from loadtune.pipeline.readers import Plan
from loadtune.pipeline.stage import FetchedBatch, Stage
from loadtune.pipeline.transport import GRACE_SECONDS, STALL, PersistentReader, Timeouts, Transport
from loadtune.records.config import Config, label, readers
from loadtune.records.log import log
from loadtune.system.process.failures import describe_loss

# Generous, since a reader wrongly taken for hung is never tried again.
_LEAST_PATIENCE_SECONDS = 30.0
_SPAWNING_SECONDS = 120.0
_PATIENCE_IN_BATCHES = 20
# Idle workers are left much sooner, for reading the same batch in the loop's process tells whether
# they hung. They did if that takes less than the second figure, twice over.
_LEAST_IDLE_SECONDS = 1.9
_QUICK_SHARE = 0.25


@dataclass
class Pace:
    """What a loader knows of its batches, from one epoch to the next."""

    # The longest that making one has taken.
    slowest: float = 0.0
    # How often idle workers owed a batch that was then quick to make.
    stalls: int = 0


class _Suspect(NamedTuple):
    """Settings that failed, and the batch that will show whether they were at fault."""

    config: Config
    reason: str
    cause: str | None
    number: int


@dataclass
class Switch:
    """The settings that an epoch is to run. A tuner may change them between any two batches."""

    config: Config
    # Settings that are trusted: their failures are the user's to see.
    home: Config
    plan_for: Callable[[Config], Plan]
    # Hears of a new reader with the time that it was opened, and of one that failed, with why and
    # its cause as in `Trial.cause`.
    on_start: Callable[[Config, float], None]
    on_failure: Callable[[Config, str, str | None], None]
    # Ends whatever else of loadtune's reads the data. True if that was running after a given time.
    make_way: Callable[[float], bool] = lambda since: False
    pace: Pace = field(default_factory=Pace)
    # Set when batches already queued may be wrong.
    discard: bool = False
    # How many more batches the present readers are to deliver while the next ones start.
    lead: int = 0


class SwitchingTransport(Stage):
    """Follows a switch. A batch that fails under untrusted settings is made again at `home`."""

    def __init__(self, keys: Keys, switch: Switch, timeouts: Timeouts, kept: PersistentReader):
        self._keys = keys
        self._switch = switch
        self._timeouts = timeouts
        self._kept = kept
        self._running: deque[Transport] = deque()
        # Those that ran beside another, which may be why one fails.
        self._overlapped: set[Transport] = set()
        self._suspect: _Suspect | None = None
        self._has_restarted = False
        self._add(switch.config)

    def __next__(self) -> FetchedBatch:
        if self._has_more() and self.is_stale():
            self.recall()
        if self._running and self._switch.config is not self._followed and self._suspect is None:
            self._follow(self._switch.config)
        while self._running:
            transport = self._running[0]
            is_ours = readers(transport.plan.config) and transport.plan.config != self._switch.home
            if self._timeouts.seconds == math.inf and is_ours:
                transport.timeouts = self._timeouts_for(transport.plan)
            try:
                fetched = next(transport)
            except StopIteration:
                self._running.popleft()
                transport.abandon(GRACE_SECONDS) if self._running else transport.close()
                if not self._running and self._keys.peek() is not None:
                    # The sampler had to wait for the loop.
                    self._add(self._switch.config)
            except Exception as error:
                self._fall_back_or_raise(transport, error)
            else:
                if fetched.failure is None or self._is_users_own(transport, fetched):
                    return self._delivered(fetched)
                self._put_back([fetched])
                self._fall_back(transport, str(fetched.failure), None, fetched.number)
        raise StopIteration

    def is_ready(self) -> bool:
        return bool(self._running) and self._running[0].is_ready()

    def is_stale(self) -> bool:
        return any(map(Transport.is_stale, self._running))

    def recall(self, taken: Sequence[FetchedBatch] = ()) -> None:
        self._abandon_all(0.0)
        self._put_back(taken)
        self._switch.config = self._switch.home
        self._switch.discard = False
        self._suspect = None
        self._add(self._switch.config)

    def close(self) -> None:
        with ExitStack() as stack:
            if self._running:
                stack.callback(self._running.pop().close)
            stack.callback(self._abandon_all, 0.0)
            self._abandon_all(GRACE_SECONDS)

    def _timeouts_for(self, plan: Plan) -> Timeouts:
        usual = _PATIENCE_IN_BATCHES * self._switch.pace.slowest
        seconds = max(_LEAST_PATIENCE_SECONDS, usual)
        if plan.source.method != "fork":
            return Timeouts(seconds, _SPAWNING_SECONDS)
        if plan.config.num_workers and not self._switch.home.num_workers:
            return Timeouts(seconds, idle_seconds=max(_LEAST_IDLE_SECONDS, usual))
        return Timeouts(seconds)

    def _delivered(self, fetched: FetchedBatch) -> FetchedBatch:
        pace = self._switch.pace
        suspect = self._suspect
        if suspect is not None and suspect.number == fetched.number:
            self._suspect = None
            if fetched.failure is None:
                self._judge(suspect, fetched.cost.seconds)
        pace.slowest = max(pace.slowest, fetched.cost.seconds)
        self._has_restarted = False
        return fetched

    def _judge(self, suspect: _Suspect, seconds: float) -> None:
        """The batch that `suspect` owed has been made at home, in `seconds`."""
        pace = self._switch.pace
        cause = suspect.cause
        if cause == STALL:
            is_quick = seconds < _QUICK_SHARE * _LEAST_IDLE_SECONDS
            pace.stalls = pace.stalls + 1 if is_quick else 0
            # The storage was cold, or may just have woken. The same settings are started again.
            if pace.stalls < 2:
                return
            cause = "hang"
        self._switch.config = self._switch.home
        self._switch.on_failure(suspect.config, suspect.reason, cause)

    def _has_more(self) -> bool:
        return any(each.feed.owes or not each.feed.is_cut for each in self._running)

    def _put_back(self, batches: Sequence[FetchedBatch]) -> None:
        self._keys.put_back(self._keys.request(each.number, each.keys) for each in batches)

    def _is_users_own(self, transport: Transport, failed: FetchedBatch) -> bool:
        """Storage may have refused it only because the screen was reading too."""
        return not self._switch.make_way(failed.cost.began) and self._is_trusted(transport)

    def _is_trusted(self, transport: Transport) -> bool:
        return transport not in self._overlapped and transport.plan.config == self._switch.home

    def _follow(self, config: Config) -> None:
        self._followed = config
        last = self._running[-1]
        if self._switch.discard:
            self.recall()
        elif config != last.plan.config and self._keys.peek() is not None:
            lead = self._switch.lead
            self._switch.lead = 0
            last.feed.cut(0 if last.plan.starts_threads else lead)
            if self._keys.peek() is not None:
                self._add(config)

    def _add(self, config: Config) -> None:
        transport = Transport(self._keys, self._switch.plan_for(config), self._timeouts, self._kept)
        # Forking beside running threads could copy a lock that one of them holds.
        has_threads = any(other.plan.starts_threads for other in self._running)
        busy = [other for other in self._running if other.feed.owes]
        self._running.append(transport)
        self._followed = config
        transport.on_start = self._switch.on_start
        if has_threads or (busy and not config.num_workers):
            return
        # New workers start while the old ones finish what they were given.
        self._overlapped.update((*busy, transport) if busy else ())
        try:
            transport.start()
        except Exception as error:
            self._fall_back_or_raise(transport, error)

    def _fall_back_or_raise(self, transport: Transport, error: Exception) -> None:
        plan = transport.plan
        if self._is_trusted(transport):
            # Where the user's own settings were unsafe, even these workers are loadtune's.
            if plan.is_asked_for or not plan.config.num_workers or self._has_restarted:
                raise error
            self._has_restarted = True
        self._fall_back(transport, *describe_loss(error))

    def _fall_back(
        self, failed: Transport, reason: str, cause: str | None, number: int | None = None
    ) -> None:
        """`number` is that of a batch that failed, in readers that still work."""
        home = self._switch.home
        log.debug("Back to %s: with %s, %s", label(home), label(failed.plan.config), reason)
        culprits = [t.plan.config for t in (failed, *self._running) if t.plan.config != home]
        self._abandon_all(0.0 if number is None else GRACE_SECONDS)
        if culprits and (upcoming := self._keys.peek()) is not None:
            number = upcoming.number if number is None else number
            self._suspect = _Suspect(culprits[0], reason, cause, number)
        self._add(home)

    def _abandon_all(self, grace: float) -> None:
        while self._running:
            self._running.popleft().abandon(grace)
