"""What a loader's levers keep from one epoch to the next."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from loadtune.pipeline.delay import Delay
from loadtune.pipeline.events import EventQueue
from loadtune.records.options import DiskOptions
from loadtune.records.record import Savings, WorkerGains

T = TypeVar("T")


@dataclass
class LoaderResources:
    """The caches and buffers of one loader or one trial, which are freed with this object."""

    # What the cache trial found.
    savings: Savings | None = None
    is_trial: bool = False
    max_cache: int | None = None
    disk: DiskOptions | None = None
    # Whether the job is known to have no epoch after its first.
    has_one_epoch: bool = False
    # Whether ranks take turns at the same samples.
    is_sharded: bool = False
    # What a probe has measured of the worker levers.
    gains: WorkerGains | None = None
    delay: Delay | None = None
    events: EventQueue = field(default_factory=EventQueue)
    _held: dict[Hashable, Any] = field(default_factory=dict)

    @property
    def is_delayed(self) -> bool:
        """Whether the speed-ups are still held back."""
        return self.delay is not None and not self.delay.is_over

    def get_or_make(self, name: Hashable, make: Callable[[], T]) -> T:
        if name not in self._held:
            self._held[name] = make()
        return self._held[name]

    def get(self, name: Hashable) -> Any:
        return self._held.get(name)

    def drop(self, name: Hashable) -> None:
        self._held.pop(name, None)

    def clear(self) -> None:
        self._held.clear()
