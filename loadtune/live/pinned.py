"""A loader that runs a result's settings, and goes back to the user's where those do harm."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from loadtune.live.added import AddedReaders
from loadtune.pipeline.source import Source
from loadtune.pipeline.switching import Switch
from loadtune.records.config import Config, batches_in_flight, label, readers
from loadtune.records.findings import Finding, fell_back
from loadtune.records.log import log
from loadtune.records.record import Record
from loadtune.report.wording import errors

# One failure may be chance, such as a signal or a read that fails once.
_MOST_FAILURES = 2


class Fallback(NamedTuple):
    """What a loader needs of a result, beside its settings."""

    # The user's own settings, and those that the result found unsafe.
    asked: Config
    unsafe: Config | None
    batch_seconds: float

    @classmethod
    def of(cls, record: Record) -> "Fallback":
        seconds = record.costs.batch_cpu + record.costs.batch_wait if record.costs else 0.0
        return cls(record.baseline, record.baseline if errors(record) else None, seconds)


class Pinned:
    """`home` holds the settings to go back to: those that the user `asked` for, if safe."""

    def __init__(
        self,
        config: Config,
        fallback: Fallback,
        device: torch.device | None,
        ignore: tuple[str, ...],
    ) -> None:
        self.config, (self.asked, unsafe, self._batch_seconds) = config, fallback
        self.home = config if self.asked == unsafe else self.asked
        self.notes, self._ignore, self._failures = list[Finding](), ignore, 0
        self._switch: Callable[[], Switch | None] = lambda: None
        on_harm = partial(Pinned.go_home, weakref.proxy(self))
        self.added = AddedReaders(device, self.asked, on_harm, "shared-state" not in ignore)

    def start_epoch(self, source: Source) -> Switch:
        plan_for = partial(self.added.plan, source, self.home)
        switch = Switch(self.config, self.home, plan_for, lambda *_: None, self.note_failure)
        switch.batch_seconds, self._switch = self._batch_seconds, weakref.ref(switch)
        return switch

    def go_home(self, cause: Finding) -> None:
        if cause.code in self._ignore:
            return
        log.debug("Back to %s for good: %s", label(self.home), cause.message)
        self.config, self.notes = self.home, [*self.notes[-1:], cause]
        if switch := self._switch():
            switch.config = self.home

    def sampler_is_fed(self, cause: Finding, depth: int = 0) -> None:
        """`depth` batches ahead would do no harm to a user who has workers."""
        allowed = max(depth, batches_in_flight(self.home))
        if not readers(self.home) or batches_in_flight(self.config) > allowed:
            self.go_home(cause)

    def note_failure(self, config: Config, reason: str) -> None:
        if self.config != self.home:
            self.notes, self._failures = [fell_back(config, reason)], self._failures + 1
            self.config = self.home if self._failures == _MOST_FAILURES else self.config
