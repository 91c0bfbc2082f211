"""Keeps a running loader's screen going in the background. The loop never waits for it."""

import math
import os
import sys
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from loadtune.cache.samples.trial import CacheTrial
from loadtune.live.dataset_memo import least_age, memo_of, way_of_reading
from loadtune.pipeline.source import Source
from loadtune.records.findings import finding, own_fault
from loadtune.records.log import log
from loadtune.screen.checks.static import handles_held
from loadtune.screen.evidence import Verdict
from loadtune.screen.keys import KEYS_WANTED
from loadtune.screen.screening import Screening, ScreenOptions
from loadtune.search.space import Space
from loadtune.system.clock import perf_counter
from loadtune.system.process.workers import POLL_SECONDS
from loadtune.system.rng import may_borrow_rngs

# As long as a whole call of `autotune` gets by default; or, on busy cores, as this many samples.
_SCREEN_SECONDS = 30.0
_SCREEN_SAMPLES = 60
# Asking costs tens of microseconds, which a loop of tiny batches would feel.
_POLL_SECONDS = 0.02
# Two for each of the screen's workers.
_LEAST_KEYS = 4
# Rule of thumb: for the screen's killed workers to be gone, and for storage to notice.
_DYING_SECONDS = 0.1
# The first failure beside the screen may be chance.
_MOST_INTERRUPTIONS = 2


class _Run:
    """One screen, for all the loaders that wait for it. It ends with the last of them."""

    def __init__(
        self, source: Source, keys: Sequence[Any], terms: ScreenOptions, born: float, seconds: float
    ) -> None:
        self.verdict: Verdict | None = None
        self._screening: Screening | None = None
        self._pid = os.getpid()
        self._kind = type(source.dataset)
        self._born = born
        self.handles = handles_held(source)
        self.began = perf_counter()
        self._screening = Screening(source, keys, terms, seconds)
        self.seconds = seconds

    @property
    def is_dropped(self) -> bool:
        return self._screening is None and self.verdict is None

    def poll(self, seconds: float) -> None:
        if self._screening and self._pid == os.getpid():
            self.verdict = self._screening.poll(seconds)
            if self.verdict is not None:
                self._screening = None
                least_age.pop(self._kind, None)

    def drop(self) -> None:
        screening = self._screening
        self._screening = None
        if screening is not None and self._pid == os.getpid():
            screening.close()

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_exiting() and self._screening is not None:
            least_age[self._kind] = 2 * (perf_counter() - self._born)
            self.drop()


