"""A loader that runs a result's settings, and goes back to the user's where those do harm."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from loadtune.live.added import AddedReaders
from loadtune.live.monitors.monitor import warn_of_lapse
from loadtune.pipeline.channels.channel import SMALL_BYTES
from loadtune.pipeline.resources import LoaderResources
from loadtune.pipeline.source import Source
from loadtune.pipeline.switching import Switch
from loadtune.records.config import (
    UNCHANGING,
    Config,
    batches_in_flight,
    is_allowed,
    label,
    readers,
    stock_part,
    without,
)
from loadtune.records.findings import Finding, Hazard, fell_back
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
    # The best that need no word about the dataset.
    plain: Config

    @classmethod
    def of(cls, record: Record) -> "Fallback":
        seconds = record.costs.batch_cpu + record.costs.batch_wait if record.costs else 0.0
        unsafe = record.baseline if errors(record) else None
        plain = record.stock.config
        return cls(record.baseline, unsafe, seconds, without(plain, on_trust(plain, record)))


def on_trust(config: Config, record: Record) -> list[str]:
    """The levers that only the user's word about the tuned dataset has allowed."""
    others = [word for word in record.work.allow if word != UNCHANGING]
    on = (name for name, value in vars(config).items() if value and not vars(record.baseline)[name])
    return [n for n in on if is_allowed(n, record.work.allow) and not is_allowed(n, others)]


class Pinned:
    """`home` holds the settings to go back to: those that the user `asked` for, if safe."""

    def __init__(
        self,
        config: Config,
        fallback: Fallback,
        device: torch.device | None,
        ignore: tuple[str, ...],
        resources: LoaderResources,
    ) -> None:
        self.config = config
        self.asked, unsafe, batch_seconds, _ = fallback
        self.home = config if self.asked == unsafe else self.asked
        self.notes = list[Finding]()
        self._ignore = ignore
        self._failures = 0
        self._switch: Callable[[], Switch | None] = lambda: None
        on_harm = partial(Pinned._heed, weakref.proxy(self))
        resources.on_lapse = partial(Pinned.lapse, weakref.proxy(self))
        # Small tensors would be copied out of shared memory anyway, and nothing is timed here.
        self.added = AddedReaders(device, self.asked, on_harm, ignore, resources, SMALL_BYTES)
        self.added.pace.slowest = batch_seconds

    def start_epoch(self, source: Source) -> Switch:
        self.added.epoch_begins()
        plan_for = partial(self.added.plan, source, self.home)
        switch = Switch(self.config, self.home, plan_for, lambda *_: None, self.note_failure)
        switch.pace = self.added.pace
        self._switch = weakref.ref(switch)
        return switch

    def go_home(self, cause: Finding) -> None:
        if cause.code in self._ignore and cause.code != "cache-stopped":
            return
        log.debug("Back to %s for good: %s", label(self.home), cause.message)
        self.config = self.home
        self.notes = [*self.notes[-1:], cause]
        if switch := self._switch():
            switch.config = self.home
        self.added.resources.clear()

    def _heed(self, hazard: Hazard) -> None:
        self.go_home(hazard.finding)

    def lapse(self, cause: Finding) -> None:
        """These settings were chosen for a cache, and without it may be far slower."""
        self.home = stock_part(self.home) if self.home == self.config else self.home
        if switch := self._switch():
            switch.home = self.home
        self.go_home(cause)
        warn_of_lapse(cause)

    def sampler_is_fed(self, cause: Finding, depth: int = 0) -> None:
        """`depth` batches ahead would do no harm to a user who has workers."""
        allowed = max(depth, batches_in_flight(self.home))
        if not readers(self.home) or batches_in_flight(self.config) > allowed:
            self.go_home(cause)

    def note_failure(self, config: Config, reason: str, cause: str | None = None) -> None:
        if self.config != self.home:
            self.notes = [fell_back(config, reason, cause)]
            self._failures = self._failures + 1
            self.config = self.home if self._failures == _MOST_FAILURES else self.config
