"""Readers for work that the user had in their own process, where it may share state."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from loadtune.pipeline.fetcher import Fetcher
from loadtune.pipeline.keys import Feed, Request
from loadtune.pipeline.readers import MakeReader, Plan, ReaderWrapper
from loadtune.pipeline.source import ReadError, Source
from loadtune.pipeline.stage import FetchedBatch
from loadtune.records.findings import Finding, finding
from loadtune.screen.accumulation import Accumulation, is_fill
from loadtune.screen.state_watch import StateWatch, changed_by_loop, piles_up, used_by
from loadtune.system.failures import Failure
from loadtune.system.workers import NOTHING


class _Shared(Exception):
    """Fails a worker's batch, so that it is made again where the user would have made it."""


class _Note(NamedTuple):
    """What a worker sends with a batch: why it must not be used, and what it has seen."""

    shared: Finding | None
    scratch: frozenset[str]
    members: dict[str, int]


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
        self._scratch, self._expected, self._written = set(scratch), expected, set[str]()

    def enter_worker(self, worker: int) -> None:
        own = StateWatch(used_by(self.source), self._scratch) if self._expected else None
        found = own.left_behind() if own else {}
        unlike = (path for path, value in found.items() if self._expected.get(path, value) != value)
        self._shared = next(map(_not_sent, unlike), None)
        self._inner.enter_worker(worker)
        self._accumulation = Accumulation(self.source, self._scratch, quick=True)

    def fetch(self, request: Request) -> FetchedBatch:
        source, known = self.source, frozenset(self._scratch)
        members = self._accumulation.watch.members_at(source, request.keys)
        self._accumulation.before()
        fetched = self._inner.fetch(request)
        after = self._accumulation.watch.members_at(source, request.keys)
        self._written.update(path for path, total in members.items() if after.get(path) != total)
        if fetched.failure is None and not source.iterable and self._shared is None:
            is_list = source.batched and isinstance(request.keys, list)
            first = request._replace(keys=request.keys[:1]) if is_list else request
            again = (partial(self._again, each) for each in (first, request))
            if path := self._accumulation.after(fetched.batch, *again):
                self._shared = piles_up(path)
        members = {path: total for path, total in members.items() if path not in self._written}
        fetched.note = _Note(self._shared, frozenset(self._scratch - known), members), fetched.note
        return fetched

    def _again(self, request: Request) -> Any:
        request.seed_rngs()
        samples = self.source.read(request.keys)
        # A collate_fn may insist on a whole batch.
        with suppress(ReadError):
            return samples, self.source.collate(samples, request.keys)
        return samples


class Guarded(ReaderWrapper):
    """Knows the state that its readers started from, and so when their batches are out of date."""

    _has_begun: bool

    def __init__(
        self,
        scratch: set[str],
        on_harm: Callable[[Finding], None],
        make: MakeReader,
        plan: Plan,
        seed: int,
    ) -> None:
        self._scratch, self._on_harm = scratch, on_harm
        self._make, self._plan, self._seed = make, plan, seed
        self._has_delivered = False
        self._open()

    def begin(self, feed: Feed) -> None:
        if self._has_begun and self._watch.changes(thorough=True):
            # Persistent workers would miss what the loop changed between epochs.
            self.inner.close()
            self._seed = feed.keys.reader_seed()
            self._open()
        self._feed, self._has_begun = feed, True
        super().begin(feed)

    def take(self, seconds: float) -> Any:
        fetched = self.inner.take(seconds)
        if fetched is NOTHING:
            return fetched
        if self._plan.config.num_workers:
            note, fetched.note = fetched.note
            self._scratch |= note.scratch
            if cause := note.shared or self._changed_members(fetched, note.members):
                self._on_harm(cause)
                fetched.failure = Failure(_Shared(cause.message), "watching the dataset")
        elif not self._has_delivered:
            # The loop has been waiting, so this is what the threads have set up.
            self._scratch.update(cell.place.path for cell in self._watch.changes())
        self._has_delivered = True
        return fetched

    def is_stale(self) -> bool:
        changes = self._watch.changes()
        if changes and self._plan.starts_threads:
            # Threads fill the caches of this very dataset.
            self._scratch.update(cell.place.path for cell in changes if is_fill(cell))
            changes = self._watch.changes()
        if changes:
            self._on_harm(changed_by_loop(changes))
        return bool(changes)

    def _changed_members(self, fetched: FetchedBatch, found: dict[str, int]) -> Finding | None:
        request = self._feed.outstanding.get(fetched.number) if found else None
        own = self._watch.members_at(self._plan.source, request.keys) if request else {}
        changed = [path for path, total in own.items() if found.get(path, total) != total]
        return changed_by_loop(changed) if changed else None

    def _open(self) -> None:
        plan, scratch = self._plan, self._scratch
        self._watch, self._has_begun = StateWatch(used_by(plan.source), scratch), False
        if plan.config.num_workers:
            expected = {} if plan.source.method == "fork" else self._watch.left_behind()
            plan = replace(plan, fetcher=partial(_Checked, plan.fetcher, scratch, expected))
        self.inner = self._make(plan, self._seed)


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
