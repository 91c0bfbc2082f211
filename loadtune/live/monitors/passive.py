"""Times a stock iterator without changing it, and predicts better settings."""

import math
import statistics
from collections import deque
from dataclasses import replace

from loadtune import levers
from loadtune.live.monitors.job import JobState
from loadtune.live.monitors.monitor import EpochTimer, Monitor
from loadtune.live.monitors.report import NO_SCRIPT, Report, ScriptFacts
from loadtune.live.monitors.stock_costs import StockCosts
from loadtune.live.options import Survey
from loadtune.live.warning import warn_of
from loadtune.measure import usage
from loadtune.measure.meter import Meter, Timing
from loadtune.measure.passes import OpenPass, PassCounter
from loadtune.pipeline.source import Source
from loadtune.pipeline.stage import FetchedBatch
from loadtune.records.config import FIELD_TRAITS, Config, is_allowed
from loadtune.records.findings import Finding, finding, with_cause
from loadtune.records.record import Costs, Mode, Record, Trial, Work, WorkerGains
from loadtune.screen.checks.verdict import Verdict
from loadtune.screen.epoch_counter import known_shards
from loadtune.screen.narrowing import note_verdict
from loadtune.search import passive
from loadtune.search.advisor import Advisor
from loadtune.search.explain import notes
from loadtune.search.explain.locked_levers import USUAL_EPOCHS
from loadtune.search.explain.tune_gain import tune_findings
from loadtune.search.model.statistics import KEPT_WINDOWS
from loadtune.search.space import Space
from loadtune.system import limits
from loadtune.system.machine import seconds_per_shared_byte

# Rules of thumb: the screen keeps one or two cores busy, mostly for about a second.
_FEW_CORES = 4
_HOLD_SECONDS = 0.4
_LONGEST_HOLD_SECONDS = 3.0


