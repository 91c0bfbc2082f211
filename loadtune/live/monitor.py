"""What the tuner and the watcher share: timing a real job, screening its data, and the record."""

import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from loadtune.live.background_screen import BackgroundScreen
from loadtune.measure.job_windows import JobWindows
from loadtune.measure.meter import Meter, Timing
from loadtune.pipeline.source import Source
from loadtune.pipeline.stage import FetchedBatch
from loadtune.records.config import Config, is_stock, stock_part
from loadtune.records.findings import Finding, own_fault
from loadtune.records.log import log
from loadtune.records.projection import scored
from loadtune.records.record import Machine, Pick, Record, Work
from loadtune.records.version import __version__
from loadtune.rewiring.rehearsal import Rehearsal
from loadtune.screen.breakdown import scaled_to
from loadtune.screen.evidence import Verdict
from loadtune.screen.narrowing import note_batch, note_verdict
from loadtune.search.advisor import Advisor, near_best
from loadtune.search.choice import Chooser
from loadtune.search.notes import explain, hazard_findings, in_order
from loadtune.search.space import Space
from loadtune.search.statistics import TIE

Mode = Literal["live", "watch"]
# A loader's work, its machine and the user's settings.
Survey = tuple[Work, Machine, Config]


def warn_of(cause: Finding, consequence: str) -> None:
    warnings.warn(f"loadtune: {cause.message} {consequence} {cause.advice}", stacklevel=2)


def warn_of_lapse(cause: Finding) -> None:
    warn_of(cause, "The loader goes on with no cache.")


class Monitor:
    """Hears of each batch and step. It outlives its epochs, so it keeps nothing of theirs."""

    def __init__(
        self, mode: Mode, space: Space, keys: Sequence[Any] = (), rehearsal: Rehearsal | None = None
    ) -> None:
        self.mode, self.space, self.notes = mode, space, list[Finding | None]()
        self.windows, self.screen = JobWindows(space.work), BackgroundScreen(space, keys, rehearsal)
        self.fault: Finding | None = None
        self.epochs = self.batches = 0
        self.waited = self.seconds = 0.0

    def batch_arrived(self, epoch: int, fetched: FetchedBatch, timing: Timing) -> None:
        if not self.batches:
            note_batch(self.space, fetched.batch)
        self.batches += 1
        self.waited += timing.wait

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

    def give_up(self, cause: Finding) -> None:
        self.fault = cause
        self.screen.finish(wait=False)

    def apply_verdict(self, verdict: Verdict) -> None:
        note_verdict(self.space, verdict)

    def hear(self, verdict: Verdict | None) -> None:
        if verdict is not None:
            self.apply_verdict(verdict)

    def record(self) -> Record:
        return self.record_for(self.space.baseline, None, self.space.work)

    def record_for(self, config: Config, advisor: Advisor | None, work: Work) -> Record:
        space, verdict = self.space, self.screen.verdict or Verdict()
        findings = [*hazard_findings(space), *verdict.notes, verdict.stop, self.fault, *self.notes]
        record = Record(
            mode=self.mode,
            version=__version__,
            work=work,
            machine=space.machine,
            baseline=space.baseline,
            best=Pick(config=config),
            stock=Pick(config=stock_part(config)),
            findings=in_order(findings, work.ignore),
            stages=verdict.stages,
            savings=verdict.savings,
            seconds=self.seconds if self.batches else None,
            waited_seconds=self.waited if self.batches else None,
            delivered_batches=self.batches or None,
        )
        if advisor is None:
            return record
        model, pick = advisor.model, Chooser(advisor).predicted
        rivals = [] if is_stock(config) else filter(is_stock, space.allowed())
        stock = next(iter(near_best(rivals, model.predict, TIE)), stock_part(config))
        explained, skipped = explain(advisor, config)
        return replace(
            record,
            best=pick(config),
            stock=pick(stock),
            findings=in_order([*findings, *explained], work.ignore),
            trials=tuple(
                scored(trial, work, trial.first_epoch_seconds or 0, trial.later_epoch_seconds or 0)
                for trials in model.trials.values()
                for trial in trials
            ),
            skipped=tuple(skipped),
            costs=replace(model.costs, copy=None),
            stages=scaled_to(verdict.stages, model.costs, work),
        )


class TimedEpoch:
    """Joins one epoch's meter to the monitor. What the monitor does is left out of the timings."""

    def __init__(self, monitor: Monitor, source: Source) -> None:
        monitor.epochs += 1
        self.monitor, self.source, self.number = monitor, source, monitor.epochs
        self.length = monitor.space.work.epoch_batches
        on_arrival = partial(monitor.attempt, monitor.batch_arrived, self.number)
        self.meter = Meter(time.perf_counter, on_arrival)

    def before_batch(self) -> None:
        if (timing := self.meter.lap()) is not None:
            self.monitor.attempt(self.monitor.step_ended, self, timing)
            self.meter.skip()

    def end(self, complete: bool) -> None:
        self.monitor.attempt(self.monitor.epoch_ended, self, complete)
