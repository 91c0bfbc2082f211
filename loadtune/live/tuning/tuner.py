"""Learns from a running job, and proposes the settings that its loader should run next."""

from dataclasses import replace

from loadtune.live.dataset_memo import memo_of
from loadtune.live.guards.descriptors import DescriptorGuard
from loadtune.live.guards.kept import RestartPolicy, WorkerKeeper
from loadtune.live.monitors import screen_cost
from loadtune.live.monitors.job import JobState
from loadtune.live.monitors.report import Report
from loadtune.live.planner import Planner
from loadtune.live.tuning.base_levers import BaseLevers
from loadtune.live.tuning.hazards import ScreenHazards, StateHistory
from loadtune.live.tuning.memory import TuningMemory
from loadtune.live.tuning.pinning import PinningCheck
from loadtune.live.tuning.screen_scheduler import FIRST_GUESS_SECONDS, ScreenScheduler
from loadtune.live.tuning.tracker import JobTracker
from loadtune.measure.job_windows import SHORTEST_SECONDS
from loadtune.measure.meter import Meter, Timing
from loadtune.pipeline.events import MoveProposed, ReaderFailed, ReaderStarted, ScreenEnded
from loadtune.pipeline.readers.reader import Plan
from loadtune.pipeline.stage import FetchedBatch
from loadtune.pipeline.switching import Settings
from loadtune.records.config import UNCHANGING, Config
from loadtune.records.findings import Finding, Hazard, stay_in_process, with_cause
from loadtune.records.record import Trial, TuningState, Work
from loadtune.screen.checks.verdict import Verdict
from loadtune.search.explain.locked_levers import (
    MANY_EPOCHS,
    hint,
    no_gain_finding,
    too_few_epochs_finding,
)
from loadtune.search.explain.notes import pinning_finding
from loadtune.search.model.cost_model import CostModel
from loadtune.search.online import Move
from loadtune.system.clock import perf_counter

# These three are rules of thumb, which `make bench`'s live jobs check.
_LONGEST_WINDOW_SECONDS = 1.5
_WINDOW_GROWTH = 1.5
# A first step sets things up. Where it is this small a part, that makes no difference.
_SMALL_FIRST_STEP = 0.15

# Rule of thumb: a user whose loop waits for this share of its time will think of a cache.
_FELT_WAIT_SHARE = 0.25


