"""What the tuner and the watcher share: timing a real job, screening its data, and the record."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch

from loadtune.cache.samples.trial import CacheTrial
from loadtune.levers.in_workers import LeverUsage
from loadtune.live.monitors import screen_cost
from loadtune.live.monitors.background_screen import BackgroundScreen
from loadtune.measure.job_windows import JobWindows
from loadtune.measure.meter import Meter, Timing
from loadtune.pipeline.resources import LoaderResources
from loadtune.pipeline.source import Source
from loadtune.pipeline.stage import FetchedBatch
from loadtune.records.config import Config, is_stock, stock_part
from loadtune.records.findings import Finding, finding, own_fault
from loadtune.records.log import log
from loadtune.records.projection import Step, scored, with_gpu_time
from loadtune.records.record import Costs, Machine, Pick, Record, Trial, Work
from loadtune.records.version import __version__
from loadtune.screen.breakdown import scaled_to
from loadtune.screen.evidence import Verdict
from loadtune.screen.narrowing import note_batch, note_verdict
from loadtune.search.advisor import Advisor, near_best
from loadtune.search.choice import Chooser
from loadtune.search.explain.notes import explain, hazard_findings, in_order
from loadtune.search.model.cost_model import CostModel
from loadtune.search.model.statistics import TIE
from loadtune.search.regret import RegretBudget
from loadtune.search.space import Space
from loadtune.system.accelerator import devices
from loadtune.system.clock import perf_counter
from loadtune.system.launchers import in_process_group
from loadtune.system.process import fork

Mode = Literal["live", "watch"]
# A loader's work, its machine and the user's settings.
Survey = tuple[Work, Machine, Config]
# Asking which GPU is in use takes too long to do for every batch.
_FIRST_STEPS = 3
# Rule of thumb: the screen of a dataset whose whole epoch is shorter has answered by then.
_REPORT_SECONDS = 3.0


def warn_of(cause: Finding, consequence: str) -> None:
    warnings.warn(f"loadtune: {cause.message} {consequence} {cause.advice}", stacklevel=2)


def warn_of_lapse(cause: Finding) -> None:
    warn_of(cause, "The loader goes on with no cache.")


class Monitor:
    """Hears of each batch and step. It outlives its epochs, so it keeps nothing of theirs."""

    def __init__(
        self,
        mode: Mode,
        source: Source,
        space: Space,
        keys: Sequence[Any] = (),
        cache_trial: CacheTrial | None = None,
    ) -> None:
        self.mode = mode
        self.source = source
        self.space = space
        self.notes = list[Finding | None]()
        self.windows = JobWindows(space.work, in_step=in_process_group())
        self.screen = BackgroundScreen(space, keys, cache_trial, judges_stock=mode == "watch")
        self.regret = RegretBudget()
        self.lever_usage = LeverUsage(LoaderResources(), space)
        self.fault: Finding | None = None
        self.epochs = self.batches = 0
        self.waited = self.seconds = 0.0
        # What watching has cost the loop, which is no wait for data. A tuner's work is part of it.
        self.own_seconds = 0.0

    def batch_arrived(self, epoch: int, fetched: FetchedBatch, timing: Timing) -> None:
        if not self.batches:
            note_batch(self.space, fetched.batch)
        self.batches += 1
        self.waited += timing.wait

    def first_batch_wanted(self) -> None:
        """Of an epoch."""

    def find_gpu(self) -> None:
        """The loop may move its batches there itself, and may start to only in its first steps."""
        named = torch.device(self.space.work.device)
        gpu = devices.with_index(named) if devices.has_streams(named) else devices.gpu_in_use()
        if gpu is not None:
            self.windows.timeline.device = gpu
            self.space.set_work(replace(self.space.work, device=str(gpu)))

    def screen_if_spared(self, batch_seconds: float | None) -> None:
        """For a screen that is owed to the user. One that holds up the loop waits its turn."""
        stall = 0.0
        if not fork.can_isolate(self.source.method):
            if batch_seconds is None:
                return
            stall = screen_cost.seconds(batch_seconds / (self.space.work.batch_size or 1))
        if not stall or self.regret.must_spare(stall):
            self.hear(self.screen.begin(self.source))

    def wait_for_screen(self) -> None:
        self.hear(self.screen.wait(self.source))

    def look_in(self) -> None:
        """Between epochs, and before a report."""
        self.attempt(lambda: self.hear(self.screen.poll(self.source)))

    def prepare_report(self) -> None:
        """Outside an epoch. A short job's report must not pass over workers that spoil its data."""
        if self.space.baseline.num_workers:
            self.attempt(lambda: self.hear(self.screen.wait(self.source, _REPORT_SECONDS)))

    def step_ended(self, epoch: "TimedEpoch", timing: Timing) -> None:
        raise NotImplementedError

    def epoch_ended(self, epoch: "TimedEpoch", complete: bool) -> None:
        raise NotImplementedError

    def attempt(self, work: Callable[..., None], *arguments: Any) -> None:
        """Training must not fail for the sake of being timed."""
        if self.fault is None:
            try:
                work(*arguments)
            except Warning:
                # The user has asked for warnings to be raised.
                raise
            except Exception as error:
                log.debug("Timing this loader failed", exc_info=True)
                self.give_up(own_fault(error))

    def close(self) -> None:
        self.lever_usage.update()
        self.screen.leave()

    def give_up(self, cause: Finding) -> None:
        self.fault = cause
        self.screen.leave()

    def apply_verdict(self, verdict: Verdict) -> None:
        note_verdict(self.space, verdict)

    def hear(self, verdict: Verdict | None) -> None:
        if verdict is not None:
            self.apply_verdict(verdict)

    def record(self) -> Record:
        return self.record_for(self.space.baseline, None, self.space.work)

    def record_for(self, config: Config, advisor: Advisor | None, work: Work) -> Record:
        space = self.space
        verdict = self.screen.verdict or Verdict()
        findings = [*hazard_findings(space), *verdict.notes, verdict.stop, self.fault, *self.notes]
        if self.mode == "live" and self.batches and space.baseline.num_workers:
            unheard = finding("not-screened", "Your workers have not been checked yet.")
            findings += [unheard] * (self.screen.verdict is None)
        record = Record(
            mode=self.mode,
            version=__version__,
            work=work,
            machine=space.machine,
            baseline=space.baseline,
            best=Pick(config=config),
            stock=Pick(config=stock_part(config)),
            findings=in_order(findings, work.ignore),
            stages=verdict.costs.stages,
            savings=verdict.savings,
            seconds=self.seconds if self.batches else None,
            waited_seconds=self.waited if self.batches else None,
            delivered_batches=self.batches or None,
        )
        if advisor is None:
            return record
        model = advisor.model
        pick = Chooser(advisor).predicted
        rivals = [] if is_stock(config) else filter(is_stock, space.allowed())
        stock = next(iter(near_best(rivals, model.predict, TIE)), stock_part(config))
        explained, skipped = explain(advisor, config)
        costs, trials = self._with_gpu_time(model, config, work)
        return replace(
            record,
            best=pick(config),
            stock=pick(stock),
            findings=in_order([*findings, *explained], work.ignore),
            trials=trials,
            skipped=tuple(skipped),
            costs=costs,
            stages=scaled_to(verdict.costs.stages, model.costs, work),
        )

    def _with_gpu_time(
        self, model: CostModel, config: Config, work: Work
    ) -> tuple[Costs, tuple[Trial, ...]]:
        trials = [
            scored(trial, work, trial.first_epoch_seconds or 0, trial.later_epoch_seconds or 0)
            for trials in model.trials.values()
            for trial in trials
        ]
        # The copy was only predicted.
        costs = replace(model.costs, copy=None, copy_pinned=None)
        if config in model.trials:
            busy = self.windows.timeline.busy_seconds(model.trials[config][-1].steady_seconds or 0)
            costs = replace(costs, step_busy=busy and min(busy, costs.step or busy))
        step = Step(costs.step, costs.step_busy)
        return costs, tuple(with_gpu_time(trial, work, costs, step) for trial in trials)


