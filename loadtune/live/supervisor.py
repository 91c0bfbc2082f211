"""The one owner of a loader's settings."""

from collections import deque
from dataclasses import replace

from loadtune.live.planner import Planner
from loadtune.live.tuning.tuner import Tuner
from loadtune.live.warning import warn_of
from loadtune.pipeline.events import (
    CacheStopped,
    Event,
    MoveProposed,
    ReaderFailed,
    ReaderStarted,
    ScreenEnded,
    TimingFailed,
)
from loadtune.pipeline.readers.reader import Plan
from loadtune.pipeline.source import Source
from loadtune.pipeline.switching import ReaderHistory, Settings
from loadtune.records.config import Config, label, readers, stock_part
from loadtune.records.findings import Finding, Hazard, fell_back
from loadtune.records.log import log
from loadtune.records.record import Choice
from loadtune.search.space import Space

# For fixed settings, one failure may be chance, such as a signal or a read that fails once.
_MOST_FAILURES = 2
# Bounds the record of a job of any length.
_KEPT_CHOICES = 200


class Supervisor:
    """Holds a loader's current and fallback settings, and changes them as events come in.

    With no `tuner`, the settings are fixed: they change only to fall back.
    """

    def __init__(
        self, config: Config, fallback: Config, planner: Planner, tuner: Tuner | None = None
    ) -> None:
        self.planner = planner
        self.tuner = tuner
        self.events = planner.resources.events
        self.history = ReaderHistory()
        self.epochs = 0
        # Why it has had to fall back.
        self.notes: list[Finding] = []
        first = Choice(seconds=0, batch=0, config=config, reason="your settings")
        self.choices = deque([first], _KEPT_CHOICES)
        self._settings = Settings(config, fallback)
        self._failures = 0

    def settings(self) -> Settings:
        """Returns the settings, once it has acted on all that has been reported."""
        while self.events:
            self._act_on(self.events.popleft())
        return self._settings

    def start_epoch(self, source: Source) -> "SupervisedEpoch":
        self.epochs += 1
        self.planner.epoch_begins()
        return SupervisedEpoch(self, source)

    def plan(self, source: Source, config: Config) -> Plan:
        fallback = self._settings.fallback
        plan = self.planner.plan(source, config, fallback)
        return plan if self.tuner is None else self.tuner.add_hooks(plan, fallback)

    def has_ruled_out(self, config: Config) -> bool:
        """Whether a hazard covers `config`, or fixed settings have been left for good."""
        if self.tuner is None:
            return self._settings.config == self._settings.fallback
        return any(hazard.covers(config) for hazard in self.tuner.job.space.hazards)

    def _act_on(self, event: Event) -> None:
        tuner = self.tuner
        match event:
            case Hazard() if tuner is None:
                self._leave_fixed_settings(event)
            case ReaderFailed():
                self._on_reader_failed(event)
            case CacheStopped():
                self._on_cache_stopped(event.finding)
            case _ if tuner is not None:
                self._act_with_tuner(event, tuner)

    def _act_with_tuner(self, event: Event, tuner: Tuner) -> None:
        match event:
            case MoveProposed():
                self._consider(event, tuner.job.space)
            case Hazard():
                tuner.rule_out(event)
                self._leave_unsafe_settings(tuner.job.space, discard=False)
            case ScreenEnded():
                self._leave_unsafe_settings(tuner.job.space, discard=True)
            case ReaderStarted():
                tuner.reader_started(event)
            case TimingFailed():
                tuner.drop_base_levers()
                self._fall_back("timing failed")

    def _consider(self, proposal: MoveProposed, space: Space) -> None:
        """Takes up a proposal, unless a hazard that was reported just before rules it out."""
        if proposal.config == self._settings.fallback or space.objection(proposal.config) is None:
            self._move(proposal.config, proposal.reason)

    def _leave_fixed_settings(self, hazard: Hazard) -> None:
        """Falls back for good. A hazard to the user's own workers first lowers their count."""
        config, fallback, *_ = self._settings
        if hazard.finding.code in self.planner.context.ignore:
            return
        if readers(fallback) and not hazard.covers(config):
            return
        if hazard.harmful and hazard.max_workers is not None and hazard.covers(fallback):
            self._set_fallback(replace(fallback, num_workers=hazard.max_workers))
        self._add_note(hazard.finding)
        self._fall_back(hazard.finding.message)
        self.planner.resources.clear()

    def _leave_unsafe_settings(self, space: Space, *, discard: bool) -> None:
        """`discard` also drops the batches that harmful settings have queued."""
        if space.is_harmful(self._settings.fallback):
            self._set_fallback(space.safe_start())
        settings = self._settings
        if settings.config == settings.fallback or space.objection(settings.config) is None:
            return
        if discard and space.is_harmful(settings.config):
            self._settings = settings._replace(discards=settings.discards + 1)
        self._fall_back("the settings in use were not safe")

    def _on_reader_failed(self, failure: ReaderFailed) -> None:
        if self.has_ruled_out(failure.config):
            # A guard has failed the batch, and said why.
            return
        self.notes = [fell_back(*failure)]
        self._failures += 1
        if self.tuner is not None:
            self.tuner.blame(failure)
        if self.tuner is not None or self._failures == _MOST_FAILURES:
            self._fall_back(f"{label(failure.config)} failed")

    def _on_cache_stopped(self, cause: Finding) -> None:
        """Settings that loadtune chose for a cache may be far slower without it, so they go."""
        if self.tuner is not None:
            self.tuner.drop_base_levers()
        if self.tuner is not None or self._settings.config != self.planner.context.asked:
            self._set_fallback(stock_part(self._settings.fallback))
            self._add_note(cause)
            self._fall_back("the cache has stopped")
            self.planner.resources.clear()
        warn_of(cause, "The loader goes on with no cache.")

    def _add_note(self, note: Finding) -> None:
        self.notes = [*self.notes[-1:], note]

    def _set_fallback(self, config: Config) -> None:
        if config != self._settings.fallback:
            self._settings = self._settings._replace(fallback=config)

    def _fall_back(self, reason: str) -> None:
        self._move(self._settings.fallback, reason)

    def _move(self, config: Config, reason: str) -> None:
        tuner = self.tuner
        old = self._settings.config
        if tuner is not None:
            config = tuner.base_levers.with_base(config)
        if config == old:
            return
        log.debug("Moving to %s: %s", label(config), reason)
        lead = 0
        if tuner is not None:
            lead = tuner.settings_changed(old, config)
            totals = tuner.job.totals
            self.choices.append(
                Choice(seconds=totals.seconds, batch=totals.batches, config=config, reason=reason)
            )
        self._settings = self._settings._replace(config=config, lead=lead)


class SupervisedEpoch:
    """One epoch's view of its supervisor. Once a newer epoch has begun, it only falls back."""

    def __init__(self, supervisor: Supervisor, source: Source) -> None:
        self.events = supervisor.events
        self.history = supervisor.history
        self._supervisor = supervisor
        self._source = source
        self._number = supervisor.epochs
        self._settings = supervisor.settings()

    def settings(self) -> Settings:
        supervisor = self._supervisor
        latest = supervisor.settings()
        own = self._settings.config
        if self._number == supervisor.epochs:
            self._settings = latest
        elif own != latest.fallback and supervisor.has_ruled_out(own):
            self._settings = latest._replace(config=latest.fallback, lead=0)
        return self._settings

    def plan(self, config: Config) -> Plan:
        return self._supervisor.plan(self._source, config)

    def stop_other_reads(self, since: float) -> bool:
        tuner = self._supervisor.tuner
        return tuner is not None and tuner.job.screen.make_way(since)
