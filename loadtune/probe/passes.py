"""One timed pass: a whole epoch, or enough of one to stand for it."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from loadtune.loader.pools import Pool
from loadtune.loader.tally import Tally, round_of
from loadtune.loader.tasks import Feed, Tasks
from loadtune.loader.to_device import CopyStream, OnDevice
from loadtune.probe.training import Training
from loadtune.records.config import Config, readers
from loadtune.records.record import Trial
from loadtune.search.epoch_shape import Rounds
from loadtune.search.statistics import SHORTEST_WINDOW_SECONDS, TIE, relative_error
from loadtune.system import devices
from loadtune.system.deaths import ReaderLost
from loadtune.system.failure import Failure
from loadtune.system.gpu_timing import StepSpans
from loadtune.system.parcel import Parcel
from loadtune.system.workers import NOTHING, POLL_SECONDS, OutOfTime

_LONGEST_SECONDS = 0.7
_CHECK_SECONDS = 0.03
_HOPELESS = 3.0
_CHEAP_SECONDS = 0.15
# Workers that make batches this many times faster than the loop takes them are plainly ahead.
_FAR_AHEAD = 2.0


class BatchFailed(Exception):
    """The dataset raised for `keys`."""

    def __init__(self, failure: Failure, keys: Any) -> None:
        super().__init__(str(failure))
        self.failure, self.keys = failure, keys


@dataclass(frozen=True)
class Rules:
    """What a pass trains, and when it may or must stop."""

    training: Training
    stream: CopyStream
    epoch_batches: int
    iterable: bool
    deadline: float
    # How long a worker may take over its first batch, and over any other.
    first_patience: float
    patience: float
    # Expected seconds for the step with its copy, and for one worker alone to make a batch.
    step: float
    making: float
    # How long an accelerator works on after the host has queued a step.
    slack: float = 0.0
    # The pace of the best trial so far, in seconds per batch.
    best_pace: float = math.inf
    # Whether a short window could miss the batches that cost most.
    uneven: bool = False


def take_parcel(pool: Pool, feed: Feed, patience: float, deadline: float) -> tuple[Parcel, Any]:
    """The next good parcel with its keys."""
    now = began = time.perf_counter()
    while (parcel := pool.take(max(0.0, min(POLL_SECONDS, deadline - now)))) is NOTHING:
        if (now := time.perf_counter()) > deadline:
            raise OutOfTime
        if now - began > patience:
            raise ReaderLost(f"no batch came for {patience:.0f} s", "hang")
    task = feed.outstanding.pop(parcel.position, None)
    keys = None if task is None else task.keys
    if parcel.failure is not None:
        raise BatchFailed(parcel.failure, keys)
    if time.perf_counter() > deadline:
        # A reader in this process gives up its batch at the deadline.
        raise OutOfTime
    return parcel, keys


@dataclass
class Pass:
    """Warms up on the workers' first round of batches, then times a window of whole rounds."""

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

    def run(self) -> "Pass":
        rules, device = self.rules, self.rules.training.device
        self.tally, self._tasks = Tally(self.config), Tasks(self.items)
        self.feed = Feed(self._tasks)
        # The window starts at batch `_first`, and grows by `_unit`.
        self._first, self._unit = 0, round_of(self.config)
        self._arrived: list[Parcel] = []
        self._spans = StepSpans(device) if devices.has_streams(device) else None
        self.began = self._next_check = self._window_began = time.perf_counter()
        self.pool.begin(self.feed, None)
        self._opening = time.perf_counter() - self.began
        try:
            self._train(OnDevice(self._batches(), rules.stream, self._looks_ahead))
            if time.perf_counter() > rules.deadline and rules.iterable:
                raise OutOfTime
        except OutOfTime:
            # One round says much more than none.
            if len(self.tally) < (self._unit if self.config.num_workers else 2):
                raise
            self.whole = False
        self._synchronize()
        self.feed.is_cut = True
        if self._tasks.sampler_error is not None:
            raise self._tasks.sampler_error
        # A second look at the samples of a first pass ends long before an epoch would.
        self.whole &= rules.iterable or len(self.tally) >= rules.epoch_batches
        return self

    @property
    def lead_in(self) -> float:
        """From `iter()` to the first batch."""
        return self._opening + self.tally.waits[0]

    def epoch_seconds(self) -> float:
        """What was run, and the rest of the epoch at its steady pace."""
        tally, epoch = self.tally, self.rules.epoch_batches
        made, seconds = len(tally), self._opening + tally.seconds
        if not readers(self.config) and made > 1 and not self.rules.uneven:
            # After the probe's own forks, this process pays to write to its memory again.
            seconds -= max(0.0, tally.waits[0] + tally.steps[0] - self._pace() - self.rules.slack)
        if self.whole:
            return seconds * epoch / made
        rounds = self._rounds()
        return seconds + rounds.seconds(epoch) - rounds.seconds(made)

    def warm_epoch_seconds(self) -> float:
        """The epoch with workers that are already running."""
        return self._rounds().seconds(self.rules.epoch_batches)

    def as_trial(self) -> Trial:
        first, last = self._window()
        trial, pace = self.tally.as_trial(first, last, self._unit), self._pace()
        step = trial.step_seconds or 0.0
        # On an accelerator the host has only queued the step.
        if self._spans is not None:
            step = self._spans.mean_seconds(first, last)
        elif self.rules.training.device.type != "cpu":
            step = max(step, min(pace, self.rules.step))
        return replace(
            trial,
            whole_epoch=self.whole,
            steady_seconds=pace,
            step_seconds=step,
            wait_seconds=max(0.0, pace - step),
        )

    def _window(self) -> tuple[int, int]:
        made = len(self.tally)
        last = made if self.whole else made - (made - self._first) % self._unit
        return (self._first, last) if last - self._first >= self._unit else (0, made)

    def _pace(self) -> float:
        tally, span = self.tally, slice(*self._window())
        workers = min(self.config.num_workers, self.rules.epoch_batches)
        # With no window, the wait is for the first batches, and is no measure of the rest.
        waits = tally.receives if workers and not span.start else tally.waits
        seen = fmean(waits[span]) + fmean(tally.steps[span])
        if not readers(self.config) and span.start:
            # The window began on an idle device. Any later batch is read while it still works.
            seen -= min(waits[span.start], self.rules.slack) / (span.stop - span.start)
        # Batches that were made during the warm-up can flatter the window, but not the workers.
        return max(seen, self._making() / workers) if workers else seen

    def _making(self) -> float:
        return fmean(cost.seconds for cost in self.tally.costs[slice(*self._window())])

    def _rounds(self) -> Rounds:
        tally, span, pace = self.tally, slice(*self._window()), self._pace()
        if self._unit == 1:
            return Rounds(1, self._making(), pace, pace, pace)
        loop = max(self.rules.step, fmean(tally.steps[span]) + fmean(tally.receives[span]))
        return Rounds(
            self._unit, self._making(), self._unit * pace, self.rules.making, min(loop, pace)
        )

    def _looks_ahead(self) -> bool:
        return self.config.device_prefetch and self.pool.is_ready()

    def _batches(self) -> Iterator[Any]:
        rules = self.rules
        while not rules.iterable or len(self._arrived) < rules.epoch_batches:
            started = len(self._arrived) >= round_of(self.config)
            patience = rules.patience if started else rules.first_patience
            try:
                parcel, keys = take_parcel(self.pool, self.feed, patience, rules.deadline)
            except StopIteration:
                return
            self.read.append(keys)
            self.starts.setdefault(parcel.worker, parcel.cost.began)
            self.shares[parcel.worker] += 1
            self._arrived.append(Parcel(parcel.position, None, parcel.cost))
            yield parcel.batch

    def _train(self, batches: Iterator[Any]) -> None:
        training, tally, pool, spans = self.rules.training, self.tally, self.pool, self._spans
        stands_in = hasattr(pool, "off_clock")
        # An accelerator finishes a step this much later than the one before, however far ahead
        # the host has run.
        queued_step = 0.0 if training.device.type == "cpu" else self.rules.step
        cpu_at_start, finished = time.process_time(), 0.0
        while True:
            off_clock = getattr(pool, "off_clock", 0.0)
            thread, asked = time.thread_time(), time.perf_counter()
            batch = next(batches, NOTHING)
            got, receive = time.perf_counter(), time.thread_time() - thread
            if batch is NOTHING:
                return
            off_clock = getattr(pool, "off_clock", 0.0) - off_clock
            cpu = time.process_time() if stands_in else cpu_at_start
            if spans is None:
                training.train(batch)
            else:
                with spans:
                    training.train(batch)
            now, cost = time.perf_counter(), self._arrived[len(tally)].cost
            used = time.process_time() - cpu
            self.own_cpu = self.own_cpu + used + cost.cpu if stands_in else used
            tally.add(max(0.0, got - asked - off_clock), now - got, receive, cost)
            finished = max(now, max(finished, got) + queued_step)
            if finished + self.rules.step > self.rules.deadline:
                raise OutOfTime
            if not self._first:
                self._end_warm_up_if_due()
            elif finished > self._next_check and self._is_done(finished):
                self.whole = False
                return

    def _synchronize(self) -> None:
        """Work still queued on the device belongs to the steps so far."""
        began = time.perf_counter()
        devices.synchronize(self.rules.training.device)
        if self.tally.steps:
            self.tally.steps[-1] += time.perf_counter() - began

    def _end_warm_up_if_due(self) -> None:
        tally, workers, step = self.tally, self.config.num_workers, self.rules.step
        if len(tally) < self._unit:
            making = max(cost.seconds for cost in tally.costs)
            filling = making * ((self.config.prefetch_factor or 1) - 1)
            is_long = workers * step > SHORTEST_WINDOW_SECONDS and not self.rules.uneven
            if not (is_long and workers * step > _FAR_AHEAD * making):
                return
            if len(tally) * step < filling:
                return
            # The queue is full, and will stay so. There are no rounds to wait for.
            self._unit = 1
        self._synchronize()
        self._first, self._window_began = len(tally), time.perf_counter()

    def _is_done(self, now: float) -> bool:
        rules, tally, unit = self.rules, self.tally, self._unit
        count = len(tally) - self._first
        if count % unit:
            return False
        self._next_check = now + _CHECK_SECONDS
        # A child that reads in lock-step runs the real clock faster than the trial's.
        pace = max(self._pace(), rules.step)
        seconds = min(now - self._window_began, 3 * count * pace)
        if count < 2 * unit and seconds < SHORTEST_WINDOW_SECONDS:
            return False
        is_nearly_whole = (rules.epoch_batches - len(tally)) * pace < _CHEAP_SECONDS
        return self._is_long_enough(seconds) and not is_nearly_whole

    def _is_long_enough(self, seconds: float) -> bool:
        if seconds > _LONGEST_SECONDS:
            return True
        if seconds < SHORTEST_WINDOW_SECONDS / 2 or self.rules.uneven:
            return False
        windows = self.tally.windows(self._first, len(self.tally), self._unit)
        if len(windows) >= 2 and min(windows) > _HOPELESS * self.rules.best_pace:
            return True
        # While the host runs ahead of an accelerator, its own times say nothing about steadiness.
        runs_ahead = fmean(windows) < self.rules.step / 2
        steady = len(windows) < 2 or runs_ahead or relative_error(windows) < TIE
        return seconds > SHORTEST_WINDOW_SECONDS and steady
