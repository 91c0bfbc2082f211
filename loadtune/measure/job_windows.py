"""Cuts a running job into timed windows, each under one configuration."""

from dataclasses import replace
from typing import Any

from loadtune.measure.gpu_steps import GpuStepTimer
from loadtune.measure.live_window import LiveWindow
from loadtune.measure.meter import Meter, Timing
from loadtune.measure.step_estimator import StepEstimator
from loadtune.measure.sync_detector import StepKind, SyncDetector
from loadtune.measure.window import Window
from loadtune.records.config import Config, readers
from loadtune.records.projection import with_job_time
from loadtune.records.record import Trial, Work

# A rule of thumb, which `make bench`'s live jobs check.
SHORTEST_SECONDS = 0.3


class JobWindows:
    """Takes a job's timings, and gives a trial for each window of about `length` seconds.

    `in_step` says that the job has several ranks, which wait for each other in every step.
    """

    def __init__(self, work: Work, in_step: bool = False) -> None:
        self.work = work
        self.length = SHORTEST_SECONDS
        # The seconds that each configuration's readers took to start, which the owner fills in.
        self.startups: dict[Config, float] = {}
        self.sync_detector = SyncDetector()
        self.gpu_timer = GpuStepTimer()
        self._step = StepEstimator(self.sync_detector, self.gpu_timer, in_step)
        self._live = LiveWindow(Config(), work.batches, at_epoch_start=False)

    @property
    def of_step(self) -> dict[str, Any]:
        """The fields of `Costs` that the last window showed, and that its trial does not hold."""
        return {"step_cpu": self._step.cpu, "step_launch": self._step.launch}

    def restart(self, config: Config, *, at_epoch_start: bool = False) -> None:
        """Forgets the window so far, and begins one under `config`."""
        if config != self._live.window.config:
            self.gpu_timer.forget_steps()
        self._live = LiveWindow(config, self.work.batches, at_epoch_start)

    def fit(self, work: Work) -> None:
        """Takes a new length of the epoch, and keeps the window so far."""
        self.work = work
        self._live.resize(work.batches)

    def epoch_started(self, config: Config) -> None:
        """Begins a window, unless the present one is adding up short epochs under `config`."""
        if not self._live.epochs or config != self._live.window.config:
            self.restart(config, at_epoch_start=True)

    def add(self, timing: Timing) -> Trial | None:
        """Adds a batch, and returns a trial if that completes the window."""
        config = timing.config
        running = self._live.window.config
        # It is nearly always the same object, which spares comparing every field.
        if config is not running and config != running:
            self.restart(config)
        kind = self.sync_detector.classify(timing)
        if kind == "pause":
            self._step.replace_pause(timing)
        steady_seconds = self._live.add(timing, kind)
        if steady_seconds < self.length or not self._can_end_after(kind):
            return None
        trial = self._trial()
        self.restart(config)
        self._live.skip_warm_up(kind)
        return trial

    def epoch_ended(self, config: Config, meter: Meter, counts: bool) -> Trial | None:
        """Ends an epoch, and returns a trial if the window is good for one.

        An epoch `counts` if the loop took about as much of it as `work` says.
        """
        live = self._live
        is_same_config = config == live.window.config
        holds_epoch = live.at_epoch_start and is_same_config and bool(live.window.timings)
        trial = None
        if holds_epoch and (counts or live.epochs):
            live.add_epoch(meter, self.work.batches, counts)
            if live.seconds < self.length / 2 or not counts:
                # The window goes on into the next epoch.
                return None
            trial = self._trial()
        elif is_same_config and not self.sync_detector.period and live.has_first_round(self.length):
            trial = self._trial()
        self.restart(config)
        return trial

    def so_far(self) -> Trial | None:
        """Returns a trial of the unfinished window: a first guess, or all of a short job."""
        return self._trial() if self._live.window.timings else None

    def _can_end_after(self, kind: StepKind) -> bool:
        """A window ends at a sync if the loop has those, and otherwise after a whole round."""
        live = self._live
        if self.sync_detector.period:
            is_at_boundary = kind == "sync"
        else:
            is_at_boundary = live.window.timed % live.window.round_size == 0
        if not is_at_boundary or live.waits_for_epoch_end(self.work.batches):
            return False
        return live.has_enough_rounds()

    def _trial(self) -> Trial:
        live = self._live
        window = live.for_trial()
        config = window.config
        startup = self.startups.get(config)
        step = self._step.estimate(window, live.is_warm)
        window.least_pace = step.seconds
        first, later = self._epoch_seconds(window, step.rank_wait)
        trial = replace(
            window.as_trial(step.seconds),
            phase="live",
            whole_epoch=live.epochs > 0,
            seconds=live.seconds,
            startup_seconds=startup if readers(config) else None,
        )
        # The host can be ahead of the device, but the job cannot.
        all_steps = step.seconds * self.work.batches
        return with_job_time(trial, self.work, max(first, all_steps), max(later, all_steps))

    def _epoch_seconds(self, window: Window, rank_wait: float) -> tuple[float, float]:
        """Returns the seconds of the first epoch, and of each later one."""
        live = self._live
        config = window.config
        if not live.epochs:
            running = window.projected(self.work.batches)
            first = running + self.startups.get(config, 0.0)
            return first, running if config.persistent_workers else first
        timed = live.epoch_seconds - rank_wait * self.work.batches
        if config.persistent_workers and config in self.startups:
            # Only the first window of these workers has their start in it.
            startup = self.startups.pop(config)
            return timed, max(timed / 10, timed - startup / live.epochs)
        return timed, timed
