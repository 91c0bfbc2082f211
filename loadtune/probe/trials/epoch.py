"""The training loop of a trial, for one epoch: all of it, or enough to stand for it."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from loadtune.measure.gpu_span import GpuSpan
from loadtune.measure.meter import Meter, Timing
from loadtune.measure.window import Window
from loadtune.pipeline.device import CopyStream
from loadtune.pipeline.keys import Keys
from loadtune.pipeline.readers.reader import Plan, Reader
from loadtune.pipeline.stage import FetchedBatch, Stage
from loadtune.pipeline.transport import Timeouts
from loadtune.probe.step.runner import StepRunner
from loadtune.probe.trials.loader import good_batches, pipeline_on
from loadtune.probe.trials.readers import ISOLATING
from loadtune.probe.trials.window_length import EpochForecast, WindowLength
from loadtune.records.config import readers
from loadtune.records.record import Trial
from loadtune.system.accelerator import devices
from loadtune.system.clock import perf_counter
from loadtune.system.process.workers import OutOfTime

# For each lever that changes the step, a block inside which it is on.
StepChanges = Mapping[str, Callable[[], AbstractContextManager[None]]]


@dataclass(frozen=True)
class TrialLoop:
    """What every trial's loop does with a batch: it moves it to the device, and trains on it."""

    steps: StepRunner
    changes: StepChanges
    cuda_stream: CopyStream


class Arrivals:
    """Which batches an epoch has received, and from which workers."""

    def __init__(self) -> None:
        self.keys: list[Any] = []
        self.batches_by_worker = Counter[int]()
        # When each worker began its first batch.
        self.starts: dict[int, float] = {}

    def note(self, fetched: FetchedBatch) -> None:
        self.keys.append(fetched.keys)
        self.batches_by_worker[fetched.worker] += 1
        self.starts.setdefault(fetched.worker, fetched.cost.began)


class TrialEpoch:
    """Trains on a reader's batches, and projects the timed window to a whole epoch."""

    def __init__(
        self, loop: TrialLoop, plan: Plan, forecast: EpochForecast, timeouts: Timeouts
    ) -> None:
        self._loop = loop
        self._plan = plan
        self._forecast = forecast
        self._timeouts = timeouts
        self._device = loop.steps.device
        # One for each step on a CUDA device. They are read afterwards, so the loop never waits.
        self._spans: list[GpuSpan] = []
        self.window = Window(plan.config, forecast.batches, forecast.costs)
        self.arrivals = Arrivals()
        # The time until every worker that was heard from had begun its first batch.
        self.starting_seconds = 0.0
        # How long new workers were held up by isolating their copies, which training is not.
        self._isolating_seconds = 0.0

    def run(self, reader: Reader, items: Iterable[Any]) -> None:
        with ExitStack() as stack:
            for lever, applied in self._loop.changes.items():
                if getattr(self._plan.config, lever):
                    stack.enter_context(applied())
            self._time(reader, items)

    def drain(self) -> None:
        """Takes what the cancelled readers had been asked for, so that they can begin again."""
        if not self.window.whole and readers(self._plan.config):
            for _ in good_batches(self._transport, self._timeouts.deadline):
                pass

    def epoch_seconds(self) -> float:
        """The time of what was run, plus the rest of the epoch at its steady pace."""
        window = self.window
        forecast = self._forecast
        made = len(window.timings)
        seconds = window.seconds
        if not readers(window.config) and made > 1 and not forecast.is_uneven:
            # After the probe's own forks, this process pays to write to its memory again.
            first = window.timings[0]
            seconds -= max(0.0, first.wait + first.step - window.pace() - forecast.costs.slack)
        if window.whole:
            return seconds * forecast.batches / made
        return seconds + window.projected(forecast.batches) - window.projected(made)

    def as_trial(self) -> Trial:
        window = self.window
        if self._spans:
            return window.as_trial(fmean(span.wait() for span in self._spans[window.span()]))
        step = window.mean("step")
        if self._device.type != "cpu":
            # On an accelerator the host has only queued the step.
            step = max(step, min(window.pace(), self._forecast.costs.loop))
        return window.as_trial(step)

    def _time(self, reader: Reader, items: Iterable[Any]) -> None:
        plan = self._plan
        window = self.window
        began = perf_counter()
        keys = Keys(items)
        meter = Meter(reader.clock, self._on_arrival)
        stage = pipeline_on(
            reader, plan, keys, self._timeouts, meter.around, self._loop.cuda_stream
        )
        self._transport = meter.upstream
        try:
            window.whole = self._train(stage, meter)
        except OutOfTime:
            # One round says much more than none.
            least = window.round_size if plan.config.num_workers else 2
            if len(window.timings) < least:
                raise
        self._synchronize()
        keys.stop()
        if keys.sampler_error is not None:
            raise keys.sampler_error
        if not plan.source.iterable and len(window.timings) < self._forecast.batches:
            # Reading a first epoch's samples again ends long before an epoch would.
            window.whole = False
        last_start = max([began, *self.arrivals.starts.values()])
        self.starting_seconds = max(0.0, last_start - began - self._isolating_seconds)

    def _on_arrival(self, fetched: FetchedBatch, timing: Timing) -> None:
        if not self.arrivals.keys:
            workers_per_core = max(1.0, self._plan.config.num_workers / self._forecast.cores)
            isolating = workers_per_core * fetched.notes.get(ISOLATING, 0.0)
            self._isolating_seconds = min(isolating, timing.wait)
            timing.wait -= self._isolating_seconds
        self.arrivals.note(fetched)

    def _train(self, stage: Stage, meter: Meter) -> bool:
        """Trains until the window is long enough. Returns whether the epoch came to its end."""
        window = self.window
        length = WindowLength(window, self._forecast)
        is_iterable = self._plan.source.iterable
        deadline = self._timeouts.deadline
        step = self._forecast.costs.loop
        # An accelerator finishes a step this much later than the one before, however far ahead
        # the host has run.
        queued = 0.0 if self._device.type == "cpu" else step
        finished = 0.0
        for fetched in good_batches(stage, deadline):
            finished = max(finished, perf_counter()) + queued
            self._step(fetched.batch)
            if (timing := meter.lap()) is not None:
                window.timings.append(timing)
            finished = max(finished, perf_counter())
            if finished + step > deadline:
                raise OutOfTime
            if window.first is not None:
                if length.is_done(finished):
                    return False
            elif length.is_warm():
                self._synchronize()
                length.begin()
            if is_iterable and len(window.timings) == self._forecast.batches:
                return True
            meter.skip()
        if is_iterable and perf_counter() > deadline:
            raise OutOfTime
        return True

    def _step(self, batch: Any) -> None:
        span = GpuSpan(self._device) if devices.has_cuda_streams(self._device) else None
        self._loop.steps.train(batch)
        if span is not None:
            span.end()
            self._spans.append(span)

    def _synchronize(self) -> None:
        """Waits for the work that is queued on the device, and counts it in the last step."""
        began = perf_counter()
        devices.synchronize(self._device)
        if self.window.timings:
            self.window.timings[-1].step += perf_counter() - began
