"""Readers that loadtune adds to a real job. The job must not be able to tell."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from loadtune import levers
from loadtune.pipeline.fetcher import Fetcher
from loadtune.pipeline.keys import Feed, Request
from loadtune.pipeline.readers import Plan, Reader
from loadtune.pipeline.source import Source
from loadtune.pipeline.stage import FetchedBatch
from loadtune.records.config import Config, readers
from loadtune.records.findings import Finding, finding
from loadtune.screen.accumulation import Accumulation, is_fill
from loadtune.screen.state_watch import StateWatch, changed_by_loop, piles_up, used_by
from loadtune.system import descriptors
from loadtune.system.failures import Failure
from loadtune.system.workers import NOTHING, unchanged


class AddedReaders:
    """Makes a loader's plans. `on_shared` hears of state that the loop and reading share."""

    def __init__(
        self,
        device: torch.device | None,
        asked: Config,
        on_shared: Callable[[Finding], None],
        is_watched: bool,
    ) -> None:
        self._device, self._asked, self.on_shared = device, asked, on_shared
        self.is_watched = is_watched
        # Paths that reading writes to no effect, as the screen and the workers find them.
        self.scratch: set[str] = set()

    def plan(
        self,
        source: Source,
        home: Config,
        config: Config,
        adapt: Callable[[Plan], Plan] = unchanged,
    ) -> Plan:
        plan = adapt(levers.plan_for(source, self._device, config))
        if config.num_workers and config.num_workers <= self._asked.num_workers:
            return replace(plan, is_asked_for=True)
        if config.num_workers:
            plan = replace(plan, fetcher=partial(_Unseen, plan.fetcher))
        if readers(config) and not readers(home) and self.is_watched:
            return replace(plan, reader=partial(_Guarded, self, plan.reader))
        return plan


class _Unseen(Fetcher):
    """In a forked worker, it lets go of what the script may want closed or unlocked."""

    def __init__(
        self, make: Callable[[Source, bool], Fetcher], source: Source, alone: bool
    ) -> None:
        self.source, self._inner = source, make(source, alone)
        self._inherited = descriptors.awaited_elsewhere() if source.method == "fork" else set()

    def enter_worker(self, worker: int) -> None:
        descriptors.let_go(self._inherited)
        descriptors.own_files()
        self._inner.enter_worker(worker)

    def fetch(self, request: Request) -> FetchedBatch:
        return self._inner.fetch(request)


class _Shared(Exception):
    """Fails a worker's batch, so that it is made again where the user would have made it."""


class _Checked(Fetcher):
    """In a worker, it gives no batch whose making left something for the loop to read."""

    def __init__(
        self,
        make: Callable[[Source, bool], Fetcher],
        scratch: set[str],
        expected: dict[str, Any],
        source: Source,
        alone: bool,
    ) -> None:
        self.source, self._inner = source, make(source, alone)
        self._scratch, self._expected = set(scratch), expected

    def enter_worker(self, worker: int) -> None:
        own = StateWatch(used_by(self.source), self._scratch) if self._expected else None
        found = own.left_behind() if own else {}
        unlike = (path for path, value in found.items() if self._expected.get(path, value) != value)
        self._shared = next(map(_not_sent, unlike), None)
        self._inner.enter_worker(worker)
        self._accumulation = Accumulation(self.source, self._scratch, quick=True)

    def fetch(self, request: Request) -> FetchedBatch:
        self._accumulation.before()
        fetched, known = self._inner.fetch(request), len(self._scratch)
        if fetched.failure is None and not self.source.iterable and self._shared is None:
            is_list = self.source.batched and isinstance(request.keys, list)
            first = request._replace(keys=request.keys[:1]) if is_list else request
            again = (partial(self._again, each) for each in (first, request))
            if path := self._accumulation.after(*again):
                self._shared = piles_up(path)
        if self._shared is not None:
            failure = Failure(_Shared(self._shared.message), "watching the dataset")
            return FetchedBatch(request.number, None, fetched.cost, failure, note=self._shared)
        if len(self._scratch) > known:
            fetched.note = self._scratch
        return fetched

    def _again(self, request: Request) -> Any:
        fetched = self._inner.fetch(request)
        # A collate_fn may insist on a whole batch.
        if fetched.failure is not None and not fetched.failure.doing.startswith("collating"):
            raise fetched.take_error()
        return fetched.batch


class _Guarded(Reader):
    """Knows the state that its readers started from, and so when their batches are out of date."""

    _inner: Reader
    _has_begun: bool

    def __init__(
        self, added: AddedReaders, make: Callable[[Plan, int], Reader], plan: Plan, seed: int
    ) -> None:
        self._added, self._make, self._plan, self._seed = added, make, plan, seed
        self._has_delivered = False
        self._open()

    def begin(self, feed: Feed) -> None:
        if self._has_begun and self._watch.changes(thorough=True):
            # Persistent workers would miss what the loop changed between epochs.
            self._inner.close()
            self._seed = feed.keys.reader_seed()
            self._open()
        self._has_begun = True
        self._inner.begin(feed)
        self.pids = self._inner.pids

    def hand_out(self) -> None:
        self._inner.hand_out()

    def take(self, seconds: float) -> Any:
        fetched = self._inner.take(seconds)
        if fetched is NOTHING:
            return fetched
        if isinstance(fetched.note, set):
            self._added.scratch |= fetched.note
        elif isinstance(fetched.note, Finding):
            self._added.on_shared(fetched.note)
        elif self._plan.starts_threads and not self._has_delivered:
            # The loop has been waiting, so this is what the threads have set up.
            self._added.scratch.update(cell.place.path for cell in self._watch.changes())
        self._has_delivered = True
        return fetched

    def is_ready(self) -> bool:
        return self._inner.is_ready()

    def is_stale(self) -> bool:
        changes = self._watch.changes()
        if changes and self._plan.starts_threads:
            # Threads fill the caches of this very dataset.
            self._added.scratch.update(cell.place.path for cell in changes if is_fill(cell))
            changes = self._watch.changes()
        if changes:
            self._added.on_shared(changed_by_loop(changes))
        return bool(changes)

    def close(self, grace: float = 0.0) -> None:
        self._inner.close(grace)

    def _open(self) -> None:
        plan, scratch = self._plan, self._added.scratch
        self._watch, self._has_begun = StateWatch(used_by(plan.source), scratch), False
        if plan.config.num_workers:
            expected = {} if plan.source.method == "fork" else self._watch.left_behind()
            plan = replace(plan, fetcher=partial(_Checked, plan.fetcher, scratch, expected))
        self._inner = self._make(plan, self._seed)


def _not_sent(path: str) -> Finding:
    message = f"Reading uses {path}, and a spawned worker has another value for it."
    return finding("shared-state", message)


def watched_keys(
    items: Iterator[Any], sampler: Any, dataset: Any, on_fed: Callable[[Finding], None]
) -> Iterator[Any]:
    """Tells `on_fed` if anything but the sampler itself changes it between two of its items."""
    own: set[str] = set()
    watch = None
    for item in items:
        watch = watch or StateWatch({"sampler": sampler}, own, quick=True, spared=[dataset])
        own.update(cell.place.path for cell in watch.changes())
        yield item
        if changes := watch.changes():
            on_fed(changed_by_loop(changes))
            break
    yield from items
