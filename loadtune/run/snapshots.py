"""Writes what `loadtune run` has found: a snapshot now and then, and the report once."""

import math
import socket
import threading
from dataclasses import replace
from typing import TextIO

from loadtune.records.errors import LoadtuneError, printable
from loadtune.records.log import log
from loadtune.records.run import Ending, RankTime, ResultFile, Run
from loadtune.report.outputs import Outputs, complain
from loadtune.report.run.verdict import best_change
from loadtune.run.loaders import ScriptLoaders
from loadtune.run.ranks import RankExchange
from loadtune.system.clock import perf_counter

# The interval is this share of the run so far, within these bounds. So a killed job loses at most
# a fifth of its run.
_INTERVAL_SHARE = 0.25
_SHORTEST_INTERVAL = 2.0
_LONGEST_INTERVAL = 60.0
# On a slow disk it is this many times what a snapshot took, up to ten minutes.
_INTERVAL_PER_COST = 200
_LONGEST_SLOW_INTERVAL = 600.0


class SnapshotWriter:
    """Saves snapshots of the run, and writes its final report. Any thread may call it.

    `stderr` is a copy of standard error that the script can neither close nor hold locked.
    """

    def __init__(
        self, loaders: ScriptLoaders, outputs: Outputs, ranks: RankExchange, stderr: TextIO
    ) -> None:
        self._loaders = loaders
        self._outputs = outputs
        self._ranks = ranks
        self._stderr = stderr
        self._lock = threading.RLock()
        self._has_reported = False
        self._last_signal: str | None = None
        # When the next one is due: never, if there is no file and no other rank to give it to.
        self.next_snapshot = 0.0 if outputs.saves_json or ranks.is_available else math.inf

    def snapshot(self, signal: str | None = None) -> None:
        """Saves the run so far. If that fails the script goes on, and the report tells of it."""
        began = perf_counter()
        self._last_signal = signal or self._last_signal
        with self._lock:
            if self._has_reported or self.next_snapshot == math.inf:
                return
            try:
                self._outputs.save_json(self._collect(self.run_so_far("running")))
            except Exception:
                log.debug("A snapshot failed", exc_info=True)
            now = perf_counter()
            self.next_snapshot = now + _interval(now - self._loaders.clock.began, now - began)

    def run_so_far(self, ending: Ending, exit_code: int | None = None) -> Run:
        return replace(
            self._loaders.run_so_far(ending),
            rank=self._ranks.rank,
            ranks=self._ranks.world_size,
            exit_code=exit_code,
            signal=self._last_signal,
        )

    def tell_first_rank(self, run: Run) -> None:
        """Sends this rank's last figures. Call it before anything slow: the first waits briefly."""
        if self._ranks.rank != 0:
            with self._lock:
                self._collect(run)

    def report(self, run: Run) -> bool:
        """Writes the report, unless that has been done. Returns False if any of it failed."""
        with self._lock:
            if self._has_reported:
                return True
            self._has_reported = True
            try:
                self._outputs.write(self._collect(run), self._stderr)
            except LoadtuneError as error:
                complain(error, self._stderr)
                return False
            return True

    def report_abrupt_end(self, signal: str | None, exit_code: int | None) -> None:
        """Writes the report of a script that is ended by a signal, or by `os._exit`."""
        self._last_signal = signal or self._last_signal
        self.report(self.run_so_far("killed" if signal else "exited", exit_code))

    def _collect(self, run: Run) -> ResultFile:
        """Adds the loaders' records to `run`, and exchanges its figures with the other ranks."""
        saved = self._loaders.with_records(run)
        if not self._ranks.is_available or saved.run is None:
            return saved
        change = best_change(saved.records, saved.run)
        own = RankTime(
            rank=run.rank,
            host=printable(socket.gethostname()),
            waiting_seconds=run.waiting_seconds,
            step_seconds=run.step_seconds,
            is_over=run.ending != "running",
            change=None if change is None else printable(change),
        )
        return saved._replace(run=replace(saved.run, peers=self._ranks.exchange(own)))


def _interval(run_seconds: float, cost: float) -> float:
    """Returns the seconds until the next snapshot, after one that took `cost` seconds."""
    for_age = min(max(_SHORTEST_INTERVAL, _INTERVAL_SHARE * run_seconds), _LONGEST_INTERVAL)
    for_cost = min(_INTERVAL_PER_COST * cost, _LONGEST_SLOW_INTERVAL)
    return max(for_age, for_cost)
