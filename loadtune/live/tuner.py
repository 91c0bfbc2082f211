"""Tunes a loader while it trains: acts on the screen's verdict and the controller's moves."""

import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from loadtune import levers
from loadtune.levers.lever import Job
from loadtune.levers.sample_cache import store_in
from loadtune.live.added import AddedReaders
from loadtune.live.monitor import Monitor, Survey, TimedEpoch, warn_of, warn_of_lapse
from loadtune.live.safety import DescriptorWatch, StateHistory, cautions
from loadtune.live.standing import Standing
from loadtune.measure.job_windows import SHORTEST_SECONDS
from loadtune.measure.meter import Timing
from loadtune.pipeline.holdings import Holdings
from loadtune.pipeline.readers import Plan
from loadtune.pipeline.source import Source
from loadtune.pipeline.stage import FetchedBatch
from loadtune.pipeline.switching import Switch
from loadtune.records.config import Config, batches_in_flight, label
from loadtune.records.findings import Finding, Hazard, fell_back, stay_in_process
from loadtune.records.log import log
from loadtune.records.record import Choice, Record, Trial
from loadtune.screen.evidence import Verdict
from loadtune.search.controller import Controller, Move, Progress
from loadtune.search.notes import hazard_findings
from loadtune.search.statistics import WITH_STOPPING
from loadtune.system import devices

# These five are rules of thumb, which `make bench`'s live jobs check.
_LONGEST_WINDOW_SECONDS = 1.5
_CLEAR_GAIN = 1.3
_MOSTLY_WAITING = 0.7
_SCREEN_HEAD_START = 1.0
# With no length given, persistent workers are scored as if the job had this many epochs.
_ASSUMED_EPOCHS = 10
# An H200 took unpinned batches at 7.3 GB/s. A live loader cannot stop the loop to time its own.
_COPIED_BYTES_PER_SECOND = 8e9
# A cache that has grown by more than this has changed what an epoch costs.
_GROWTH = 1.1
# Bounds the record of a job of any length.
_KEPT_CHOICES = 200