class TimedEpoch:
    """Joins one epoch's meter to the monitor. What the monitor does is left out of the timings."""

    def __init__(self, monitor: Monitor, source: Source) -> None:
        monitor.epochs = monitor.epochs + 1
        monitor.source = source
        self.monitor = monitor
        self.number = monitor.epochs
        self._timeline = monitor.windows.timeline
        on_arrival = partial(monitor.attempt, monitor.batch_arrived, self.number)
        self.meter = Meter(perf_counter, on_arrival)
        self._steps = 0

    def before_batch(self) -> None:
        if (timing := self.meter.lap()) is not None:
            self.monitor.attempt(self._step_ended, timing)
            self.meter.skip()
        elif not self._steps:
            self.monitor.attempt(self.monitor.first_batch_wanted)
            self.meter.skip()

    def after_batch(self) -> None:
        if self._timeline.device is not None:
            self.monitor.attempt(self._timeline.step_begins)

    def end(self, complete: bool) -> None:
        self.monitor.attempt(self._timeline.epoch_ended)
        self.monitor.attempt(self.monitor.epoch_ended, self, complete)

    def _step_ended(self, timing: Timing) -> None:
        monitor = self.monitor
        self._steps = self._steps + 1
        timing.queued = self._timeline.step_ended(timing.step)
        if self._steps <= _FIRST_STEPS and self._timeline.device is None:
            monitor.find_gpu()
        monitor.regret.seconds += timing.wait + timing.step
        monitor.regret.batches += 1
        monitor.step_ended(self, timing)
