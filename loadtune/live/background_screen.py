"""Keeps a running loader's screen going in the background."""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any

from loadtune.pipeline.source import Source
from loadtune.records.config import Config
from loadtune.records.errors import describe_error
from loadtune.records.findings import finding
from loadtune.screen.evidence import Verdict
from loadtune.screen.keys import KEYS_WANTED
from loadtune.screen.screening import Screening
from loadtune.screen.static_checks import handles_held
from loadtune.system.rng import rng_kept

# As long as a whole call of `autotune` gets by default.
_SCREEN_SECONDS = 30.0
# Asking costs tens of microseconds, which a loop of tiny batches would feel.
_POLL_SECONDS = 0.02
# Two for each of the screen's workers.
_LEAST_KEYS = 4


class BackgroundScreen:
    """Runs the screen beside training. Its methods return a verdict once, when it comes."""

    def __init__(self, baseline: Config, keys: Sequence[Any]) -> None:
        self._baseline = baseline
        self.verdict: Verdict | None = None
        self._keys = list(keys)
        self._needs_keys = not keys
        self._screening: Screening | None = None
        # Whether a verdict is still to come.
        self.busy = True
        # Spawning workers for the screen takes seconds, so it waits until workers are wanted.
        self._with_workers = baseline.num_workers > 0
        self._screened: object = None
        self._next_poll = 0.0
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
        return None

    def clears_workers(self, source: Source) -> bool:
        """Whether a screen has tried workers on the dataset as it now is. If not, asks for one."""
        if not self.busy and self._screened != handles_held(source):
            self.busy = self._with_workers = True
        return not self.busy

    def __del__(self) -> None:
        self.finish(wait=False)

    def _start(self, source: Source) -> Screening:
        full = self._with_workers or source.method == "fork"
        self._screened = handles_held(source) if full else None
        with rng_kept():
            self._screening = Screening(source, self._keys, self._baseline, _SCREEN_SECONDS, full)
        return self._screening

    def _hear(self, ask: Callable[[], Verdict | None]) -> Verdict | None:
        try:
            verdict = ask()
        except Exception as error:
            # Training must not fail for the screen's sake. It goes on with the user's settings.
            self.finish(wait=False)
            cause = finding("not-screened", f"The screen failed: {describe_error(error)}.")
            verdict = Verdict(stop=cause)
        if verdict is not None:
            self.verdict, self._screening, self.busy = verdict, None, False
        return verdict
