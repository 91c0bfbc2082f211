"""One timed epoch of a trial: all of it, or enough to stand for it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from loadtune.measure.gpu_timing import StepSpans
from loadtune.measure.meter import Meter, Timing
from loadtune.measure.window import Window
from loadtune.pipeline.build import build
from loadtune.pipeline.device import CopyStream
from loadtune.pipeline.keys import Keys
from loadtune.pipeline.readers import Plan, Reader
from loadtune.pipeline.stage import FetchedBatch, Stage
from loadtune.pipeline.transport import Timeouts
from loadtune.probe.step.training import Training
from loadtune.records.config import readers
from loadtune.records.projection import BatchCosts
from loadtune.records.record import Trial
from loadtune.search.model.statistics import SHORTEST_WINDOW_SECONDS, TIE, relative_error
from loadtune.system.accelerator import devices
from loadtune.system.clock import perf_counter
from loadtune.system.process.failures import Failure
from loadtune.system.process.workers import OutOfTime

# These are rules of thumb, which `make bench` checks.
_LONGEST_SECONDS = 0.7
_CLOSE_CALL_SECONDS = 1.0
_CHECK_SECONDS = 0.03
# An epoch with less than this left is finished, which also times its end.
_CHEAP_SECONDS = 0.15
# Workers that make batches this many times faster than the loop takes them are plainly ahead.
_FAR_AHEAD = 2.0


class BatchFailed(Exception):
    """The dataset raised for `keys`."""

    def __init__(self, failure: Failure, keys: Any) -> None:
        super().__init__(str(failure))
        self.failure = failure
        self.keys = keys


def pipeline_on(reader: Reader, plan: Plan, keys: Keys, patience: Timeouts, **rest: Any) -> Stage:
    """One epoch on a reader that is open already, and that its owner will close."""
    return build(keys, replace(plan, reader=lambda *_: reader), timeouts=patience, **rest)


def good_batches(stage: Stage, deadline: float) -> Iterator[FetchedBatch]:
    for fetched in stage:
        if fetched.failure is not None:
            raise BatchFailed(fetched.failure, fetched.keys)
        if perf_counter() > deadline:
            # A reader in this process gives up its batch at the deadline.
            raise OutOfTime
        yield fetched


@dataclass(frozen=True)
class Rules:
    """What a trial trains, and when it may or must stop."""

    training: Training
    stream: CopyStream
    epoch_batches: int
    patience: Timeouts
    expected: BatchCosts
    # Whether a short window could miss the batches that cost most.
    uneven: bool = False
    # Whether it is run again to part counts that contend, which they do most just after starting.
    close_call: bool = False


class TrialEpoch:
    """Warms up on the workers' first round of batches, then times a window of whole rounds."""

    def __init__(self, rules: Rules, reader: Reader, plan: Plan, items: Iterable[Any]) -> None:
        self._rules = rules
        self._plan = plan
        self._device = rules.training.device
        self._spans = StepSpans(self._device) if devices.has_streams(self._device) else None
        self.window = Window(plan.config, rules.epoch_batches, rules.expected)
        self.read = list[Any]()
        self.shares = Counter[int]()
        starts = dict[int, float]()
        read = self.read
        shares = self.shares

        def note(fetched: FetchedBatch, timing: Timing) -> None:
            read.append(fetched.keys)
            shares[fetched.worker] += 1
            starts.setdefault(fetched.worker, fetched.cost.began)

        began = perf_counter()
        keys = Keys(items)
        meter = Meter(reader.clock, note)
        stages: dict[str, Any] = {"meter": meter.around, "stream": rules.stream}
        stage = pipeline_on(reader, plan, keys, rules.patience, **stages)
        self._transport = meter.upstream
        window = self.window
        try:
            window.whole = self._train(stage, meter)
        except OutOfTime:
            # One round says much more than none.
            if len(window.timings) < (window.unit if plan.config.num_workers else 2):
                raise
        self._synchronize()
        keys.stop()
        if keys.sampler_error is not None:
            raise keys.sampler_error
        # A second look at the samples of a first epoch ends long before an epoch would.
        window.whole &= plan.source.iterable or len(window.timings) >= rules.epoch_batches
        # Until each worker that was heard from had begun its first batch.
        self.starting_seconds = max([began, *starts.values()]) - began

    def drain(self) -> None:
        """Takes what the halted readers had been asked for, so that they can begin again."""
        if not self.window.whole and readers(self._plan.config):
            for _ in good_batches(self._transport, self._rules.patience.deadline):
                pass

    def epoch_seconds(self) -> float:
        """What was run, and the rest of the epoch at its steady pace."""
        window = self.window
        rules = self._rules
        made = len(window.timings)
        seconds = window.seconds
        first = window.timings[0]
        if not readers(window.config) and made > 1 and not rules.uneven:
            # After the probe's own forks, this process pays to write to its memory again.
            seconds -= max(0.0, first.wait + first.step - window.pace() - rules.expected.slack)
        if window.whole:
            return seconds * rules.epoch_batches / made
        return seconds + window.projected(rules.epoch_batches) - window.projected(made)

    def as_trial(self) -> Trial:
        """On an accelerator the host has only queued the step."""
        window = self.window
        if self._spans is not None:
            return window.as_trial(self._spans.mean_seconds(window.span()))
        queued = min(window.pace(), self._rules.expected.loop) * (self._device.type != "cpu")
        return window.as_trial(max(window.mean("step"), queued))

    def _train(self, stage: Stage, meter: Meter) -> bool:
        """Whether it came to the end."""
        rules = self._rules
        window = self.window
        step = self._rules.expected.loop
        # An accelerator finishes a step this much later than the one before, however far ahead
        # the host has run.
        queued = 0.0 if self._device.type == "cpu" else step
        deadline = rules.patience.deadline
        finished = self._next_check = 0.0
        for fetched in good_batches(stage, deadline):
            finished = max(finished, perf_counter()) + queued
            with self._spans or nullcontext():
                rules.training.train(fetched.batch)
            window.timings += filter(None, [meter.lap()])
            finished = max(finished, perf_counter())
            if finished + step > deadline:
                raise OutOfTime
            if window.first is None:
                self._end_warm_up_if_due()
            elif finished > self._next_check and self._is_done(finished):
                return False
            if self._plan.source.iterable and len(window.timings) == rules.epoch_batches:
                return True
            meter.skip()
        if self._plan.source.iterable and perf_counter() > deadline:
            raise OutOfTime
        return True

    def _synchronize(self) -> None:
        """Work still queued on the device belongs to the steps so far."""
        began = perf_counter()
        devices.synchronize(self._device)
        for timing in self.window.timings[-1:]:
            timing.step += perf_counter() - began

    def _end_warm_up_if_due(self) -> None:
        window = self.window
        config = self._plan.config
        step = self._rules.expected.loop
        if (made := len(window.timings)) < window.unit:
            making = max(t.cost.seconds for t in window.timings)
            a_round = config.num_workers * step
            is_ahead = a_round > max(SHORTEST_WINDOW_SECONDS, _FAR_AHEAD * making)
            is_filling = made * step < making * ((config.prefetch_factor or 1) - 1)
            if not is_ahead or is_filling or self._rules.uneven:
                return
            # The queue is full, and will stay so. There are no rounds to wait for.
            window.unit = 1
        self._synchronize()
        window.first = made
        self._window_began = perf_counter()

    def _is_done(self, now: float) -> bool:
        rules = self._rules
        window = self.window
        if window.timed % window.unit:
            return False
        self._next_check = now + _CHECK_SECONDS
        # A child that reads in lock-step runs the real clock faster than the trial's.
        pace = max(window.pace(), rules.expected.loop)
        seconds = min(now - self._window_began, 3 * window.timed * pace)
        if window.timed < 2 * window.unit and seconds < SHORTEST_WINDOW_SECONDS:
            return False
        is_nearly_whole = (rules.epoch_batches - len(window.timings)) * pace < _CHEAP_SECONDS
        return self._is_long_enough(seconds) and not is_nearly_whole

    def _is_long_enough(self, seconds: float) -> bool:
        if seconds > (_CLOSE_CALL_SECONDS if self._rules.close_call else _LONGEST_SECONDS):
            return True
        if seconds < SHORTEST_WINDOW_SECONDS or self._rules.uneven or self._rules.close_call:
            return False
        blocks = self.window.blocks()
        # While the host runs ahead of an accelerator, its own times say nothing about steadiness.
        runs_ahead = fmean(blocks) < self._rules.expected.loop / 2
        return len(blocks) < 2 or runs_ahead or relative_error(blocks) < TIE
