"""Times a stock iterator without changing it, and predicts better settings."""

import math
import statistics
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from loadtune import levers
from loadtune.levers import in_workers
from loadtune.levers.lever import Job
from loadtune.live.monitors.monitor import Mode, Monitor, Survey, TimedEpoch, warn_of
from loadtune.measure import usage
from loadtune.measure.meter import Timing
from loadtune.measure.worker_timings import WorkerTimings
from loadtune.pipeline.resources import LoaderResources
from loadtune.pipeline.source import Source
from loadtune.pipeline.stage import FetchedBatch
from loadtune.records.config import Config, is_allowed
from loadtune.records.findings import SPECIAL_ADVICE, Finding, finding
from loadtune.records.record import Costs, Record, Trial, Work
from loadtune.screen.epoch_counter import known_shards
from loadtune.screen.evidence import Verdict
from loadtune.search import passive
from loadtune.search.advisor import Advisor
from loadtune.search.explain import notes
from loadtune.search.model.statistics import KEPT_WINDOWS
from loadtune.search.space import Space
from loadtune.system import limits
from loadtune.system.clock import perf_counter
from loadtune.system.machine import allowed_cores, seconds_per_shared_byte
from loadtune.system.stopwatch import sees_queueing

# Resuming persistent workers takes less than this, and starting any takes more.
_RESUMING_SECONDS = 0.002
# Rules of thumb: the screen keeps one or two cores busy, mostly for about a second.
_FEW_CORES = 4
_HOLD_SECONDS = 0.4
_LONGEST_HOLD_SECONDS = 3.0
# A mean below this share of the first epoch's has had later epochs that were far cheaper.
_WARMED = 0.7
# One loader's workers are not "other programs" to another loader of the same job.
_watchers: "weakref.WeakSet[PassiveMonitor]" = weakref.WeakSet()


