"""Prints a line for each of a script's loaders now and then, for `loadtune run --every`."""

import contextlib
from typing import TextIO

from loadtune.measure.loop_stats import LoopTotals
from loadtune.records import units
from loadtune.records.errors import printable
from loadtune.run.loader_group import LoaderGroup
from loadtune.run.loaders import ScriptLoaders


class ProgressPrinter:
    """Prints the figures of the loaders that have given a batch since it last did."""

    def __init__(self, loaders: ScriptLoaders, seconds: float, prefix: str, output: TextIO) -> None:
        self._loaders = loaders
        self._seconds = seconds
        self._prefix = prefix
        self._output = output
        self._printed: dict[LoaderGroup, LoopTotals] = {}
        self._next_time: float | None = None

    def is_due(self, now: float) -> bool:
        """Called after each batch. The first call starts the clock."""
        if self._next_time is None:
            self._next_time = now + self._seconds
        return now >= self._next_time

    def print(self, now: float) -> None:
        self._next_time = now + self._seconds
        for group in self._loaders.groups:
            totals = group.totals()
            stats = totals.since(self._printed.get(group, LoopTotals()))
            if stats["batches"]:
                self._printed[group] = totals
                line = f"{self._prefix}: {group.call_site.lines[0]}: {_describe(stats)}"
                # Training must not fail for a closed log.
                with contextlib.suppress(OSError, ValueError):
                    print(printable(line), file=self._output, flush=True)


def _describe(stats: dict[str, float]) -> str:
    return (
        f"{units.rate(stats['samples_per_second'])} samples/s, "
        f"{units.percent(stats['data_wait_share'])} waiting for data, "
        f"{units.count(stats['num_workers'], 'worker')}, "
        f"{units.percent(stats['cache_hit_rate'])} cache hits"
    )