class LiveTuner(Monitor):
    """Steers the newest epoch. An older one that is still open goes on with what it has."""

    def __init__(self, job: Job, survey: Survey, keys: Sequence[Any], has_timeout: bool) -> None:
        work, machine, baseline = survey
        scored = work if work.epochs or work.steps else replace(work, epochs=_ASSUMED_EPOCHS)
        space = levers.space_for(job, scored, machine, baseline)
        super().__init__("live", space, keys, levers.rehearsal_for(space, advises=False))
        self._standing, self._cached = Standing(space), 0
        self._work, self._has_timeout, self._batched = work, has_timeout, job.source.batched
        self._device, self._trains_on = job.delivers_to, job.trains_on
        self._controller, self._descriptors = Controller(self.space), DescriptorWatch(self.space)
        self._config = self._home = baseline
        self._switch: Callable[[], Switch | None] = lambda: None
        first = Choice(seconds=0, batch=0, config=baseline, reason="your settings")
        self._choices = deque([first], _KEPT_CHOICES)
        self._screen_hazards: list[Hazard] = []
        on_harm = partial(LiveTuner._keep_in_process, weakref.proxy(self))
        on_lapse = partial(LiveTuner._lapse, weakref.proxy(self))
        holdings = Holdings(None, False, work.max_cache, job.is_sharded, on_lapse)
        is_watched = "shared-state" not in work.ignore
        self.added = AddedReaders(self._device, baseline, on_harm, is_watched, holdings)
        self._history = StateHistory(job.source, baseline, self.added.is_watched)
        # Starting workers: their settings, when they were opened, and how many are unheard.
        self._starting: tuple[Config, float, int] | None = None
        self._began, self._epoch_batches, self._is_due = time.perf_counter(), 0, False

    def start_epoch(self, source: Source) -> tuple[Switch, TimedEpoch]:
        self._switch, self._epoch_batches = lambda: None, 0
        epoch = TimedEpoch(self, source)
        self.attempt(self._prepare_epoch, source)
        self.windows.epoch_started(self._config)
        plan_for = partial(self._plan, source)
        hooks = self._reader_started, self._blame, self.screen.make_way
        switch = Switch(self._standing.dressed(self._config), self._home, plan_for, *hooks)
        self._switch = weakref.ref(switch)
        epoch.meter.skip()
        return switch, epoch

    def batch_arrived(self, epoch: int, fetched: FetchedBatch, timing: Timing) -> None:
        if epoch != self.epochs:
            return
        super().batch_arrived(epoch, fetched, timing)
        timing.config = self._standing.bare(timing.config)
        if self.batches == 1 and devices.can_pin(self._trains_on):
            levers.check_batch(self.space, fetched.batch, self._device)
            seconds = (self.space.work.batch_bytes or 0) / _COPIED_BYTES_PER_SECOND
            self._controller.note_costs(copy=seconds)
        if self.screen.busy:
            self.screen.offer_keys(fetched.keys if self._batched else [fetched.keys])
        if self._starting is not None and self._starting[0] == timing.config:
            # Workers are all running once each has begun its first batch.
            config, began, unheard = self._starting
            self._starting = (config, began, unheard - 1) if unheard > 1 else None
            if unheard == 1:
                self.windows.startups[config] = (fetched.cost.began - began) * WITH_STOPPING
        self._history.step_begins()
        self._epoch_batches += 1
        self.seconds = time.perf_counter() - self._began

    def step_ended(self, epoch: TimedEpoch, timing: Timing) -> None:
        if epoch.number != self.epochs:
            return
        self._history.step_ended()
        self._observe(self.windows.add(timing))
        if self.screen.busy:
            self._run_screen(epoch.source, timing)
        if hazard := self._descriptors.hazard(timing.config, self.batches):
            self._rule_out(hazard)
        if self._is_due and timing.config == self._config:
            self._decide(epoch.source, between_epochs=False)

    def epoch_ended(self, epoch: TimedEpoch, complete: bool) -> None:
        if epoch.number != self.epochs:
            return
        self._observe(self.windows.epoch_ended(self._config, complete, epoch.meter.closing))
        if complete and self.batches:
            self.hear(self.screen.tick(epoch.source))
        self.hear(self.screen.finish(wait=complete))

    def apply_verdict(self, verdict: Verdict) -> None:
        space, own = self.space, cautions(verdict, self.space, self._has_timeout)
        space.hazards = tuple(h for h in space.hazards if h not in self._screen_hazards)
        self._screen_hazards = [*own, *verdict.hazards]
        space.rule_out(*own)
        super().apply_verdict(verdict)
        self._standing.look_again()
        self.added.scratch |= verdict.scratch
        self.added.holdings.savings = verdict.savings
        self._controller.note_costs(startup=verdict.startup_seconds)
        codes = {hazard.finding.code for hazard in verdict.hazards}
        for cause in hazard_findings(space):
            if cause.severity == "error" and cause.code in codes:
                warn_of(cause, "Batches so far may have been wrong.")
        self._leave_unsafe_settings(discard=True)
        self._heed_history(verdict)
        self._is_due, advisor = True, self._controller.advisor
        if advisor is not None and 0 < self._config.num_workers <= 2 * space.machine.cores:
            # Beside the screen, a few workers look too slow. That can only show a large gain.
            best = min(map(advisor.model.predict, space.allowed()), default=float("inf"))
            if advisor.model.predict(self._config) < _CLEAR_GAIN * best:
                self._controller.forget()
                self.windows.restart(self._config)

    def record(self) -> Record:
        work = replace(self.space.work, epochs=self._work.epochs, steps=self._work.steps)
        record = self.record_for(self._config, self._controller.advisor, work)
        return replace(self._standing.told_in(record), choices=tuple(self._choices))

    def give_up(self, cause: Finding) -> None:
        super().give_up(cause)
        self._standing.drop()
        self._move(Move(self._home, "timing failed"))

    def sampler_is_fed(self, cause: Finding, depth: int = 0) -> None:
        """`depth` batches ahead would do no harm to a user who has workers."""
        own = batches_in_flight(self._home)
        most = max(depth, own) if own else 0
        self._rule_out(Hazard(cause, max_in_flight=most, rules_out=("threads",), harmful=False))

    def _prepare_epoch(self, source: Source) -> None:
        if (store := store_in(self.added.holdings)) and store.entries > _GROWTH * self._cached:
            # The last epoch was filling the cache, and says nothing about this one.
            self._cached = store.entries
            self._controller.forget()
        if self._adds_workers(self._config) and not self.screen.clears_workers(source):
            self._move(Move(self._home, "the dataset has changed, and is being screened again"))
        elif self._is_due:
            self._decide(source, between_epochs=True)
        self._history.epoch_begins(self._config)

    def _plan(self, source: Source, config: Config) -> Plan:
        return self.added.plan(source, self._home, config)

    def _lapse(self, cause: Finding) -> None:
        self.notes = [cause]
        self._drop_standing("the cache has stopped")
        warn_of_lapse(cause)

    def _drop_standing(self, reason: str) -> None:
        self._standing.drop()
        self.added.holdings.clear()
        self._controller.forget()
        self._move(Move(self._home, reason))

    def _heed_history(self, verdict: Verdict) -> None:
        if cause := self._history.shared(verdict.scratch):
            self._keep_in_process(cause)

    def _keep_in_process(self, cause: Finding) -> None:
        self._rule_out(stay_in_process(cause))

    def _rule_out(self, hazard: Hazard) -> None:
        if hazard not in self.space.hazards:
            self.space.rule_out(hazard)
            self._standing.look_again()
        self._leave_unsafe_settings(discard=False)

    def _reader_started(self, config: Config, began: float) -> None:
        config = self._standing.bare(config)
        workers = min(config.num_workers, self._work.batches)
        self._starting = (config, began, workers) if workers else None
        self.windows.startups[config] = (time.perf_counter() - began) * WITH_STOPPING

    def _blame(self, config: Config, reason: str) -> None:
        if any(h.finding.code == "shared-state" and h.covers(config) for h in self.space.hazards):
            return
        self.notes = [fell_back(config, reason)]
        if config != self._standing.bare(config):
            return self._drop_standing(f"{label(config)} failed")
        self._controller.blame(config, reason)
        self._move(Move(self._home, f"{label(config)} failed"))

    def _run_screen(self, source: Source, timing: Timing) -> None:
        """A screen that takes a core from a busy main process can slow it severalfold. So that
        process is timed first, and then stands still for a moment while the screen runs."""
        config, cost = timing.config, timing.cost
        competes = not config.num_workers and cost.waiting < _MOSTLY_WAITING * cost.seconds
        if competes and self._controller.advisor is None and not self.screen.is_running:
            return
        few_cores = torch.get_num_threads() >= self.space.machine.cores
        verdict = self.screen.tick(source, _SCREEN_HEAD_START if competes and few_cores else 0.0)
        if competes:
            self.windows.restart(config)
        self.hear(verdict)

    def _observe(self, trial: Trial | None) -> None:
        if trial is not None:
            self._is_due = True
            if self._controller.observe(trial, self.windows.step_cpu):
                self.windows.length = SHORTEST_SECONDS

    def _leave_unsafe_settings(self, *, discard: bool) -> None:
        """`discard` drops the batches that harmful settings have queued."""
        space = self.space
        if space.is_harmful(self._home):
            self._home = space.safe_start()
        if switch := self._switch():
            switch.home = self._home
        running = self._choices[-1].config
        if running != self._home and space.objection(running):
            if switch:
                switch.discard = discard and space.is_harmful(running)
            self._move(Move(self._home, "the settings in use were not safe"))

    def _decide(self, source: Source, *, between_epochs: bool) -> None:
        verdict, work, self._is_due = self.screen.verdict, self._work, False
        if verdict is None or self.screen.busy or verdict.stop or verdict.refusal:
            return
        self._heed_history(verdict)
        if not self._history.allows_move(verdict, between_epochs):
            self._is_due = not self._history.is_ready
            return
        # The first epoch fills the dataset's cache, and says nothing about the rest.
        if verdict.caches and self.epochs == 1 and work.epochs != 1:
            self._controller.forget()
            return
        left = work.batches - self._epoch_batches
        if work.epochs or work.steps:
            left = max(left, work.total_batches - self.batches)
        elif work.epoch_batches is None:
            left = self.batches
        move = self._turn_on_standing(source) if self._standing.is_due else None
        progress = Progress(self.seconds, left, between_epochs)
        move = move or self._controller.decide(self._config, progress)
        if move is None:
            self.windows.length = min(_LONGEST_WINDOW_SECONDS, self.windows.length * 1.5)
        elif not self._adds_workers(move.config) or self.screen.clears_workers(source):
            self._move(move)

    def _turn_on_standing(self, source: Source) -> Move | None:
        advisor = self._controller.advisor
        if advisor is None or (config := self._standing.choose(advisor.model)) is None:
            return None
        if self._adds_workers(config) and not self.screen.clears_workers(source):
            config = self._config
        self._controller.forget()
        self.windows.restart(config)
        return Move(config, "predicted to be the fastest over the whole job")

    def _adds_workers(self, config: Config) -> bool:
        return config.num_workers > 0 and self._home.num_workers == 0

    def _move(self, move: Move) -> None:
        bare, reason = move
        config = self._standing.dressed(bare)
        if config == self._choices[-1].config:
            return
        log.debug("At batch %d, moving to %s: %s", self.batches, label(config), reason)
        self._config, self.windows.length = bare, SHORTEST_SECONDS
        if switch := self._switch():
            switch.config = config
        choice = Choice(seconds=self.seconds, batch=self.batches, config=config, reason=reason)
        self._choices.append(choice)
