"""Readers that loadtune adds to a real job. The job must not be able to tell."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from loadtune import levers
from loadtune.live.guard import Guarded
from loadtune.pipeline.fetcher import Fetcher
from loadtune.pipeline.holdings import Holdings
from loadtune.pipeline.keys import Request
from loadtune.pipeline.readers import MakeReader, Plan, ReaderWrapper
from loadtune.pipeline.source import Source
from loadtune.pipeline.stage import FetchedBatch
from loadtune.records.config import Config, readers
from loadtune.records.findings import Finding, finding
from loadtune.screen.reach import Reach
from loadtune.screen.state_watch import used_by
from loadtune.system import descriptors, limits
from loadtune.system.rng import derive_seed
from loadtune.system.snapshot import generator_state, seed_generator, state_digest

# Rules of thumb: room for the script's next files; and the share of time that counting may take.
_SPARE_DESCRIPTORS, _COUNTING_SHARE = 16, 0.005


class AddedReaders:
    """Makes a loader's plans. `on_harm` hears why the user's own settings must come back."""

    def __init__(
        self,
        device: torch.device | None,
        asked: Config,
        on_harm: Callable[[Finding], None],
        is_watched: bool,
        holdings: Holdings,
        piped_bytes: int = 0,
    ) -> None:
        self.holdings, self._piped_bytes = holdings, piped_bytes
        self.device, self._asked, self.on_harm = device, asked, on_harm
        self.is_watched = is_watched
        # Paths that reading writes to no effect, as the screen and the workers find them.
        self.scratch: set[str] = set()

    def plan(self, source: Source, home: Config, config: Config, **changes: Any) -> Plan:
        plan = replace(levers.plan_for(source, self.device, config, self.holdings), **changes)
        if config.num_workers and config.num_workers <= self._asked.num_workers:
            return replace(plan, is_asked_for=True)
        if config.num_workers:
            reader = partial(_Frugal, self.on_harm, plan.reader)
            fetcher = partial(_Unseen, plan.fetcher, self._piped_bytes)
            plan = replace(plan, fetcher=fetcher, reader=reader)
        if readers(config) and not readers(home) and self.is_watched:
            return replace(plan, reader=partial(Guarded, self.scratch, self.on_harm, plan.reader))
        return plan


class _Unseen(Fetcher):
    """In a worker, it lets go of what the script may want closed or unlocked. It also reseeds the
    generators that `worker_init_fn` has not, which the screen misses if they are seldom used."""

    def __init__(
        self, make: Callable[[Source, bool], Fetcher], piped_bytes: int, source: Source, alone: bool
    ) -> None:
        self.source, self._inner, self._piped_bytes = source, make(source, alone), piped_bytes
        self._inherited = descriptors.awaited_elsewhere() if source.method == "fork" else set()

    def enter_worker(self, worker: int) -> None:
        descriptors.let_go(self._inherited)
        descriptors.own_files()
        # A stream's workers may need to agree on a shuffle.
        own = (
            [] if self.source.iterable else Reach(used_by(self.source), frozenset(), ()).generators
        )
        copied = [state_digest(generator_state(generator)) for generator in own]
        self._inner.enter_worker(worker)
        info: Any = torch.utils.data.get_worker_info()
        for number, generator in enumerate(own):
            if state_digest(generator_state(generator)) == copied[number]:
                seed_generator(generator, derive_seed(info.seed, number))

    def fetch(self, request: Request) -> FetchedBatch:
        fetched = self._inner.fetch(request)
        fetched.piped_bytes = max(fetched.piped_bytes, self._piped_bytes)
        return fetched


class _Frugal(ReaderWrapper):
    """Workers that give way when the script comes to need their descriptors."""

    def __init__(
        self, on_harm: Callable[[Finding], None], make: MakeReader, plan: Plan, seed: Any
    ) -> None:
        self._on_harm, self._next_count, self.inner = on_harm, 0.0, make(plan, seed)

    def take(self, seconds: float) -> Any:
        if (now := time.perf_counter()) > self._next_count:
            free = limits.descriptors_free()
            self._next_count = now + (time.perf_counter() - now) / _COUNTING_SHARE
            if free is not None and free < _SPARE_DESCRIPTORS + 2 * len(self.pids):
                message = f"Only {free} file descriptors were left for the script."
                self._on_harm(finding("descriptor-limit", message, free=free))
                self._next_count = math.inf
        return super().take(seconds)
