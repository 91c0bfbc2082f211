"""What `loadtune run` knows of a script's loaders, and of its time."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

from loadtune.records.findings import Finding, own_fault
from loadtune.records.log import log
from loadtune.records.record import Record
from loadtune.records.run import Ending, LoaderTime, Run, Saved
from loadtune.run.call_site import Origin
from loadtune.run.wall_clock import Account, WallClock
from loadtune.search.passive import Passes
from loadtune.system.clock import perf_counter, process_time

if TYPE_CHECKING:
    from loadtune.live.monitors.monitor import Monitor
    from loadtune.search.space import Space

# One line may make a loader for each fold, shard or client. Past this many sizes, they are one.
_MOST_SIZES = 4
# A loader that never gave a batch is reported only if it held the script up.
_HELD_UP_SECONDS = 0.5


@dataclass(eq=False)
class Pass:
    """One `iter(loader)`."""

    length: int | None
    batches: int = 0
    has_ended: bool = False

    @property
    def is_whole(self) -> bool:
        """Some loops stop at `len()`, and never ask for the end."""
        return self.has_ended or self.batches == self.length


@dataclass(eq=False)
class Site:
    """One loader, or the like loaders that one line makes anew each epoch."""

    origin: Origin
    account: Account
    # The loader's work, machine and settings.
    space: "Space"
    maker: Literal["torch", "trainer", "loadtune"]
    monitor: "Monitor | None" = None
    notes: tuple[Finding, ...] = ()
    batches: int = 0
    in_thread: bool = False
    closed: Passes = field(default_factory=Passes)
    open: set[Pass] = field(default_factory=set)

    def begin_pass(self) -> Pass:
        self.in_thread |= threading.get_ident() != threading.main_thread().ident
        self.open.add(begun := Pass(self.space.work.epoch_batches))
        return begun

    def end_pass(self, ended: Pass) -> None:
        if ended in self.open:
            self.open.discard(ended)
            self.closed = self.closed.plus(ended.batches, ended.is_whole)

    def time(self, account: Account) -> LoaderTime:
        passes = self.closed
        for each in list(self.open):
            passes = passes.plus(each.batches, each.is_whole)
        return LoaderTime(
            waiting_seconds=account.waiting,
            step_seconds=account.stepping,
            batches=self.batches,
            epochs=passes.whole,
            passes=passes.begun,
            called_from=next(iter(self.origin.lines[1:]), None),
            maker=self.maker,
            in_thread=self.in_thread,
        )

    def record(self, spent: LoaderTime, is_over: bool) -> Record:
        from loadtune.live.monitors.report import Report, ScriptFacts
        from loadtune.search.explain.record import Totals

        waited = spent.waiting_seconds
        totals = Totals(waited + spent.step_seconds, waited, self.batches)
        script = ScriptFacts(self.origin.lines[0], totals, self.notes, is_over)
        report = Report.untimed(self.space.baseline)
        if self.monitor is not None:
            try:
                return self.monitor.record(script)
            except Exception as error:
                log.debug("The report on a loader failed", exc_info=True)
                report.findings.append(own_fault(error))
        return report.record("watch", self.space, self.space.work, script)


class Sites:
    """It imports no torch until the script has made a loader."""

    def __init__(self, script: str) -> None:
        self.clock = WallClock(perf_counter)
        self._cpu = process_time()
        self._script = script
        self._sites = list[Site]()
        self._by_kind: dict[object, dict[int | None, Site]] = {}
        self.timeline: Any = None

    def site_for(self, kind: object, size: int | None, make: Callable[[Account], Site]) -> Site:
        if self.timeline is None:
            from loadtune.run.timeline import Timeline

            self.timeline = Timeline(self.clock, self._cpu)
        sizes = self._by_kind.setdefault(kind, {})
        if size not in sizes and len(sizes) < _MOST_SIZES:
            sizes[size] = make(self.clock.open_account())
            self._sites.append(sizes[size])
        return sizes.get(size) or next(reversed(sizes.values()))

    def leave(self, site: Site, *, with_batch: bool = False) -> float:
        """The script comes out of a loader. Returns the time now."""
        now = self.clock.leaves(site.account, with_batch=with_batch)
        if site.monitor is not None:
            self.clock.excuse(site.account, site.monitor.take_own_seconds())
        return now

    def wait_for_screens(self) -> None:
        for site in self._sites:
            if site.monitor is not None:
                site.monitor.wait_for_screen()

    def run_so_far(self, ending: Ending) -> Run:
        """With every site, for `with_records` to choose from."""
        totals = self.clock.totals()
        accounts = dict(zip(self.clock.accounts, totals.accounts, strict=False))
        sites = [site for site in self._sites if site.account in accounts]
        return Run(
            script=self._script,
            ending=ending,
            seconds=totals.seconds,
            startup_seconds=totals.startup,
            rest_seconds=totals.rest,
            loaders=tuple(site.time(accounts[site.account]) for site in sites),
            timeline=tuple(self.timeline.slices()) if self.timeline else (),
            cores=sites[0].space.machine.cores if sites else None,
        )

    def with_records(self, run: Run) -> Saved:
        is_over = run.ending == "exited" and not (run.exit_code or run.signal)
        kept = [
            at
            for at, spent in enumerate(run.loaders)
            if spent.batches or spent.waiting_seconds > _HELD_UP_SECONDS
        ]
        idle = sum(t.waiting_seconds for at, t in enumerate(run.loaders) if at not in kept)
        timeline = (
            replace(part, waiting=tuple(sum(part.waiting[at : at + 1], 0.0) for at in kept))
            for part in run.timeline
        )
        return Saved(
            [self._sites[at].record(run.loaders[at], is_over) for at in kept],
            replace(
                run,
                rest_seconds=run.rest_seconds + idle,
                loaders=tuple(run.loaders[at] for at in kept),
                timeline=tuple(timeline),
            ),
        )
