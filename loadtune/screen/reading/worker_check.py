"""Runs a task in each of a few real workers, each on its own isolated copy of the dataset."""

import contextlib
import pickle
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from loadtune.measure import usage
from loadtune.pipeline.source import ReadError, Source
from loadtune.pipeline.stage import FetchedBatch
from loadtune.records.errors import DescribedError, cause_of
from loadtune.records.findings import Finding, own_fault
from loadtune.screen.reading.sending import CannotSend, SourceFile, load_source
from loadtune.state.files.guard import GuardAddress
from loadtune.state.sandbox import Sandbox, isolate
from loadtune.state.values.summary import Summary, summarise
from loadtune.system.clock import perf_counter
from loadtune.system.process import fork, hangs
from loadtune.system.process.failures import Failure, describe_loss
from loadtune.system.process.workers import NOTHING, WorkerPool
from loadtune.system.stopwatch import Cost

T = TypeVar("T")
# Takes the source and the worker's id, and calls `init_worker` before it reads. It returns its
# result, with the dataset's own errors in it, and a batch with which to try out sending.
WorkerTask = Callable[[Source, int], tuple[T, Any]]

_NO_COST = Cost(0, 0, 0, 0)
# A second base seed. It is far from 0, since a worker's seed is the base seed plus its id.
OTHER_SEED = 2**20


def init_worker(source: Source, worker: int) -> None:
    """Calls `worker_init_fn` as torch would. If that raises, so does the worker's task."""
    try:
        source.enter_worker(worker)
    except Exception as error:
        raise ReadError(Failure(error, "worker_init_fn")) from None


def describe_failure(failure: Failure) -> DescribedError:
    return DescribedError(str(failure), cause_of(failure.error))


@dataclass
class WorkerReport(Generic[T]):
    """Each worker's result, or what went wrong."""

    results: list[T] = field(default_factory=list)
    # Worker 0's batch, as it arrived.
    batch: Summary | None = None
    startup_seconds: float | None = None
    worker_bytes: int | None = None
    # At most one of these four is set: the dataset could not reach a worker; a worker failed; the
    # batch could not leave its worker; loadtune's own code raised.
    cannot_send: CannotSend | None = None
    trouble: DescribedError | None = None
    batch_trouble: DescribedError | None = None
    own_error: Finding | None = None
    timed_out: bool = False
    # Where a worker stood when the time ran out.
    location: str = ""


class _Answer(NamedTuple):
    """What one worker sends back: its task's result, or one of two errors."""

    result: Any = None
    ready_at: float = 0.0
    cannot_send: CannotSend | None = None
    own_error: Finding | None = None


class _TaskDataset(torch.utils.data.Dataset[FetchedBatch]):
    """Item `w` is worker `w`'s pickled `_Answer`. The item after the last is worker 0's batch."""

    def __init__(
        self,
        source: Source | SourceFile,
        task: WorkerTask[object],
        workers: int,
        guard: GuardAddress | None,
    ) -> None:
        # A `SourceFile` arrives in the worker as a path.
        self._source: Source | SourceFile | str = source
        self._task = task
        self._workers = workers
        self._guard = guard
        self._batch: Any = None

    def __len__(self) -> int:
        return self._workers + 1

    def __getitem__(self, index: int) -> FetchedBatch:
        if index == self._workers:
            return FetchedBatch(index, self._batch, _NO_COST)
        fork.silence()
        try:
            answer = self._run_task(index)
        except ReadError as error:
            return FetchedBatch(index, None, _NO_COST, error.failure)
        except CannotSend as error:
            answer = _Answer(cannot_send=error)
        except Exception as error:
            answer = _Answer(own_error=own_fault(error))
        return FetchedBatch(index, pickle.dumps(answer), _NO_COST)

    def _run_task(self, worker: int) -> _Answer:
        source = load_source(self._source) if isinstance(self._source, str) else self._source
        assert isinstance(source, Source)
        isolate(source, self._guard)
        ready_at = perf_counter()
        result, self._batch = self._task(source, worker)
        return _Answer(result, ready_at)


class WorkerCheck(Generic[T]):
    """Starts workers that each run `task`, and collects their report within `seconds`."""

    def __init__(
        self, sandbox: Sandbox, task: WorkerTask[T], workers: int, seconds: float, seed: int = 0
    ) -> None:
        self._report: WorkerReport[T] = WorkerReport()
        self._count = workers
        self._done = False
        self._began = perf_counter()
        self._deadline = self._began + seconds
        self._cleanup = contextlib.ExitStack()
        source = sandbox.source
        self._guard = sandbox.guard_for_children()
        self._cleanup.callback(self._guard.close)
        sent: Source | SourceFile = source
        if source.method != "fork":
            folder = tempfile.TemporaryDirectory(prefix="loadtune-", ignore_cleanup_errors=True)
            sent = SourceFile(source, self._cleanup.enter_context(folder))
        self._workers = WorkerPool(
            _TaskDataset(sent, task, workers, self._guard.address),
            method=source.method,
            seed=seed,
            num_workers=workers,
        )
        self._cleanup.callback(self._workers.close)
        try:
            self._workers.start_epoch()
        except CannotSend as error:
            # A new one, since the traceback would keep this check in a cycle.
            self._report.cannot_send = CannotSend(str(error), error.cause)
            self._done = True
        except Exception as error:
            self._note_trouble(DescribedError(*describe_loss(error)))
        except BaseException:
            self.close()
            raise

    def poll(self, seconds: float) -> WorkerReport[T] | None:
        """Returns the report, or None if it needs more than `seconds` more. Raises WriteStopped."""
        until = min(perf_counter() + seconds, self._deadline)
        while not self._done:
            try:
                fetched = self._workers.take(until - perf_counter())
            except Exception as error:
                self._note_trouble(DescribedError(*describe_loss(error)))
                break
            if fetched is not NOTHING:
                self._note(fetched)
            elif perf_counter() < self._deadline:
                return None
            else:
                self._report.timed_out = True
                self._report.location = hangs.waiting_location(self._workers.pids)
                self._done = True
        with contextlib.closing(self):
            self._guard.raise_if_stopped()
        return self._report

    def close(self) -> None:
        self._cleanup.close()

    def _note(self, fetched: FetchedBatch) -> None:
        if fetched.failure is not None:
            self._note_trouble(describe_failure(fetched.failure))
        elif fetched.number < self._count:
            self._note_answer(pickle.loads(fetched.batch))
        else:
            self._report.batch = summarise(fetched.batch)
            _, self._report.worker_bytes = usage.memory_bytes(self._workers.pids)
            self._done = True

    def _note_answer(self, answer: _Answer) -> None:
        report = self._report
        if answer.cannot_send or answer.own_error:
            report.cannot_send = answer.cannot_send
            report.own_error = answer.own_error
            self._done = True
        else:
            report.results.append(answer.result)
            startup = answer.ready_at - self._began
            report.startup_seconds = max(startup, report.startup_seconds or startup)

    def _note_trouble(self, trouble: DescribedError) -> None:
        if len(self._report.results) == self._count:
            self._report.batch_trouble = trouble
        else:
            self._report.trouble = trouble
        self._done = True
