"""One trial: as many epochs under one config as it takes to score a whole job."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

from loadtune.measure.usage import TrialLoad
from loadtune.pipeline.readers.reader import Reader
from loadtune.pipeline.transport import GRACE_SECONDS
from loadtune.probe.trials.epoch import TrialEpoch, TrialLoop
from loadtune.probe.trials.errors import no_batch_error
from loadtune.probe.trials.loader import TrialLoader
from loadtune.probe.trials.lock_step import LockStep
from loadtune.probe.trials.readers import FetchMode
from loadtune.probe.trials.window_length import EpochForecast
from loadtune.records.config import Config, readers
from loadtune.records.projection import BatchCosts, epoch_seconds, with_job_time
from loadtune.records.record import Trial
from loadtune.screen.checks.verdict import Verdict
from loadtune.search.model.cost_model import CostModel
from loadtune.search.model.statistics import SHORTEST_WINDOW_SECONDS
from loadtune.system.accelerator.gpu import Nvml
from loadtune.system.clock import perf_counter

# Ends the repeats of an epoch that takes no time.
_MOST_EPOCHS = 200
# A batch that takes less is not worth checking the deadline for between its samples.
_SLOW_BATCH_SECONDS = 0.02
# Rule of thumb: enough rounds that the first, which arrives all at once, no longer shows.
_OVERLAPPED_ROUNDS = 8
# What readers get to stop in, even after the deadline.
_LEAST_GRACE_SECONDS = 0.05


class _SharedTrial(NamedTuple):
    """The trial of another config, which ran on the workers of the first."""

    trial: Trial
    epoch: TrialEpoch


class TrialRun:
    """One attempt at a config's trial. It times a first epoch, and a later one if that differs."""

    def __init__(
        self,
        config: Config,
        loader: TrialLoader,
        loop: TrialLoop,
        model: CostModel,
        nvml: Nvml | None,
    ) -> None:
        self._config = config
        self._loader = loader
        self._loop = loop
        self._model = model
        self._nvml = nvml
        self._costs = model.parts(config)
        self._warms = warms_up(config, model, loader.verdict)
        self._later_differs = model.work.epoch_count > 1 and (self._warms or self._costs.persists)
        self._epochs: list[TrialEpoch] = []
        self._began = perf_counter()

    def run(self, others: Sequence[Config]) -> list[Trial]:
        """Returns this config's trial, then those of `others` that could run on its workers."""
        loader = self._loader
        keys = loader.keys
        is_fresh = keys is not None and keys.fresh and loader.verdict.traits.storage_warms
        costs = self._model.costs
        is_slow = costs.batch_cpu + costs.batch_wait > _SLOW_BATCH_SECONDS
        trial = None
        shared: list[_SharedTrial] = []
        seconds: list[float] = []
        while self._wants_another_epoch():
            with loader.open(self._config, FetchMode.BATCHES, interruptible=is_slow) as reader:
                load = loader.environment.start_load()
                epochs = self._run_epochs(reader)
                reader.cancel()
                if trial is None:
                    trial = self._describe(epochs, reader, load)
                    shared = list(self._share(others, reader, epochs[-1]))
                stopping = self._stop(reader, epochs)
            seconds.append(epochs[0].epoch_seconds() + stopping)
            seconds += [epoch.epoch_seconds() for epoch in epochs[1:]]
        assert trial is not None
        trials = [self._score_own(trial, seconds)]
        trials += [self._score_shared(each, stopping) for each in shared]
        startup = self._epochs[0].starting_seconds + stopping if self._config.num_workers else None
        return [replace(each, fresh=is_fresh, startup_seconds=startup) for each in trials]

    def _wants_another_epoch(self) -> bool:
        epochs = self._epochs
        if not epochs:
            return True
        if self._model.later_epochs_are_predicted(self._config, epochs[0].window.whole):
            return False
        if self._later_differs and len(epochs) == 1 and (self._warms or epochs[0].window.whole):
            return True
        if self._warms and not self._later_differs:
            # A repeat would be faster than the job's only epoch.
            return False
        is_brief = perf_counter() - self._began < SHORTEST_WINDOW_SECONDS
        return is_brief and len(epochs) < _MOST_EPOCHS and epochs[-1].window.whole

    def _run_epochs(self, reader: Reader) -> list[TrialEpoch]:
        """Runs one epoch on a new reader, and more if training would keep that reader."""
        first = self._run_epoch(self._config, reader, None, self._keys_to_reread())
        if not first.window.timings:
            raise no_batch_error(self._loader.source)
        epochs = [first]
        self._epochs.append(first)
        while _keeps_readers(self._config) and self._wants_another_epoch():
            epoch = self._run_epoch(self._config, reader, epochs[-1], self._keys_to_reread())
            if not epoch.window.timings:
                # The dataset could be read only once, so the next epoch needs a new copy.
                break
            epochs.append(epoch)
            self._epochs.append(epoch)
        return epochs

    def _keys_to_reread(self) -> Iterator[Any] | None:
        """The first epoch's keys, where a later epoch is to find their samples warm."""
        keys = self._loader.keys
        if keys is None or not self._epochs or not self._warms:
            return None
        batches = _warm_length(self._costs, self._model.work.batches)
        # From a cache they come so fast that they must go round.
        rounds = itertools.repeat(self._epochs[0].arrivals.keys, batches if self._costs.hits else 1)
        return itertools.islice(itertools.chain.from_iterable(map(keys.again, rounds)), batches)

    def _run_epoch(
        self,
        config: Config,
        reader: Reader,
        previous: TrialEpoch | None,
        reread: Iterator[Any] | None = None,
    ) -> TrialEpoch:
        """Runs an epoch on `reader`, after cancelling what `previous` had asked of it."""
        if previous is not None:
            reader.cancel()
            previous.drain()
        loader = self._loader
        forecast = _forecast(config, self._model, rereads=reread is not None)
        timeouts = loader.timeouts(config, self._model)
        epoch = TrialEpoch(self._loop, loader.plan(config), forecast, timeouts)
        epoch.run(reader, loader.items(forecast.batches) if reread is None else reread)
        return epoch

    def _share(
        self, configs: Sequence[Config], reader: Reader, epoch: TrialEpoch
    ) -> Iterator[_SharedTrial]:
        """Runs an epoch of each config on workers that are running already.

        It ends at the first trouble, which a trial of their own will then meet and name.
        """
        for config in configs:
            began = perf_counter()
            load = self._loader.environment.start_load(reader.pids)
            try:
                epoch = self._run_epoch(config, reader, epoch)
            except Exception:
                return
            reader.cancel()
            if not epoch.window.timings:
                return
            trial = self._describe([epoch], reader, load)
            yield _SharedTrial(replace(trial, seconds=perf_counter() - began), epoch)

    def _stop(self, reader: Reader, epochs: list[TrialEpoch]) -> float:
        """Closes the reader. Returns the seconds that this would add to an epoch of training."""
        began = perf_counter()
        left = self._loader.budget.deadline - began
        reader.close(max(_LEAST_GRACE_SECONDS, min(GRACE_SECONDS, left)))
        seconds = perf_counter() - began
        if epochs[-1].window.whole:
            return seconds if readers(self._config) else 0.0
        # A worker may have had a sample to finish, which at a real epoch's end it has not.
        return min(seconds, epochs[0].starting_seconds) if self._config.num_workers else 0.0

    def _describe(self, epochs: list[TrialEpoch], reader: Reader, load: TrialLoad) -> Trial:
        """The figures of a typical epoch, with the load and memory of the running readers."""
        machine = self._model.machine
        first = epochs[0]
        workers = first.window.config.num_workers
        cores_used, others_load = load.read(reader.pids, machine)
        if isinstance(reader, LockStep):
            windows = [epoch.window for epoch in epochs]
            cpu = sum(t.cost.cpu + t.step_cpu for window in windows for t in window.timings)
            cores_used = cpu / sum(window.seconds for window in windows)
        memory, worker_memory = self._loader.environment.memory_bytes(reader.pids)
        heard_from_all = 0 < workers <= len(first.window.timings)
        shares = tuple(first.arrivals.batches_by_worker.values())
        return replace(
            self._typical(epochs).as_trial(),
            worker_batches=shares if heard_from_all else (),
            cpu_load=min(1.0, cores_used / machine.cores),
            others_load=others_load,
            memory_bytes=memory,
            worker_bytes=worker_memory if workers else None,
            gpu_memory_bytes=self._nvml.used_bytes() if self._nvml else None,
        )

    def _typical(self, epochs: list[TrialEpoch]) -> TrialEpoch:
        if self._model.parts(epochs[0].window.config).hits:
            return epochs[-1]
        # The first of many very short epochs pays for warming up.
        if len(epochs) > 2 and not self._loader.verdict.traits.caches:
            return epochs[-1]
        return epochs[0]

    def _score_own(self, trial: Trial, seconds: list[float]) -> Trial:
        if not self._later_differs:
            return self._score(trial, fmean(seconds), fmean(seconds))
        first, *rest = seconds
        later = fmean(rest) if rest else self._epochs[0].window.projected(self._model.work.batches)
        return self._score(trial, first, _later_epoch(self._epochs, later, self._model))

    def _score_shared(self, shared: _SharedTrial, stopping: float) -> Trial:
        trial, epoch = shared
        # Its workers were running, and warm. In training they would start as this config's did.
        lead_in = self._epochs[0].window.timings[0].wait - epoch.window.timings[0].wait
        first = epoch.epoch_seconds() + lead_in + stopping
        later = epoch.epoch_seconds() if self._config.persistent_workers else first
        return self._score(trial, first, _later_epoch([epoch], later, self._model))

    def _score(self, trial: Trial, first_epoch: float, later_epoch: float) -> Trial:
        model = self._model
        setup = model.parts(trial.config).setup
        return model.with_gpu_time(
            with_job_time(trial, model.work, first_epoch, later_epoch, setup)
        )