class BackgroundScreen:
    """Runs the screen beside training. Its methods return a verdict once, when it comes."""

    def __init__(
        self, space: Space, keys: Sequence[Any], cache_trial: CacheTrial | None, judges_stock: bool
    ) -> None:
        terms = ScreenOptions(space.baseline, space.work.ignore, cache_trial=cache_trial)
        self._terms = terms._replace(judges_stock=judges_stock)
        # What making a sample has taken in the job, once that is known.
        self.sample_seconds = 0.0
        self.verdict: Verdict | None = None
        self._keys = list(keys)
        self._needs_keys = not keys
        self._run: _Run | None = None
        # Whether a verdict is still to come.
        self.busy = True
        # Spawning workers for the screen takes seconds, so it is left out unless they are wanted.
        self.with_workers = space.baseline.num_workers > 0
        self._screened: object = None
        self._next_poll = self._last_seen_running = 0.0
        self._interruptions = 0
        self._born = perf_counter()

    def offer_keys(self, keys: Iterable[Any]) -> None:
        if self._needs_keys and len(self._keys) < KEYS_WANTED:
            self._keys += islice(keys, KEYS_WANTED - len(self._keys))

    @property
    def is_running(self) -> bool:
        return self._run is not None

    def take_over(self, source: Source) -> Verdict | None:
        """What another loader has found or is finding, if the dataset is still as it was."""
        if not self.busy or self._run is not None:
            return None
        known = memo_of(source.dataset)
        for terms in (self._terms, self._terms_for(source)):
            name = _name(source, terms)
            run = known.verdicts.get(name) or known.screens.get(name)
            if run and not run.is_dropped and run.handles == handles_held(source):
                self._run = run
                self._running_terms = terms
                return self.poll(source)
        return None

    def begin(self, source: Source) -> Verdict | None:
        """Unless it has begun, or it is too early."""
        if not self.busy or self._run is not None:
            return None
        if self._needs_keys and not source.iterable and len(self._keys) < _LEAST_KEYS:
            return None
        if perf_counter() - self._born < least_age.get(type(source.dataset), 0.0):
            return None
        if (verdict := self.take_over(source)) is not None or self._run is not None:
            return verdict
        log.debug("Screening %s", type(source.dataset).__qualname__)
        terms = self._running_terms = self._terms_for(source)
        seconds = max(_SCREEN_SECONDS, _SCREEN_SAMPLES * self.sample_seconds)
        self._run = _Run(source, self._keys, terms, self._born, seconds)
        memo_of(source.dataset).screens[_name(source, terms)] = self._run
        self._next_poll = 0.0
        return self.poll(source)

    def poll(self, source: Source, seconds: float = 0.0) -> Verdict | None:
        if (run := self._run) is None or perf_counter() + seconds < self._next_poll:
            return None
        try:
            run.poll(seconds)
        except Exception as error:
            # Training must not fail for the screen's sake. It goes on with the user's settings.
            run.drop()
            run.verdict = Verdict(stop=own_fault(error))
        self._last_seen_running = perf_counter()
        self._next_poll = self._last_seen_running + _POLL_SECONDS
        if run.verdict is None:
            self._run = None if run.is_dropped else run
            return None
        terms = self._running_terms
        verdict = _worded_for_a_loader(run.verdict, run.seconds)
        memo_of(source.dataset).verdicts[_name(source, terms)] = run
        self._screened = run.handles if terms.spawns else None
        self.verdict = verdict
        self._run = None
        self.busy = False
        self._next_poll = 0.0
        return verdict

    def wait(self, source: Source, until_age: float = math.inf) -> Verdict | None:
        """For a report, never for a batch."""
        while self._run is not None and perf_counter() - self._run.began < until_age:
            if (verdict := self.poll(source, POLL_SECONDS)) is not None:
                return verdict
        return None

    def leave(self) -> None:
        """The screen ends, unless another loader waits for it."""
        self._run = None

    def make_way(self, since: float) -> bool:
        """Ends the screen, and tells whether it has been reading at any time `since`."""
        if self._run is None and self._last_seen_running <= since:
            return False
        if self._run is not None:
            self._run.drop()
            self._run = None
            self._last_seen_running = perf_counter()
        time.sleep(_DYING_SECONDS)
        self._interruptions += 1
        if self.busy and self._interruptions >= _MOST_INTERRUPTIONS:
            message = "Reads failed while the screen was reading too, so it was given up."
            self.verdict = Verdict(stop=finding("not-screened", message))
            self.busy = False
        return True

    def clears_workers(self, source: Source) -> bool:
        """Whether a screen has tried workers on the dataset as it now is. If not, asks for one."""
        if not self.busy and self._screened != handles_held(source):
            self.busy = self.with_workers = True
        return not self.busy

    def _terms_for(self, source: Source) -> ScreenOptions:
        spawns = self.with_workers or source.method == "fork"
        return self._terms._replace(spawns=spawns, reads_here=may_borrow_rngs())


def _name(source: Source, terms: ScreenOptions) -> Hashable:
    """A verdict depends on where the user has the reading, and not on the count."""
    own = terms.baseline
    where = own.num_workers > 0, own.persistent_workers
    return way_of_reading(source), where, terms._replace(baseline=None)  # type: ignore[arg-type]


def _worded_for_a_loader(verdict: Verdict, seconds: float) -> Verdict:
    """A loader has no budget to raise."""
    if verdict.stop is None or verdict.stop.code != "too-slow":
        return verdict
    message = f"The screen gave no answer in {seconds:.0f} s, so your settings stand."
    return replace(verdict, stop=finding("not-screened", message))
