"""Keeps a running loader's screen going in the background. The loop never waits for it."""

import math
import os
import sys
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from loadtune.live.dataset_memo import memo_of, screen_delays, way_of_reading
from loadtune.live.environment import LiveEnvironment
from loadtune.pipeline.source import Source
from loadtune.records.config import Config
from loadtune.records.findings import finding, own_fault
from loadtune.records.log import log
from loadtune.screen.checks.verdict import Verdict
from loadtune.screen.keys import KEYS_WANTED
from loadtune.screen.screening import Screening, ScreenOptions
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


class ScreenSamples:
    """The keys for the screen to read. Where none are known beforehand, batches supply them."""

    def __init__(self, keys: Sequence[Any]) -> None:
        self.keys = list(keys)
        # What making a sample has taken in the job, once that is known.
        self.seconds_each = 0.0
        self._is_gathering = not keys

    @property
    def are_enough(self) -> bool:
        return not self._is_gathering or len(self.keys) >= _LEAST_KEYS

    def offer(self, keys: Iterable[Any]) -> None:
        if self._is_gathering and len(self.keys) < KEYS_WANTED:
            self.keys += islice(keys, KEYS_WANTED - len(self.keys))


class _ScreenRun:
    """One screen, for all the loaders that wait for it. It ends with the last of them."""

    def __init__(
        self,
        environment: LiveEnvironment,
        source: Source,
        samples: ScreenSamples,
        options: ScreenOptions,
        loader_made: float,
    ) -> None:
        # First, since `__del__` runs even if starting fails.
        self._screening: Screening | None = None
        self.options = options
        self.verdict: Verdict | None = None
        self.handles = environment.handles_held(source)
        self.began = perf_counter()
        self.next_poll = 0.0
        self._seconds = max(_SCREEN_SECONDS, _SCREEN_SAMPLES * samples.seconds_each)
        self._pid = os.getpid()
        self._dataset_class = type(source.dataset)
        self._loader_made = loader_made
        self._screening = environment.start_screen(source, samples.keys, options, self._seconds)

    @property
    def is_dropped(self) -> bool:
        return self._screening is None and self.verdict is None

    def poll(self, seconds: float) -> None:
        if self._screening is None or self._pid != os.getpid():
            return
        try:
            verdict = self._screening.poll(seconds)
        except Exception as error:
            # Training must not fail for the screen's sake. It goes on with the user's settings.
            self.drop()
            verdict = Verdict(stop=own_fault(error))
        if verdict is None:
            self.next_poll = perf_counter() + _POLL_SECONDS
        else:
            self.verdict = _worded_for_a_loader(verdict, self._seconds)
            self.next_poll = 0.0
            self._screening = None
            screen_delays.pop(self._dataset_class, None)

    def drop(self) -> None:
        screening = self._screening
        self._screening = None
        if screening is not None and self._pid == os.getpid():
            screening.close()

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_exiting() and self._screening is not None:
            # A job that makes many short-lived loaders would pay for a screen of each, in vain.
            screen_delays[self._dataset_class] = 2 * (perf_counter() - self._loader_made)
            self.drop()