class PassiveMonitor(Monitor):
    """Advises on the workers and their queue, for a loader whose settings it cannot try.

    Its mode is "watch" for a loader of torch's, and "live" for ours over an iterable dataset.
    With `screens` off, it starts no process at all. Given the `tunable` space that a live loader
    would have, it also predicts what that would gain.
    """

    def __init__(
        self, mode: Mode, job: JobState, screens: bool, tunable: Space | None = None
    ) -> None:
        super().__init__(job)
        self.costs = StockCosts(job.space.baseline.num_workers)
        self._mode = mode
        self._screens = screens
        self._tunable = tunable
        # What the newest epoch runs.
        self._running = job.space.baseline
        # They give the step, without pauses and on the device's clock.
        self._trials: deque[Trial] = deque(maxlen=KEPT_WINDOWS)
        # The best there is, until a whole window has been timed.
        self._rough: Trial | None = None
        self._passes = PassCounter(job.space.work.epoch_batches)
        self._open_passes: dict[int, OpenPass] = {}

    def screen_first(self) -> None:
        """Starts the screen before the loop's own reading has opened any handle.

        With few cores the loop waits for it: beside the job it would cost as much, and every figure
        would be that of the two together.
        """
        job = self.job
        if self._screens:
            job.screen_if_affordable(None)
        if job.screen.is_running and job.space.machine.cores <= _FEW_CORES:
            self._wait_while_screen_works()
        self.apply_new_verdict()

    def epoch_started(self, timer: EpochTimer, config: Config, pids: list[int]) -> None:
        self._running = config
        self._open_passes[timer.number] = self._passes.begin()
        self.costs.epoch_started(pids, timer.meter.opening)
        self.job.windows.epoch_started(config)

    def first_batch_wanted(self) -> None:
        if self._screens and self._running.num_workers:
            self.job.screen_if_affordable(None)
            self.apply_new_verdict()

    def batch_arrived(self, epoch: int, fetched: FetchedBatch, timing: Timing) -> None:
        self.job.count_batch(fetched, timing)
        self.job.totals.seconds += timing.wait
        self._open_passes[epoch].batches += 1
        self.costs.batch_arrived(fetched, timing)

    def step_ended(self, epoch: int, timing: Timing) -> None:
        job = self.job
        job.totals.seconds += timing.step
        self._keep(job.windows.add(timing))
        job.screen.poll(job.source)
        if self._screens and job.screen.is_pending and not job.screen.is_running:
            job.screen_if_affordable(timing.wait * max(1, self._running.num_workers))
        self.apply_new_verdict()

    def epoch_ended(self, epoch: int, meter: Meter, is_complete: bool) -> None:
        job = self.job
        ended = self._open_passes.pop(epoch)
        self._passes.end(ended, is_complete)
        if is_complete:
            self._learn_length(ended.batches)
            job.totals.waited += meter.closing
            job.totals.seconds += meter.closing
        self.costs.epoch_ended(is_complete, meter.closing)
        if not self._trials:
            self._rough = job.windows.so_far() or self._rough
        self._keep(job.windows.epoch_ended(self._running, meter, is_complete))
        job.screen.poll(job.source)
        self.apply_new_verdict()
        if self._mode == "watch" and not self._open_passes and not job.screen.is_running:
            # The script may drop this dataset to make room for the next. Each epoch brings its own.
            job.source = replace(job.source, dataset=(), collate_fn=list, worker_init_fn=None)

    def apply_new_verdict(self) -> None:
        verdict = self.job.screen.take_new_verdict()
        if verdict is not None:
            note_verdict(self.job.space, verdict)
            if self._mode == "live":
                self._report_harmful_workers()

    def take_own_seconds(self) -> float:
        seconds = self.job.totals.own_seconds
        self.job.totals.own_seconds = 0.0
        return seconds

    def record(self, script: ScriptFacts = NO_SCRIPT) -> Record:
        job = self.job
        verdict = job.screen.verdict
        passes = self._passes.so_far()
        space = replace(job.space, work=passes.as_work(job.space.work, script.is_over))
        advisor = self._advisor(space, passes)
        config = space.safe_start()
        more_workers_finding = None
        is_stopped = verdict is not None and bool(verdict.stop or verdict.refusal)
        is_one_pass = script.is_over and passes.begun == 1
        of_tuning = []
        if advisor is not None and not is_stopped and not self._relies_on_cache(is_one_pass):
            of_tuning = self._tune_findings(space, passes, script.is_over)
            config = passive.advised_config(advisor)
            more_workers_finding = passive.more_workers_finding(advisor, config)
        report = Report.of(job, config, advisor, space.work)
        report.findings += [self._caution(config), more_workers_finding, *of_tuning]
        if advisor is not None:
            _add_prediction(report, advisor, config)
        report.add_worker_levers(job, advisor)
        return report.record(self._mode, space, space.work, script)

    def _tune_findings(
        self, space: Space, passes: passive.Passes, is_over: bool
    ) -> list[Finding | None]:
        """Predicts what a live loader would gain. A job that was cut short is taken to go on."""
        if self._tunable is None or space.objection(space.baseline):
            return []
        work = space.work
        span = ""
        given = self.job.space.work
        if not (is_over or given.epochs or given.steps) and work.epoch_count < USUAL_EPOCHS:
            work = replace(work, epochs=USUAL_EPOCHS, steps=None)
            span = f" over {USUAL_EPOCHS} epochs"
        costs = (self.job.screen.verdict or Verdict()).costs
        gains = replace(costs.gains or WorkerGains(), file_bytes=costs.file_bytes)
        tunable = replace(
            space,
            work=work,
            offered=self._tunable.offered,
            locked=self._tunable.locked,
            room=self._tunable.room,
            facts=replace(space.facts, gains=gains),
        )
        advisor = self._advisor(tunable, passes)
        return [] if advisor is None else tune_findings(advisor, span)

    def _keep(self, trial: Trial | None) -> None:
        if trial is not None:
            self._trials.append(trial)

    def _wait_while_screen_works(self) -> None:
        job = self.job
        age = 0.0
        cpu = usage.tree_cpu_seconds()
        while job.screen.is_running and age < _LONGEST_HOLD_SECONDS:
            age += _HOLD_SECONDS
            job.screen.wait(job.source, age)
            before = cpu
            cpu = usage.tree_cpu_seconds()
            if cpu - before < _HOLD_SECONDS / 4:
                # It waits for storage, and is in nobody's way.
                return

    def _learn_length(self, batches: int) -> None:
        """Takes a whole epoch's count for the length of a dataset that has none."""
        job = self.job
        if batches and job.space.work.epoch_batches is None:
            work = replace(job.space.work, epoch_batches=batches)
            job.space.set_work(work)
            job.windows.work = work
            self._passes.epoch_batches = batches

    def _report_harmful_workers(self) -> None:
        """Has the supervisor lower a count of workers that spoils the samples, and warns."""
        most = self._running.num_workers
        for hazard in self.job.space.hazards:
            if hazard.harmful and hazard.covers(self._running) and hazard.max_workers is not None:
                most = min(most, hazard.max_workers)
                self.job.events.append(hazard)
                outcome = f"Batches so far are affected; the next epoch uses num_workers={most}."
                warn_of(hazard.finding, outcome)

    def _caution(self, config: Config) -> Finding | None:
        """The finding for an advised count of workers that has not been shown to be safe."""
        space = self.job.space
        if config.num_workers == space.baseline.num_workers:
            return None
        if self.job.screen.verdict is None:
            return finding("not-screened", "The dataset was not checked with workers.")
        message = "An iterable dataset can give other samples at another worker count."
        return finding("unverified-shards", message) if space.work.iterable else None

    def _relies_on_cache(self, is_one_pass: bool) -> bool:
        """Whether other workers would have to read again what the dataset has kept."""
        space = self.job.space
        own = space.baseline
        verdict = self.job.screen.verdict
        if (own.num_workers and not own.persistent_workers) or space.objection(own):
            return False
        if verdict is None:
            return self.costs.has_warmed()
        return verdict.traits.caches and not is_one_pass

    def _advisor(self, space: Space, passes: passive.Passes) -> Advisor | None:
        """None until enough has been timed under the user's own settings."""
        job = self.job
        trials = list(self._trials)
        if not trials:
            trials = list(filter(None, [job.windows.so_far() or self._rough]))
        reading = self.costs.timings.reading()
        if reading is None or not trials or self._running.num_workers != space.baseline.num_workers:
            return None
        verdict = job.screen.verdict or Verdict()
        costs = Costs(
            batch_cpu=reading.cpu,
            batch_wait=reading.wait,
            step=statistics.median(trial.step_seconds or 0.0 for trial in trials),
            startup=verdict.costs.startup_seconds,
            **job.windows.of_step,
        )
        seen = self.costs.seen(job.totals, costs)
        if not space.baseline.num_workers:
            seen = seen._replace(sending=(space.work.batch_bytes or 0) * seconds_per_shared_byte())
            reading = reading.on_one_thread(_screens_reading(verdict, job.space.work, seen.sending))
        return passive.advisor_for(space, seen, reading, passes.whole == passes.begun)


