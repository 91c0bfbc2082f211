"""Keeps workers for the next epoch, where new ones would be exact copies of them."""

import os
import sys
from collections.abc import Set
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from loadtune.levers.workers import memory_needed
from loadtune.pipeline.hooks import Action, Fetch, FetchHook, ReaderHook
from loadtune.pipeline.keys import Request, RequestQueue
from loadtune.pipeline.source import Source
from loadtune.pipeline.stage import FetchedBatch
from loadtune.records.config import Config
from loadtune.records.log import log
from loadtune.screen.checks.verdict import Verdict
from loadtune.search.space import Space
from loadtune.state.graph.cells import shortest_path
from loadtune.state.graph.walk import Graph
from loadtune.state.reading import blind_spot
from loadtune.state.transforms import transform_generators
from loadtune.state.watch import StateWatch
from loadtune.state.writes import StateMemo
from loadtune.system import limits
from loadtune.system.clock import perf_counter
from loadtune.system.code_owners import package_of
from loadtune.system.stopwatch import Cost

_STALE = "stale"
# Rules of thumb. Starting workers takes at least the first figure, and is felt unless an epoch and
# the pause after it take this many times as long.
_LEAST_START_SECONDS = 0.1
_UNFELT = 100
# Idle workers wait for twice the last pause between epochs, and this long more.
_SPARE_SECONDS = 1.0
# They may hold this share of the free memory.
_IDLE_MEMORY_SHARE = 0.125
# By these, code can tell one set of workers from the next.
_TELLING_NAMES = frozenset({"get_worker_info", "getpid", "current_process"})
# The loop changes torch's own globals all the time. Pillow's bear on any dataset of images.
_UNWATCHED_PACKAGES = frozenset({"torch", "loadtune", "__main__", *sys.stdlib_module_names})
_SETTINGS = (bool, int, float, str, type(None), FunctionType)


@dataclass
class RestartPolicy:
    """Decides, for one loader, whether its workers are to outlast an epoch."""

    space: Space
    last_epoch: int | None
    # Set for good once kept workers have proved stale.
    must_restart: bool = False
    epochs: int = 0
    # Whether this epoch runs on the workers of the last.
    has_kept_workers: bool = False
    _began: float = field(default_factory=perf_counter)
    _ended: float | None = None
    _epoch_seconds: float = 0.0
    _pause_seconds: float = 0.0

    def epoch_begins(self) -> None:
        now = perf_counter()
        self.epochs += 1
        self.has_kept_workers = False
        self._pause_seconds = 0.0 if self._ended is None else now - self._ended
        self._epoch_seconds = now - self._began
        self._began = now
        self._ended = None

    def epoch_ended(self) -> None:
        self._ended = perf_counter()
        self.space.update_facts(keeps_workers=self.has_kept_workers and not self.must_restart)

    @property
    def idle_seconds(self) -> float:
        """How long kept workers wait for the next epoch."""
        return 2 * self._pause_seconds + _SPARE_SECONDS

    def may_keep_workers(self, source: Source, config: Config, verdict: Verdict | None) -> bool:
        """Whether the workers for `config` may be kept when this epoch ends.

        Those of the first epoch are not, since a loop that makes only one expects them gone.
        """
        if not config.num_workers or config.persistent_workers:
            return False
        if self.must_restart or self.epochs < 2 or verdict is None or source.worker_init_fn:
            return False
        if verdict.stop or verdict.refusal or verdict.hazards or verdict.memo.reused:
            return False
        if verdict.traits.caches or verdict.traits.opens_handle or verdict.traits.replays_draws:
            return False
        start = max(_LEAST_START_SECONDS, verdict.costs.startup_seconds or 0.0)
        return self._epoch_seconds < _UNFELT * start and self._fits_in_memory(source, config)

    def _fits_in_memory(self, source: Source, config: Config) -> bool:
        each = max(self.space.facts.worker_bytes, self.space.facts.dataset_bytes)
        needed = memory_needed(config, source.method, self.space.work.batch_bytes or 0, each)
        return needed < _IDLE_MEMORY_SHARE * limits.memory_free()


