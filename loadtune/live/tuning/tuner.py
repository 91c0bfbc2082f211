"""Tunes a loader while it trains: acts on the screen's verdict and the controller's moves."""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from loadtune import levers
from loadtune.cache.decoding import DecodeCache
from loadtune.levers import in_workers
from loadtune.levers.lever import Job
from loadtune.levers.sample_cache import store_in
from loadtune.live.added import AddedReaders
from loadtune.live.dataset_memo import memo_of, way_of_reading
from loadtune.live.guards.kept import KeptWorkers, Restarts
from loadtune.live.monitors import screen_cost
from loadtune.live.monitors.monitor import (
    Monitor,
    Survey,
    TimedEpoch,
    warn_of,
    warn_of_lapse,
)
from loadtune.live.tuning.base_levers import BaseLevers
from loadtune.live.tuning.hazards import DescriptorWatch, StateHistory, cautions
from loadtune.live.tuning.steering import Steering, TuningMemo
from loadtune.measure.job_windows import SHORTEST_SECONDS
from loadtune.measure.meter import Timing
from loadtune.measure.startups import Startups
from loadtune.pipeline.fetch.map_style import Fetcher, HeraldingFetcher
from loadtune.pipeline.nested import pins_but_stays
from loadtune.pipeline.readers import Plan
from loadtune.pipeline.resources import LoaderResources
from loadtune.pipeline.source import Source
from loadtune.pipeline.stage import FetchedBatch
from loadtune.pipeline.switching import Switch
from loadtune.records.config import Config, batches_in_flight, label, readers
from loadtune.records.findings import Finding, Hazard, fell_back, stay_in_process
from loadtune.records.log import log
from loadtune.records.record import Choice, Record, Trial, TuningState
from loadtune.screen.evidence import Verdict
from loadtune.screen.readings import SLOW_SAMPLE_SECONDS
from loadtune.search.explain.notes import hazard_findings, in_order, pinning_finding
from loadtune.search.online import Move, Progress
from loadtune.system.accelerator import devices
from loadtune.system.clock import perf_counter
from loadtune.system.process import fork
from loadtune.system.stopwatch import Cost

# These three are rules of thumb, which `make bench`'s live jobs check.
_LONGEST_WINDOW_SECONDS = 1.5
# The job's first guess is made after this long. A batch that takes as long is evidence by itself.
_FIRST_GUESS_SECONDS = 0.05
# A first step sets things up. Where it is this small a part, that makes no difference.
_SMALL_FIRST_STEP = 0.15
# With no length given, persistent workers are scored as if the job had this many epochs.
_ASSUMED_EPOCHS = 10
# An H200 took batches at 7.3 GB/s, or 55 pinned. A live loader cannot stop the loop to time that.
_COPIED_BYTES_PER_SECOND = {"copy": 8e9, "copy_pinned": 5e10}
# A cache that has grown by more than this has changed what an epoch costs.
_GROWTH = 1.1
# Bounds the record of a job of any length.
_KEPT_CHOICES = 200


