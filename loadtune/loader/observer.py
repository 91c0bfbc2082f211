"""Times a stock iterator without changing it, and predicts better settings."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

from loadtune.loader.guard import Guard
from loadtune.loader.live_record import live_record
from loadtune.loader.tally import scored
from loadtune.loader.windows import Windows
from loadtune.records.config import Config, footprint
from loadtune.records.findings import Finding, finding
from loadtune.records.record import Costs, Machine, Record, Trial, Work
from loadtune.screen.census import known_shards
from loadtune.screen.evidence import Verdict
from loadtune.screen.narrowing import note_batch, note_verdict
from loadtune.screen.source import Source
from loadtune.search.advisor import Advisor, lightest_near_best
from loadtune.search.cost_model import CostModel
from loadtune.search.notes import in_order
from loadtune.search.space import Levers, Space
from loadtune.search.statistics import TIE
from loadtune.system import torch_internals, usage

_KEPT_WINDOWS = 5
_CPU_SAMPLE_SECONDS = 0.5
# Advice is only predicted, so it must promise more than a measured change would.
_WORTH_ADVISING = 1.1
_STARVED = 0.1


class Observer:
    """`on_verdict` hears the screen's answer. With `screens` off, nothing is started at all."""

    def __init__(
        self,
        source: Source,
        baseline: Config,
        work: Work,
        machine: Machine,
        *,
        mode: Literal["live", "watch"],
        screens: bool,
        keys: Sequence[Any] = (),
        on_verdict: Callable[[Verdict], None] = lambda verdict: None,
    ) -> None:
        space = Space(work, machine, baseline, Levers(persistent=baseline.persistent_workers))
        self._space, self._mode, self._on_verdict = space, mode, on_verdict
        self._guard = Guard(baseline, keys)
        self._screens = screens
        self._windows = Windows(space.work)
        self._trials: list[Trial] = []
        # The best there is, until a whole window has been timed.
        self._rough: Trial | None = None
        self._worker_cpu: float | None = None
        self._next_cpu_sample = self._waited = self._looped = 0.0
        self.batches = 0
        self.notes: list[Finding] = []
        if shards := known_shards(source):
            space.limit_to_shards(shards)

    def watch(self, start: Callable[[], Any], source: Source, config: Config) -> "Watched":
        began = time.perf_counter()
        iterator = start()
        self._windows.epoch_started(config)
        opening = time.perf_counter() - began
        if config.num_workers and opening > 0.002:
            self._windows.note_startup(config, opening)
        return Watched(self, iterator, source, config, opening)

    def note_batch(
        self, config: Config, wait: usage.Cost, step: float, step_cpu: float, source: Source
    ) -> None:
        self._looped += step
        if trial := self._windows.add(config, wait.seconds, step, step_cpu, wait.cpu, wait):
            self._trials = [*self._trials[1 - _KEPT_WINDOWS :], trial]
        if self._screens and self._guard.busy and self._guard.tick(source):
            self._hear_verdict()

    def note_arrival(self, batch: Any, seconds: float, iterator: Any, count: int) -> None:
        space = self._space
        if not self.batches:
            note_batch(space, batch, None)
        self.batches += 1
        self._waited += seconds
        pids, now = torch_internals.worker_pids(iterator), time.perf_counter()
        is_last = count == space.work.epoch_batches and self.batches == count
        if pids and (is_last or now > self._next_cpu_sample):
            self._next_cpu_sample = now + _CPU_SAMPLE_SECONDS
            made = self.batches if space.baseline.persistent_workers else count
            if is_last or made > 2 * len(pids):
                self._worker_cpu = usage.cpu_seconds(pids) / made

    def note_end(self, config: Config, complete: bool, closing: float, count: int) -> None:
        if complete and count and self._space.work.epoch_batches is None:
            work = self._windows.work = replace(self._space.work, epoch_batches=count)
            self._trials = [_rescaled(trial, self._space.work, work) for trial in self._trials]
            self._space.work = work
        if not complete and not self._trials:
            self._rough = self._windows.so_far() or self._rough
        if trial := self._windows.epoch_ended(config, complete, closing):
            self._trials = [*self._trials[1 - _KEPT_WINDOWS :], trial]
        # Under `loadtune run` the screen may outlast an epoch: the report waits for it.
        if self._mode == "live":
            self.finish_screen(wait=complete)

    def finish_screen(self, *, wait: bool = True) -> None:
        if self._guard.finish(wait=wait):
            self._hear_verdict()

    def record(self) -> Record:
        space, verdict = self._space, self._guard.verdict
        advisor = self._advisor(verdict or Verdict())
        config = self._advice(advisor)
        record = live_record(self._mode, space.work, space, advisor, verdict or Verdict(), config)
        caution = None
        if config.num_workers != space.baseline.num_workers:
            if verdict is None:
                caution = finding("not-screened", "The dataset was not checked with workers.")
            elif space.work.iterable and config.num_workers > 1:
                message = "An iterable dataset can give other samples at another worker count."
                caution = finding("unverified-shards", message)
        return replace(
            record,
            findings=in_order([*record.findings, caution, *self.notes]),
            seconds=self._waited + self._looped if self.batches else None,
            waited_seconds=self._waited if self.batches else None,
            delivered_batches=self.batches,
        )

    def _hear_verdict(self) -> None:
        verdict = self._guard.verdict
        assert verdict is not None
        note_verdict(self._space, verdict)
        self._on_verdict(verdict)

    def _advice(self, advisor: Advisor | None) -> Config:
        space, verdict = self._space, self._guard.verdict
        allowed, baseline = space.allowed(), space.baseline
        if advisor is None or not allowed or (verdict and (verdict.stop or verdict.refusal)):
            return (
                baseline if baseline in allowed else min(allowed, key=footprint, default=baseline)
            )
        predict = advisor.model.predict
        best = lightest_near_best(allowed, predict, TIE)
        if baseline in allowed and predict(baseline) < _WORTH_ADVISING * predict(best):
            return baseline
        return replace(best, pin_memory=baseline.pin_memory and not space.objection(baseline))

    def _advisor(self, verdict: Verdict) -> Advisor | None:
        trials = self._trials or list(filter(None, [self._windows.so_far() or self._rough]))
        if not trials:
            return None
        trials = [self._with_reader_costs(trial, verdict) for trial in trials]
        last = trials[-1]
        cpu, wait = last.batch_cpu_seconds or 0.0, last.batch_wait_seconds or 0.0
        if last.config.num_workers and verdict.stages:
            # The screen read samples with no worker's overhead in the way.
            alone = sum(stage.seconds for stage in verdict.stages[1:])
            cpu = min(cpu, alone * (self._space.work.batch_size or 1))
        costs = Costs(
            batch_cpu=cpu,
            batch_wait=wait,
            step=last.step_seconds,
            step_cpu=self._windows.step_cpu,
            startup=verdict.startup_seconds,
        )
        model = CostModel(costs, self._space.work, self._space.machine)
        for trial in trials:
            model.learn(trial)
        return Advisor(self._space, model)

    def _with_reader_costs(self, trial: Trial, verdict: Verdict) -> Trial:
        """From outside, a worker's CPU time can be read, but its waiting must be inferred."""
        workers = min(trial.config.num_workers, self._space.work.batches)
        if not workers:
            return trial
        cpu, wait = self._worker_cpu or 0.0, 0.0
        if verdict.stages:
            wait = verdict.stages[0].seconds * (self._space.work.batch_size or 1)
        elif (trial.wait_share or 0.0) > _STARVED:
            queueing = max(1.0, workers / self._space.machine.cores)
            wait = max(0.0, workers * (trial.steady_seconds or 0.0) - 1.5 * cpu * queueing)
        return replace(trial, batch_cpu_seconds=cpu, batch_wait_seconds=wait, batch_seconds=())


