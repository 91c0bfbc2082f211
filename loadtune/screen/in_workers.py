"""Runs a reading in each of a few real workers."""

import contextlib
import io
import os
import pickle
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from loadtune.measure import usage
from loadtune.pipeline.source import Source
from loadtune.pipeline.stage import FetchedBatch
from loadtune.records.errors import describe_error
from loadtune.screen.readings import ReadingPlan
from loadtune.screen.side_effects import generator_digests
from loadtune.state.files.guard import GuardAddress
from loadtune.state.graph.walk import HELD, Graph
from loadtune.state.sandbox import Sandbox, isolate
from loadtune.state.summary import Summary, summarise
from loadtune.state.transforms import transform_generators
from loadtune.state.watch import StateWatch
from loadtune.system import torch_internals
from loadtune.system.clock import perf_counter
from loadtune.system.process import fork, hangs
from loadtune.system.process.failures import Failure, describe_loss
from loadtune.system.process.start_methods import script_that_children_run
from loadtune.system.process.workers import NOTHING, Workers
from loadtune.system.rng import RngState, seed_rngs
from loadtune.system.stopwatch import Cost

_NO_COST = Cost(0, 0, 0, 0)
_UNPACKING = "unpickling the dataset in a worker"
_INSPECTING = "inspecting a sample"
# Far from the first, since a worker's seed is the loader's plus its id.
OTHER_SEED = 2**20


class CannotSend(Exception):
    """The dataset cannot reach a spawned worker. The message names the object."""


class _ByValue(ForkingPickler):
    """Pickles as for a spawned worker, but without moving tensors into shared memory."""

    def __init__(self, file: io.BufferedIOBase) -> None:
        super().__init__(file)
        self.dispatch_table = {
            kind: reduce
            for kind, reduce in self.dispatch_table.items()
            if not kind.__module__.startswith("torch")
        }
        self._main_is_importable = script_that_children_run() is not None

    def reducer_override(self, item: Any) -> Any:
        name = getattr(item, "__qualname__", None) if callable(item) else None
        if isinstance(name, str) and not hasattr(item, "__self__"):
            if "<" in name:
                kind = "a lambda" if name.endswith("<lambda>") else "defined inside a function"
                raise CannotSend(f"{name} is {kind}")
            if getattr(item, "__module__", None) == "__main__" and not self._main_is_importable:
                raise CannotSend(f"{name} is defined in a notebook or an interactive session")
        return NotImplemented


class _SentByFile:
    """Takes the source to a spawned worker through a file. Sent through the start-up pipe, it
    would block this process for ever if the worker died before reading it all."""

    def __init__(self, source: Source, folder: str) -> None:
        self._source = source
        self._folder = folder

    def __reduce__(self) -> tuple[Any, ...]:
        descriptor, path = tempfile.mkstemp(dir=self._folder)
        with os.fdopen(descriptor, "wb") as file:
            try:
                _ByValue(file).dump(self._source)
            except CannotSend:
                raise
            except Exception as error:
                raise CannotSend(describe_error(error)) from error
        return str, (path,)


class _CheckedDataset(torch.utils.data.Dataset[Any]):
    """Item `w` is worker `w`'s reading. The item after the last is worker 0's small batch."""

    def __init__(
        self, source: Any, plan: Callable[[Source], Any], workers: int, guard: GuardAddress | None
    ) -> None:
        self._source = source
        self._plan = plan
        self._workers = workers
        self._guard = guard
        self._batch: Any = None

    def __len__(self) -> int:
        return self._workers + 1

    def __getitem__(self, index: int) -> FetchedBatch:
        if index == self._workers:
            return FetchedBatch(index, self._batch, _NO_COST)
        fork.silence()
        doing = _UNPACKING
        try:
            source = self._source
            if isinstance(source, str):
                with open(source, "rb") as file:
                    source = pickle.load(file)
            doing = _INSPECTING
            isolate(source, self._guard)
            ready_at = perf_counter()
            has_changed = _watch_set_up(source)
            inherited = generator_digests(source)
            doing = "worker_init_fn"
            source.enter_worker(index)
            # A plan returns the dataset's own errors. What it raises is loadtune's.
            doing = _INSPECTING
            changed = has_changed()
            seeded = RngState().digests()
            set_up = {p: d for p, d in generator_digests(source).items() if d != inherited.get(p)}
            reading, self._batch = self._plan(source)
        except Exception as error:
            return FetchedBatch(index, None, _NO_COST, Failure(error, doing))
        reading.ready_at = ready_at
        reading.init_changed_dataset = changed
        reading.seeded = seeded
        reading.transform_paths = _transform_paths(source) - set_up.keys()
        if index == 0 and source.worker_init_fn is not None:
            _set_up_again(source, reading, set_up)
        return FetchedBatch(index, pickle.dumps(reading), _NO_COST)


def _transform_paths(source: Source) -> set[str]:
    own = set(map(id, transform_generators(source)))
    nodes = Graph.of(source, HELD).nodes if own else ()
    return {node.path for node in nodes if id(node.item) in own}


def _set_up_again(source: Source, reading: Any, set_up: dict[str, int]) -> None:
    """In worker 0: notes which states `worker_init_fn` gives to generators in any epoch.

    `set_up` holds the digests of the dataset's own that it seeded the first time.
    """
    assert source.worker_init_fn is not None
    reached = generator_digests(source)
    seed_rngs(OTHER_SEED)
    torch_internals.set_worker_seed(OTHER_SEED)
    with contextlib.suppress(Exception):
        source.worker_init_fn(0)
    pairs = zip(RngState().digests(), reading.seeded, strict=True)
    reading.has_fixed_seed = any(now == was for now, was in pairs)
    again = {p: now for p, now in generator_digests(source).items() if now != reached.get(p)}
    reading.is_reseeded_alike = {p: again[p] == set_up[p] for p in again.keys() & set_up.keys()}


