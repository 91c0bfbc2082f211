"""Advice for a loader that has run under one config only, so that all others are predicted."""

import math
from dataclasses import replace
from typing import NamedTuple

from loadtune.records.config import Config, label
from loadtune.records.findings import Finding, finding
from loadtune.records.projection import BatchCosts, with_job_time
from loadtune.records.record import Costs, Trial, Work
from loadtune.search.advisor import Advisor, near_best
from loadtune.search.choice import lead_needed
from loadtune.search.model.cost_model import CostModel
from loadtune.search.model.statistics import TIE
from loadtune.search.space import Space

# Rules of thumb, which `make bench ARGS="--parts advice"` checks.
# Less than this many cores is the system's own work. Over this share, the cores are full.
_QUIET_CORES = 0.25
_FULL = 0.85
# A few slow batches fall unevenly on the workers, and the unluckiest sets the pace.
_UNLUCKY = 2.0
# About as much as two runs of a job differ.
_NOISE = 0.08
# Mapping and freeing a batch's shared memory cost about half as much again as writing it.
_HANDLING = 1.5
# With less of the CPU time than this, other threads took no real part in reading.
_HELPED = 0.1
# With this share of the batches in whole epochs, the other passes were only a look at the data.
_MOSTLY = 0.8


class ReaderCosts(NamedTuple):
    """Seconds that a reader takes for a usual batch."""

    cpu: float
    wait: float
    send: float = 0.0
    # What its first batch takes on top of that.
    first_use: float = 0.0
    # The work's time over its CPU time: more in queueing for a core, less on several threads.
    crowding: float = 1.0
    # The part of `cpu` that was not the reading thread's own.
    helped: float = 0.0
    # The times of the last few batches.
    recent: tuple[float, ...] = ()

    def on_one_thread(self, screened: "ReaderCosts | None") -> "ReaderCosts":
        """These costs as a worker would have them, corrected by what the screen measured.

        In the loop's process, torch's threads share the work and spin when they have none, which
        passes for CPU time and hides waiting. The screen's do not.
        """
        if self.helped < _HELPED * self.cpu:
            return self
        cpu = self.cpu * min(1.0, self.crowding)
        if screened is None:
            return self._replace(cpu=cpu)
        # The screen put the samples, and then their batch, in new memory, as sending does.
        cpu = min(max(cpu, screened.cpu - 2 * screened.send), screened.cpu, self.cpu)
        hidden = min(screened.wait, self.wait + self.cpu)
        return self._replace(cpu=cpu, wait=max(self.wait, hidden), crowding=1.0)


class Passes(NamedTuple):
    """The loop's passes over a loader, counting only those that gave a batch."""

    begun: int = 0
    batches: int = 0
    # Those that gave every batch.
    whole: int = 0
    whole_batches: int = 0

    def plus(self, batches: int, is_whole: bool) -> "Passes":
        """These passes and one more, which gave `batches`."""
        if not batches:
            return self
        passes = self._replace(begun=self.begun + 1, batches=self.batches + batches)
        if not is_whole:
            return passes
        return passes._replace(whole=self.whole + 1, whole_batches=self.whole_batches + batches)

    def as_work(self, work: Work, is_over: bool) -> Work:
        """`work` with the length that the job really had, unless the user gave one.

        A job that was cut short is taken to go on to the end of its epoch.
        """
        if self.whole:
            work = replace(work, epoch_batches=round(self.whole_batches / self.whole))
        if work.epochs or work.steps or not self.begun:
            return work
        is_cut_short = not is_over and self.begun > self.whole
        ended = self.begun - 1 if is_cut_short else self.begun
        if ended == self.whole and work.epoch_batches:
            return replace(work, epochs=self.begun)
        if self.whole_batches >= _MOSTLY * self.batches and work.epoch_batches:
            rest = self.batches - self.whole_batches
            return replace(work, epochs=self.whole + round(rest / work.epoch_batches))
        # The loop leaves its passes early, so their mean length is its epoch.
        if self.begun > 1:
            work = replace(work, epoch_batches=math.ceil(self.batches / self.begun))
        return replace(work, steps=self.batches)


class RunSummary(NamedTuple):
    """A loader's whole run. Seconds are for one batch, but `startup` is for one start."""

    # The loop's time inside the loader, and the part of it spent in receiving a batch.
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
    # To write a batch into shared memory, where no worker has shown it.
    sending: float = 0.0


