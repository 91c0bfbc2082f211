"""Times a stock iterator without changing it, and predicts better settings."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from loadtune import levers
from loadtune.live.monitor import Mode, Monitor, Survey, TimedEpoch, warn_of
from loadtune.measure import usage
from loadtune.measure.meter import Timing
from loadtune.pipeline.source import Source
from loadtune.pipeline.stage import FetchedBatch
from loadtune.records.config import Config
from loadtune.records.findings import finding
from loadtune.records.projection import scored
from loadtune.records.record import Record, Trial, Work
from loadtune.screen.epoch_counter import known_shards
from loadtune.screen.evidence import Verdict
from loadtune.search.advisor import Advisor
from loadtune.search.choice import Chooser
from loadtune.search.cost_model import CostModel
from loadtune.search.notes import in_order
from loadtune.search.observations import costs_in
from loadtune.search.space import Space
from loadtune.search.statistics import KEPT_WINDOWS
from loadtune.system import limits

# Listing the workers' processes takes milliseconds, so it is done this seldom.
_CPU_SAMPLE_SECONDS = 0.5
# A loop that waits for more of its time than this keeps its workers busy.
_STARVED = 0.1
# Resuming persistent workers takes less than this, and starting any takes more.
_RESUMING_SECONDS = 0.002


class Watcher(Monitor):
    """Advises on the workers and their queue. With `screens` off, it starts no process at all."""

    def __init__(
        self, mode: Mode, source: Source, survey: Survey, screens: bool, keys: Sequence[Any] = ()
    ) -> None:
        work, machine, baseline = survey
        offered = {"num_workers", "prefetch_factor", *(k for k, on in vars(baseline).items() if on)}
        space = Space(work, machine, baseline, levers.LEVERS, frozenset(offered))
        space.tensors_hold_descriptors = limits.tensors_hold_descriptors()
        space.limit_to_shards(known_shards(source))
        super().__init__(mode, source, space, keys)
        # Set where the user's count was found to spoil the samples.
        self.most_workers: int | None = None
        self._screens, self._config = screens, baseline
        self._trials: deque[Trial] = deque(maxlen=KEPT_WINDOWS)
        # The best there is, until a whole window has been timed.
        self._rough: Trial | None = None
        self._pids: dict[int, list[int]] = {}
        self._worker_cpu = self._next_cpu_sample = 0.0

    def epoch_started(self, epoch: TimedEpoch, config: Config, pids: list[int]) -> None:
        self._config, self._pids[epoch.number] = config, pids
        self.windows.epoch_started(config)
        if config.num_workers and epoch.meter.opening > _RESUMING_SECONDS:
            self.windows.startups[config] = epoch.meter.opening

    def batch_arrived(self, epoch: int, fetched: FetchedBatch, timing: Timing) -> None:
        super().batch_arrived(epoch, fetched, timing)
        self.seconds += timing.wait
        pids, count, now = self._pids[epoch], fetched.number + 1, time.perf_counter()
        is_last = count == self.space.work.epoch_batches == self.batches
        if pids and (is_last or now > self._next_cpu_sample):
            self._next_cpu_sample = now + _CPU_SAMPLE_SECONDS
            made = self.batches if self._config.persistent_workers else count
            if is_last or made > 2 * len(pids):
                self._worker_cpu = usage.cpu_seconds(pids) / made

    def step_ended(self, epoch: TimedEpoch, timing: Timing) -> None:
        self.seconds += timing.step
        self._trials += filter(None, [self.windows.add(timing)])
        self.hear(self.screen.poll(self.source))
        if self._screens and self.screen.busy and not self.screen.is_running:
            self.screen_if_spared(timing.wait * max(1, self._config.num_workers))

    def first_batch_wanted(self) -> None:
        if self._screens and self._config.num_workers:
            self.screen_if_spared(None)

    def epoch_ended(self, epoch: TimedEpoch, complete: bool) -> None:
        del self._pids[epoch.number]
        count, assumed = epoch.meter.delivered, self.space.work
        if complete and count and assumed.epoch_batches is None:
            work = self.space.work = self.windows.work = replace(assumed, epoch_batches=count)
            self._trials = deque((_rescaled(t, assumed, work) for t in self._trials), KEPT_WINDOWS)
        if not complete and not self._trials:
            self._rough = self.windows.so_far() or self._rough
        last = self.windows.epoch_ended(self._config, epoch.meter, complete)
        self._trials += filter(None, [last])
        self.hear(self.screen.poll(self.source))

    def apply_verdict(self, verdict: Verdict) -> None:
        super().apply_verdict(verdict)
        for hazard in self.space.hazards if self.mode == "live" else ():
            if hazard.harmful and hazard.covers(self._config) and hazard.max_workers is not None:
                counts = (hazard.max_workers, self.most_workers)
                most = self.most_workers = min(count for count in counts if count is not None)
                outcome = f"Batches so far are affected; the next epoch uses num_workers={most}."
                warn_of(hazard.finding, outcome)

    def record(self) -> Record:
        space, verdict = self.space, self.screen.verdict
        advisor, config = self._advisor(verdict or Verdict()), space.safe_start()
        if advisor is not None and not (verdict and (verdict.stop or verdict.refusal)):
            like = config

            def differs_only_in_workers(other: Config) -> bool:
                workers, depth = other.num_workers, other.prefetch_factor
                return other == replace(like, num_workers=workers, prefetch_factor=depth)

            config = Chooser(advisor).pick(differs_only_in_workers).config
        record, caution = self.record_for(config, advisor, space.work), None
        if config.num_workers != space.baseline.num_workers:
            if verdict is None:
                caution = finding("not-screened", "The dataset was not checked with workers.")
            elif space.work.iterable:
                message = "An iterable dataset can give other samples at another worker count."
                caution = finding("unverified-shards", message)
        return replace(record, findings=in_order([*record.findings, caution], space.work.ignore))

    def _advisor(self, verdict: Verdict) -> Advisor | None:
        trials = self._trials or filter(None, [self.windows.so_far() or self._rough])
        if not (known := [self._with_reader_costs(trial, verdict) for trial in trials]):
            return None
        costs = costs_in(known[-1], startup=verdict.startup_seconds, **self.windows.of_step)
        if known[-1].config.num_workers and verdict.stages:
            # The screen read samples with no worker's overhead in the way.
            alone = sum(s.seconds for s in verdict.stages[1:]) * (self.space.work.batch_size or 1)
            costs = replace(costs, batch_cpu=min(costs.batch_cpu, alone))
        model = CostModel(costs, self.space)
        for trial in known:
            model.learn(trial)
        return Advisor(self.space, model)

    def _with_reader_costs(self, trial: Trial, verdict: Verdict) -> Trial:
        """From outside, a worker's CPU time can be read, but its waiting must be inferred."""
        workers = min(trial.config.num_workers, self.space.work.batches)
        if not workers:
            return trial
        cpu, wait = self._worker_cpu, 0.0
        if verdict.stages:
            wait = verdict.stages[0].seconds * (self.space.work.batch_size or 1)
        elif (trial.wait_share or 0.0) > _STARVED:
            queueing = max(1.0, workers / self.space.machine.cores)
            wait = max(0.0, workers * (trial.steady_seconds or 0.0) - 1.5 * cpu * queueing)
        return replace(trial, batch_cpu_seconds=cpu, batch_wait_seconds=wait, batch_seconds=())


def _rescaled(trial: Trial, assumed: Work, real: Work) -> Trial:
    change = (real.batches - assumed.batches) * (trial.steady_seconds or 0.0)
    first, later = trial.first_epoch_seconds or 0.0, trial.later_epoch_seconds or 0.0
    return scored(trial, real, first + change, later + change)
