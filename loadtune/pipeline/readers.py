"""Where batches are fetched: on the loop's own thread, or in torch's workers."""

import math
import pickle
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from loadtune.pipeline.channels.channel import Channel, unshare
from loadtune.pipeline.fetch.map_style import Fetcher, IterableWorkerDataset, WorkerDataset
from loadtune.pipeline.hooks import Hook, fetch_through
from loadtune.pipeline.keys import Request, RequestQueue
from loadtune.pipeline.nested import every_part, is_pinned
from loadtune.pipeline.resources import LoaderResources
from loadtune.pipeline.seeding import SAME_SEED, WorkerSeeds
from loadtune.pipeline.source import Halting, Source
from loadtune.pipeline.stage import RECEIVING, FetchedBatch
from loadtune.records.config import Config
from loadtune.records.errors import describe_error
from loadtune.system.accelerator import devices
from loadtune.system.clock import perf_counter
from loadtune.system.process.failures import ReaderLost
from loadtune.system.process.workers import NOTHING, SharedFlag, Workers
from loadtune.system.rng import BorrowedRngs, may_borrow_rngs


class Reader:
    """Fetches the requests of a feed. This one does it on the loop's thread, as 0 workers do."""

    pids: Sequence[int] = ()

    def __init__(self, plan: "Plan", seed: int = 0) -> None:
        self._plan = plan
        self._fetcher = plan.fetcher(plan.source, False)
        self._rngs = BorrowedRngs() if self._fetcher.draws else None

    def begin(self, feed: RequestQueue) -> None:
        self._feed = feed

    def hand_out(self) -> None:
        """Its feed was held when it began, and is no longer."""

    def take(self, seconds: float) -> Any:
        """The next fetched batch, or NOTHING after `seconds`. Raises StopIteration at the end."""
        request = next(self._feed)
        if self._rngs is None or request.seed is None:
            return self._plan.pinned(self._fetch(request))
        if not may_borrow_rngs():
            return self._plan.pinned(self._fetch(request._replace(seed=None)))
        with self._rngs:
            fetched = self._fetch(request)
        return self._plan.pinned(fetched)

    def _fetch(self, request: Request) -> FetchedBatch:
        return fetch_through(self._plan.hooks, self._plan.source, request, self._fetcher.fetch)

    def is_ready(self) -> bool:
        """Whether `take` would give a good, pinned batch at once."""
        return False

    def is_stale(self) -> bool:
        """Whether what it has made ahead is no longer what the loop should get."""
        return False

    def clock(self) -> float:
        """The time, as a loop that is fed by this reader would see it."""
        return perf_counter()

    def halt(self) -> None:
        """A trial's workers give up the batches that they were asked for, until `begin`."""

    def end_epoch(self) -> bool:
        """For a reader that its plan keeps. Returns False if it is to be closed all the same."""
        return True

    def close(self, grace: float = 0.0) -> None:
        """Work in hand gets `grace` seconds to finish."""
        vars(self).pop("_fetcher", None)


@dataclass(frozen=True)
class Plan:
    """How `config` is run. Each lever that is on fills in its part."""

    source: Source
    config: Config
    device: torch.device | None = None
    fetcher: Callable[[Source, bool], Fetcher] = Fetcher
    reader: Callable[["Plan", Any], Reader] = Reader
    hooks: tuple[Hook, ...] = ()
    # Makes the channel for one set of workers. With None, they send through a plain `Channel`.
    channel: Callable[[], Channel] | None = None
    # Whether the reader outlives the epoch, and whether it starts threads in this process.
    keeps_reader: bool = False
    starts_threads: bool = False
    # Whether the user asked for these very workers, which then behave as torch's.
    is_asked_for: bool = False
    # Whether the user is to hear that `worker_init_fn` gives them all one seed.
    warns_of_seed: bool = True
    pins: bool = False
    looks_ahead: bool = False
    # Whether images leave the fetcher as bytes.
    finishes: bool = False
    # The most batches to have in hand while all come from a cache.
    warm_depth: float = math.inf
    # For a plain `Channel`. 0 where batches are timed for torch's own loader.
    piped_bytes: int = 0
    resources: LoaderResources = field(default_factory=LoaderResources)

    def with_hook(self, hook: Hook) -> "Plan":
        return replace(self, hooks=(*self.hooks, hook))

    def pinned(self, fetched: FetchedBatch) -> FetchedBatch:
        if not self.pins:
            return fetched
        with devices.selected(self.device):
            # torch leaves in place what is pinned already.
            fetched.is_pinned_copy = not any(map(is_pinned, every_part(fetched.batch)))
            return fetched.pin_memory()


