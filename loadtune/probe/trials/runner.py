"""Runs trials: trains on real batches, from a disposable copy, under the settings to be timed."""

import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, TypeVar

from loadtune import levers
from loadtune.measure import usage
from loadtune.pipeline.device import CopyStream
from loadtune.pipeline.keys import Keys
from loadtune.pipeline.readers import Plan, Reader
from loadtune.pipeline.resources import LoaderResources
from loadtune.pipeline.stage import FetchedBatch
from loadtune.pipeline.transport import GRACE_SECONDS, Timeouts
from loadtune.probe.arguments import Data, no_batch_error
from loadtune.probe.budget import Budget
from loadtune.probe.step.training import StepError, Training
from loadtune.probe.trials.environment import ProbeEnvironment
from loadtune.probe.trials.epoch import BatchFailed, Rules, TrialEpoch, good_batches, pipeline_on
from loadtune.probe.trials.lock_step import LockStep
from loadtune.probe.trials.readers import Fetching
from loadtune.probe.trials.sampling import SampleReaders
from loadtune.records.config import Config, changes_step, is_rewired, readers
from loadtune.records.errors import LoadtuneError, describe_error
from loadtune.records.findings import Finding
from loadtune.records.projection import BatchCosts, scored
from loadtune.records.record import Trial, WorkerGains
from loadtune.screen.evidence import Verdict
from loadtune.screen.keys import TrialKeys
from loadtune.screen.tensors import plain_tensors
from loadtune.search.model.cost_model import CostModel
from loadtune.search.model.statistics import EXCERPT_SECONDS, SHORTEST_WINDOW_SECONDS
from loadtune.state.files.guard import WriteStopped
from loadtune.state.sandbox import Sandbox
from loadtune.system.accelerator import devices
from loadtune.system.accelerator.gpu import Nvml
from loadtune.system.clock import perf_counter
from loadtune.system.process.failures import describe_loss
from loadtune.system.process.workers import OutOfTime

# Rule of thumb: a hang costs a tenth of the default budget, and a busy machine is not one.
_LEAST_PATIENCE_SECONDS = 3.0
_PATIENCE_IN_BATCHES = 8
# Ends the repeats of an epoch that takes no time.
_MOST_EPOCHS = 200
# A batch that takes less is not worth checking the deadline for between its samples.
_SLOW_BATCH_SECONDS = 0.02
_ATTEMPTS = 2
# Rule of thumb: enough rounds that the first, which arrives all at once, no longer shows.
_OVERLAPPED_ROUNDS = 8
T = TypeVar("T")


