"""`measure(configs)`: trains on real batches under settings that share their readers."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from statistics import fmean
from typing import Any

from loadtune.loader.pools import Pool
from loadtune.loader.tally import scored
from loadtune.loader.tasks import Feed, Tasks
from loadtune.loader.to_device import CopyStream
from loadtune.probe.compiling import Compiler
from loadtune.probe.passes import BatchFailed, Pass, Rules, take_parcel
from loadtune.probe.readers import Reading, halt, trial_reader
from loadtune.probe.request import no_batch_error
from loadtune.probe.sampling import SampleReaders
from loadtune.probe.training import StepError, Training
from loadtune.records.config import Config, readers
from loadtune.records.errors import LoadtuneError, describe_error
from loadtune.records.gpu_time import with_gpu_time
from loadtune.records.record import Machine, Trial
from loadtune.screen.copies import is_cheap_to_copy
from loadtune.screen.evidence import Verdict
from loadtune.screen.keys import Keys
from loadtune.screen.source import Source
from loadtune.search.cost_model import CostModel
from loadtune.search.statistics import SHORTEST_WINDOW_SECONDS
from loadtune.system import devices, usage
from loadtune.system.deaths import describe_loss
from loadtune.system.gpu import Nvml
from loadtune.system.parcel import Parcel
from loadtune.system.workers import OutOfTime

_LEAST_PATIENCE_SECONDS = 3.0
_PATIENCE_IN_BATCHES = 8
_MOST_PASSES = 200
# A batch that takes less is not worth checking the deadline for between its samples.
_SLOW_BATCH_SECONDS = 0.02


def _unreadable(error: Exception) -> LoadtuneError:
    return LoadtuneError(f"The dataset could not be read: {describe_error(error).rstrip('.')}.")


class Prober:
    """Runs trials on disposable copies of the data."""

    def __init__(
        self,
        source: Source,
        keys: Keys | None,
        training: Training,
        verdict: Verdict,
        machine: Machine,
        nvml: Nvml | None,
    ) -> None:
        self._source, self._keys, self._training = source, keys, training
        self._verdict, self._machine, self._nvml = verdict, machine, nvml
        # A copy in this process is timed most truly: a child's memory is colder. A child is for
        # when reading would leave something behind here, or a copy would cost too much.
        self._in_child = verdict.forkable and not (verdict.traceless and is_cheap_to_copy(source))
        self._stream = CopyStream(training.device)
        self._samplers = SampleReaders(lambda config: self._reader(config, Reading.COSTS))
        self._best_pace = math.inf
        self.deadline = math.inf

    @property
    def simplest(self) -> Config:
        """The fewest workers that the dataset can be read with."""
        return Config(num_workers=int(any(h.min_workers for h in self._verdict.hazards)))

    def read(self, items: Iterator[Any], reading: Reading) -> Iterator[Parcel]:
        """Batches with no training. A failure here is the dataset's own."""
        try:
            with self._reader(self.simplest, reading) as pool:
                feed = Feed(Tasks(items))
                pool.begin(feed, None)
                while True:
                    yield take_parcel(pool, feed, math.inf, self.deadline)[0]
        except StopIteration:
            return
        except BatchFailed as error:
            failure = error.failure
        except (LoadtuneError, OutOfTime):
            raise
        except Exception as error:
            raise _unreadable(error) from error
        raise failure.as_loadtune_error()

    def items(self, count: int) -> Iterator[Any]:
        return iter(()) if self._keys is None else self._keys.take(count)

    def can_sample(self, model: CostModel) -> bool:
        """A dataset that reads many keys at once can be sampled if its cost is by the key."""
        source, costs = self._source, model.costs
        if source.iterable or not source.batched:
            return False
        by_key = (self._verdict.sample_seconds or math.inf) * (source.batch_size or 1)
        return source.reads_one_by_one or by_key < 2 * (costs.batch_cpu + costs.batch_wait)

    def sample(self, workers: int, model: CostModel) -> Trial:
        config, began = Config(num_workers=workers), time.perf_counter()
        # Storage may serve the workers one sample at a time.
        in_turn = workers * model.costs.batch_wait / (model.work.batch_size or 1)
        patience = self._rules(config, model).first_patience + 4 * in_turn
        try:
            trial = self._samplers.measure(list(self.items(workers)), patience, self.deadline)
        except Exception as error:
            self._samplers.close()
            trial = self._lost(config, error)
        return replace(trial, phase="sample", seconds=time.perf_counter() - began)

    def measure(
        self, configs: Sequence[Config], model: CostModel, compiler: Compiler | None
    ) -> list[Trial]:
        """Where a later epoch finds caches warm, or there are no workers, nothing is shared."""
        self._samplers.close()
        config, *others = configs
        if others and (not config.num_workers or self._warms(config, model)):
            return [self.measure([each], model, compiler)[0] for each in configs]
        began = time.perf_counter()
        try:
            trial, shared = self._run(config, others, model, compiler)
        except Exception as error:
            trial, shared = self._lost(config, error), []
        if trial.cause == "gpu-memory":
            # Only now has the traceback let go of the step's tensors.
            self._training.free_memory()
        seconds = time.perf_counter() - began - sum(other.seconds for other in shared)
        shared += [self.measure([other], model, compiler)[0] for other in others[len(shared) :]]
        return [replace(trial, seconds=seconds), *shared]

    def close(self) -> None:
        self._samplers.close()

    def _reader(
        self, config: Config, reading: Reading, *, interruptible: bool = False
    ) -> AbstractContextManager[Pool]:
        return trial_reader(
            self._source,
            config,
            self._training.device,
            reading,
            in_child=self._in_child,
            deadline=self.deadline,
            interruptible=interruptible,
        )

    def _lost(self, config: Config, error: Exception) -> Trial:
        """The trial that `error` ended. Raises if it would end training under any settings."""
        if isinstance(error, OutOfTime):
            return Trial(config=config, error="the budget ran out", at_fault=False, cause="budget")
        if devices.is_out_of_memory(error):
            return Trial(config=config, error="the GPU ran out of memory", cause="gpu-memory")
        if isinstance(error, BatchFailed):
            self._blame_dataset(error, config)
            return Trial(config=config, error=str(error))
        if isinstance(error, StepError) and config.compile:
            return Trial(config=config, error=describe_error(error.__cause__ or error))
        if isinstance(error, LoadtuneError):
            raise error
        if not readers(config) and not config.pin_memory:
            raise _unreadable(error) from error
        text, cause = describe_loss(error)
        return Trial(config=config, error=text, cause=cause)

    def _blame_dataset(self, error: BatchFailed, config: Config) -> None:
        """Raises if the batch is bad under any settings, and not just under these."""
        if readers(config) <= readers(self.simplest) and not config.threads:
            raise error.failure.as_loadtune_error()
        if error.keys is not None:
            try:
                list(self.read(iter([error.keys]), Reading.BATCHES))
            except OutOfTime:
                return

    def _rules(self, config: Config, model: CostModel) -> Rules:
        work, parts, shape = model.work, model.parts(config), model.shape(config)
        patience = max(_LEAST_PATIENCE_SECONDS, _PATIENCE_IN_BATCHES * shape.latency)
        starting = 0.0
        if self._source.method != "fork":
            crowding = max(1.0, config.num_workers / self._machine.cores)
            starting = 4 * (model.costs.startup or 5.0) * crowding
        return Rules(
            training=self._training,
            stream=self._stream,
            epoch_batches=work.batches,
            iterable=work.iterable,
            deadline=self.deadline,
            first_patience=patience + starting if config.num_workers else math.inf,
            patience=patience if config.num_workers else math.inf,
            step=parts.step,
            making=parts.cpu + parts.send + parts.wait,
            slack=parts.slack,
            best_pace=self._best_pace,
            uneven=model.tail[0] > 0,
        )

    def _warms(self, config: Config, model: CostModel) -> bool:
        """Whether reading a sample again is faster. No cache holds more than the memory does."""
        work, verdict = model.work, self._verdict
        fits = (work.batch_bytes or 0) * work.batches < (self._machine.memory_free_bytes or 0)
        keeps_readers = config.persistent_workers or not config.num_workers
        return fits and (verdict.storage_warms or (verdict.caches and keeps_readers))

    def _run(
        self, config: Config, others: list[Config], model: CostModel, compiler: Compiler | None
    ) -> tuple[Trial, list[Trial]]:
        """`config`'s trial, and those of `others` that could be run on its workers."""
        work, warms = model.work, self._warms(config, model)
        keeps_readers = config.persistent_workers or not config.num_workers
        fresh = self._keys is not None and self._keys.fresh and self._verdict.storage_warms
        slow = model.costs.batch_cpu + model.costs.batch_wait > _SLOW_BATCH_SECONDS
        began, epochs, passes = time.perf_counter(), list[float](), list[Pass]()
        later_differs = work.epoch_count > 1 and (warms or config.persistent_workers)

        def wants_another() -> bool:
            if not passes or (len(passes) == 1 and later_differs and (warms or passes[0].whole)):
                return True
            brief = time.perf_counter() - began < SHORTEST_WINDOW_SECONDS
            repeats = brief and len(passes) < _MOST_PASSES and passes[-1].whole
            return repeats and (later_differs or not warms)

        trial, sharing = None, list[tuple[Pass, Trial]]()
        while wants_another():
            with self._reader(config, Reading.BATCHES, interruptible=slow) as pool:
                load, own = usage.Load(), list[Pass]()
                while not own or (keeps_readers and wants_another()):
                    again = (
                        self._keys.again(passes[0].read)
                        if passes and warms and self._keys
                        else None
                    )
                    one = self._pass(config, pool, model, compiler, own[-1:], again)
                    if not one.tally.steps and not own:
                        raise no_batch_error(self._source)
                    if not one.tally.steps:
                        # The stream could be read only once, so the next pass needs a new copy.
                        break
                    own.append(one)
                    passes.append(one)
                halt(pool)
                if trial is None:
                    trial = self._describe(own, pool, load)
                    sharing = list(self._share(others, pool, model, compiler, own[-1]))
                closing = self._close(pool, own)
            epochs += [one.epoch_seconds() + closing * (one is own[0]) for one in own]
        assert trial is not None
        trial = replace(trial, fresh=fresh)
        if config.num_workers:
            trial = replace(trial, startup_seconds=_starting_seconds(passes[0]) + closing)
        first = later = fmean(epochs)
        if later_differs:
            first, later = epochs[0], fmean(epochs[1:] or [passes[0].warm_epoch_seconds()])
        shared = []
        for one, other in sharing:
            # Its workers were running, and warm. In training they would start as the first's did.
            cold = one.epoch_seconds() - one.lead_in + passes[0].lead_in + closing
            warm = one.epoch_seconds() if config.persistent_workers else cold
            other = replace(other, fresh=fresh, startup_seconds=trial.startup_seconds)
            shared.append(self._scored(other, model, compiler, cold, warm))
        return self._scored(trial, model, compiler, first, later), shared

    def _pass(
        self,
        config: Config,
        pool: Pool,
        model: CostModel,
        compiler: Compiler | None,
        after: list[Pass],
        items: Iterator[Any] | None = None,
    ) -> Pass:
        """`after` holds the pass that last used the pool, if there was one."""
        rules = self._rules(config, model)
        for last in after:
            if not last.whole and readers(config):
                self._drain(pool, last.feed, rules)
        with compiler.applied() if compiler and config.compile else nullcontext():
            return Pass(rules, pool, config, items or self.items(model.work.batches)).run()

    def _drain(self, pool: Pool, feed: Feed, rules: Rules) -> None:
        halt(pool)
        try:
            while True:
                take_parcel(pool, feed, rules.patience, self.deadline)
        except StopIteration:
            return

    def _share(
        self,
        configs: list[Config],
        pool: Pool,
        model: CostModel,
        compiler: Compiler | None,
        last: Pass,
    ) -> Iterator[tuple[Pass, Trial]]:
        """Ends at the first trouble, which a trial of their own will then meet and name."""
        for config in configs:
            began, load = time.perf_counter(), usage.Load(pool.pids)
            try:
                last = self._pass(config, pool, model, compiler, [last])
            except Exception:
                return
            halt(pool)
            if not last.tally.steps:
                return
            trial = self._describe([last], pool, load)
            yield last, replace(trial, seconds=time.perf_counter() - began)

    def _scored(
        self, trial: Trial, model: CostModel, compiler: Compiler | None, first: float, later: float
    ) -> Trial:
        trial = scored(trial, model.work, first, later)
        job = trial.job_seconds or 0.0
        self._best_pace = min(self._best_pace, job / model.work.total_batches)
        if compiler and trial.config.compile:
            trial = replace(trial, job_seconds=job + compiler.seconds)
        return with_gpu_time(trial, model.work, model.costs, model.compilation)

    def _close(self, pool: Pool, passes: list[Pass]) -> float:
        began, config = time.perf_counter(), passes[0].config
        pool.close(max(0.05, min(5.0, self.deadline - began)))
        seconds = time.perf_counter() - began
        if not passes[-1].whole and config.num_workers:
            # A worker may have had a sample to finish, which at a real epoch's end it has not.
            seconds = min(seconds, _starting_seconds(passes[0]))
        return seconds if (passes[-1].whole and readers(config)) or config.num_workers else 0.0

    def _describe(self, passes: list[Pass], pool: Pool, load: usage.Load) -> Trial:
        config, cores = passes[0].config, self._machine.cores
        spent, others = load.read(pool.pids, self._machine)
        if hasattr(pool, "off_clock"):
            spent = sum(one.own_cpu for one in passes) / sum(one.tally.seconds for one in passes)
        memory, worker_memory = usage.memory_bytes(pool.pids)
        seen_all = config.num_workers and len(passes[0].tally) >= config.num_workers
        # The first of many very short epochs pays for warming up.
        typical = passes[-1] if len(passes) > 2 and not self._verdict.caches else passes[0]
        return replace(
            typical.as_trial(),
            worker_batches=tuple(passes[0].shares.values()) if seen_all else (),
            cpu_load=min(1.0, spent / cores),
            others_load=others,
            memory_bytes=memory,
            worker_bytes=worker_memory if config.num_workers else None,
            gpu_memory_bytes=self._nvml.used_bytes() if self._nvml else None,
        )


def _starting_seconds(first: Pass) -> float:
    """Until each worker that was heard from had begun its first batch."""
    return max(0.0, max(first.starts.values()) - first.began)