def warms_up(config: Config, model: CostModel, verdict: Verdict) -> bool:
    """Whether reading a sample again is faster under `config`."""
    if model.parts(config).hits:
        return True
    # No cache holds more than the memory does.
    epoch_bytes = (model.work.batch_bytes or 0) * model.work.batches
    if epoch_bytes >= (model.machine.memory_free_bytes or 0):
        return False
    return verdict.traits.storage_warms or (verdict.traits.caches and _keeps_readers(config))


def _keeps_readers(config: Config) -> bool:
    return config.persistent_workers or not config.num_workers


def _forecast(config: Config, model: CostModel, *, rereads: bool) -> EpochForecast:
    costs = model.parts(config)
    is_repeat = config in model.trials
    cores = model.machine.cores
    if rereads and costs.hits > 0:
        batches = _warm_length(costs, model.work.batches)
        return EpochForecast(batches, costs.later(1.0), False, is_repeat, cores)
    return EpochForecast(model.work.batches, costs, model.spread.slow_share > 0, is_repeat, cores)


def _warm_length(costs: BatchCosts, batches: int) -> int:
    """The batches in a warm epoch of a trial.

    Readers that run on across epochs see one long epoch, and a short one would flatter them.
    """
    if costs.overlaps and costs.hits:
        return max(batches, _OVERLAPPED_ROUNDS * costs.readers)
    return batches


def _later_epoch(epochs: list[TrialEpoch], timed: float, model: CostModel) -> float:
    """The time of a later epoch of training, from that of a trial's.

    The trial's finds every sample cached, and none of its batches made ahead.
    """
    first = epochs[0].window
    costs = model.parts(first.config)
    batches = model.work.batches
    if model.later_epochs_are_predicted(first.config, first.whole):
        _, cached = epoch_seconds(costs, model.work, model.machine.cores)
        _, uncached = epoch_seconds(costs._replace(hits=0.0), model.work, model.machine.cores)
        return timed * cached / uncached
    if costs.overlaps:
        windows = [epoch.window for epoch in epochs[1:] or epochs]
        cpu = fmean(timing.cost.cpu for window in windows for timing in window.timings)
        pace = max(fmean(w.pace() for w in windows), (cpu + costs.step_cpu) / model.machine.cores)
        timed = min(timed, batches * pace)
    if not costs.hits:
        return timed
    return costs.hits * timed + (1 - costs.hits) * first.projected(batches)