class TrialRunner:
    """Reads nothing until the screen has given it a `verdict`."""

    def __init__(
        self,
        data: Data,
        training: Training,
        budget: Budget,
        nvml: Nvml | None,
        guards_files: bool,
        environment: ProbeEnvironment,
    ) -> None:
        self._source = data.source
        self._training = training
        self._budget = budget
        self._nvml = nvml
        self._environment = environment
        self.keys = None if data.source.iterable else TrialKeys(data.loader, guards_files)
        self._guards_files = guards_files
        # Set once a copy has been stopped from changing a file. No more trials are run.
        self.stopped: Finding | None = None
        self.verdict = Verdict()
        self.allows_excerpts = True
        # For each lever that changes the step, what has it on for a while.
        self.step_changes: dict[str, Callable[[], AbstractContextManager[None]]] = {}
        self.gains: WorkerGains | None = None
        self._holdings = LoaderResources(is_trial=True)
        self._stream = CopyStream(training.device)
        self._samplers = SampleReaders(environment)

    @property
    def sandbox(self) -> Sandbox:
        return Sandbox(self._source, self.verdict.forkable, self._guards_files)

    @property
    def simplest(self) -> Config:
        """The fewest workers that the dataset can be read with."""
        return Config(num_workers=int(any(h.min_workers for h in self.verdict.hazards)))

    @property
    def fetching(self) -> Fetching:
        """An excerpt of a light batch is all of it. Reading in chunks pays only for a heavy one."""
        source = self._source
        heavy = (self.verdict.costs.sample_seconds or 0.0) * (
            source.batch_size or 1
        ) > EXCERPT_SECONDS
        has_parts = source.batched and source.batch_size != 1 and plain_tensors(source) is None
        pays = self.allows_excerpts and has_parts and (heavy or source.reads_one_by_one)
        return Fetching.EXCERPTS if pays else Fetching.BATCHES

    def read(self, items: Iterable[Any], fetching: Fetching) -> Generator[FetchedBatch, None, None]:
        """Batches with no training. A failure here that comes twice is the dataset's own."""
        patience = Timeouts(deadline=self._budget.deadline)
        items = iter(items)
        for _ in range(_ATTEMPTS):
            try:
                with self._reader(self.simplest, fetching) as reader:
                    stage = pipeline_on(reader, self._plan(self.simplest), Keys(items), patience)
                    yield from good_batches(stage, patience.deadline)
                    return
            except BatchFailed as error:
                failure = error.failure
                items = itertools.chain([error.keys], items)
            except (LoadtuneError, OutOfTime, WriteStopped):
                raise
            except Exception as error:
                raise _unreadable(error) from error
        raise failure.as_loadtune_error()

    def items(self, count: int) -> Iterator[Any]:
        return itertools.repeat(None) if self.keys is None else self.keys.take(count)

    def can_sample(self, model: CostModel) -> bool:
        """A dataset that reads many keys at once can be sampled if its cost is by the key."""
        source = self._source
        costs = model.costs
        if source.iterable or not source.batched:
            return False
        by_key = (self.verdict.costs.sample_seconds or math.inf) * (source.batch_size or 1)
        return source.reads_one_by_one or by_key < 2 * (costs.batch_cpu + costs.batch_wait)

    def sample(self, workers: int, model: CostModel) -> Trial:
        config = Config(num_workers=workers)
        began = perf_counter()
        # Storage may serve the workers one sample at a time.
        in_turn = workers * model.costs.batch_wait / (model.work.batch_size or 1)
        patience = self._patience(config, model)
        patience = patience._replace(seconds=patience.seconds + 4 * in_turn)

        def run() -> Trial:
            items = list(self.items(workers))
            opener = partial(self._reader, config, Fetching.COSTS)
            return self._samplers.measure(self._plan(config), items, patience, opener)

        try:
            trial = self._twice(run)
        except Exception as error:
            self.close()
            trial = self._lost(config, error)
        return replace(trial, phase="sample", seconds=perf_counter() - began)

    def measure(self, configs: Sequence[Config], model: CostModel) -> list[Trial]:
        """They share their workers, unless there are none or a later epoch finds caches warm."""
        self.close()
        config, *others = configs
        if others and (not config.num_workers or self._warms(config, model)):
            return [self.measure([each], model)[0] for each in configs]
        began = perf_counter()
        try:
            trial, shared = self._twice(partial(self._run, config, others, model))
        except Exception as error:
            trial = self._lost(config, error)
            shared = []
        self.close()
        if trial.cause == "gpu-memory":
            # Only now has the traceback let go of the step's tensors.
            self._training.free_memory()
        seconds = perf_counter() - began - sum(other.seconds for other in shared)
        shared += [self.measure([other], model)[0] for other in others[len(shared) :]]
        return [replace(trial, seconds=seconds), *shared]

    def close(self) -> None:
        self._samplers.close()
        self._holdings = LoaderResources(self.verdict.savings, is_trial=True, gains=self.gains)

    def _plan(self, config: Config) -> Plan:
        return levers.plan_for(self._source, self._training.device, config, self._holdings)

    def _reader(
        self, config: Config, fetching: Fetching, interruptible: bool = False
    ) -> AbstractContextManager[Reader]:
        deadline = self._budget.deadline
        return self._environment.open_reader(
            self._plan(config), fetching, self.sandbox, deadline, interruptible
        )

    def _lost(self, config: Config, error: Exception) -> Trial:
        """The trial that `error` ended. Raises if it would end training under any settings."""
        if isinstance(error, WriteStopped):
            self.stopped = error.finding
        if isinstance(error, OutOfTime | WriteStopped):
            why = "reading would change a file" if self.stopped else "the budget ran out"
            return Trial(config=config, error=why, at_fault=False, cause="budget")
        if devices.is_out_of_memory(error):
            return Trial(config=config, error="the GPU ran out of memory", cause="gpu-memory")
        if isinstance(error, BatchFailed):
            if readers(config) <= readers(self.simplest) and not config.threads:
                raise error.failure.as_loadtune_error()
            return Trial(config=config, error=str(error))
        if isinstance(error, StepError) and changes_step(config):
            return Trial(config=config, error=describe_error(error.__cause__ or error))
        if isinstance(error, LoadtuneError):
            raise error
        if not (readers(config) or config.pin_memory or is_rewired(config)):
            raise _unreadable(error) from error
        text, cause = describe_loss(error)
        return Trial(config=config, error=text, cause=cause)

    def _twice(self, run: Callable[[], T]) -> T:
        """A read that fails once says nothing about the settings. Raises LoadtuneError for a
        batch that is bad under any."""
        if self.stopped is not None:
            raise OutOfTime
        for _ in range(_ATTEMPTS - 1):
            try:
                return run()
            except BatchFailed as error:
                keys = error.keys
            self.close()
            if keys is not None and not self._source.iterable:
                list(self.read([keys], Fetching.BATCHES))
        return run()

    def _patience(self, config: Config, model: CostModel) -> Timeouts:
        if not config.num_workers:
            return Timeouts(deadline=self._budget.deadline)
        seconds = max(_LEAST_PATIENCE_SECONDS, _PATIENCE_IN_BATCHES * model.shape(config).latency)
        crowding = max(1.0, config.num_workers / model.machine.cores)
        starting = 0 if self._source.method == "fork" else 4 * (model.costs.startup or 5) * crowding
        return Timeouts(seconds, starting, self._budget.deadline)

    def _warms(self, config: Config, model: CostModel) -> bool:
        """Whether reading a sample again is faster. No cache holds more than the memory does."""
        work = model.work
        verdict = self.verdict
        if model.parts(config).hits:
            return True
        fits = (work.batch_bytes or 0) * work.batches < (model.machine.memory_free_bytes or 0)
        keeps_readers = config.persistent_workers or not config.num_workers
        return fits and (verdict.traits.storage_warms or (verdict.traits.caches and keeps_readers))

    def _run(
        self, config: Config, others: list[Config], model: CostModel
    ) -> tuple[Trial, list[Trial]]:
        """`config`'s trial, and those of `others` that could be run on its workers."""
        work = model.work
        warms = self._warms(config, model)
        keys = self.keys
        parts = model.parts(config)
        keeps_readers = config.persistent_workers or not config.num_workers
        fresh = keys is not None and keys.fresh and self.verdict.traits.storage_warms
        slow = model.costs.batch_cpu + model.costs.batch_wait > _SLOW_BATCH_SECONDS
        began = perf_counter()
        seconds = list[float]()
        epochs = list[TrialEpoch]()
        later_differs = work.epoch_count > 1 and (warms or parts.persists)

        def wants_another() -> bool:
            times_later = later_differs and len(epochs) == 1 and (warms or epochs[0].window.whole)
            if not epochs or times_later:
                return True
            brief = perf_counter() - began < SHORTEST_WINDOW_SECONDS
            repeats = brief and len(epochs) < _MOST_EPOCHS and epochs[-1].window.whole
            return repeats and (later_differs or not warms)

        trial = None
        sharing = list[tuple[TrialEpoch, Trial]]()
        while wants_another():
            with self._reader(config, Fetching.BATCHES, slow) as reader:
                load = self._environment.start_load()
                own = list[TrialEpoch]()
                while not own or (keeps_readers and wants_another()):
                    length = _warm_length(parts, work.batches)
                    again = self._again(epochs[0], parts.hits, length) if epochs and warms else None
                    epoch = self._epoch(config, reader, model, own[-1:], again)
                    if not epoch.window.timings and not own:
                        raise no_batch_error(self._source)
                    if not epoch.window.timings:
                        # The dataset could be read only once, so the next epoch needs a new copy.
                        break
                    own.append(epoch)
                    epochs.append(epoch)
                reader.halt()
                if trial is None:
                    trial = self._describe(own, reader, load, model)
                    sharing = list(self._share(others, reader, model, own[-1]))
                closing = self._stop(reader, own)
            seconds += [epoch.epoch_seconds() + closing * (epoch is own[0]) for epoch in own]
        assert trial is not None
        startup = epochs[0].starting_seconds + closing if config.num_workers else None
        first = later = fmean(seconds)
        if later_differs:
            first, *rest = seconds
            later = fmean(rest or [epochs[0].window.projected(work.batches)])
            later = _later_epoch(epochs, later, parts, model)
        timed = [(trial, first, later)]
        for epoch, other in sharing:
            # Its workers were running, and warm. In training they would start as the first's did.
            lead_in = epochs[0].window.timings[0].wait - epoch.window.timings[0].wait
            cold = epoch.epoch_seconds() + lead_in + closing
            warm = epoch.epoch_seconds() if config.persistent_workers else cold
            warm = _later_epoch([epoch], warm, model.parts(other.config), model)
            timed.append((other, cold, warm))
        trial, *shared = (
            self._scored(replace(each, fresh=fresh, startup_seconds=startup), model, first, later)
            for each, first, later in timed
        )
        return trial, shared

    def _again(self, first: TrialEpoch, hits: float, batches: int) -> Iterator[Any] | None:
        """The samples that were read. From a cache they come so fast that they must go round."""
        if self.keys is None:
            return None
        rounds = map(self.keys.again, itertools.repeat(first.read, batches if hits else 1))
        return itertools.islice(itertools.chain.from_iterable(rounds), batches)

    def _epoch(
        self,
        config: Config,
        reader: Reader,
        model: CostModel,
        after: list[TrialEpoch],
        items: Iterator[Any] | None = None,
    ) -> TrialEpoch:
        """`after` holds the epoch that last used the reader, if there was one."""
        for last in after:
            reader.halt()
            last.drain()
        batches = model.work.batches
        patience = self._patience(config, model)
        parts = model.parts(config)
        is_cached = items is not None and parts.hits > 0
        batches = _warm_length(parts, batches) if is_cached else batches
        expected = (parts.later(1.0), False) if is_cached else (parts, model.tail[0] > 0)
        close_call = model.is_contradicted and config in model.trials
        rules = Rules(self._training, self._stream, batches, patience, *expected, close_call)
        with ExitStack() as stack:
            for name in (name for name in self.step_changes if getattr(config, name)):
                stack.enter_context(self.step_changes[name]())
            return TrialEpoch(rules, reader, self._plan(config), items or self.items(batches))

    def _share(
        self, configs: list[Config], reader: Reader, model: CostModel, last: TrialEpoch
    ) -> Iterator[tuple[TrialEpoch, Trial]]:
        """Ends at the first trouble, which a trial of their own will then meet and name."""
        for config in configs:
            began = perf_counter()
            load = self._environment.start_load(reader.pids)
            try:
                last = self._epoch(config, reader, model, [last])
            except Exception:
                return
            reader.halt()
            if not last.window.timings:
                return
            trial = self._describe([last], reader, load, model)
            yield last, replace(trial, seconds=perf_counter() - began)

    def _scored(self, trial: Trial, model: CostModel, first: float, later: float) -> Trial:
        setup = model.parts(trial.config).setup
        return model.with_gpu_time(scored(trial, model.work, first, later, setup))

    def _stop(self, reader: Reader, epochs: list[TrialEpoch]) -> float:
        """The seconds that stopping it would add to an epoch."""
        began = perf_counter()
        last = epochs[-1].window
        reader.close(max(0.05, min(GRACE_SECONDS, self._budget.deadline - began)))
        seconds = perf_counter() - began
        if last.whole:
            return seconds if readers(last.config) else 0.0
        # A worker may have had a sample to finish, which at a real epoch's end it has not.
        return min(seconds, epochs[0].starting_seconds) if last.config.num_workers else 0.0

    def _describe(
        self, epochs: list[TrialEpoch], reader: Reader, load: usage.Load, model: CostModel
    ) -> Trial:
        workers = epochs[0].window.config.num_workers
        windows = [epoch.window for epoch in epochs]
        spent, others = load.read(reader.pids, model.machine)
        if isinstance(reader, LockStep):
            cpu = sum(t.cost.cpu + t.step_cpu for window in windows for t in window.timings)
            spent = cpu / sum(window.seconds for window in windows)
        memory, worker_memory = self._environment.memory_bytes(reader.pids)
        # The first of many very short epochs pays for warming up.
        typical = epochs[-1] if len(epochs) > 2 and not self.verdict.traits.caches else epochs[0]
        typical = epochs[-1] if model.parts(typical.window.config).hits else typical
        seen_all = 0 < workers <= len(windows[0].timings)
        return replace(
            typical.as_trial(),
            worker_batches=tuple(epochs[0].shares.values()) if seen_all else (),
            cpu_load=min(1.0, spent / model.machine.cores),
            others_load=others,
            memory_bytes=memory,
            worker_bytes=worker_memory if workers else None,
            gpu_memory_bytes=self._nvml.used_bytes() if self._nvml else None,
        )


def _warm_length(parts: BatchCosts, batches: int) -> int:
    """Readers that run on across epochs see one long epoch, and a short one would flatter them."""
    return (
        max(batches, _OVERLAPPED_ROUNDS * parts.readers)
        if parts.overlaps and parts.hits
        else batches
    )


def _later_epoch(
    epochs: list[TrialEpoch], timed: float, parts: BatchCosts, model: CostModel
) -> float:
    """A trial's later epoch finds every sample cached, and none of its batches made ahead."""
    batches = model.work.batches
    if parts.overlaps:
        windows = [epoch.window for epoch in epochs[1:] or epochs]
        cpu = fmean(timing.cost.cpu for window in windows for timing in window.timings)
        pace = max(fmean(w.pace() for w in windows), (cpu + parts.step_cpu) / model.machine.cores)
        timed = min(timed, batches * pace)
    if not parts.hits:
        return timed
    return parts.hits * timed + (1 - parts.hits) * epochs[0].window.projected(batches)


def _unreadable(error: Exception) -> LoadtuneError:
    return LoadtuneError(f"The dataset could not be read: {describe_error(error).rstrip('.')}.")
