"""What a live loader knows of its loop, and the settings that follow from that."""

from dataclasses import dataclass, field, replace

from loadtune.live.tuning.core_share import CoreShare, most_readers
from loadtune.measure.job_windows import JobWindows
from loadtune.records.config import Config
from loadtune.records.findings import Hazard
from loadtune.records.record import Trial, TuningState
from loadtune.search.loop_shape import LoopShape
from loadtune.search.online import Controller, Move, Progress
from loadtune.search.regret import RegretBudget
from loadtune.search.space import Space

# Rule of thumb: a share of the cores that differs by less is the same share.
_OTHER_SHARE = 1.3
# With fewer, no window is left that one wild one could not outvote.
_WINDOWS_SAVED = 3


@dataclass
class TuningMemo:
    """What passes from one loader to the next that is made with the same arguments."""

    regret: RegretBudget = field(default_factory=RegretBudget)
    learnt: TuningState | None = None
    hazards: tuple[Hazard, ...] = ()


class Steering:
    """Keeps the controller's picture of the job true: the epoch that the loop takes, and the cores
    that this loader has. A change to either may call for a move."""

    def __init__(self, space: Space, windows: JobWindows, regret: RegretBudget) -> None:
        self._space = space
        self._windows = windows
        self.controller = Controller(space, regret)
        self.share = CoreShare()
        self.shape = LoopShape(space.work.epoch_batches)
        work = space.work
        machine = space.machine
        self._whole = work.epoch_batches
        self._all_cores = machine.cores
        job = work.batch_size, work.epoch_batches, work.allow, work.max_workers, space.baseline
        self.setting = repr((machine.cpu, machine.cores, machine.start_method, *job))

    def progress(self, taken: int, batches_left: int | None, between_epochs: bool) -> Progress:
        """`taken` of this epoch's batches have come. `batches_left` is of the job, if known."""
        so_far = self.controller.regret.batches
        length = self.shape.length
        in_epoch = so_far if length is None else max(0, length - taken)
        in_job = max(in_epoch, so_far) if batches_left is None else batches_left
        return Progress(in_epoch, max(in_epoch, in_job), between_epochs)

    def fit_epoch(self, current: Config) -> Move | None:
        if self.shape.length == self._space.work.epoch_batches:
            return None
        self._space.set_work(replace(self._space.work, epoch_batches=self.shape.length))
        self._windows.fit(self._space.work)
        return self.controller.reshape(current)

    def fit_cores(self, trial: Trial, current: Config) -> Move | None:
        space = self._space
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
        return self.controller.reshape(current) if is_other else None

    def learnt(self, config: Config) -> TuningState | None:
        if (advisor := self.controller.advisor) is None:
            return None
        timed = (c for c in advisor.model.trials if self.controller.has_timed(c))
        trials = (trial for c in timed for trial in advisor.model.trials[c][-_WINDOWS_SAVED:])
        return TuningState(
            setting=self.setting,
            config=config,
            costs=advisor.model.costs,
            trials=tuple(replace(trial, windows=()) for trial in trials),
            taken=tuple(self.shape.taken),
            length=self.shape.length,
        )

    def recall(self, learnt: TuningState) -> None:
        self.shape = LoopShape(self._whole, learnt.taken, learnt.length)
        self.fit_epoch(self._space.baseline)
        self.controller.start_from(learnt.costs, (t for t in learnt.trials if t.job_seconds))