class _PassiveModel(CostModel):
    """A cost model for one observed run. It predicts only the gain that its structure explains,
    and never more than the loop waited."""

    def __init__(self, costs: Costs, space: Space, reading: ReaderCosts) -> None:
        super().__init__(costs, space)
        self._reading = reading

    def predict(self, config: Config) -> float:
        own = self._space.baseline
        took = self.measured(own)
        (trial,) = self.trials[own]
        if config == own:
            return took
        # With no workers, all of the waiting was reading.
        explained = min(took, self._job_seconds(own)) if own.num_workers else took
        gain = explained - self._job_seconds(config)
        return max(took - gain, (trial.step_seconds or 0.0) * self.work.total_batches, 1e-9)

    def is_safe_bet(self, config: Config) -> bool:
        own = self._space.baseline
        if config.num_workers <= own.num_workers:
            # How well fewer would hide a few slow batches, only running them could tell.
            must_change = self._space.objection(own) is not None
            return (
                must_change or config.num_workers == own.num_workers or not self.spread.slow_share
            )
        full = min(self.costs.batch_wait, self.trials[own][0].steady_seconds or 0.0)
        usual = max(self.measured(own), self._job_seconds(own))
        return self._job_seconds(config, full) < (1 + _NOISE) * usual

    def _job_seconds(self, config: Config, storage_pace: float = 0.0) -> float:
        """Whole-job seconds from the parts, with what the run showed of its reading."""
        # Among other programs, each reader gets a share of the cores, so fewer get less.
        is_fewer = config.num_workers < self._space.baseline.num_workers
        slowed = self._reading.crowding if is_fewer else 1.0

        def change(parts: BatchCosts) -> BatchCosts:
            first_use = self._reading.first_use * max(1.0, parts.readers / self.machine.cores)
            if parts.readers:
                send = max(parts.send, self._reading.send)
                parts = parts._replace(startup=parts.startup + first_use, send=send)
            else:
                parts = parts._replace(setup=parts.setup + first_use, send=0.0)
            luck = _UNLUCKY if parts.readers and self.spread.slow_share else 1.0
            return parts._replace(
                cpu=parts.cpu * slowed * luck,
                wait=parts.wait * luck,
                storage=max(parts.storage, storage_pace),
            )

        return self.structural(config, change)


def advisor_for(space: Space, seen: RunSummary, reading: ReaderCosts, is_whole: bool) -> Advisor:
    """An advisor whose one trial is the whole run. `is_whole` says that every epoch ran out."""
    pace = max(seen.waited + (seen.costs.step or 0.0), 1e-9)
    used = (reading.cpu + reading.send + (seen.costs.step_cpu or 0.0)) / pace
    others = seen.others if seen.others > _QUIET_CORES else 0.0
    are_full = used + others > _FULL * seen.all_cores
    if not seen.sees_queueing and (are_full or used > _FULL * space.machine.cores):
        # On full cores, what looked like waiting for storage was queueing for a core.
        queued = reading.wait / max(reading.cpu, 1e-9)
        reading = reading._replace(wait=0.0, crowding=reading.crowding + queued)
    if others:
        # More workers could use only the cores that other programs leave.
        left = max(round(seen.all_cores - others, 1), round(used, 1), 0.1)
        space = replace(space, machine=replace(space.machine, cores=min(space.machine.cores, left)))
    costs = replace(seen.costs, batch_cpu=reading.cpu, batch_wait=reading.wait)
    crowding = max(1.0, reading.crowding) if others else 1.0
    with_other_counts = reading._replace(crowding=crowding, send=_HANDLING * seen.sending)
    model = _PassiveModel(costs, space, with_other_counts)
    trial = replace(_trial(space, seen, reading), whole_epoch=is_whole)
    model.learn(replace(trial, cpu_load=min(1.0, used / seen.all_cores)))
    return Advisor(space, model)


def _trial(space: Space, seen: RunSummary, reading: ReaderCosts) -> Trial:
    config = space.baseline
    step = seen.costs.step or 0.0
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
    return with_job_time(trial, space.work, first, later if config.persistent_workers else first)


def more_workers_finding(advisor: Advisor, config: Config) -> Finding | None:
    """A note on more workers that would beat `config`, but only if the storage can serve them."""
    risky = advised_config(advisor, takes_risks=True)
    predict = advisor.model.predict
    gain = predict(config) / predict(risky)
    if risky.num_workers <= config.num_workers or gain < lead_needed(advisor.model, risky):
        return None
    message = (
        f"Using {label(risky)} is predicted to be {gain:.2f} times as fast if the storage can "
        "serve them all, and slower if it is full."
    )
    return finding("workers-might-help", message, gain=gain, workers=risky.num_workers)


def is_safe_bet(advisor: Advisor, config: Config) -> bool:
    """Whether `config` would be no slower even with full storage, or with bad luck."""
    assert isinstance(advisor.model, _PassiveModel)
    return advisor.model.is_safe_bet(config)


def advised_config(advisor: Advisor, *, takes_risks: bool = False) -> Config:
    """The config to advise: the user's, unless it is unsafe or another is clearly faster.

    With `takes_risks`, it may be one that would lose if the storage proved to be full.
    """
    space = advisor.space
    model = advisor.model
    start = space.safe_start()
    # A run tells nothing of pinning, so that stays as the user has it.
    alike = (config for config in advisor.untried() if config.pin_memory == start.pin_memory)
    rivals = [start, *(config for config in alike if takes_risks or is_safe_bet(advisor, config))]
    best = near_best(rivals, model.predict, TIE)[0]
    if not advisor.usable(space.baseline):
        return best
    # Only more workers can get in the way of a step's threads.
    lead = lead_needed(model, best if best.num_workers > start.num_workers else start)
    return best if model.predict(start) > lead * model.predict(best) else start