class PassiveMonitor(Monitor):
    """Advises on the workers and their queue. With `screens` off, it starts no process at all."""

    def __init__(
        self, mode: Mode, source: Source, survey: Survey, screens: bool, keys: Sequence[Any] = ()
    ) -> None:
        work, machine, baseline = survey
        offered = {"num_workers", "prefetch_factor", *(k for k, on in vars(baseline).items() if on)}
        keeping = {"persistent_workers"} - offered
        locked = frozenset(name for name in keeping if not is_allowed(name, work.allow))
        space = Space(work, machine, baseline, levers.LEVERS, frozenset(offered | keeping) - locked)
        space.set_locked(locked)
        space.update_room(tensors_hold_descriptors=limits.tensors_hold_descriptors())
        space.limit_to_shards(known_shards(source))
        super().__init__(mode, source, space, keys)
        # Set where the user's count was found to spoil the samples.
        self.most_workers: int | None = None
        # Set once the loop is known to want no more.
        self.is_over = False
        self.tally = WorkerTimings(baseline.num_workers)
        self.pids = list[int]()
        self._screens = screens
        self._config = baseline
        # They give the step, without pauses and on the device's clock.
        self._trials: deque[Trial] = deque(maxlen=KEPT_WINDOWS)
        # The best there is, until a whole window has been timed.
        self._rough: Trial | None = None
        self._passes = passive.Passes()
        self._open = dict[int, int]()
        self._starts = 0
        self._starting = 0.0
        self._receiving = 0.0
        # When the workers that have not been timed yet were asked for, and how long that took.
        self._launch: tuple[float, float] | None = None
        self._asked = 0.0
        self._first_epoch: passive.Reading | None = None
        _watchers.add(self)
        self._others = usage.Others(_workers_cpu)

    def use_worker_levers(self, resources: LoaderResources) -> None:
        """For a stream in loadtune's own loader, whose `resources` then show what they did."""
        own = self.space
        work = own.work if own.work.epochs or own.work.steps else replace(own.work, epochs=2)
        space = levers.space_for(Job(self.source), work, own.machine, own.baseline)
        in_workers.put_beneath(space)
        own.set_beneath(space.beneath)
        self.lever_usage = in_workers.LeverUsage(resources, own)

    def attempt(self, work: Callable[..., None], *arguments: Any) -> None:
        began = perf_counter()
        super().attempt(work, *arguments)
        self.own_seconds += perf_counter() - began

    def screen_first(self) -> None:
        """Before the loop's own reading has opened a handle that workers would each open anew.

        With few cores the loop waits for it: beside the job it would cost as much, and every figure
        would be that of the two together.
        """
        if self._screens:
            self.screen_if_spared(None)
        if not self.screen.is_running or self.space.machine.cores > _FEW_CORES:
            return
        age = 0.0
        cpu = usage.tree_cpu_seconds()
        while self.screen.is_running and age < _LONGEST_HOLD_SECONDS:
            age += _HOLD_SECONDS
            self.hear(self.screen.wait(self.source, age))
            before = cpu
            cpu = usage.tree_cpu_seconds()
            if cpu - before < _HOLD_SECONDS / 4:
                # It waits for storage, and is in nobody's way.
                break

    @contextmanager
    def starting(self, loader: Any) -> Iterator[None]:
        """Goes round the making of torch's iterator."""
        self._count_start()
        self._asked, is_own = perf_counter(), self._is_own(loader.num_workers)
        timed = loader.num_workers and is_own
        with self.tally.in_workers_of(loader, self.source.method) if timed else nullcontext():
            yield

    def epoch_started(self, epoch: TimedEpoch, config: Config, pids: list[int]) -> None:
        if pids and pids != self.pids and epoch.meter.opening > _RESUMING_SECONDS:
            self._launch = self._asked, epoch.meter.opening
        self._config = config
        self.pids = pids
        self._open[epoch.number] = 0
        self.windows.epoch_started(config)

    def batch_arrived(self, epoch: int, fetched: FetchedBatch, timing: Timing) -> None:
        super().batch_arrived(epoch, fetched, timing)
        self.seconds += timing.wait
        self._receiving += timing.receive
        self._open[epoch] += 1
        if not self.space.baseline.num_workers:
            self.tally.add(fetched.cost)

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
        count = self._open.pop(epoch.number)
        work = self.space.work
        self._passes = self._passes.plus(count, complete or count == work.epoch_batches)
        if complete and count and work.epoch_batches is None:
            self.windows.work = replace(work, epoch_batches=count)
            self.space.set_work(self.windows.work)
        if complete:
            self._first_epoch = self._first_epoch or self.tally.reading()
            stopping = epoch.meter.closing
            self.waited = self.waited + stopping
            self.seconds = self.seconds + stopping
            self._starting += stopping if self._launch else 0.0
        self._count_start()
        if not self._trials:
            self._rough = self.windows.so_far() or self._rough
        last = self.windows.epoch_ended(self._config, epoch.meter, complete)
        self._trials += filter(None, [last])
        self.hear(self.screen.poll(self.source))
        if self.mode == "watch" and not (self._open or self.screen.is_running):
            # The script may drop this dataset to make room for the next. Each epoch brings its own.
            self.source = replace(self.source, dataset=(), collate_fn=list, worker_init_fn=None)

    def apply_verdict(self, verdict: Verdict) -> None:
        super().apply_verdict(verdict)
        for hazard in self.space.hazards if self.mode == "live" else ():
            if hazard.harmful and hazard.covers(self._config) and hazard.max_workers is not None:
                counts = (hazard.max_workers, self.most_workers)
                most = self.most_workers = min(count for count in counts if count is not None)
                outcome = f"Batches so far are affected; the next epoch uses num_workers={most}."
                warn_of(hazard.finding, outcome)

    def record(self) -> Record:
        verdict = self.screen.verdict
        passes = self._all_passes()
        space = replace(self.space, work=passes.as_work(self.space.work, self.is_over))
        advisor = self._advisor(space, passes)
        config = space.safe_start()
        gamble = None
        is_stopped = verdict is not None and bool(verdict.stop or verdict.refusal)
        if advisor is not None and not is_stopped and not self._lives_on_its_cache(passes):
            config = passive.advised(advisor)
            gamble = passive.gamble(advisor, config)
        record = self.record_for(config, advisor, space.work)
        findings = [*record.findings, self._caution(config), gamble]
        if advisor is not None:
            best = replace(record.best, job_seconds=advisor.model.predict(config))
            record = replace(record, best=best, stock=best)
            advice = SPECIAL_ADVICE["set-persistent"]
            findings += [replace(hint, advice=advice) for hint in notes.hints(advisor, config)]
            findings.append(notes.noise_finding(record.trials))
        record = replace(record, findings=notes.in_order(findings, space.work.ignore))
        return self.lever_usage.told_in(record)

    def _caution(self, config: Config) -> Finding | None:
        if config.num_workers == self.space.baseline.num_workers:
            return None
        if self.screen.verdict is None:
            return finding("not-screened", "The dataset was not checked with workers.")
        message = "An iterable dataset can give other samples at another worker count."
        return finding("unverified-shards", message) if self.space.work.iterable else None

    def _lives_on_its_cache(self, passes: passive.Passes) -> bool:
        """Whether other workers would have to read again what the dataset has kept."""
        own = self.space.baseline
        verdict = self.screen.verdict
        if (own.num_workers and not own.persistent_workers) or self.space.objection(own):
            return False
        if verdict is not None:
            return verdict.traits.caches and not (self.is_over and passes.begun == 1)
        cold = self._first_epoch
        mean = self.tally.reading()
        return bool(cold and mean and mean.cpu + mean.wait < _WARMED * (cold.cpu + cold.wait))

    def _is_own(self, workers: int) -> bool:
        return workers == self.space.baseline.num_workers

    def _all_passes(self) -> passive.Passes:
        passes = self._passes
        for count in list(self._open.values()):
            passes = passes.plus(count, count == self.space.work.epoch_batches)
        return passes

    def _last_start(self) -> float:
        """Until the last worker began its first batch. A spawned one imports everything first."""
        asked, opening = self._launch or (0.0, 0.0)
        return max(opening, self.tally.last_start - asked) if opening else 0.0

    def _count_start(self) -> None:
        self._starts += self._launch is not None
        self._starting = self._starting + self._last_start()
        self._launch = None

    def _advisor(self, space: Space, passes: passive.Passes) -> Advisor | None:
        trials = list(self._trials) or list(filter(None, [self.windows.so_far() or self._rough]))
        if (reading := self.tally.reading()) is None or not trials:
            return None
        if not self._is_own(self._config.num_workers):
            # The loader has left settings that spoiled its samples, and is timed no further.
            return None
        starts = self._starts + (self._launch is not None)
        starting = min(self.waited, self._starting + self._last_start())
        verdict = self.screen.verdict or Verdict()
        seen = passive.Seen(
            waited=(self.waited - starting) / self.batches,
            receive=self._receiving / self.batches,
            costs=Costs(
                batch_cpu=reading.cpu,
                batch_wait=reading.wait,
                step=statistics.median(trial.step_seconds or 0.0 for trial in trials),
                startup=verdict.costs.startup_seconds,
                **self.windows.of_step,
            ),
            startup=starting / starts if starts else None,
            others=self._others.cores(),
            all_cores=len(allowed_cores()),
            sees_queueing=sees_queueing(),
        )
        if not space.baseline.num_workers:
            seen = seen._replace(sending=(space.work.batch_bytes or 0) * seconds_per_shared_byte())
            reading = reading.on_one_thread(_screened(verdict, self.space.work, seen.sending))
        return passive.advisor_for(space, seen, reading, passes.whole == passes.begun)


def _screened(verdict: Verdict, work: Work, sending: float) -> passive.Reading | None:
    """A batch, from the screen's samples. An epoch's last one may be short."""
    if not verdict.costs.stages:
        return None
    size = min(work.batch_size or 1, (work.samples or math.inf) / (work.epoch_batches or 1))
    wait, *working = (stage.seconds * size for stage in verdict.costs.stages)
    return passive.Reading(sum(working), wait, sending)


def _workers_cpu() -> tuple[list[int], float]:
    every = list(_watchers)
    return [pid for w in every for pid in w.pids], sum(w.tally.workers_cpu for w in every)
