"""One timed pass: a whole epoch, or enough of one to stand for it."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from loadtune.loader.pools import Pool
from loadtune.loader.tally import Tally, round_of, warm_up_batches
from loadtune.loader.tasks import Feed, Tasks
from loadtune.loader.to_device import OnDevice
from loadtune.probe.training import Training
from loadtune.records.config import Config, batches_in_flight, readers
from loadtune.records.record import Trial
from loadtune.search.statistics import TIE, relative_error
from loadtune.system import devices
from loadtune.system.failure import Failure
from loadtune.system.gpu import IdleMeter, Nvml
from loadtune.system.parcel import Parcel
from loadtune.system.workers import NOTHING, POLL_SECONDS, OutOfTime

SHORTEST_SECONDS = 0.25
_LONGEST_SECONDS = 0.7
_CHECK_SECONDS = 0.03
_HOPELESS = 3.0
_CHEAP_SECONDS = 0.15


class BatchFailed(Exception):
    def __init__(self, failure: Failure, keys: Any) -> None:
        super().__init__(str(failure))
        self.failure, self.keys = failure, keys


class Hung(Exception):
    pass


@dataclass(frozen=True)
class Rules:
    training: Training
    epoch_batches: int
    iterable: bool
    deadline: float
    # How long a worker may take over its first batch, and over any other.
    first_patience: float
    patience: float
    # The pace of the best trial so far, in seconds per batch.
    best_pace: float = math.inf
    step_uses_cpu: bool = True
    # Whether a short window could miss the batches that cost most.
    uneven: bool = False
    nvml: Nvml | None = None


def take_parcel(pool: Pool, feed: Feed, patience: float, deadline: float) -> tuple[Parcel, Any]:
    """The next good parcel with its keys."""
    began = time.perf_counter()
    while (parcel := pool.take(POLL_SECONDS)) is NOTHING:
        if time.perf_counter() > deadline:
            raise OutOfTime
        if time.perf_counter() - began > patience:
            raise Hung(f"no batch came for {patience:.0f} s")
    task = feed.outstanding.pop(parcel.position, None)
    keys = None if task is None else task.keys
    if parcel.failure is not None:
        raise BatchFailed(parcel.failure, keys)
    return parcel, keys


@dataclass
class Pass:
    rules: Rules
    pool: Pool
    config: Config
    items: Iterator[Any]
    # Every batch of an epoch was made.
    whole: bool = True
    read: list[Any] = field(default_factory=list)
    starts: dict[int, float] = field(default_factory=dict)
    shares: Counter[int] = field(default_factory=Counter)
    own_cpu: float = 0.0
    gpu_utilisation: float | None = None

    def run(self) -> "Pass":
        config, device = self.config, self.rules.training.device
        self.tally = Tally(config)
        self._tasks = Tasks(self.items)
        self._feed = Feed(self._tasks)
        self._first, self._unit = warm_up_batches(config), round_of(config)
        self._last: int | None = None
        self._arrived: list[Parcel] = []
        self._meter = IdleMeter(device) if devices.has_streams(device) else None
        self._off_clock: list[float] = []
        self.began = self._next_check = self._window_began = time.perf_counter()
        self.pool.begin(self._feed, None)
        self.opening = time.perf_counter() - self.began
        self._train(OnDevice(self._batches(), device, lambda: config.device_prefetch))
        if self._tasks.sampler_error is not None:
            raise self._tasks.sampler_error
        # A second look at the samples of a first pass ends long before an epoch would.
        self.whole &= self.rules.iterable or len(self.tally) >= self.rules.epoch_batches
        return self

    def epoch_seconds(self, closing: float) -> float:
        """What was run, and the rest of the epoch at its steady pace."""
        made, epoch = len(self.tally), self.rules.epoch_batches
        seconds = self.opening + self.tally.seconds + closing
        steady = self.as_trial().steady_seconds or 0.0
        if not readers(self.config) and made > 2 and not self.rules.uneven:
            # After the probe's own forks, this process pays to write to its memory again.
            seconds -= max(0.0, self.tally.waits[0] + self.tally.steps[0] - steady)
        return seconds * epoch / made if self.whole else seconds + (epoch - made) * steady

    def as_trial(self) -> Trial:
        made = len(self.tally)
        first, last = self._first, self._last or made
        if last - first < self._unit:
            first = 0
        trial = self.tally.as_trial(first, last, self._unit)
        idle = None
        if self._meter is not None:
            idle = self._meter.idle_share(first, last, max(0.0, sum(self._off_clock[first:last])))
        return replace(
            trial, whole_epoch=self.whole, gpu_idle=idle, gpu_utilisation=self.gpu_utilisation
        )

    def _batches(self) -> Iterator[Any]:
        rules = self.rules
        while not rules.iterable or len(self._arrived) < rules.epoch_batches:
            started = len(self._arrived) >= self._unit
            patience = rules.patience if started else rules.first_patience
            try:
                parcel, keys = take_parcel(self.pool, self._feed, patience, rules.deadline)
            except StopIteration:
                return
            self.read.append(keys)
            self.starts.setdefault(parcel.worker, parcel.cost.began)
            self.shares[parcel.worker] += 1
            self._arrived.append(Parcel(parcel.position, None, parcel.cost))
            yield parcel.batch

    def _train(self, batches: Iterator[Any]) -> None:
        training, tally, pool, meter = self.rules.training, self.tally, self.pool, self._meter
        device, stands_in = training.device, hasattr(pool, "off_clock")
        cpu_at_start = time.process_time()
        while True:
            if meter is not None:
                meter.mark()
            off_clock = getattr(pool, "off_clock", 0.0)
            thread, asked = time.thread_time(), time.perf_counter()
            batch = next(batches, NOTHING)
            got, receive = time.perf_counter(), time.thread_time() - thread
            if batch is NOTHING:
                break
            if meter is not None:
                meter.mark()
            off_clock = getattr(pool, "off_clock", 0.0) - off_clock
            cpu = time.process_time() if stands_in else 0.0
            training.train(batch)
            if len(tally) + 1 == self._first:
                devices.synchronize(device)
                self._window_began = time.perf_counter()
            now = time.perf_counter()
            cost = self._arrived[len(tally)].cost
            self.own_cpu += time.process_time() - cpu + cost.cpu if stands_in else 0.0
            self._off_clock.append(off_clock)
            tally.add(max(0.0, got - asked - off_clock), now - got, receive, cost)
            if now > self._next_check and self._should_stop(now):
                break
        self._synchronize()
        if not stands_in:
            self.own_cpu = time.process_time() - cpu_at_start

    def _synchronize(self) -> None:
        """Work still queued on the device belongs to the steps so far."""
        began = time.perf_counter()
        if self.rules.nvml is not None:
            self.gpu_utilisation = self.rules.nvml.utilisation()
        devices.synchronize(self.rules.training.device)
        if self.tally.steps:
            self.tally.steps[-1] += time.perf_counter() - began

    def _should_stop(self, now: float) -> bool:
        """Cuts the feed once the window will be long enough. True to stop training at once."""
        rules, tally, unit = self.rules, self.tally, self._unit
        if now > rules.deadline:
            raise OutOfTime
        if not self.whole or len(tally) % unit:
            return False
        self._next_check = now + _CHECK_SECONDS
        queued = 0 if rules.iterable else len(self._feed.outstanding)
        recent = tally.costs[-max(unit, 4) :]
        making = fmean(cost.seconds for cost in recent)
        step = fmean(tally.steps[-8:])
        pace = max(step, making / unit) if self.config.num_workers else tally.seconds / len(tally)
        # While the queue drains, workers fall idle. That speeds up only a step that needs the CPU.
        busy = fmean(cost.cpu for cost in recent) > 0.1 * making
        drain_counts = self.config.num_workers > 0 and not (rules.step_uses_cpu and busy)
        ahead = queued if drain_counts else 0
        count = len(tally) + ahead - self._first
        seconds = (
            count * pace if len(tally) < self._first else now - self._window_began + ahead * pace
        )
        # A child that reads ahead runs the real clock faster than the trial's.
        seconds = min(seconds, 3 * count * pace)
        if count < unit * (1 if making > SHORTEST_SECONDS / 2 and unit > 1 else 2):
            return False
        if not self._is_long_enough(seconds):
            return False
        if (rules.epoch_batches - len(tally) - queued) * pace < _CHEAP_SECONDS:
            return False
        self.whole, self._feed.is_cut = False, True
        if drain_counts and not rules.iterable:
            return False
        self._synchronize()
        self._last = len(tally)
        return rules.iterable or batches_in_flight(self.config) * step > _CHEAP_SECONDS

    def _is_long_enough(self, seconds: float) -> bool:
        if seconds > _LONGEST_SECONDS:
            return True
        if seconds < SHORTEST_SECONDS / 2 or self.rules.uneven:
            return False
        windows = self.tally.windows(self._first, len(self.tally), self._unit)
        if len(windows) >= 2 and min(windows) > _HOPELESS * self.rules.best_pace:
            return True
        steady = len(windows) < 2 or relative_error(windows) < TIE
        return seconds > SHORTEST_SECONDS and steady
