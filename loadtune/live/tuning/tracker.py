"""What a live loader knows of its loop, and the settings that follow from that."""

from dataclasses import replace

from loadtune.live.monitors.job import JobState
from loadtune.live.tuning.core_share import CoreShare, most_readers
from loadtune.measure.meter import Meter, Timing
from loadtune.measure.startups import Startups
from loadtune.pipeline.stage import FetchedBatch
from loadtune.records.config import Config
from loadtune.records.record import Trial, TuningState, Work
from loadtune.search.loop_shape import LoopShape
from loadtune.search.online import BatchesLeft, Controller, Move
from loadtune.system.clock import perf_counter

# Rule of thumb: a share of the cores that differs by less is the same share.
_OTHER_SHARE = 1.3
# With fewer, no window is left that one wild one could not outvote.
_WINDOWS_SAVED = 3


class JobTracker:
    """Keeps the controller's picture of the job true: the epoch that the loop takes, and the cores
    that this loader has. A change to either may call for a move."""

    def __init__(self, job: JobState, given_work: Work) -> None:
        space = job.space
        work = space.work
        machine = space.machine
        self.controller = Controller(space, job.regret)
        self.share = CoreShare()
        self.startups = Startups(job.windows.startups)
        # Whether the user has said how long the job is.
        self.has_length = bool(given_work.epochs or given_work.steps)
        # How many of this epoch's batches have come.
        self.taken = 0
        # Names the job and the machine, so that a saved state is used only for the same.
        facts = work.batch_size, work.epoch_batches, work.allow, work.max_workers, space.baseline
        self.setting = repr((machine.cpu, machine.cores, machine.start_method, *facts))
        self._job = job
        self._shape = LoopShape(work.epoch_batches)
        self._whole = work.epoch_batches
        self._all_cores = machine.cores
        self._began = perf_counter()

    def batch_arrived(self, fetched: FetchedBatch) -> None:
        self.startups.batch_arrived(fetched)
        self.taken += 1
        self._job.totals.seconds = perf_counter() - self._began

    def add_step(self, timing: Timing) -> Trial | None:
        """Returns a trial if this step completes a window."""
        windows = self._job.windows
        if self.share.others_since > 1:
            # The step took in other loaders' batches, such as validation, and no wait for a device.
            timing.queued = 0.0
        had_period = windows.sync_detector.period
        trial = windows.add(timing)
        if windows.sync_detector.period and not had_period and timing.queued is None:
            # Until now, the waits for the device were taken for pauses.
            self.controller.forget()
        return trial

    def epoch_goes_on(self, current: Config) -> Move | None:
        self._shape.epoch_reached(self.taken)
        return self._fit_epoch(current)

    def epoch_ended(self, current: Config) -> Move | None:
        self._shape.epoch_ended(self.taken)
        return self._fit_epoch(current)

    def last_window(self, config: Config, meter: Meter) -> Trial | None:
        """The trial that the end of an epoch completes, if any."""
        counts = not self._shape.is_peek(self.taken)
        return self._job.windows.epoch_ended(config, meter, counts)

    def progress(self, between_epochs: bool) -> BatchesLeft:
        """The batches that are left. A job of unknown length is taken to go on as long again."""
        job = self._job
        so_far = job.regret.batches
        length = self._shape.length
        in_epoch = so_far if length is None else max(0, length - self.taken)
        in_job = job.space.work.total_batches - job.totals.batches if self.has_length else so_far
        return BatchesLeft(in_epoch, max(in_epoch, in_job), between_epochs)

    def fit_cores(self, trial: Trial, current: Config) -> Move | None:
        """Takes in this loader's share of the cores, beside other loaders and ranks."""
        space = self._job.space
        cores = self.share.cores(self._all_cores)
        is_other = not 1 / _OTHER_SHARE < cores / space.machine.cores < _OTHER_SHARE
        if is_other:
            space.set_machine(replace(space.machine, cores=cores))
            space.update_room(most_readers=None)
        if space.machine.local_ranks > 1 or space.machine.cores < self._all_cores / _OTHER_SHARE:
            cpu = trial.batch_cpu_seconds or 0.0
            wait = trial.batch_wait_seconds or 0.0
            most = most_readers(space.machine.cores, cpu, wait)
            # It only rises, or noise would rule out the count in use.
            space.update_room(most_readers=max(space.room.most_readers or 0, most))
        return self.controller.replan(current) if is_other else None

    def state(self, config: Config) -> TuningState | None:
        """What has been learnt, for a later loader that is to start at `config`."""
        advisor = self.controller.advisor
        if advisor is None:
            return None
        timed = (c for c in advisor.model.trials if self.controller.has_timed(c))
        trials = (trial for c in timed for trial in advisor.model.trials[c][-_WINDOWS_SAVED:])
        return TuningState(
            setting=self.setting,
            config=config,
            costs=advisor.model.costs,
            trials=tuple(replace(trial, windows=()) for trial in trials),
            taken=tuple(self._shape.taken),
            length=self._shape.length,
        )

    def start_from(self, state: TuningState) -> None:
        self._shape = LoopShape(self._whole, state.taken, state.length)
        self._fit_epoch(self._job.space.baseline)
        self.controller.start_from(state.costs, (t for t in state.trials if t.job_seconds))

    def _fit_epoch(self, current: Config) -> Move | None:
        space = self._job.space
        if self._shape.length == space.work.epoch_batches:
            return None
        space.set_work(replace(space.work, epoch_batches=self._shape.length))
        self._job.windows.fit(space.work)
        return self.controller.replan(current)
