"""Keeps the figures and the monitor behind one loader of the report."""

import threading
import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from loadtune.measure.loop_stats import LoopTotals
from loadtune.measure.passes import OpenPass, PassCounter
from loadtune.records.findings import Finding, own_fault
from loadtune.records.log import log
from loadtune.records.record import Record
from loadtune.records.run import LoaderTime, Maker, Throughput
from loadtune.run.before_after import BeforeAndAfter
from loadtune.run.call_site import CallSite
from loadtune.run.wall_clock import TimeAccount

if TYPE_CHECKING:
    from loadtune.live.monitors.monitor import Monitor
    from loadtune.live.runtime import LoaderRuntime
    from loadtune.search.space import Space


@dataclass(eq=False)
class LoaderGroup:
    """One loader, or the like loaders that one line makes anew each epoch."""

    call_site: CallSite
    account: TimeAccount
    # The loader's work, machine and settings.
    space: "Space"
    maker: Maker
    # The mean number of samples in a batch.
    batch_size: float = 1.0
    monitor: "Monitor | None" = None
    # Set for a loader that `--tune` tunes.
    comparison: BeforeAndAfter | None = None
    # What runs its newest loader, unless torch does. It must not outlive that loader.
    runtime: "weakref.ref[LoaderRuntime] | None" = None
    notes: tuple[Finding, ...] = ()
    batches: int = 0
    in_thread: bool = False
    passes: PassCounter = field(init=False)

    def __post_init__(self) -> None:
        self.passes = PassCounter(self.space.work.epoch_batches)

    def begin_pass(self) -> OpenPass:
        if threading.get_ident() != threading.main_thread().ident:
            self.in_thread = True
        return self.passes.begin()

    def loader_time(self, account: TimeAccount) -> LoaderTime:
        """Returns its part of the run, given an up-to-date copy of its account."""
        passes = self.passes.so_far()
        lines = self.call_site.lines
        return LoaderTime(
            waiting_seconds=account.waiting,
            step_seconds=account.stepping,
            batches=self.batches,
            epochs=passes.whole,
            passes=passes.begun,
            called_from=lines[1] if len(lines) > 1 else None,
            maker=self.maker,
            in_thread=self.in_thread,
            throughput=self._throughput(account),
        )

    def totals(self) -> LoopTotals:
        runtime = None if self.runtime is None else self.runtime()
        totals = (
            runtime.totals() if runtime else LoopTotals(readers=self.space.baseline.num_workers)
        )
        return totals._replace(
            batches=self.batches,
            samples=self.batches * self.batch_size,
            waiting=self.account.waiting + self.account.overhead,
            stepping=self.account.stepping,
        )

    def record(self, spent: LoaderTime, is_over: bool) -> Record:
        """Returns its record, with the wall clock's times. `is_over` if the job ran to its end."""
        # Not at the top, since the script must be the first to import torch.
        from loadtune.live.monitors.report import Report, ScriptFacts
        from loadtune.search.explain.record import JobTotals

        waited = spent.waiting_seconds
        totals = JobTotals(waited + spent.step_seconds, waited, self.batches)
        script = ScriptFacts(self.call_site.lines[0], totals, self.notes, is_over)
        report = Report.untimed(self.space.baseline)
        if self.monitor is not None:
            try:
                return self.monitor.record(script)
            except Exception as error:
                log.debug("The report on a loader failed", exc_info=True)
                report.findings.append(own_fault(error))
        return report.record("watch", self.space, self.space.work, script)

    def _throughput(self, account: TimeAccount) -> Throughput | None:
        if self.comparison is None or self.monitor is None:
            return None
        verdict = self.monitor.job.screen.verdict
        warms = verdict is not None and (verdict.traits.caches or verdict.traits.storage_warms)
        return self.comparison.throughput(self.batches, account, self.batch_size, warms=warms)
