"""Keeps all of a script's loaders, and sums up its run. Until it has one, this imports no torch."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from loadtune.records.run import Ending, ResultFile, Run, Slice
from loadtune.run.loader_group import LoaderGroup
from loadtune.run.wall_clock import TimeAccount, WallClock
from loadtune.system.clock import perf_counter, process_time

if TYPE_CHECKING:
    from loadtune.run.timeline import Timeline

# One line may make a loader for each fold, shard or client. Past this many sizes, they are one.
_MOST_SIZES = 4
# A loader that never gave a batch is reported only if it held the script up.
_HELD_UP_SECONDS = 0.5


class ScriptLoaders:
    """Holds a script's loaders in groups, with the clock and the timeline that they share."""

    def __init__(self, script: str) -> None:
        self.clock = WallClock(perf_counter)
        self._cpu_at_start = process_time()
        self._script = script
        self.groups = list[LoaderGroup]()
        # The subclasses with an `__iter__` of their own: whether that has called torch's.
        self.reaches_torch: dict[str, bool] = {}
        self._by_kind: dict[object, dict[int | None, LoaderGroup]] = {}
        self._timeline: Timeline | None = None

    def timeline(self) -> "Timeline":
        """Returns the timeline. The first call makes it, which imports torch."""
        if self._timeline is None:
            from loadtune.run.timeline import Timeline

            self._timeline = Timeline(self.clock, self._cpu_at_start)
        return self._timeline

    def group_for(
        self, kind: object, size: int | None, make: Callable[[TimeAccount], LoaderGroup]
    ) -> LoaderGroup:
        """Returns the group for loaders of this kind and dataset size. `make` makes a new one."""
        by_size = self._by_kind.setdefault(kind, {})
        if size in by_size:
            return by_size[size]
        if len(by_size) >= _MOST_SIZES:
            return next(reversed(by_size.values()))
        group = make(self.clock.open_account())
        by_size[size] = group
        self.groups.append(group)
        return group

    def wait_for_screens(self) -> None:
        for group in self.groups:
            if group.monitor is not None:
                group.monitor.wait_for_screen()

    def run_so_far(self, ending: Ending) -> Run:
        """Returns the run's times, for every group. `with_records` leaves some of those out."""
        totals = self.clock.totals()
        # Another thread may add a group meanwhile.
        accounts = dict(zip(self.clock.accounts, totals.accounts, strict=False))
        groups = [group for group in self.groups if group.account in accounts]
        return Run(
            script=self._script,
            ending=ending,
            seconds=totals.seconds,
            startup_seconds=totals.startup,
            rest_seconds=totals.rest,
            loaders=tuple(group.loader_time(accounts[group.account]) for group in groups),
            timeline=tuple(self._timeline.slices()) if self._timeline else (),
            unseen=tuple(name for name, has in dict(self.reaches_torch).items() if not has),
            cores=groups[0].space.machine.cores if groups else None,
        )

    def with_records(self, run: Run) -> ResultFile:
        """Adds each group's record to `run`. A group that was hardly used counts as the rest."""
        is_over = run.ending == "exited" and not (run.exit_code or run.signal)
        kept = []
        unused_seconds = 0.0
        for index, spent in enumerate(run.loaders):
            if spent.batches or spent.waiting_seconds > _HELD_UP_SECONDS:
                kept.append(index)
            else:
                unused_seconds += spent.waiting_seconds
        records = [self.groups[index].record(run.loaders[index], is_over) for index in kept]
        run = replace(
            run,
            rest_seconds=run.rest_seconds + unused_seconds,
            loaders=tuple(run.loaders[index] for index in kept),
            timeline=tuple(_with_only(part, kept) for part in run.timeline),
        )
        return ResultFile(records, run)


def _with_only(part: Slice, indices: list[int]) -> Slice:
    """Keeps the waiting of these loaders. One that was made after the slice has none in it."""
    waiting = (part.waiting[index] if index < len(part.waiting) else 0.0 for index in indices)
    return replace(part, waiting=tuple(waiting))