class BackgroundScreen:
    """Runs the screen beside training, or shares one that another loader has begun."""

    def __init__(
        self, environment: LiveEnvironment, options: ScreenOptions, keys: Sequence[Any]
    ) -> None:
        self.samples = ScreenSamples(keys)
        self.verdict: Verdict | None = None
        # Whether a verdict is still to come.
        self.is_pending = True
        # Spawning workers for the screen takes seconds, so it is left out unless they are wanted.
        self.with_workers = options.baseline.num_workers > 0
        self._environment = environment
        self._options = options
        self._run: _ScreenRun | None = None
        self._new_verdict: Verdict | None = None
        # The handles that the dataset held when workers were last tried on it.
        self._screened_handles: Hashable = None
        self._last_seen_running = 0.0
        self._interruptions = 0
        self._made = perf_counter()

    @property
    def is_running(self) -> bool:
        return self._run is not None

    @property
    def is_owed_to_own_workers(self) -> bool:
        """Whether loadtune's loader runs the user's workers, and has no verdict on them yet."""
        has_workers = self._options.baseline.num_workers > 0
        return has_workers and not self._options.judges_stock and self.verdict is None

    def take_new_verdict(self) -> Verdict | None:
        """Returns each verdict once."""
        verdict = self._new_verdict
        self._new_verdict = None
        return verdict

    def join_earlier(self, source: Source) -> None:
        """Takes up what another loader has found or is finding, if the dataset is as it was."""
        if not self.is_pending or self.is_running:
            return
        memo = memo_of(source.dataset)
        for options in (self._options, self._options_for(source)):
            name = _name(source, options)
            run = memo.verdicts.get(name) or memo.screens.get(name)
            if run and not run.is_dropped and run.handles == self._environment.handles_held(source):
                self._run = run
                self.poll(source)
                return

    def begin(self, source: Source) -> None:
        """Starts the screen, unless it has begun, too few keys are known, or it is too early."""
        if perf_counter() - self._made < screen_delays.get(type(source.dataset), 0.0):
            return
        if not (source.iterable or self.samples.are_enough):
            return
        self.join_earlier(source)
        if not self.is_pending or self.is_running:
            return
        log.debug("Safety check of %s", type(source.dataset).__qualname__)
        options = self._options_for(source)
        self._run = _ScreenRun(self._environment, source, self.samples, options, self._made)
        memo_of(source.dataset).screens[_name(source, options)] = self._run
        self.poll(source)

    def poll(self, source: Source, seconds: float = 0.0) -> None:
        """Asks a running screen for its verdict, and waits at most `seconds`."""
        run = self._run
        if run is None or perf_counter() + seconds < run.next_poll:
            return
        run.poll(seconds)
        self._last_seen_running = perf_counter()
        if run.is_dropped:
            self._run = None
        elif run.verdict is not None:
            memo_of(source.dataset).verdicts[_name(source, run.options)] = run
            self._screened_handles = run.handles if run.options.spawns else None
            self.verdict = run.verdict
            self._new_verdict = run.verdict
            self._run = None
            self.is_pending = False

    def wait(self, source: Source, until_age: float = math.inf) -> None:
        """Waits until the screen ends or is `until_age` seconds old. Never called for a batch."""
        while self._run is not None and perf_counter() - self._run.began < until_age:
            self.poll(source, POLL_SECONDS)

    def leave(self) -> None:
        """Ends the screen, unless another loader waits for it."""
        self._run = None

    def make_way(self, since: float) -> bool:
        """Ends the screen, and returns whether it has been reading at any time after `since`."""
        if self._run is None and self._last_seen_running <= since:
            return False
        if self._run is not None:
            self._run.drop()
            self._run = None
            self._last_seen_running = perf_counter()
        time.sleep(_DYING_SECONDS)
        self._interruptions += 1
        if self.is_pending and self._interruptions >= _MOST_INTERRUPTIONS:
            message = "Reads failed while the safety check was reading too, so it was stopped."
            self.verdict = Verdict(stop=finding("not-screened", message))
            self.is_pending = False
        return True

    def clears_workers(self, source: Source) -> bool:
        """Whether a screen has tried workers on the dataset as it now is. If not, asks for one."""
        if not self.is_pending and self._screened_handles != self._environment.handles_held(source):
            self.is_pending = True
            self.with_workers = True
        return not self.is_pending

    def _options_for(self, source: Source) -> ScreenOptions:
        spawns = self.with_workers or source.method == "fork"
        return self._options._replace(spawns=spawns, reads_here=may_borrow_rngs())


def _name(source: Source, options: ScreenOptions) -> Hashable:
    """Names a screen. Its verdict depends on where the user has the reading, not on the count."""
    own = options.baseline
    where = own.num_workers > 0, own.persistent_workers
    return way_of_reading(source), where, options._replace(baseline=Config())


def _worded_for_a_loader(verdict: Verdict, seconds: float) -> Verdict:
    """Rewords a screen that ran out of time, since a loader has no budget to raise."""
    if verdict.stop is None or verdict.stop.code != "too-slow":
        return verdict
    message = f"The safety check gave no answer in {seconds:.0f} s, so your settings stand."
    return replace(verdict, stop=finding("not-screened", message))