class Tuner:
    """Proposes settings, and leaves it to the supervisor to change them.

    It is given the settings in use with each call. It tunes them without their base levers.
    """

    def __init__(
        self,
        job: JobState,
        planner: Planner,
        memory: TuningMemory,
        pinning: PinningCheck,
        has_timeout: bool,
    ) -> None:
        space = job.space
        self.job = job
        self.base_levers = BaseLevers(space)
        self.tracker = JobTracker(job, memory.given_work)
        self._planner = planner
        self._memory = memory
        self._pinning = pinning
        self._scheduler = ScreenScheduler(job, self.tracker)
        self._screen_hazards = ScreenHazards(space, has_timeout)
        self._history = StateHistory(job.source, space.baseline, planner.context.watches_state)
        self._restarts = RestartPolicy(space, memory.given_work.epochs)
        # Whether there is news to act on: now, and when the next epoch begins.
        self._is_due = False
        self._is_due_between = False
        space.rule_out(*memory.hazards)
        self.start_from(memory.earlier_state)

    # What the monitor tells it, in the order of an epoch.

    def start_from(self, state: TuningState | None) -> None:
        """Starts from what an earlier loader has learnt, if that was of the same job."""
        if state is None or state.setting != self.tracker.setting or self.job.totals.batches:
            return
        self.tracker.start_from(state)
        self._memory.earlier_config = state.config
        self._is_due_between = True
        self._history.trust_readers()

    def epoch_wanted(self) -> None:
        job = self.job
        self.tracker.taken = 0
        self._restarts.epoch_begins()
        if job.totals.epochs > 1:
            job.screen.poll(job.source)
        else:
            job.screen.join_earlier(job.source)

    def decide_between_epochs(self, settings: Settings) -> None:
        job = self.job
        if job.totals.epochs == self._memory.given_work.epochs:
            job.lever_usage.stop_filling()
        if job.lever_usage.has_cache_grown():
            # The last epoch was filling a cache, and says nothing about this one.
            self.tracker.controller.forget()
        if not self._is_cleared(settings.config, settings):
            reason = "the dataset has changed, and is being checked again"
            self._propose(Move(settings.fallback, reason))
        elif self._is_due_between and not job.screen.is_pending:
            self._decide(settings, between_epochs=True)

    def epoch_begins(self, settings: Settings) -> None:
        config = self._current(settings)
        self._history.epoch_begins(config)
        self.job.windows.epoch_started(config)

    def first_batch_wanted(self, settings: Settings) -> None:
        self._scheduler.first_batch_wanted(settings.config)

    def batch_arrived(self, fetched: FetchedBatch, timing: Timing, settings: Settings) -> None:
        self.job.count_batch(fetched, timing)
        timing.config = self.base_levers.without_base(timing.config)
        if not self._pinning.is_done:
            self._pinning.check(fetched.batch, self.tracker.controller)
        if self.job.screen.is_pending:
            self._scheduler.batch_arrived(fetched, settings.config)
        self.tracker.batch_arrived(fetched)
        self._history.step_begins()

    def step_ended(self, timing: Timing, settings: Settings) -> None:
        job = self.job
        tracker = self.tracker
        config = self._current(settings)
        self._history.step_ended()
        if job.has_delay_just_ended() and config.num_workers:
            # From here on, the same workers are faster.
            tracker.controller.forget()
            job.windows.restart(config)
        trial = tracker.add_step(timing)
        # The last batches of readers that are on their way out bear the new ones' start.
        if trial is not None and timing.config == config:
            self._observe(trial, config)
        if job.screen.is_pending:
            if tracker.controller.advisor is None and self._can_guess(timing):
                self._observe(job.windows.so_far(), config, is_rough=True)
            self._tend_screen(settings)
        self._propose(tracker.epoch_goes_on(config))

    def decide(self, timing: Timing, settings: Settings) -> None:
        """Proposes a move after a step, if there is news and the last move has taken effect."""
        if self._is_due and timing.config == self._current(settings):
            self._decide(settings, between_epochs=False)

    def epoch_ended(self, meter: Meter, settings: Settings) -> None:
        config = self._current(settings)
        self._restarts.epoch_ended()
        if hazard := self._history.missed_by_workers():
            self.job.events.append(hazard)
        move = self.tracker.epoch_ended(config)
        self._propose(move)
        config = config if move is None else move.config
        self._observe(self.tracker.last_window(config, meter), config)
        self.job.screen.poll(self.job.source)

    def apply_verdict(self, verdict: Verdict, settings: Settings) -> None:
        job = self.job
        controller = self.tracker.controller
        config = self._current(settings)
        self._screen_hazards.replace_with(verdict)
        self.base_levers.look_again()
        self._planner.context.memo.update(verdict.memo)
        self._planner.resources.savings = verdict.savings
        controller.note_costs(startup=verdict.costs.startup_seconds)
        job.events.append(ScreenEnded())
        self._screen_hazards.warn_of_errors(verdict)
        self._has_shared_state(verdict)
        self._observe(job.windows.so_far(), config, is_rough=True)
        self._note_news()
        if screen_cost.crowds(controller, config):
            job.windows.restart(config)

    def pass_on(self, settings: Settings) -> None:
        """Leaves what has been learnt for the next loader over this dataset."""
        self._memory.forget_state()
        self._memory.pass_on(self.state(settings), self._screen_hazards.found_since())

    def state(self, settings: Settings) -> TuningState | None:
        """What has been learnt. None if that was with base levers, which a loader must earn."""
        if self.job.fault is not None or settings.config != self._current(settings):
            return None
        return self._memory.state(self.tracker, settings.config)

    def report(self, settings: Settings, *, is_for_script: bool) -> tuple[Report, Work]:
        """The report so far, and the work that it is scored for.

        If it `is_for_script`, its advice names the options of `loadtune run`.
        """
        job = self.job
        given = self._memory.given_work
        advisor = self.tracker.controller.advisor
        work = replace(job.space.work, epochs=given.epochs, steps=given.steps)
        config = self._current(settings)
        report = Report.of(job, config, advisor, work)
        if advisor is not None:
            hints = self._cache_hints(advisor.model, config)
            cause = "stock-loader" if is_for_script else ""
            report.findings += [with_cause(item, cause) for item in hints]
        if self._pinning.is_withheld and advisor is not None:
            report.findings.append(pinning_finding(advisor.model.costs))
        self.base_levers.add_to(report)
        report.add_worker_levers(job, advisor)
        return report, work

    # What the supervisor tells it, and asks of it.

    def add_hooks(self, plan: Plan, fallback: Config) -> Plan:
        """Adds to a plan what only a loader that tunes itself may do."""
        job = self.job
        context = self._planner.context
        if plan.is_asked_for:
            plan = plan.with_reader_hooks(DescriptorGuard(context, plan.config, is_asked_for=True))
        may_keep = job.fault is None and context.watches_state
        if may_keep and self._restarts.may_keep_workers(
            plan.source, plan.config, job.screen.verdict
        ):
            keeper = WorkerKeeper(self._restarts, plan.source, context.memo, fallback)
            return replace(plan, reader_hooks=(keeper, *plan.reader_hooks), keeps_reader=True)
        return self._scheduler.add_hook(plan)

    def rule_out(self, hazard: Hazard) -> None:
        if hazard not in self.job.space.hazards:
            self.job.space.rule_out(hazard)
            self.base_levers.look_again()

    def blame(self, failure: ReaderFailed) -> None:
        """Sees that settings which have failed are not proposed again."""
        if failure.config == self.base_levers.without_base(failure.config):
            self.tracker.controller.blame(failure.config, failure.reason)
        else:
            self.drop_base_levers()
            self._planner.resources.clear()

    def drop_base_levers(self) -> None:
        self.base_levers.drop()
        if self.job.fault is None:
            self.tracker.controller.forget()

    def reader_started(self, event: ReaderStarted) -> None:
        name = self.base_levers.without_base(event.config)
        self.tracker.startups.reader_started(event, name, self.job.space.work.batches)

    def settings_changed(self, old: Config, new: Config) -> int:
        """Returns how many more batches the old readers should deliver while the new ones start."""
        old = self.base_levers.without_base(old)
        self._memory.forget_state()
        self.job.windows.length = SHORTEST_SECONDS
        if self.job.space.objection(old) is not None:
            return 0
        return self.tracker.controller.lead(old, self.base_levers.without_base(new))

    def _current(self, settings: Settings) -> Config:
        return self.base_levers.without_base(settings.config)

    def _cache_hints(self, model: CostModel, config: Config) -> list[Finding]:
        job = self.job
        if config.num_workers and job.totals.epochs == 1:
            # Later epochs will find the decode cache filled.
            model = job.lever_usage.discounted(model)
        span = "" if self.tracker.has_length else f" over {job.space.work.epochs} epochs"
        if gains := self.base_levers.cache_gains(model, config):
            return [hint(lever, gain, span) for lever, gain in gains.items()]
        epochs = job.space.work.epoch_count
        if epochs < MANY_EPOCHS:
            longer = self.base_levers.cache_gains(model, config, MANY_EPOCHS)
            if longer:
                return [too_few_epochs_finding(next(iter(longer.values())), epochs)]
        could_be_allowed = UNCHANGING in job.space.locked and model.savings.hit is not None
        has_waited = job.totals.waited > _FELT_WAIT_SHARE * job.totals.seconds
        if could_be_allowed and has_waited:
            return [no_gain_finding(max(epochs, MANY_EPOCHS))]
        return []

    def _propose(self, move: Move | None) -> None:
        if move is not None:
            self.job.events.append(MoveProposed(move.config, move.reason))

    def _note_news(self) -> None:
        self._is_due = True
        self._is_due_between = True

    def _observe(self, trial: Trial | None, config: Config, *, is_rough: bool = False) -> None:
        """Learns from a window of the job, which ran under `config`."""
        if trial is None:
            return
        job = self.job
        controller = self.tracker.controller
        self._note_news()
        self._memory.forget_state()
        self._propose(self.tracker.fit_cores(trial, config))
        if job.screen.is_running and screen_cost.crowds(controller, config):
            is_rough = True
        has_changed = controller.observe(trial, is_rough=is_rough, **job.windows.of_step)
        if has_changed:
            job.windows.length = SHORTEST_SECONDS

    def _can_guess(self, timing: Timing) -> bool:
        """Whether the job has run for long enough to make a first guess from."""
        totals = self.job.totals
        if totals.batches > 1:
            return totals.seconds > FIRST_GUESS_SECONDS
        is_slow = timing.cost.seconds > max(FIRST_GUESS_SECONDS, timing.step / _SMALL_FIRST_STEP)
        if is_slow:
            self._history.trust_readers()
        return is_slow

    def _tend_screen(self, settings: Settings) -> None:
        """Polls the screen, or starts it if a change of settings could repay it."""
        job = self.job
        if job.screen.is_running:
            job.screen.poll(job.source)
            return
        began = perf_counter()
        if self._is_due:
            config = self._current(settings)
            could_repay = self._scheduler.could_repay(config, self.base_levers.needs_screen)
            if could_repay or self._memory.earlier_config not in (None, settings.fallback):
                job.start_screen()
        job.regret.lost += perf_counter() - began

    def _has_shared_state(self, verdict: Verdict) -> bool:
        """Reports a hazard if the loop has changed what reading uses. True if that is news."""
        cause = self._history.shared(verdict.memo.harmless)
        if cause is None or stay_in_process(cause) in self.job.space.hazards:
            return False
        self.job.events.append(stay_in_process(cause))
        return True

    def _is_cleared(self, config: Config, settings: Settings) -> bool:
        """Whether `config` may run. Workers for a user who has none need a screen's word."""
        adds_workers = config.num_workers > 0 and settings.fallback.num_workers == 0
        return not adds_workers or self.job.screen.clears_workers(self.job.source)

    def _decide(self, settings: Settings, *, between_epochs: bool) -> None:
        job = self.job
        began = perf_counter()
        self._is_due = False
        if between_epochs:
            self._is_due_between = False
        if not self._may_move(between_epochs):
            return
        job.lever_usage.update()
        config = self._current(settings)
        move = self._turn_on_base_levers(settings) or self._take_up_earlier_config(config)
        move = move or self.tracker.controller.decide(config, self.tracker.progress(between_epochs))
        if move is None:
            job.windows.length = min(_LONGEST_WINDOW_SECONDS, job.windows.length * _WINDOW_GROWTH)
        elif self._is_cleared(move.config, settings):
            self._propose(move)
        job.regret.lost += perf_counter() - began

    def _may_move(self, between_epochs: bool) -> bool:
        job = self.job
        verdict = job.screen.verdict
        if verdict is None or job.screen.is_pending or verdict.stop or verdict.refusal:
            return False
        if self._has_shared_state(verdict):
            # The supervisor has to rule that out first.
            self._note_news()
            return False
        if not self._history.allows_move(verdict, between_epochs):
            self._is_due = not self._history.is_ready
            return False
        is_first_of_many = job.totals.epochs == 1 and self._memory.given_work.epochs != 1
        if verdict.traits.caches and is_first_of_many and not self._memory.earlier_config:
            # This epoch fills the dataset's cache, and says nothing about the rest.
            self.tracker.controller.forget()
            return False
        return True

    def _take_up_earlier_config(self, current: Config) -> Move | None:
        config = self._memory.earlier_config
        self._memory.earlier_config = None
        if config is None or config == current or config not in self.job.space.allowed():
            return None
        return Move(config, "an earlier loader had come to it")

    def _turn_on_base_levers(self, settings: Settings) -> Move | None:
        """Chooses the base levers, once. Returns the settings to go with them, if any is on."""
        job = self.job
        advisor = self.tracker.controller.advisor
        if advisor is None or not self.base_levers.is_due:
            return None
        model = advisor.model
        given = self._memory.given_work
        sample_wait = model.costs.batch_wait / (given.batch_size or 1)
        has_length = bool(given.epochs or given.steps)
        if not has_length and self.base_levers.is_too_early(job.totals.epochs, sample_wait):
            return None
        later = job.lever_usage.discounted(model) if settings.config.num_workers else model
        config = self.base_levers.choose(model.costs, later)
        if config is None:
            return None
        if not self._is_cleared(config, settings):
            config = self._current(settings)
        if job.lever_usage.drop_replaced(self.base_levers.with_base(config)):
            memo_of(job.source.dataset).decoded = None
        self.tracker.controller.forget()
        job.windows.restart(config)
        self._memory.earlier_config = None
        return Move(config, "predicted to be the fastest over the whole job")
