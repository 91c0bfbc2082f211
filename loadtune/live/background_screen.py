"""Keeps a running loader's screen going in the background."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any

from loadtune.pipeline.source import Source
from loadtune.records.findings import finding, own_fault
from loadtune.rewiring.rehearsal import Rehearsal
from loadtune.screen.evidence import Verdict
from loadtune.screen.keys import KEYS_WANTED
from loadtune.screen.screening import Screening, Terms
from loadtune.screen.static_checks import handles_held
from loadtune.search.space import Space
from loadtune.system.rng import may_borrow_rngs

# As long as a whole call of `autotune` gets by default.
_SCREEN_SECONDS = 30.0
# Asking costs tens of microseconds, which a loop of tiny batches would feel.
_POLL_SECONDS = 0.02
# Two for each of the screen's workers.
_LEAST_KEYS = 4
# Rule of thumb: for the screen's killed workers to be gone, and for storage to notice.
_DYING_SECONDS = 0.1
# The first failure beside the screen may be chance.
_MOST_INTERRUPTIONS = 2


class BackgroundScreen:
    """Runs the screen beside training. Its methods return a verdict once, when it comes."""

    def __init__(self, space: Space, keys: Sequence[Any], rehearsal: Rehearsal | None) -> None:
        self._terms = Terms(space.baseline, space.work.ignore, rehearsal=rehearsal)
        self.verdict: Verdict | None = None
        self._keys = list(keys)
        self._needs_keys = not keys
        self._screening: Screening | None = None
        # Whether a verdict is still to come.
        self.busy = True
        # Spawning workers for the screen takes seconds, so it waits until workers are wanted.
        self._with_workers = space.baseline.num_workers > 0
        self._screened: object = None
        self._next_poll = self._last_seen_running = 0.0
        self._interruptions = 0
        self._pid = os.getpid()

    def offer_keys(self, keys: Iterable[Any]) -> None:
        if self._needs_keys and len(self._keys) < KEYS_WANTED:
            self._keys += islice(keys, KEYS_WANTED - len(self._keys))

    @property
    def is_running(self) -> bool:
        return self._screening is not None

    def tick(self, source: Source, head_start: float = 0.0) -> Verdict | None:
        """Starts or polls the screen."""
        if not self.busy or time.perf_counter() < self._next_poll:
            return None
        self._next_poll = time.perf_counter() + _POLL_SECONDS
        if self._needs_keys and not source.iterable and len(self._keys) < _LEAST_KEYS:
            return None
        if self._screening is not None:
            return self._hear(self._screening.poll)
        return self._hear(lambda: self._start(source).poll(head_start))

    def finish(self, *, wait: bool) -> Verdict | None:
        """At an epoch's end no child may be left, so the screen is waited for or dropped."""
        if self._screening is None or self._pid != os.getpid():
            return None
        screening, self._screening = self._screening, None
        if wait:
            return self._hear(screening.wait)
        screening.close()
        self._last_seen_running = time.perf_counter()
        return None

    def make_way(self, since: float) -> bool:
        """Ends the screen, and tells whether it has been reading at any time `since`."""
        if self._screening is None and self._last_seen_running <= since:
            return False
        self.finish(wait=False)
        time.sleep(_DYING_SECONDS)
        self._interruptions += 1
        if self.busy and self._interruptions >= _MOST_INTERRUPTIONS:
            message = "Reads failed while the screen was reading too, so it was given up."
            self.verdict, self.busy = Verdict(stop=finding("not-screened", message)), False
        return True

    def clears_workers(self, source: Source) -> bool:
        """Whether a screen has tried workers on the dataset as it now is. If not, asks for one."""
        if not self.busy and self._screened != handles_held(source):
            self.busy = self._with_workers = True
        return not self.busy

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_exiting():
            self.finish(wait=False)

    def _start(self, source: Source) -> Screening:
        full = self._with_workers or source.method == "fork"
        self._screened = handles_held(source) if full else None
        terms = self._terms._replace(spawns=full, reads_here=may_borrow_rngs())
        self._screening = Screening(source, self._keys, terms, _SCREEN_SECONDS)
        return self._screening

    def _hear(self, ask: Callable[[], Verdict | None]) -> Verdict | None:
        try:
            verdict = ask()
        except Exception as error:
            # Training must not fail for the screen's sake. It goes on with the user's settings.
            self.finish(wait=False)
            verdict = Verdict(stop=own_fault(error))
        self._last_seen_running = time.perf_counter()
        if verdict is not None:
            self.verdict, self._screening, self.busy = verdict, None, False
        return verdict