def advice_space(source: Source, survey: Survey) -> Space:
    """The settings that can be advised with no trial: workers, their queue and their keeping."""
    work, machine, baseline = survey
    offered = {"num_workers", "prefetch_factor"}
    offered.update(name for name in FIELD_TRAITS if getattr(baseline, name))
    locked = set()
    if baseline.persistent_workers or is_allowed("persistent_workers", work.allow):
        offered.add("persistent_workers")
    else:
        locked.add("persistent_workers")
    space = Space(work, machine, baseline, levers.LEVERS, frozenset(offered), frozenset(locked))
    space.update_room(tensors_hold_descriptors=limits.tensors_hold_descriptors())
    levers.note_disk_room(space)
    space.limit_to_shards(known_shards(source))
    return space


def _add_prediction(report: Report, advisor: Advisor, config: Config) -> None:
    best = replace(report.recommendation.best, job_seconds=advisor.model.predict(config))
    report.recommendation = report.recommendation._replace(best=best, stock=best)
    report.findings += [with_cause(hint, "stock-loader") for hint in notes.hints(advisor, config)]
    report.findings.append(notes.noise_finding(report.measurements.trials))


def _screens_reading(verdict: Verdict, work: Work, sending: float) -> passive.ReaderCosts | None:
    """A batch's cost, from the screen's samples."""
    if not verdict.costs.stages:
        return None
    # An epoch's last batch may be short.
    size = min(work.batch_size or 1, (work.samples or math.inf) / (work.epoch_batches or 1))
    wait, *working = (stage.seconds * size for stage in verdict.costs.stages)
    return passive.ReaderCosts(sum(working), wait, sending)