class ReaderWrapper(Reader):
    """Adds to another reader. What a subclass leaves out is passed to that."""

    inner: Reader

    def begin(self, feed: RequestQueue) -> None:
        self.inner.begin(feed)
        self.pids = self.inner.pids

    def hand_out(self) -> None:
        self.inner.hand_out()

    def take(self, seconds: float) -> Any:
        return self.inner.take(seconds)

    def is_ready(self) -> bool:
        return self.inner.is_ready()

    def is_stale(self) -> bool:
        return self.inner.is_stale()

    def close(self, grace: float = 0.0) -> None:
        self.inner.close(grace)


MakeReader = Callable[[Plan, Any], Reader]


class _FeedSampler:
    """The workers' sampler. Persistent ones get a new feed through it each epoch."""

    feed: RequestQueue
    # Requests whose batches the loop has not had; and the count at which no more are given.
    in_hand = 0
    most = math.inf
    # Why a request cannot be pickled. torch's queue would drop it, and the loop wait for ever.
    unsendable: str | None = None

    def __iter__(self) -> Iterator[Request]:
        return self

    def __next__(self) -> Request:
        if self.in_hand >= self.most:
            raise StopIteration
        request = next(self.feed)
        try:
            pickle.dumps(request.keys)
        except Exception as error:
            self.unsendable = describe_error(error)
            raise StopIteration from None
        self.in_hand += 1
        return request


class WorkerReader(Reader):
    """torch's worker processes. None is started after `deadline`."""

    def __init__(self, plan: Plan, seed: int | torch.Generator, deadline: float = math.inf) -> None:
        source = plan.source
        self._plan = plan
        self._deadline = deadline
        self._halted: SharedFlag | None = None
        if type(source) is Source and not (plan.is_asked_for or source.iterable):
            # A loop that breaks off does not wait for batches that the user never asked for.
            self._halted = SharedFlag(source.method)
            source = Halting(**vars(source), halted=self._halted)
        kind = IterableWorkerDataset if source.iterable else WorkerDataset
        may_seed = source.worker_init_fn is not None and not source.iterable
        seeds = WorkerSeeds(plan.config.num_workers, plan.is_asked_for) if may_seed else None
        channel = plan.channel() if plan.channel else Channel(plan.piped_bytes)
        dataset = kind(plan.fetcher(source, True), plan.hooks, channel, seeds)
        self._sampler = _FeedSampler()
        self._warns_of_seed = plan.warns_of_seed
        self._warm_batches = 0
        self._workers = Workers(
            dataset,
            method=source.method,
            seed=seed,
            asked=plan.is_asked_for,
            sampler=None if source.iterable else self._sampler,
            worker_init_fn=dataset.enter,
            in_order=source.in_order,
            num_workers=plan.config.num_workers,
            prefetch_factor=plan.config.prefetch_factor,
            persistent_workers=plan.keeps_reader,
            pin_memory=plan.pins,
        )

    def begin(self, feed: RequestQueue) -> None:
        self._sampler.feed = feed
        self._sampler.in_hand = 0
        with devices.selected(self._plan.device if self._plan.pins else None):
            self._workers.start_epoch(self._deadline)
        self.pids = self._workers.pids

    def take(self, seconds: float) -> Any:
        if self._sampler.unsendable is not None:
            raise ReaderLost(f"a worker cannot be sent its keys: {self._sampler.unsendable}")
        fetched = self._workers.take(seconds)
        if fetched is not NOTHING:
            self._warn_of_seed(fetched)
            self._pace(fetched)
            if fetched.failure is not None and fetched.failure.doing == RECEIVING:
                self._workers.raise_if_one_died()
                if self._plan.pins:
                    message = f"on the thread that pins batches, {fetched.failure}"
                    raise ReaderLost(message, "pinning") from fetched.take_error()
            unshare(() if self._plan.is_asked_for else fetched.tensors)
        return fetched

    def _warn_of_seed(self, fetched: FetchedBatch) -> None:
        if self._warns_of_seed and (cause := fetched.notes.get(SAME_SEED)):
            self._warns_of_seed = False
            warnings.warn(
                f"loadtune: {cause.message} That seed is kept. {cause.advice}", stacklevel=2
            )

    def _pace(self, fetched: FetchedBatch) -> None:
        """Workers that were there to wait for storage would, with a warm cache, starve the loop."""
        sampler = self._sampler
        depth = self._plan.warm_depth
        self._warm_batches = self._warm_batches + 1 if fetched.is_warm else 0
        sampler.in_hand = sampler.in_hand - 1
        before = sampler.most
        sampler.most = depth if self._warm_batches >= depth else math.inf
        if sampler.most > before:
            self.hand_out()

    def hand_out(self) -> None:
        self._workers.hand_out()

    def is_ready(self) -> bool:
        return any(fetched.failure is None for fetched in self._workers.arrived_next())

    def close(self, grace: float = 0.0) -> None:
        if self._halted is not None:
            self._halted.set()
        self._workers.close(grace)
