"""`measure(config)`: trains on real batches under one configuration."""

import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from statistics import fmean
from typing import Any

from loadtune.loader.pools import Pool
from loadtune.loader.tally import scored
from loadtune.loader.tasks import Feed, Tasks
from loadtune.probe.compiling import Compiler
from loadtune.probe.passes import SHORTEST_SECONDS, BatchFailed, Pass, Rules, take_parcel
from loadtune.probe.readers import trial_reader
from loadtune.probe.request import no_batch_error
from loadtune.probe.training import StepError, Training
from loadtune.records.config import Config, readers
from loadtune.records.errors import LoadtuneError, describe_error
from loadtune.records.record import Machine, Trial
from loadtune.screen.copies import is_cheap_to_copy
from loadtune.screen.evidence import Verdict
from loadtune.screen.keys import Keys
from loadtune.screen.source import Source
from loadtune.search.cost_model import CostModel
from loadtune.system import usage
from loadtune.system.gpu import Nvml
from loadtune.system.parcel import Parcel
from loadtune.system.workers import OutOfTime

_LEAST_PATIENCE_SECONDS = 3.0
_PATIENCE_IN_BATCHES = 8
_MOST_PASSES = 200


def _unreadable(error: Exception) -> LoadtuneError:
    return LoadtuneError(f"The dataset could not be read: {describe_error(error).rstrip('.')}.")


class Prober:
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
        self._best_pace = math.inf
        self.deadline = math.inf

    def read(self, items: Iterator[Any], config: Config) -> Iterator[Parcel]:
        """Batches with no training. A failure here is the dataset's own."""
        try:
            with self._reader(config) as pool:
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

    def measure(self, config: Config, model: CostModel, compiler: Compiler | None) -> Trial:
        began, work = time.perf_counter(), model.work
        try:
            with compiler.applied() if compiler and config.compile else nullcontext():
                trial = self._run(config, model)
        except OutOfTime:
            trial = Trial(config=config, error="the budget ran out", at_fault=False)
        except BatchFailed as error:
            self._blame_dataset(error, config)
            trial = Trial(config=config, error=str(error))
        except StepError as error:
            if not config.compile:
                raise
            trial = Trial(config=config, error=describe_error(error.__cause__ or error))
        except LoadtuneError:
            raise
        except Exception as error:
            if not readers(config) and not config.pin_memory:
                raise _unreadable(error) from error
            trial = Trial(config=config, error=describe_error(error).removeprefix("Hung: "))
        if trial.job_seconds is not None:
            self._best_pace = min(self._best_pace, trial.job_seconds / work.total_batches)
            if compiler and config.compile:
                trial = replace(trial, job_seconds=trial.job_seconds + compiler.seconds)
        return replace(trial, seconds=time.perf_counter() - began)

    def _reader(self, config: Config) -> AbstractContextManager[Pool]:
        return trial_reader(
            self._source,
            config,
            self._training.device,
            in_child=self._in_child,
            deadline=self.deadline,
        )

    def _blame_dataset(self, error: BatchFailed, config: Config) -> None:
        """Raises if the batch is bad under any settings, and not just under these."""
        needs_workers = any(hazard.min_workers for hazard in self._verdict.hazards)
        simplest = Config(num_workers=int(needs_workers))
        if readers(config) <= readers(simplest) and not config.threads:
            raise error.failure.as_loadtune_error()
        if error.keys is not None:
            try:
                list(self.read(iter([error.keys]), simplest))
            except OutOfTime:
                return

    def _rules(self, config: Config, model: CostModel) -> Rules:
        work, costs = model.work, model.costs
        crowding = max(1.0, config.num_workers / self._machine.cores)
        making = costs.batch_wait + costs.batch_cpu * crowding
        patience = max(_LEAST_PATIENCE_SECONDS, _PATIENCE_IN_BATCHES * making)
        starting = 4 * (costs.startup or 5.0) * crowding if self._source.method != "fork" else 0.0
        return Rules(
            training=self._training,
            epoch_batches=work.batches,
            iterable=work.iterable,
            deadline=self.deadline,
            first_patience=patience + starting if config.num_workers else math.inf,
            patience=patience if config.num_workers else math.inf,
            best_pace=self._best_pace,
            step_uses_cpu=(costs.step_cpu or 0.0) > 0.25 * (costs.step or 0.0),
            uneven=model.tail[0] > 0,
            nvml=self._nvml,
        )

    def _run(self, config: Config, model: CostModel) -> Trial:
        rules, verdict, work = self._rules(config, model), self._verdict, model.work
        keeps_readers = config.persistent_workers or not config.num_workers
        # No cache helps a later epoch of a dataset that is larger than memory.
        fits = (work.batch_bytes or 0) * work.batches < (self._machine.memory_free_bytes or 0)
        warms = fits and (verdict.storage_warms or (verdict.caches and keeps_readers))
        later_differs = work.epoch_count > 1 and (warms or config.persistent_workers)
        fresh = self._keys is not None and self._keys.fresh and verdict.storage_warms
        began, epochs = time.perf_counter(), list[float]()
        passes: list[Pass] = []
        trial = None

        def wants_another() -> bool:
            if len(passes) < 1 + later_differs:
                return True
            brief = time.perf_counter() - began < SHORTEST_SECONDS and len(passes) < _MOST_PASSES
            return brief and passes[-1].whole and (later_differs or not warms)

        while wants_another():
            with self._reader(config) as pool:
                load, own = usage.Load(), list[Pass]()
                while not own or (keeps_readers and wants_another()):
                    again = (
                        self._keys.again(passes[0].read)
                        if passes and warms and self._keys
                        else None
                    )
                    one = Pass(rules, pool, config, again or self.items(work.batches)).run()
                    if not one.tally.steps and not own:
                        raise no_batch_error(self._source)
                    if not one.tally.steps:
                        # The stream could be read only once, so the next pass needs a new copy.
                        break
                    own.append(one)
                    passes.append(one)
                self._drain(pool, rules, config)
                trial = trial or self._describe(own, pool, load)
                closing = self._close(pool, config, own[-1])
            epochs += [one.epoch_seconds(closing if one is own[0] else 0.0) for one in own]
        assert trial is not None
        if config.num_workers:
            ready = max(passes[0].starts.values()) - passes[0].began
            trial = replace(trial, startup_seconds=max(0.0, ready) + closing)
        first = epochs[0] if later_differs else fmean(epochs)
        later = fmean(epochs[1:]) if later_differs else first
        return scored(replace(trial, fresh=fresh), work, first, later)

    def _drain(self, pool: Pool, rules: Rules, config: Config) -> None:
        """Workers stop at once only when they are idle, as they are at a real epoch's end."""
        if config.num_workers and not rules.iterable:
            try:
                while True:
                    take_parcel(pool, Feed(Tasks(iter(()))), rules.patience, self.deadline)
            except StopIteration:
                return

    def _close(self, pool: Pool, config: Config, last: Pass) -> float:
        began = time.perf_counter()
        pool.close(max(0.05, min(5.0, self.deadline - began)))
        seconds = time.perf_counter() - began
        if self._source.iterable and not last.whole:
            seconds -= last.tally.costs[-1].seconds
        return max(0.0, seconds) if readers(config) else 0.0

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