def _watch_set_up(source: Source) -> Callable[[], bool]:
    """A function that tells whether `worker_init_fn` has changed the dataset since."""
    if source.worker_init_fn is None:
        return bool
    watch = StateWatch(Graph.of(source))
    generators = generator_digests(source)
    return lambda: bool(watch.changes()) or generator_digests(source) != generators


@dataclass
class WorkerReport:
    """Each worker's reading, or what went wrong."""

    readings: list[Any] = field(default_factory=list)
    batch: Summary | None = None
    startup_seconds: float | None = None
    worker_bytes: int | None = None
    cannot_send: str | None = None
    batch_trouble: str | None = None
    trouble: str | None = None
    # As in `Trial.cause`.
    cause: str | None = None
    timed_out: bool = False
    # Where a worker stood when the time ran out.
    location: str = ""
    own_error: str | None = None
    # Generators that workers with other seeds brought to the same state.
    replayed: list[str] = field(default_factory=list)


class WorkerCheck:
    """Starts workers that each run `plan`, and collects their report within `seconds`."""

    def __init__(
        self,
        sandbox: Sandbox,
        plan: Callable[[Source], Any],
        workers: int,
        seconds: float,
        seed: int = 0,
    ) -> None:
        self._report = WorkerReport()
        self._count = workers
        self._done = False
        self._began = perf_counter()
        self._deadline = self._began + seconds
        self._cleanup = contextlib.ExitStack()
        source = sandbox.source
        self._guard = sandbox.guard_for_children()
        self._cleanup.callback(self._guard.close)
        sent: Any = source
        if source.method != "fork":
            folder = tempfile.TemporaryDirectory(prefix="loadtune-", ignore_cleanup_errors=True)
            sent = _SentByFile(source, self._cleanup.enter_context(folder))
        self._workers = Workers(
            _CheckedDataset(sent, plan, workers, self._guard.address),
            method=source.method,
            seed=seed,
            num_workers=workers,
        )
        self._cleanup.callback(self._workers.close)
        try:
            self._workers.start_epoch()
        except CannotSend as error:
            self._report.cannot_send = str(error)
            self._done = True
        except Exception as error:
            self._report.trouble = describe_error(error)
            self._done = True
        except BaseException:
            self.close()
            raise

    def poll(self, seconds: float) -> WorkerReport | None:
        """The report, or None if it needs more than `seconds` more. Raises WriteStopped."""
        until = perf_counter() + seconds
        while not self._done:
            try:
                fetched = self._workers.take(min(until, self._deadline) - perf_counter())
            except Exception as error:
                text, self._report.cause = describe_loss(error)
                self._note_trouble(text)
                break
            if fetched is not NOTHING:
                self._note(fetched)
            elif perf_counter() < self._deadline:
                return None
            else:
                self._report.timed_out = self._done = True
                self._report.location = hangs.waiting_location(self._workers.pids)
        with contextlib.closing(self):
            self._guard.raise_if_stopped()
        return self._report

    def close(self) -> None:
        self._cleanup.close()

    def _note(self, fetched: FetchedBatch) -> None:
        report = self._report
        if fetched.failure is not None and fetched.failure.doing == _UNPACKING:
            report.cannot_send = describe_error(fetched.failure.error)
            self._done = True
        elif fetched.failure is not None and fetched.failure.doing == _INSPECTING:
            report.own_error = describe_error(fetched.failure.error)
            self._done = True
        elif fetched.failure is not None:
            self._note_trouble(str(fetched.failure))
        elif fetched.number == self._count:
            report.batch = summarise(fetched.batch)
            self._done = True
            report.worker_bytes = usage.memory_bytes(self._workers.pids)[1]
        else:
            report.readings.append(pickle.loads(fetched.batch))
            report.startup_seconds = max(r.ready_at for r in report.readings) - self._began

    def _note_trouble(self, text: str) -> None:
        if len(self._report.readings) == self._count:
            self._report.batch_trouble = text
        else:
            self._report.trouble = text
        self._done = True


class TwoWorkers:
    """The screen's check. It looks again at a failure, and at generators under another seed."""

    def __init__(self, sandbox: Sandbox, plan: ReadingPlan, seconds: float) -> None:
        self._start = partial(WorkerCheck, sandbox, plan, 2, seconds)
        self._check = self._start()
        self._may_retry = True
        self._first: WorkerReport | None = None

    def poll(self, seconds: float) -> WorkerReport | None:
        while (report := self._check.poll(seconds)) is not None:
            readings = report.readings
            drawn = [reading.effects.generators for reading in readings]
            if self._first is not None:
                was = self._first.readings[0].effects.generators
                self._first.replayed = [p for p in was if drawn and drawn[0].get(p) == was[p]]
                return self._first
            has_failed = report.trouble or any(reading.failure for reading in readings)
            if has_failed and self._may_retry and report.cause != "hang":
                self._check = self._start()
                self._may_retry = False
            elif has_failed or len(drawn) != 2 or not drawn[0] or drawn[0] == drawn[1]:
                return report
            elif drawn[0].keys() <= (is_alike := readings[0].is_reseeded_alike).keys():
                report.replayed = [path for path in drawn[0] if is_alike[path]]
                return report
            else:
                self._check = self._start(OTHER_SEED)
                self._first = report
        return None

    def close(self) -> None:
        self._check.close()
