"""Runs the trials that the search asks for, and turns their failures into results."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from loadtune.probe.step.runner import StepError
from loadtune.probe.trials.epoch import TrialLoop
from loadtune.probe.trials.errors import BatchFailed, unreadable_error
from loadtune.probe.trials.loader import TrialLoader
from loadtune.probe.trials.readers import FetchMode
from loadtune.probe.trials.sampling import SamplingPool
from loadtune.probe.trials.trial import TrialRun, warms_up
from loadtune.records.config import Config, changes_sample_cost, changes_step, readers
from loadtune.records.errors import LoadtuneError, cause_of, describe_error
from loadtune.records.record import Trial
from loadtune.search.model.cost_model import CostModel
from loadtune.state.files.guard import WriteStopped
from loadtune.system.accelerator import devices
from loadtune.system.accelerator.gpu import Nvml
from loadtune.system.clock import perf_counter
from loadtune.system.process.failures import describe_loss
from loadtune.system.process.workers import OutOfTime

T = TypeVar("T")


class TrialRunner:
    """Runs trials on this rank. A failure that any settings would meet is raised."""

    def __init__(
        self, loader: TrialLoader, loop: TrialLoop, model: CostModel, nvml: Nvml | None
    ) -> None:
        self._loader = loader
        self._loop = loop
        self._model = model
        self._nvml = nvml
        self._pool = SamplingPool(loader, model)

    def can_sample(self) -> bool:
        return self._pool.suits_dataset()

    def sample(self, workers: int) -> Trial:
        """Times a few samples in each of `workers` workers, with no training."""
        config = Config(num_workers=workers)
        began = perf_counter()
        try:
            trial = self._with_retry(partial(self._pool.measure, config))
        except Exception as error:
            self.close()
            trial = self._failed_trial(config, error)
        return replace(trial, phase="sample", seconds=perf_counter() - began)

    def measure(self, configs: Sequence[Config]) -> list[Trial]:
        """Trains under each of `configs`, which differ only in what comes after the workers.

        They share their workers, unless there are none or the first would warm a cache.
        """
        self.close()
        config, *others = configs
        if others and not self._can_share(config):
            return self._measure_apart(configs)
        began = perf_counter()
        try:
            trial, *shared = self._with_retry(partial(self._run, config, others))
        except Exception as error:
            trial = self._failed_trial(config, error)
            shared = []
        self.close()
        if trial.cause == "gpu-memory":
            # Only now has the traceback let go of the step's tensors.
            self._loop.steps.free_memory()
        seconds = perf_counter() - began - sum(other.seconds for other in shared)
        left_over = self._measure_apart(others[len(shared) :])
        return [replace(trial, seconds=seconds), *shared, *left_over]

    def close(self) -> None:
        """Stops any workers, and frees the caches. The next trial starts its own."""
        self._pool.close()
        self._loader.drop_resources()

    def _can_share(self, config: Config) -> bool:
        return config.num_workers > 0 and not warms_up(config, self._model, self._loader.verdict)

    def _measure_apart(self, configs: Sequence[Config]) -> list[Trial]:
        return [self.measure([config])[0] for config in configs]

    def _run(self, config: Config, others: Sequence[Config]) -> list[Trial]:
        return TrialRun(config, self._loader, self._loop, self._model, self._nvml).run(others)

    def _with_retry(self, run: Callable[[], T]) -> T:
        """Calls `run`, and again if a batch fails: one failure says nothing about the settings."""
        loader = self._loader
        if loader.stopped is not None:
            raise OutOfTime
        try:
            return run()
        except BatchFailed as error:
            keys = error.keys
        self.close()
        if keys is not None and not loader.source.iterable:
            # This raises LoadtuneError if the batch is bad under the simplest settings too.
            list(loader.read([keys], FetchMode.BATCHES))
        return run()

    def _failed_trial(self, config: Config, error: Exception) -> Trial:
        """The trial that `error` ended. Raises if it would end training under any settings."""
        loader = self._loader
        if isinstance(error, WriteStopped):
            loader.stop(error)
        if isinstance(error, OutOfTime | WriteStopped):
            why = "reading would change a file" if loader.stopped else "the budget ran out"
            return Trial(config=config, error=why, at_fault=False, cause="budget")
        if devices.is_out_of_memory(error):
            return Trial(config=config, error="the GPU ran out of memory", cause="gpu-memory")
        if isinstance(error, BatchFailed):
            if readers(config) <= readers(loader.simplest) and not config.threads:
                raise error.failure.as_loadtune_error()
            return Trial(config=config, error=str(error), cause=cause_of(error.failure.error))
        if isinstance(error, StepError) and changes_step(config):
            return Trial(config=config, error=describe_error(error.__cause__ or error))
        if isinstance(error, LoadtuneError):
            raise error
        if not (readers(config) or config.pin_memory or changes_sample_cost(config)):
            raise unreadable_error(error) from error
        text, cause = describe_loss(error)
        return Trial(config=config, error=text, cause=cause)