class WorkerKeeper(ReaderHook):
    """Keeps workers for the next epoch, or has new ones started after all.

    That is if the loop has changed what reading uses, if reading has left something in a worker, or
    if the next epoch does not begin soon.
    """

    def __init__(
        self, policy: RestartPolicy, source: Source, memo: StateMemo, fallback: Config
    ) -> None:
        self._policy = policy
        self._source = source
        self._scratch = frozenset(memo.scratch)
        # For a user with no workers, another guard holds each batch to the loop's own state.
        self._compares = fallback.num_workers > 0
        self._start_state: _StartState | None = None
        self._has_workers = False

    def on_epoch_start(self, requests: RequestQueue) -> Action:
        change = None if self._start_state is None else self._start_state.first_change()
        if change is None:
            self._policy.has_kept_workers = self._has_workers
            return Action.CONTINUE
        log.debug("Starting new workers: the loop has changed %s", change)
        return Action.RESTART

    def on_reader_start(self) -> list[FetchHook]:
        self._has_workers = True
        if not self._compares:
            return []
        if not self._policy.must_restart:
            self._start_state = _StartState.of(self._source, self._scratch)
            self._policy.must_restart = self._start_state is None
        return [_LeftoverCheck(self._scratch)]

    def on_batch(self, fetched: FetchedBatch, requests: RequestQueue) -> Action:
        if _STALE not in fetched.notes:
            return Action.CONTINUE
        log.debug("Starting new workers: reading has changed %s", fetched.notes[_STALE])
        self._policy.must_restart = True
        return Action.RESTART

    def on_epoch_end(self, requests: RequestQueue) -> float:
        policy = self._policy
        is_complete = requests.is_cut and not requests.owes
        if policy.must_restart or policy.epochs == policy.last_epoch or not is_complete:
            return 0.0
        return policy.idle_seconds

    def on_reader_close(self) -> None:
        self._has_workers = False
        self._start_state = None


class _StartState:
    """All that workers were started with, and that the loop could change."""

    def __init__(self, watch: StateWatch) -> None:
        self._watch = watch
        self._environment = dict(os.environ)
        packages = {package_of(type(node.item)) for node in watch.graph.nodes}
        self._settings = _settings_of((packages | {"PIL"}) - _UNWATCHED_PACKAGES)

    @classmethod
    def of(cls, source: Source, scratch: Set[str]) -> "_StartState | None":
        """Saves the state. None if some cannot be compared, or would differ in new workers."""
        graph = Graph.of(source, skipped=scratch)
        unseeded = set(map(id, graph.generators)) - set(map(id, transform_generators(source)))
        if unseeded or graph.opaque or graph.loaded & _TELLING_NAMES:
            return None
        watch = StateWatch(graph)
        return None if blind_spot(watch) else cls(watch)

    def first_change(self) -> str | None:
        if changes := self._watch.changes():
            return shortest_path(changes)
        if os.environ != self._environment:
            return "the environment"
        changed = (key for names, key, value in self._settings if names.get(key) is not value)
        return next(changed, None)


def _settings_of(packages: Set[str]) -> list[tuple[dict[str, Any], str, Any]]:
    """The plain globals and the functions of these libraries, each with its module's names."""
    modules = [m for name, m in list(sys.modules.items()) if name.partition(".")[0] in packages]
    tables = [object.__getattribute__(module, "__dict__") for module in modules if module]
    return [
        (names, key, value)
        for names in tables
        for key, value in list(names.items())
        if type(value) in _SETTINGS
    ]


class _LeftoverCheck(FetchHook):
    """In a worker: refuses a later epoch's batches if reading has changed any state."""

    def __init__(self, scratch: Set[str]) -> None:
        self._scratch = scratch
        self._watch: StateWatch | None = None
        self._last: Request | None = None
        self._leftover: str | None = None

    def around_fetch(self, source: Source, request: Request, fetch: Fetch) -> FetchedBatch:
        last = self._last
        self._last = request
        if self._watch is None:
            self._watch = StateWatch(Graph.of(source, skipped=self._scratch))
        elif last is not None and (request.seed != last.seed or request.number <= last.number):
            changes = self._watch.changes()
            self._leftover = shortest_path(changes) if changes else None
        if self._leftover is None:
            return fetch(request)
        cost = Cost(perf_counter(), 0, 0, 0)
        return FetchedBatch(request.number, None, cost, notes={_STALE: self._leftover})
