"""Advice for a loader that has run under one setting only. All others can only be predicted."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from loadtune.records.config import Config
from loadtune.records.projection import Parts, scored
from loadtune.records.record import Costs, Trial, Work
from loadtune.search.advisor import Advisor, near_best
from loadtune.search.choice import lead_needed
from loadtune.search.cost_model import CostModel
from loadtune.search.space import Space
from loadtune.search.statistics import TIE

# Rules of thumb, which `make bench ARGS="--parts advice"` checks.
# Less than this many cores is the system's own work. Over this share, the cores are full.
_QUIET_CORES, _FULL = 0.25, 0.85
# With this share of the batches in whole epochs, the other passes were only a look at the data.
_MOSTLY = 0.8


class Reading(NamedTuple):
    """Seconds that a reader takes for a usual batch."""

    cpu: float
    wait: float
    send: float = 0.0
    # What its first batch takes on top of that.
    first_use: float = 0.0
    # How many times as long as its CPU time the work took, in queueing for a core.
    crowding: float = 1.0
    recent: tuple[float, ...] = ()


class Passes(NamedTuple):
    """The loop's passes over a loader, counting only those that gave a batch."""

    begun: int = 0
    batches: int = 0
    # Those that gave every batch.
    whole: int = 0
    whole_batches: int = 0

    def plus(self, batches: int, is_whole: bool) -> "Passes":
        more = (1, batches, is_whole, batches * is_whole) if batches else (0, 0, 0, 0)
        return Passes(*map(sum, zip(self, more, strict=True)))

    def as_work(self, work: Work, is_over: bool) -> Work:
        """The job as it ran, unless the user gave its length. One that was cut short is taken to
        go on to the end of its epoch."""
        if self.whole:
            work = replace(work, epoch_batches=round(self.whole_batches / self.whole))
        if work.epochs or work.steps or not self.begun:
            return work
        unfinished = 0 if is_over or self.begun == self.whole else 1
        ended, rest = self.begun - unfinished, self.batches - self.whole_batches
        if ended == self.whole and work.epoch_batches:
            return replace(work, epochs=self.begun)
        if self.whole_batches >= _MOSTLY * self.batches and work.epoch_batches:
            return replace(work, epochs=self.whole + round(rest / work.epoch_batches))
        if self.begun > 1:
            work = replace(work, epoch_batches=math.ceil(self.batches / self.begun))
        return replace(work, steps=self.batches)


class Seen(NamedTuple):
    """A loader's whole run. Seconds are for one batch, but `startup` is for one start."""

    waited: float
    receive: float
    # As `Costs` has them: the step's figures, and what the screen's two workers took to start.
    costs: Costs
    startup: float | None = None
    # Cores that other programs used, of the `all_cores` that this one may run on.
    others: float = 0.0
    all_cores: int = 1
    # False where the system does not tell, so that queueing for a core looks like waiting.
    sees_queueing: bool = True


class _WatchedModel(CostModel):
    """Promises only the gain that its structure explains, and never more than the loop waited."""

    def __init__(self, costs: Costs, space: Space, first_use: float, crowding: float) -> None:
        super().__init__(costs, space)
        self._first_use, self._crowding = first_use, crowding

    def predict(self, config: Config) -> float:
        own = self._space.baseline
        took, (trial,) = self.measured(own), self.trials[own]
        if config == own:
            return took
        gain = min(took, self._as_read(own)) - self._as_read(config)
        return max(took - gain, (trial.step_seconds or 0.0) * self.work.total_batches, 1e-9)

    def _as_read(self, config: Config) -> float:
        # Among other programs, each reader gets a share of the cores, so fewer get less.
        is_fewer = config.num_workers < self._space.baseline.num_workers
        slowed = self._crowding if is_fewer else 1.0

        def change(parts: Parts) -> Parts:
            first_use = self._first_use * max(1.0, parts.readers / self.machine.cores)
            paid = "startup" if parts.readers else "setup"
            parts = parts._replace(**{paid: getattr(parts, paid) + first_use})
            return parts._replace(cpu=parts.cpu * slowed)

        return self.structural(config, change)


def advisor_for(space: Space, seen: Seen, reading: Reading, is_whole: bool) -> Advisor:
    """Its one trial is the whole run. `is_whole` says that the job was not projected."""
    pace = max(seen.waited + (seen.costs.step or 0.0), 1e-9)
    used = (reading.cpu + reading.send + (seen.costs.step_cpu or 0.0)) / pace
    others = seen.others if seen.others > _QUIET_CORES else 0.0
    are_full = used + others > _FULL * seen.all_cores
    if not seen.sees_queueing and (are_full or used > _FULL * space.machine.cores):
        queued = reading.wait / max(reading.cpu, 1e-9)
        reading = reading._replace(wait=0.0, crowding=reading.crowding + queued)
    if others:
        left = max(round(seen.all_cores - others, 1), round(used, 1), 0.1)
        space = replace(space, machine=replace(space.machine, cores=min(space.machine.cores, left)))
    costs = replace(seen.costs, batch_cpu=reading.cpu, batch_wait=reading.wait)
    model = _WatchedModel(costs, space, reading.first_use, reading.crowding if others else 1.0)
    trial = replace(_trial(space, seen, reading), whole_epoch=is_whole)
    model.learn(replace(trial, cpu_load=min(1.0, used / seen.all_cores)))
    return Advisor(space, model)


def _trial(space: Space, seen: Seen, reading: Reading) -> Trial:
    config, step = space.baseline, seen.costs.step or 0.0
    trial = Trial(
        config=config,
        phase="live",
        startup_seconds=seen.startup,
        steady_seconds=seen.waited + step,
        wait_seconds=seen.waited,
        step_seconds=step,
        receive_seconds=seen.receive if config.num_workers else None,
        batch_cpu_seconds=reading.cpu + reading.send,
        batch_wait_seconds=reading.wait,
        batch_seconds=reading.recent,
        others_load=seen.others / seen.all_cores if space.machine.local_ranks == 1 else None,
    )
    later = (seen.waited + step) * space.work.batches
    first = later + (seen.startup or 0.0)
    return scored(trial, space.work, first, later if config.persistent_workers else first)


def advised(advisor: Advisor) -> Config:
    """The user's settings, unless they are unsafe or others are predicted to be clearly faster."""
    space, model = advisor.space, advisor.model
    start = space.safe_start()
    rivals = [start, *_like(start, advisor.untried())]
    best = near_best(rivals, model.predict, TIE)[0]
    if not advisor.usable(space.baseline):
        return best
    return best if model.predict(start) > lead_needed(model, best) * model.predict(best) else start


def _like(own: Config, configs: Sequence[Config]) -> list[Config]:
    """Watching tells nothing of pinning, so that stays as the user has it."""
    return [config for config in configs if config.pin_memory == own.pin_memory]
