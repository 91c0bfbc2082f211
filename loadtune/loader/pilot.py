"""Steers a live loader: times the loop, applies the screen's verdict and the controller's moves."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from loadtune.loader.controller import Controller, Move, Position
from loadtune.loader.epoch import Steering
from loadtune.loader.guard import Guard
from loadtune.loader.live_record import live_record, warn_of
from loadtune.loader.pools import pins
from loadtune.loader.windows import SHORTEST_SECONDS, Windows
from loadtune.records.config import Config, batches_in_flight, footprint, label
from loadtune.records.findings import Finding, finding
from loadtune.records.hazard import Hazard
from loadtune.records.record import Choice, Machine, Record, Trial, Work
from loadtune.screen.evidence import Verdict
from loadtune.screen.narrowing import note_batch, note_verdict
from loadtune.screen.source import Source
from loadtune.screen.tensors import plain_tensors
from loadtune.search.notes import hazard_findings
from loadtune.search.space import Levers, Space
from loadtune.system import devices, limits
from loadtune.system.parcel import Parcel
from loadtune.system.usage import Cost

_LONGEST_WINDOW_SECONDS = 1.5
_KEPT_CHOICES = 200
# With no length given, persistent workers are scored as if the job had this many epochs.
_ASSUMED_EPOCHS = 10
_CLEAR_GAIN = 1.3
_MOSTLY_WAITING = 0.7
_SCREEN_HEAD_START = 1.0
_SPARE_DESCRIPTORS = 24
_MOST_BATCHES_UNCHECKED = 256
# Stopping workers is not seen in the middle of an epoch. It takes about half as long as starting.
_WITH_STOPPING = 1.5


class Pilot(Steering):
    def __init__(
        self,
        source: Source,
        baseline: Config,
        work: Work,
        machine: Machine,
        device: torch.device | None,
        *,
        keys: Sequence[Any],
        has_timeout: bool,
    ) -> None:
        super().__init__(baseline)
        self._work, self._device = work, device
        scored = work if work.epochs or work.steps else replace(work, epochs=_ASSUMED_EPOCHS)
        self._space = Space(scored, machine, baseline)
        self._controller, self._windows = Controller(self._space), Windows(scored)
        self._guard = Guard(baseline, keys)
        self._screen_hazards: list[Hazard] = []
        self._notes: dict[str, Finding] = {}
        self._choices = deque([Choice(seconds=0, batch=0, config=baseline, reason="your settings")])
        self._began: float | None = None
        self._batches = self._epochs = self._epoch_batches = self._next_descriptor_check = 0
        self._waited = self._elapsed = self._opening = 0.0
        self._opened_at = self._asked_at = self._left_at = 0.0
        self._thread_mark = self._process_mark = 0.0
        self._last: tuple[Config, Cost, float, float] | None = None
        self._starting: tuple[Config, float, int] | None = None
        self._batched, self._has_timeout = source.batched, has_timeout
        self._is_due = False
        self._set_levers(source)

    def epoch_started(self, source: Source) -> None:
        now = time.perf_counter()
        self._began = self._began or now
        self._last, self._epoch_batches, self.discard = None, 0, False
        self._epochs += 1
        if self._adds_workers(self.config) and not self._guard.clears_workers(source):
            self._move(Move(self.home, "the dataset has changed, and is being screened again"))
        elif self._is_due:
            self._decide(source, between_epochs=True)
        self._windows.epoch_started(self.config)
        self._opened_at = time.perf_counter()

    def before_batch(self, source: Source) -> None:
        now = time.perf_counter()
        if self._last is None:
            self._opening = now - self._opened_at if not self._epoch_batches else 0.0
        else:
            config, cost, wait, receive = self._last
            self._last = None
            step, step_cpu = now - self._left_at, time.process_time() - self._process_mark
            trial = self._windows.add(config, wait, step, step_cpu, receive, cost)
            if trial is not None:
                self._observe(trial)
            if self._guard.busy:
                self._run_screen(source, config, cost)
            if config.num_workers and self._batches >= self._next_descriptor_check:
                self._watch_descriptors(config)
            if self._is_due and config == self.config:
                self._decide(source, between_epochs=False)
            now = time.perf_counter()
        self._asked_at, self._thread_mark = now, time.thread_time()

    def after_batch(self, config: Config, parcel: Parcel, keys: Any) -> None:
        now = time.perf_counter()
        wait, self._opening = now - self._asked_at + self._opening, 0.0
        receive = time.thread_time() - self._thread_mark
        if self._guard.busy:
            self._meet_batch(parcel.batch, keys)
        if self._starting is not None and self._starting[0] is config:
            self._time_startup(parcel)
        self._batches += 1
        self._epoch_batches += 1
        self._waited += wait
        self._elapsed = now - (self._began or now)
        self._last = (config, parcel.cost, wait, receive)
        self._process_mark, self._left_at = time.process_time(), time.perf_counter()

    def pool_started(self, config: Config, began: float) -> None:
        self._starting = (config, began, 0) if config.num_workers else None
        self._windows.note_startup(config, (time.perf_counter() - began) * _WITH_STOPPING)

    def blame(self, config: Config, reason: str) -> None:
        self._controller.blame(config, reason)
        message = f"With {label(config)}, {reason.rstrip('.')}. The batch was made again."
        self._notes["fell-back"] = finding("fell-back", message)
        self._move(Move(self.home, f"{label(config)} failed"))

    def epoch_ended(self, source: Source, complete: bool) -> None:
        closing = time.perf_counter() - self._asked_at if self._epoch_batches else 0.0
        if self._last is not None:
            # The loop stopped at len(), so the last step is not seen to end.
            closing = self._last[2]
        if trial := self._windows.epoch_ended(self.config, complete, closing):
            self._observe(trial)
        if complete and self._batches and self._guard.busy and self._guard.tick(source):
            self._apply_verdict()
        self.finish_screen(wait=complete)

    def finish_screen(self, *, wait: bool = True) -> None:
        if self._guard.finish(wait=wait):
            self._apply_verdict()

    def record(self) -> Record:
        verdict = self._guard.verdict or Verdict()
        work = replace(self._space.work, epochs=self._work.epochs, steps=self._work.steps)
        record = live_record(
            "live", work, self._space, self._controller.advisor, verdict, self.config
        )
        return replace(
            record,
            findings=(*record.findings, *self._notes.values()),
            choices=tuple(self._choices),
            seconds=self._elapsed if self._batches else None,
            waited_seconds=self._waited if self._batches else None,
            delivered_batches=self._batches,
        )

    def _set_levers(self, source: Source) -> None:
        device = self._device or (devices.accelerator() if torch.cuda.is_initialized() else None)
        allow = self._work.allow
        self._space.levers = Levers(
            persistent="persistent_workers" in allow or self._space.baseline.persistent_workers,
            threads="threads" in allow,
            gather=plain_tensors(source) is not None,
            pin_memory=devices.can_pin(device) or pins(self._space.baseline),
            device_prefetch=devices.has_streams(self._device),
        )

    def _meet_batch(self, batch: Any, keys: Any) -> None:
        self._guard.offer_keys(keys if self._batched else [keys])
        if not self._batches:
            note_batch(self._space, batch, self._device)

    def _time_startup(self, parcel: Parcel) -> None:
        """Workers are all running once each has begun its first batch."""
        assert self._starting is not None
        config, began, seen = self._starting
        self._starting = (config, began, seen + 1)
        if seen + 1 >= min(config.num_workers, self._work.batches):
            self._windows.note_startup(config, (parcel.cost.began - began) * _WITH_STOPPING)
            self._starting = None

    def _run_screen(self, source: Source, config: Config, cost: Cost) -> None:
        """A screen that takes a core from a busy main process can slow it severalfold. So that
        process is timed first, and then stands still for a moment while the screen runs."""
        competes = not config.num_workers and cost.waiting < _MOSTLY_WAITING * cost.seconds
        if competes and self._controller.advisor is None and not self._guard.is_running:
            return
        few_cores = torch.get_num_threads() >= self._space.machine.cores
        done = self._guard.tick(source, _SCREEN_HEAD_START if competes and few_cores else 0.0)
        if competes:
            self._windows.restart(config)
        if done:
            self._apply_verdict()

    def _observe(self, trial: Trial) -> None:
        if self._controller.observe(trial, self._windows.step_cpu):
            self._windows.length = SHORTEST_SECONDS
        self._is_due = True

    def _apply_verdict(self) -> None:
        verdict, space = self._guard.verdict, self._space
        assert verdict is not None
        cautions = self._cautions(verdict)
        space.hazards = [h for h in space.hazards if h not in self._screen_hazards] + cautions
        self._screen_hazards = [*verdict.hazards, *cautions]
        note_verdict(space, verdict)
        self._controller.note_startup(verdict.startup_seconds)
        for cause in hazard_findings(space):
            if cause.severity == "error" and any(
                h.finding.code == cause.code for h in verdict.hazards
            ):
                warn_of(cause, "Batches so far may have been wrong.")
        self._leave_unsafe_settings()
        self._is_due = True
        advisor = self._controller.advisor
        if advisor is not None and 0 < self.config.num_workers <= 2 * space.machine.cores:
            # Beside the screen, a few workers look too slow. That can only show a large gain.
            best = min(map(advisor.model.predict, space.allowed()), default=float("inf"))
            if advisor.model.predict(self.config) < _CLEAR_GAIN * best:
                self._controller.forget()
                self._windows.restart(self.config)

    def _cautions(self, verdict: Verdict) -> list[Hazard]:
        """Limits that hold only for a loader that reads the user's own object."""
        if verdict.opens_handle and self._space.machine.start_method == "fork":
            cause = finding("lazy-handle", "The dataset opens a handle on first use.")
        elif self._has_timeout:
            cause = finding("needs-workers", "The loader has a timeout, which takes workers.")
        else:
            return []
        needs = int(self._space.baseline.num_workers > 0)
        return [Hazard(cause, min_workers=needs, threads=False, harmful=False)]

    def _leave_unsafe_settings(self) -> None:
        space = self._space

        def is_unsafe(config: Config) -> bool:
            return any(hazard.harmful and hazard.covers(config) for hazard in space.hazards)

        if is_unsafe(self.home):
            self.home = min(space.allowed(), key=footprint, default=self.home)
        if self.config != self.home and space.objection(self.config):
            self.discard = is_unsafe(self.config)
            self._move(Move(self.home, "the settings in use were not safe"))

    def _watch_descriptors(self, config: Config) -> None:
        """Each tensor that the loop keeps from a worker's batch holds a descriptor."""
        free, tensors = limits.descriptors_free(), max(1, self._space.batch_tensors)
        needed = _SPARE_DESCRIPTORS + tensors * (batches_in_flight(config) + 2)
        spare = _MOST_BATCHES_UNCHECKED if free is None else (free - needed) // (2 * tensors)
        self._next_descriptor_check = self._batches + min(spare, _MOST_BATCHES_UNCHECKED)
        if spare < 1 and not any(h.max_workers == 0 for h in self._space.hazards):
            message = f"Only {free} file descriptors were left, and each tensor kept holds one."
            cause = finding("descriptor-limit", message, free=free or 0)
            self._space.hazards.append(Hazard(cause, max_workers=0))
            self._leave_unsafe_settings()
            self.discard = False

    def _decide(self, source: Source, *, between_epochs: bool) -> None:
        verdict = self._guard.verdict
        self._is_due = False
        if verdict is None or self._guard.busy or verdict.stop or verdict.refusal:
            return
        # The first epoch fills the dataset's cache, and says nothing about the rest.
        if verdict.caches and self._epochs == 1 and self._work.epochs != 1:
            self._controller.forget()
            return
        move = self._controller.decide(self.config, self._position(between_epochs))
        if move is None:
            self._windows.length = min(_LONGEST_WINDOW_SECONDS, self._windows.length * 1.5)
        elif not self._adds_workers(move.config) or self._guard.clears_workers(source):
            self._move(move)

    def _position(self, between_epochs: bool) -> Position:
        work = self._work
        left = work.batches - self._epoch_batches
        if work.epochs or work.steps:
            left = max(left, work.total_batches - self._batches)
        elif work.epoch_batches is None:
            left = self._batches
        return Position(self._elapsed, left, between_epochs)

    def _adds_workers(self, config: Config) -> bool:
        return config.num_workers > 0 and self.home.num_workers == 0

    def _move(self, move: Move) -> None:
        if move.config == self.config:
            return
        self.config = self.home if move.config == self.home else move.config
        self._windows.length = SHORTEST_SECONDS
        self._choices.append(
            Choice(
                seconds=self._elapsed, batch=self._batches, config=move.config, reason=move.reason
            )
        )
        if len(self._choices) > _KEPT_CHOICES:
            self._choices.popleft()
