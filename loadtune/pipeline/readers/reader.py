"""A plan for running one config, and the reader that fetches on the loop's own thread."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from loadtune.pipeline.channels.channel import Channel
from loadtune.pipeline.fetch.map_style import Fetcher
from loadtune.pipeline.hooks import Fetch, FetchHook, ReaderHook, with_hooks
from loadtune.pipeline.keys import Request
from loadtune.pipeline.nested import every_part, is_pinned
from loadtune.pipeline.resources import LoaderResources
from loadtune.pipeline.source import Source
from loadtune.pipeline.stage import FetchedBatch
from loadtune.records.config import Config
from loadtune.system.accelerator import devices
from loadtune.system.clock import perf_counter
from loadtune.system.rng import BorrowedRngs, may_borrow_rngs

# What workers take their base seed from.
Seed = int | torch.Generator


class Reader:
    """Fetches an epoch's requests. This one does so on the loop's thread, as 0 workers do.

    `seed` is for the readers that start workers.
    """

    pids: Sequence[int] = ()

    def __init__(self, plan: "Plan", seed: Seed = 0) -> None:
        fetcher = plan.fetcher(plan.source, False)
        self._plan = plan
        self._fetch: Fetch | None = with_hooks(plan.fetch_hooks, plan.source, fetcher.fetch)
        self._rngs = BorrowedRngs() if fetcher.runs_user_code else None

    def begin(self, requests: Iterator[Request]) -> None:
        """Starts an epoch."""
        self._requests = requests

    def restart(self, requests: Iterator[Request]) -> None:
        """Starts an epoch without waiting for the batches in hand. `requests` must be held."""
        self.begin(requests)

    def hand_out(self) -> None:
        """Asks for requests again, after some were refused."""

    def take(self, seconds: float) -> Any:
        """Returns the next batch, or NOTHING after `seconds`. Raises StopIteration at the end."""
        assert self._fetch is not None
        request = next(self._requests)
        if self._rngs is None or request.seed is None:
            fetched = self._fetch(request)
        elif not may_borrow_rngs():
            fetched = self._fetch(request._replace(seed=None))
        else:
            with self._rngs:
                fetched = self._fetch(request)
        return self._plan.pinned(fetched)

    def is_ready(self) -> bool:
        """Whether `take` would give a good, pinned batch at once."""
        return False

    def clock(self) -> float:
        """The time, as a loop that is fed by this reader would see it."""
        return perf_counter()

    def cancel(self) -> None:
        """Has workers give up the batches that they were asked for."""

    def close(self, grace: float = 0.0) -> None:
        """Ends the reader. Work in hand gets `grace` seconds to finish."""
        # The fetcher may hold a cache.
        self._fetch = None


@dataclass(frozen=True)
class Plan:
    """How `config` is run. Each lever that is on, and each guard, fills in its part."""

    source: Source
    config: Config
    device: torch.device | None = None
    fetcher: Callable[[Source, bool], Fetcher] = Fetcher
    reader: Callable[["Plan", Seed], Reader] = Reader
    fetch_hooks: tuple[FetchHook, ...] = ()
    reader_hooks: tuple[ReaderHook, ...] = ()
    # Makes the channel for one set of workers. With None, they send as torch does.
    channel: Callable[[], Channel] | None = None
    # Whether the reader outlives the epoch.
    keeps_reader: bool = False
    # Whether the user asked for these very workers, which then behave as torch's.
    is_asked_for: bool = False
    pins: bool = False
    resources: LoaderResources = field(default_factory=LoaderResources)

    def with_fetch_hooks(self, *hooks: FetchHook) -> "Plan":
        return replace(self, fetch_hooks=(*self.fetch_hooks, *hooks))

    def with_reader_hooks(self, *hooks: ReaderHook) -> "Plan":
        return replace(self, reader_hooks=(*self.reader_hooks, *hooks))

    def pinned(self, fetched: FetchedBatch) -> FetchedBatch:
        """Pins a batch that was made in this process, if the plan says so."""
        if not self.pins:
            return fetched
        with devices.selected(self.device):
            # torch leaves in place what is pinned already.
            fetched.is_pinned_copy = not any(map(is_pinned, every_part(fetched.batch)))
            return fetched.pin_memory()
