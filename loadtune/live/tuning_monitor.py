"""Sets up a loader that tunes itself, and passes its timings to the tuner."""

from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader

from loadtune import levers
from loadtune.levers import in_workers
from loadtune.live.environment import LiveEnvironment
from loadtune.live.monitors.background_screen import BackgroundScreen
from loadtune.live.monitors.job import JobState
from loadtune.live.monitors.monitor import EpochTimer, Monitor
from loadtune.live.monitors.report import NO_SCRIPT, ScriptFacts
from loadtune.live.options import Options
from loadtune.live.planner import Planner
from loadtune.live.supervisor import Supervisor
from loadtune.live.tuning.memory import TuningMemory
from loadtune.live.tuning.pinning import PinningCheck
from loadtune.live.tuning.tuner import Tuner
from loadtune.measure.meter import Meter, Timing
from loadtune.pipeline.source import Source
from loadtune.pipeline.stage import FetchedBatch
from loadtune.records.record import Record, TuningState
from loadtune.screen.keys import spread_keys
from loadtune.screen.screening import ScreenOptions
from loadtune.system.accelerator import devices

# With no length given, persistent workers are scored as if the job had this many epochs.
_ASSUMED_EPOCHS = 10


class TuningMonitor(Monitor):
    """Tells the tuner of the newest epoch, each time with the supervisor's latest settings."""

    def __init__(self, supervisor: Supervisor, tuner: Tuner) -> None:
        super().__init__(tuner.job)
        self.supervisor = supervisor
        self._tuner = tuner

    def start_epoch(self, source: Source, saved: TuningState | None) -> EpochTimer:
        """Settles the settings for a new epoch. `saved` is from a state that has been loaded."""
        self._tuner.start_from(saved)
        timer = EpochTimer(self, source)
        self.job.attempt(self._prepare_epoch)
        timer.meter.skip()
        return timer

    def first_batch_wanted(self) -> None:
        self._tuner.first_batch_wanted(self.supervisor.settings())
        self.apply_new_verdict()

    def batch_arrived(self, epoch: int, fetched: FetchedBatch, timing: Timing) -> None:
        self._tuner.tracker.share.batch_arrived(timing.cost.cpu)
        if epoch == self.job.totals.epochs:
            self._tuner.batch_arrived(fetched, timing, self.supervisor.settings())

    def step_ended(self, epoch: int, timing: Timing) -> None:
        if epoch == self.job.totals.epochs:
            self._tuner.step_ended(timing, self.supervisor.settings())
            self.apply_new_verdict()
            self._tuner.decide(timing, self.supervisor.settings())

    def epoch_ended(self, epoch: int, meter: Meter, is_complete: bool) -> None:
        if epoch == self.job.totals.epochs and self._tuner.tracker.taken:
            self._tuner.epoch_ended(meter, self.supervisor.settings())
            self.apply_new_verdict()
            self._tuner.pass_on(self.supervisor.settings())

    def apply_new_verdict(self) -> None:
        verdict = self.job.screen.take_new_verdict()
        if verdict is not None:
            self._tuner.apply_verdict(verdict, self.supervisor.settings())

    def state(self) -> TuningState | None:
        return self._tuner.state(self.supervisor.settings())

    def record(self, script: ScriptFacts = NO_SCRIPT) -> Record:
        is_for_script = script.origin is not None
        report, work = self._tuner.report(self.supervisor.settings(), is_for_script=is_for_script)
        report.findings += self.supervisor.notes
        report.choices = list(self.supervisor.choices)
        return report.record("live", self.job.space, work, script)

    def _prepare_epoch(self) -> None:
        self._tuner.epoch_wanted()
        self.apply_new_verdict()
        self._tuner.decide_between_epochs(self.supervisor.settings())
        self._tuner.epoch_begins(self.supervisor.settings())


def start_tuning(
    loader: DataLoader[Any], source: Source, options: Options, environment: LiveEnvironment
) -> TuningMonitor:
    """Makes the tuner, supervisor and monitor for a loader over a map-style dataset."""
    trains_on = options.device
    if trains_on is None and loader.pin_memory:
        trains_on = devices.accelerator()
    lever_job = levers.job_of(loader, source, trains_on, options.device)
    survey = options.survey(loader, source, environment)
    work, machine, baseline = survey
    if not (work.epochs or work.steps):
        work = replace(work, epochs=_ASSUMED_EPOCHS)
    space = levers.space_for(lever_job, work, machine, baseline)
    in_workers.put_beneath(space)

    cache_trial = levers.cache_trial_for(space)
    screen_options = ScreenOptions(
        baseline, options.ignore, cache_trial=cache_trial, judges_stock=False
    )
    screen = BackgroundScreen(environment, screen_options, spread_keys(loader))
    resources = options.resources()
    resources.has_one_epoch = work.has_one_epoch
    resources.is_sharded = lever_job.is_sharded
    memory = TuningMemory(source, survey)
    job = JobState(source, space, screen, resources, memory.regret)

    planner = Planner(environment, options, baseline, resources)
    planner.space = space
    pinning = PinningCheck(lever_job, planner, environment)
    tuner = Tuner(job, planner, memory, pinning, has_timeout=loader.timeout > 0)
    return TuningMonitor(Supervisor(baseline, baseline, planner, tuner), tuner)