def _rescaled(trial: Trial, assumed: Work, real: Work) -> Trial:
    change = (real.batches - assumed.batches) * (trial.steady_seconds or 0.0)
    first, later = trial.first_epoch_seconds or 0.0, trial.later_epoch_seconds or 0.0
    return scored(trial, real, first + change, later + change)


class Watched:
    """Stands in for the stock iterator, and passes everything else on to it."""

    def __init__(
        self, observer: Observer, iterator: Any, source: Source, config: Config, opening: float
    ) -> None:
        self._observer, self._inner, self._source, self._config = observer, iterator, source, config
        self._opening = opening
        self._stopwatch = usage.Stopwatch()
        self._last: tuple[usage.Cost, float, float] | None = None
        self._count = 0
        self._open = True

    def __iter__(self) -> "Watched":
        return self

    def __len__(self) -> int:
        return len(self._inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_inner"), name)

    def __next__(self) -> Any:
        if self._last is not None:
            (wait, left_at, cpu_mark), self._last = self._last, None
            step, step_cpu = time.perf_counter() - left_at, time.process_time() - cpu_mark
            self._observer.note_batch(self._config, wait, step, step_cpu, self._source)
        self._stopwatch.start()
        try:
            batch = next(self._inner)
        except StopIteration:
            self._end(True, self._stopwatch.stop().seconds)
            raise
        wait = self._stopwatch.stop()
        wait, self._opening = wait._replace(seconds=wait.seconds + self._opening), 0.0
        self._count += 1
        self._observer.note_arrival(batch, wait.seconds, self._inner, self._count)
        self._last = (wait, time.perf_counter(), time.process_time())
        return batch

    def __del__(self) -> None:
        self._end(False, 0.0)

    def _end(self, complete: bool, closing: float) -> None:
        if self._open:
            self._open = False
            self._observer.note_end(self._config, complete, closing, self._count)
