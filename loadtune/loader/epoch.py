"""One pass over a map-style dataset, which can change readers between any two batches."""

import os
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch

from loadtune.loader.pools import Pool, open_pool
from loadtune.loader.tasks import Feed, Tasks
from loadtune.records.config import Config
from loadtune.records.errors import describe_error
from loadtune.screen.source import Source
from loadtune.system.deaths import describe_loss
from loadtune.system.parcel import Parcel
from loadtune.system.workers import NOTHING

# As long as the stock loader gives one worker to stop.
_GRACE_SECONDS = 5.0
_LEAST_PATIENCE_SECONDS = 30.0
_PATIENCE_IN_BATCHES = 20


class Steering:
    """Tells an epoch which settings to run. This one never changes them."""

    def __init__(self, config: Config) -> None:
        self.config = config
        # Settings that are trusted: their failures are the user's to see.
        self.home = config
        # Set when batches already queued may be wrong.
        self.discard = False

    def before_batch(self, source: Source) -> None:
        """May change `config`."""

    def after_batch(self, config: Config, parcel: Parcel, keys: Any) -> None:
        """`config` made this batch."""

    def pool_started(self, config: Config, began: float) -> None:
        """A pool for `config` was opened at `began`."""

    def blame(self, config: Config, reason: str) -> None:
        """`config` failed on a batch that `home` then made."""
        self.config = self.home

    def epoch_ended(self, source: Source, complete: bool) -> None:
        """All workers but persistent ones have stopped."""


class Shelf:
    """Holds a loader's persistent workers between epochs."""

    def __init__(self) -> None:
        self._held: tuple[Config, Pool] | None = None
        self._pid = os.getpid()

    def take(self, config: Config) -> Pool | None:
        if self._held is None or self._held[0] != config:
            self.clear()
            return None
        pool, self._held = self._held[1], None
        return pool

    def put(self, config: Config, pool: Pool) -> None:
        self.clear()
        self._held = (config, pool)

    def clear(self) -> None:
        held, self._held = self._held, None
        if held is not None and self._pid == os.getpid():
            held[1].close(_GRACE_SECONDS)

    __del__ = clear


@dataclass(frozen=True)
class Setup:
    source: Source
    shelf: Shelf
    device: torch.device | None
    timeout: float
    seed: int
    length: int | None


@dataclass
class _Stretch:
    config: Config
    feed: Feed
    pool: Pool | None = None
    # Whether it has run with no other pool beside it.
    alone: bool = True


