"""When `loadtune run` writes: a snapshot now and then, and the report once."""

import socket
import threading
from dataclasses import replace
from typing import TextIO

from loadtune.records.errors import LoadtuneError, printable
from loadtune.records.log import log
from loadtune.records.run import Ending, RankTime, Run, Saved
from loadtune.report.outputs import Outputs, complain
from loadtune.report.run.verdict import best_change
from loadtune.run.loaders import Sites
from loadtune.run.ranks import Peers
from loadtune.system.clock import perf_counter

# A killed job loses a fifth of its run at most, within these bounds.
_SOONEST_SECONDS = 2.0
_LATEST_SECONDS = 60.0
_SHARE = 0.25
# Snapshots may have one part in this many of the run, however slow the disk.
_THRIFT = 200


class Journal:
    """Any thread may call it. `errors` is a stream that the script cannot close or hold."""

    def __init__(self, sites: Sites, outputs: Outputs, peers: Peers, errors: TextIO) -> None:
        self._sites = sites
        self._outputs = outputs
        self._peers = peers
        self._errors = errors
        self._lock = threading.RLock()
        self._is_finished = False
        self._signal: str | None = None
        self.due = 0.0 if outputs.saves_json or peers.can_talk else float("inf")

    def snapshot(self, signal: str | None = None) -> None:
        """A failure is passed over: the script goes on, and the last report tells of it."""
        began = perf_counter()
        self._signal = signal or self._signal
        with self._lock:
            if self._is_finished or self.due == float("inf"):
                return
            try:
                self._outputs.save_json(self._among_peers(self.run_so_far("running")))
            except Exception:
                log.debug("A snapshot failed", exc_info=True)
            now = perf_counter()
            pause = max(_SOONEST_SECONDS, _SHARE * (now - self._sites.clock.began))
            cost = min(_THRIFT * (now - began), 10 * _LATEST_SECONDS)
            self.due = now + max(min(pause, _LATEST_SECONDS), cost)

    def run_so_far(self, ending: Ending, exit_code: int | None = None) -> Run:
        run = self._sites.run_so_far(ending)
        peers = self._peers
        run = replace(run, rank=peers.rank, ranks=peers.size)
        return replace(run, exit_code=exit_code, signal=self._signal)

    def end_abruptly(self, signal: str | None, exit_code: int | None) -> None:
        self._signal = signal or self._signal
        self.finish(self.run_so_far("killed" if signal else "exited", exit_code))

    def tell_peers(self, run: Run) -> None:
        """Before anything slow, since the first rank waits only briefly."""
        if self._peers.rank:
            with self._lock:
                self._among_peers(run)

    def finish(self, run: Run) -> bool:
        """Whether everything could be written."""
        with self._lock:
            if self._is_finished:
                return True
            self._is_finished = True
            try:
                self._outputs.write(self._among_peers(run), self._errors)
            except LoadtuneError as error:
                complain(error, self._errors)
                return False
            return True

    def _among_peers(self, run: Run) -> Saved:
        saved = self._sites.with_records(run)
        is_over = run.ending != "running"
        if not self._peers.can_talk or saved.run is None:
            return saved
        change = best_change(saved.records, saved.run)
        own = RankTime(
            rank=run.rank,
            host=printable(socket.gethostname()),
            waiting_seconds=run.waiting_seconds,
            step_seconds=run.step_seconds,
            is_over=is_over,
            change=change and printable(change),
        )
        return saved._replace(run=replace(saved.run, peers=self._peers.exchange(own, is_over)))