class LiveTuner(Monitor):
    """Steers the newest epoch. An older one that is still open goes on with what it has."""

    def __init__(self, job: Job, survey: Survey, keys: Sequence[Any], has_timeout: bool) -> None:
        work, machine, baseline = survey
        source = job.source
        scored = work if work.epochs or work.steps else replace(work, epochs=_ASSUMED_EPOCHS)
        space = levers.space_for(job, scored, machine, baseline)
        in_workers.put_beneath(space)
        super().__init__("live", source, space, keys, levers.cache_trial_for(space, advises=False))
        self._standing = BaseLevers(space)
        self._cached = 0
        self._work = work
        self._has_timeout = has_timeout
        self._job = job
        name = work, baseline, way_of_reading(source)
        self._experience = memo_of(source.dataset).tunings.setdefault(name, TuningMemo())
        self.regret = self._experience.regret
        self._steering = Steering(space, self.windows, self.regret)
        self._controller = self._steering.controller
        self._descriptors = DescriptorWatch(space)
        self._config = self._home = baseline
        self._switch: Callable[[], Switch | None] = lambda: None
        first = Choice(seconds=0, batch=0, config=baseline, reason="your settings")
        self._choices = deque([first], _KEPT_CHOICES)
        self._screen_hazards: list[Hazard] = []
        on_harm = partial(LiveTuner._rule_out, weakref.proxy(self))
        on_lapse = partial(LiveTuner._lapse, weakref.proxy(self))
        resources = LoaderResources(None, False, work.max_cache, job.is_sharded, on_lapse)
        self.added = AddedReaders(job.delivers_to, baseline, on_harm, work.ignore, resources)
        self._history = StateHistory(source, baseline, self.added.terms.watches_state)
        self.lever_usage = in_workers.LeverUsage(resources, space)
        self._restarts = Restarts(space, work.epochs)
        self._startups = Startups(self.windows.startups)
        self._began = perf_counter()
        self._epoch_batches = 0
        self._has_weighed_pinning = False
        self._may_not_pin = False
        # How many of this epoch's batches are made at home, in case the loop wants no more.
        self._opening = 0
        self._opens_at_home = False
        # Whether there is news to act on: now, and when the next epoch begins.
        self._is_due = self._is_due_between = False
        # Settings that an earlier loader came to, to be taken up once the screen allows.
        self._recalled: Config | None = None
        self._learnt: TuningState | None = None
        space.rule_out(*self._experience.hazards)
        self.recall(self._experience.learnt)

    def start_epoch(self, source: Source) -> tuple[Switch, TimedEpoch]:
        self._switch = lambda: None
        self._epoch_batches = 0
        self._opening = 0
        epoch = TimedEpoch(self, source)
        self.added.epoch_begins()
        self._restarts.epoch_begins()
        self.attempt(self._prepare_epoch)
        self.windows.epoch_started(self._config)
        config = self._standing.dressed(self._config)
        if config.num_workers > 2 * self._home.num_workers and not config.persistent_workers:
            replays = (
                self._home.num_workers and (self.screen.verdict or Verdict()).traits.replays_draws
            )
            self._opening = 0 if replays else self._steering.shape.glance
        self._opens_at_home = self._opening > 0
        hooks = partial(self._plan, source), self._reader_started, self._blame, self.screen.make_way
        switch = Switch(self._home if self._opening else config, self._home, *hooks)
        switch.pace = self.added.pace
        self._switch = weakref.ref(switch)
        epoch.meter.skip()
        return switch, epoch

    def first_batch_wanted(self) -> None:
        if self.space.baseline.num_workers and self._has_free_core:
            self.screen_if_spared(None)

    def batch_arrived(self, epoch: int, fetched: FetchedBatch, timing: Timing) -> None:
        self._steering.share.batch_arrived(timing.cost.cpu)
        if epoch != self.epochs:
            return
        super().batch_arrived(epoch, fetched, timing)
        timing.config = self._config if self._opens_at_home else self._standing.bare(timing.config)
        if self._job.trains_on is None and torch.cuda.is_initialized():
            self._job = self._job._replace(trains_on=devices.accelerator())
        if devices.can_pin(self._job.trains_on) and not self._has_weighed_pinning:
            self._weigh_pinning(fetched.batch)
        if self.screen.busy:
            self.screen.offer_keys(fetched.keys if self.source.batched else [fetched.keys])
            self.screen.sample_seconds = fetched.cost.seconds / (self.space.work.batch_size or 1)
        if self.screen.busy and not self.screen.is_running and self.space.baseline.num_workers:
            self._screen_own_workers(fetched.cost)
        self._startups.batch_arrived(fetched)
        self._history.step_begins()
        self._epoch_batches += 1
        self.seconds = perf_counter() - self._began

    def step_ended(self, epoch: TimedEpoch, timing: Timing) -> None:
        if epoch.number != self.epochs:
            return
        self._history.step_ended()
        if self._steering.share.others_since > 1:
            # Validation, say: no wait for a device.
            timing.queued = 0.0
        had_rhythm = self.windows.sync_detector.period
        trial = self.windows.add(timing)
        if self.windows.sync_detector.period and not had_rhythm and timing.queued is None:
            # Until now, the waits for the device were taken for pauses.
            self._controller.forget()
        # The last batches of readers that are on their way out bear the new ones' start.
        self._observe(trial if timing.config == self._config else None)
        if self._controller.advisor is None and self.screen.busy and self._can_guess(timing):
            self._observe(self.windows.so_far(), is_rough=True)
        if self.screen.busy:
            self._mind_screen(timing)
        self._follow_loop()
        if hazard := self._descriptors.hazard(timing.config, self.batches):
            self._rule_out(hazard)
        if self._is_due and timing.config == self._config:
            self._decide(between_epochs=False)

    def epoch_ended(self, epoch: TimedEpoch, complete: bool) -> None:
        if epoch.number != self.epochs or not self._epoch_batches:
            return
        self._restarts.epoch_ended()
        shape = self._steering.shape
        self._switch = lambda: None
        shape.epoch_ended(self._epoch_batches)
        if hazard := self._history.missed_by_workers():
            self._rule_out(hazard)
        self._move(self._steering.fit_epoch(self._config))
        counts = not shape.is_glance(self._epoch_batches)
        self._observe(self.windows.epoch_ended(self._config, epoch.meter, counts))
        self.hear(self.screen.poll(self.source))
        self._pass_on()

    def apply_verdict(self, verdict: Verdict) -> None:
        space = self.space
        own = cautions(verdict, self.space, self._has_timeout)
        space.retract(*self._screen_hazards)
        self._screen_hazards = [*own, *verdict.hazards]
        space.rule_out(*own)
        super().apply_verdict(verdict)
        self._standing.look_again()
        self.added.terms.memo.update(verdict.memo)
        self.added.resources.savings = verdict.savings
        self._controller.note_costs(startup=verdict.costs.startup_seconds)
        codes = {hazard.finding.code for hazard in verdict.hazards}
        for cause in hazard_findings(space):
            if cause.severity == "error" and cause.code in codes:
                warn_of(cause, "Batches so far may have been wrong.")
        self._leave_unsafe_settings(discard=True)
        self._heed_history(verdict)
        self._observe(self.windows.so_far(), is_rough=True)
        self._is_due = self._is_due_between = True
        if screen_cost.crowds(self._controller, self._config):
            self.windows.restart(self._config)

    def learnt(self) -> TuningState | None:
        """None where it was learnt with levers on that another loader would have to earn anew."""
        if self.fault or self._standing.dressed(self._config) != self._config:
            return None
        self._learnt = self._learnt or self._steering.learnt(self._recalled or self._config)
        return self._learnt

    def recall(self, learnt: TuningState | None) -> None:
        if learnt is not None and learnt.setting == self._steering.setting and not self.batches:
            self._steering.recall(learnt)
            self._recalled = learnt.config
            self._is_due_between = True
            self._history.trust_readers()

    def record(self) -> Record:
        work = replace(self.space.work, epochs=self._work.epochs, steps=self._work.steps)
        record = self.record_for(self._config, self._controller.advisor, work)
        if self._may_not_pin and self._controller.advisor is not None:
            note = pinning_finding(self._controller.advisor.model.costs)
            record = replace(record, findings=in_order([*record.findings, note], work.ignore))
        record = self.lever_usage.told_in(self._standing.told_in(record))
        return replace(record, choices=tuple(self._choices))

    def close(self) -> None:
        super().close()
        self.added.resources.clear()
        self._cached = 0

    def give_up(self, cause: Finding) -> None:
        super().give_up(cause)
        self._standing.drop()
        self._move(Move(self._home, "timing failed"))

    def sampler_is_fed(self, cause: Finding, depth: int = 0) -> None:
        """`depth` batches ahead would do no harm to a user who has workers."""
        own = batches_in_flight(self._home)
        most = max(depth, own) if own else 0
        self._rule_out(Hazard(cause, max_in_flight=most, rules_out=("threads",), harmful=False))

    def _prepare_epoch(self) -> None:
        source = self.source
        if self.screen.busy:
            self.hear(
                self.screen.poll(source) if self.epochs > 1 else self.screen.take_over(source)
            )
        if self.epochs == self._work.epochs and (decoded := self.added.resources.get(DecodeCache)):
            decoded.close_admission()
        if (cached := self._cached_bytes()) > _GROWTH * self._cached:
            # The last epoch was filling a cache, and says nothing about this one.
            self._cached = cached
            self._controller.forget()
        if self._adds_workers(self._config) and not self.screen.clears_workers(source):
            self._move(Move(self._home, "the dataset has changed, and is being screened again"))
        elif self._is_due_between and not self.screen.busy:
            self._decide(between_epochs=True)
        self._history.epoch_begins(self._config)

    def _cached_bytes(self) -> int:
        store = store_in(self.added.resources)
        decoded = self.added.resources.get(DecodeCache)
        if store is not None and store.entries:
            return store.used
        return decoded.usage().admitted_bytes if decoded else 0

    def _plan(self, source: Source, config: Config) -> Plan:
        plan = self.added.plan(source, self._home, config, self.space.as_run(config))
        may_keep = self.fault is None and self.added.terms.watches_state
        if may_keep and self._restarts.can_be_spared(source, config, self.screen.verdict):
            terms = self._restarts, self.added.terms, self._home.num_workers > 0
            return replace(
                plan, reader=partial(KeptWorkers, *terms, plan.reader), keeps_reader=True
            )
        is_first = not self.batches and self.screen.busy and fork.can_isolate(source.method)
        if is_first and plan.fetcher is Fetcher and not readers(config):
            on_slow = partial(self.attempt, self._screen_at_once)
            return replace(plan, fetcher=partial(HeraldingFetcher, _FIRST_GUESS_SECONDS, on_slow))
        return plan

    def _weigh_pinning(self, batch: Any) -> None:
        self._has_weighed_pinning = True
        self.added.device = self.added.device or devices.gpu_in_use()
        stays_on_host = self._job.delivers_to is None or pins_but_stays(batch)
        # A loop that did not ask for pinned tensors may write to one whose copy is still queued.
        self._may_not_pin = stays_on_host and not self.space.baseline.pin_memory
        if self._may_not_pin:
            self.space.withdraw("pin_memory")
        levers.check_batch(self.space, batch, self.added.device)
        size = self.space.work.batch_bytes or 0
        self._controller.note_costs(**{n: size / s for n, s in _COPIED_BYTES_PER_SECOND.items()})

    def _follow_loop(self) -> None:
        """The loop has asked for one more batch."""
        self._steering.shape.epoch_reached(self._epoch_batches)
        self._move(self._steering.fit_epoch(self._config))
        if self._opening and self._epoch_batches >= self._opening:
            self._opening = 0
            verdict = self.screen.verdict or Verdict()
            if not self._home.num_workers or self._history.allows_move(verdict, False):
                self._set_switch(self._home)
            else:
                self._opens_at_home = False

    def _pass_on(self) -> None:
        found = (h for h in self.space.hazards if h not in self._screen_hazards)
        self._learnt = None
        self._experience.learnt = self.learnt()
        self._experience.hazards = tuple(found)

    def _lapse(self, cause: Finding) -> None:
        self.notes = [cause]
        self._drop_standing("the cache has stopped")
        warn_of_lapse(cause)

    def _drop_standing(self, reason: str) -> None:
        self._standing.drop()
        self.added.resources.clear()
        self._controller.forget()
        self._move(Move(self._home, reason))

    def _heed_history(self, verdict: Verdict) -> None:
        if cause := self._history.shared(verdict.memo.harmless):
            self._rule_out(stay_in_process(cause))

    def _rule_out(self, hazard: Hazard) -> None:
        if hazard not in self.space.hazards:
            self.space.rule_out(hazard)
            self._standing.look_again()
        self._leave_unsafe_settings(discard=False)

    def _reader_started(self, config: Config, began: float) -> None:
        bare = self._standing.bare(config)
        self._startups.reader_started(config, bare, began, self.space.work.batches)

    def _blame(self, config: Config, reason: str, cause: str | None) -> None:
        if any(hazard.covers(config) for hazard in self.space.hazards):
            # A guard has failed the batch, and said why.
            return
        self.notes = [fell_back(config, reason, cause)]
        if config != self._standing.bare(config):
            return self._drop_standing(f"{label(config)} failed")
        self._controller.blame(config, reason)
        self._move(Move(self._home, f"{label(config)} failed"))

    def _can_guess(self, timing: Timing) -> bool:
        if self.batches > 1:
            return self.seconds > _FIRST_GUESS_SECONDS
        making = timing.cost.seconds
        if is_slow := making > max(_FIRST_GUESS_SECONDS, timing.step / _SMALL_FIRST_STEP):
            self._history.trust_readers()
        return is_slow

    def _screen_at_once(self, keys: list[Any], sample_seconds: float) -> None:
        """Beside a slow first batch, so that the answer is there when the first step has run."""
        reading = sample_seconds * len(keys) * (self.space.work.batches - 1)
        if self.space.work.max_workers != 0 and reading > 4 * screen_cost.seconds(sample_seconds):
            self.screen.offer_keys(keys)
            self.hear(self.screen.begin(self.source))

    def _mind_screen(self, timing: Timing) -> None:
        began = perf_counter()
        if self.screen.is_running:
            return self.hear(self.screen.poll(self.source))
        if self._is_due and not self.screen.is_running and self._could_repay_screen():
            self.hear(self.screen.begin(self.source))
        self.regret.lost += perf_counter() - began

    @property
    def _has_free_core(self) -> bool:
        return self._config.num_workers + 1 <= self.space.machine.cores

    def _screen_own_workers(self, batch: Cost) -> None:
        """As soon as the job is long enough to spare the cores that the screen would take."""
        work = self.space.work
        cores = self.space.machine.cores
        sample_cpu = batch.cpu / (work.batch_size or 1)
        if sample_cpu > SLOW_SAMPLE_SECONDS and not self._has_free_core:
            is_known = self._work.epochs or work.steps
            batches = work.total_batches if is_known else work.epoch_batches or 0
            job_seconds = max(self.seconds, batches * batch.cpu / cores)
            if not self.regret.fits_job(screen_cost.seconds(sample_cpu) / cores, job_seconds):
                return
        self.screen_if_spared(batch.seconds)

    def _could_repay_screen(self) -> bool:
        left = self._progress(False).in_job
        levers_wait = self._standing.needs_screen
        best, is_worth = screen_cost.weigh(self._controller, self._config, left, levers_wait)
        self.screen.with_workers |= best.num_workers > 0
        return is_worth or self._recalled not in (None, self._home)

    def _observe(self, trial: Trial | None, *, is_rough: bool = False) -> None:
        if trial is None:
            return
        self._is_due = self._is_due_between = True
        self._learnt = None
        self._move(self._steering.fit_cores(trial, self._config))
        is_rough = is_rough or (
            self.screen.is_running and screen_cost.crowds(self._controller, self._config)
        )
        if self._controller.observe(trial, is_rough=is_rough, **self.windows.of_step):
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

    def _progress(self, between_epochs: bool) -> Progress:
        work = self.space.work
        left = work.total_batches - self.batches if self._work.epochs or work.steps else None
        return self._steering.progress(self._epoch_batches, left, between_epochs)

    def _decide(self, *, between_epochs: bool) -> None:
        verdict = self.screen.verdict
        began = perf_counter()
        self._is_due = False
        self._is_due_between &= not between_epochs
        if verdict is None or self.screen.busy or verdict.stop or verdict.refusal:
            return
        self._heed_history(verdict)
        if not self._history.allows_move(verdict, between_epochs):
            self._is_due = not self._history.is_ready
            return
        # The first epoch fills the dataset's cache, and says nothing about the rest.
        if (
            verdict.traits.caches
            and self.epochs == 1
            and self._work.epochs != 1
            and not self._recalled
        ):
            self._controller.forget()
            return
        self.lever_usage.update()
        move = self._turn_on_standing() if self._standing.is_due else None
        move = move or self._take_up_recalled()
        move = move or self._controller.decide(self._config, self._progress(between_epochs))
        if move is None:
            self.windows.length = min(_LONGEST_WINDOW_SECONDS, self.windows.length * 1.5)
        elif not self._adds_workers(move.config) or self.screen.clears_workers(self.source):
            self._move(move)
        self.regret.lost += perf_counter() - began

    def _take_up_recalled(self) -> Move | None:
        config = self._recalled
        self._recalled = None
        if config is None or config == self._config or config not in self.space.allowed():
            return None
        return Move(config, "an earlier loader had come to it")

    def _turn_on_standing(self) -> Move | None:
        advisor = self._controller.advisor
        if advisor is None:
            return None
        model = advisor.model
        work = self._work
        sample_wait = model.costs.batch_wait / (work.batch_size or 1)
        if not (work.epochs or work.steps) and self._standing.is_too_early(
            self.epochs, sample_wait
        ):
            return None
        later = self.lever_usage.discounted(model) if self._config.num_workers else model
        if (config := self._standing.choose(model.costs, later)) is None:
            return None
        if self._adds_workers(config) and not self.screen.clears_workers(self.source):
            config = self._config
        if self._standing.dressed(config).sample_cache:
            self.added.resources.drop(DecodeCache)
            self.lever_usage.forget_findings()
            memo_of(self.source.dataset).decoded = None
        self._controller.forget()
        self.windows.restart(config)
        self._recalled = None
        return Move(config, "predicted to be the fastest over the whole job")

    def _adds_workers(self, config: Config) -> bool:
        return config.num_workers > 0 and self._home.num_workers == 0

    def _move(self, move: Move | None) -> None:
        if (
            move is None
            or (config := self._standing.dressed(move.config)) == self._choices[-1].config
        ):
            return
        log.debug("At batch %d, moving to %s: %s", self.batches, label(config), move.reason)
        old = self._config
        self._config = move.config
        self._learnt = None
        self.windows.length = SHORTEST_SECONDS
        self._opening = 0
        self._opens_at_home = False
        self._set_switch(old)
        choice = Choice(seconds=self.seconds, batch=self.batches, config=config, reason=move.reason)
        self._choices.append(choice)

    def _set_switch(self, old: Config) -> None:
        if switch := self._switch():
            switch.config = self._standing.dressed(self._config)
            is_safe = self.space.objection(old) is None
            switch.lead = self._controller.lead(old, self._config) if is_safe else 0