class Epoch:
    def __init__(self, setup: Setup, tasks: Tasks, steering: Steering) -> None:
        self._stretches: deque[_Stretch] = deque()
        self._setup, self._tasks, self._steering = setup, tasks, steering
        self._pid = os.getpid()
        self._delivered = 0
        self._slowest = 0.0
        self._suspect: tuple[Config, str, int] | None = None
        self._open = True
        # The sampler's first draw comes now, whatever the settings.
        tasks.peek()
        self._add_stretch(steering.config)

    def __iter__(self) -> "Epoch":
        return self

    def __len__(self) -> int:
        if self._setup.length is None:
            raise TypeError("the sampler has no len()")
        return self._setup.length

    def __next__(self) -> Any:
        if not self._open:
            raise StopIteration
        steering = self._steering
        steering.before_batch(self._setup.source)
        if steering.config is not self._stretches[-1].config and self._suspect is None:
            self._follow(steering.config)
        while self._stretches:
            stretch = self._stretches[0]
            try:
                parcel = self._take(stretch)
            except StopIteration:
                self._retire(self._stretches.popleft(), _GRACE_SECONDS)
                continue
            except Exception as error:
                if self._is_trusted(stretch):
                    raise
                self._fall_back(stretch, describe_loss(error)[0], grace=0.0)
                continue
            if parcel.failure is not None and not self._is_trusted(stretch):
                self._fall_back(stretch, str(parcel.failure), _GRACE_SECONDS, parcel.position)
                continue
            return self._deliver(stretch, parcel)
        self.close(complete=True)
        if self._tasks.sampler_error is not None:
            raise self._tasks.sampler_error
        raise StopIteration

    def is_ready(self) -> bool:
        """Whether the next batch has arrived."""
        pool = self._stretches[0].pool if self._stretches else None
        return pool is not None and pool.is_ready()

    def stop_steering(self) -> None:
        """A newer iterator has taken over the tuning. This one goes on with what it has."""
        steering = Steering(self._steering.config)
        steering.home, self._steering = self._steering.home, steering

    def close(self, complete: bool = False) -> None:
        if not self._open or self._pid != os.getpid():
            return
        self._open = False
        try:
            while self._stretches:
                self._retire(self._stretches.popleft(), _GRACE_SECONDS)
        finally:
            self._drop_stretches(grace=0.0)
        self._steering.epoch_ended(
            self._setup.source, complete or self._delivered == self._setup.length
        )

    __del__ = close

    def __reduce__(self) -> Any:
        raise NotImplementedError("a DataLoader's iterator cannot be pickled")

    def _deliver(self, stretch: _Stretch, parcel: Parcel) -> Any:
        task = stretch.feed.outstanding.pop(parcel.position)
        self._delivered += 1
        if self._suspect is not None and self._suspect[2] == parcel.position:
            (config, reason, _), self._suspect = self._suspect, None
            if parcel.failure is None:
                self._steering.blame(config, reason)
        if parcel.failure is not None:
            # A parcel that kept its exception would form a cycle, and keep the workers alive.
            raise parcel.take_error()
        if parcel.cost.seconds > self._slowest:
            self._slowest = parcel.cost.seconds
        self._steering.after_batch(stretch.config, parcel, task.keys)
        return parcel.batch

    def _take(self, stretch: _Stretch) -> Parcel:
        pool = stretch.pool or self._start(stretch)
        limit = self._setup.timeout if stretch.config.num_workers else 0
        if not limit and stretch.config is not self._steering.home:
            limit = max(_LEAST_PATIENCE_SECONDS, _PATIENCE_IN_BATCHES * self._slowest)
        while (parcel := pool.take(limit or 1.0)) is NOTHING:
            if limit and (self._setup.timeout or not self._is_trusted(stretch)):
                raise RuntimeError(f"DataLoader timed out after {limit:g} seconds")
        return parcel

    def _is_trusted(self, stretch: _Stretch) -> bool:
        return stretch.alone and stretch.config == self._steering.home

    def _start(self, stretch: _Stretch) -> Pool:
        setup, config, began = self._setup, stretch.config, time.perf_counter()
        kept = setup.shelf.take(config)
        stretch.pool = kept or open_pool(setup.source, config, setup.device, worker_seed=setup.seed)
        try:
            stretch.pool.begin(stretch.feed, setup.seed)
        except BaseException:
            stretch.pool.close()
            stretch.pool = None
            self._tasks.put_back(stretch.feed.outstanding.values())
            stretch.feed = Feed(self._tasks)
            raise
        if kept is None:
            self._steering.pool_started(config, began)
        return stretch.pool

    def _add_stretch(self, config: Config) -> None:
        stretch = _Stretch(config, Feed(self._tasks))
        self._stretches.append(stretch)
        # Forking beside running threads could copy a lock that one of them holds.
        if any(other.config.threads for other in self._stretches if other is not stretch):
            return
        busy = [other for other in self._stretches if other.feed.outstanding]
        if busy and not config.num_workers:
            return
        # New workers start while the old ones finish what they were given.
        for other in (*busy, stretch) if busy else ():
            other.alone = False
        try:
            self._start(stretch)
        except Exception as error:
            if self._is_trusted(stretch):
                raise
            self._fall_back(stretch, describe_error(error), grace=0.0)

    def _follow(self, config: Config) -> None:
        if self._steering.discard:
            self._steering.discard = False
            self._drop_stretches(grace=0.0)
            self._add_stretch(config)
        elif config == self._stretches[-1].config:
            self._stretches[-1].config = config
        elif self._tasks.peek() is not None:
            self._stretches[-1].feed.is_cut = True
            self._add_stretch(config)

    def _fall_back(
        self, stretch: _Stretch, reason: str, grace: float, position: int | None = None
    ) -> None:
        culprits = [
            s.config for s in (stretch, *self._stretches) if s.config != self._steering.home
        ]
        self._drop_stretches(grace)
        upcoming = self._tasks.peek()
        if culprits and upcoming is not None:
            self._suspect = (
                culprits[0],
                reason,
                upcoming.position if position is None else position,
            )
        self._add_stretch(self._steering.home)

    def _drop_stretches(self, grace: float) -> None:
        """Whatever they had not delivered is made again."""
        while self._stretches:
            stretch = self._stretches.popleft()
            self._tasks.put_back(stretch.feed.outstanding.values())
            if stretch.pool is not None:
                stretch.pool.close(grace)

    def _retire(self, stretch: _Stretch, grace: float) -> None:
        if stretch.pool is None:
            return
        if stretch.config.persistent_workers and not self._stretches:
            self._setup.shelf.put(stretch.config, stretch.pool)
        else:
            stretch.pool.close(grace)
