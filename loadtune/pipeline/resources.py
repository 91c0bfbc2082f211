"""What a loader's levers keep from one epoch to the next."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from loadtune.records.findings import Finding
from loadtune.records.record import Savings, WorkerGains

T = TypeVar("T")


@dataclass
class LoaderResources:
    """Of one loader, or of one trial. All of it is freed with this object."""

    savings: Savings | None = None
    is_trial: bool = False
    max_cache: int | None = None
    # Whether ranks take turns at the same samples.
    is_sharded: bool = False
    # Hears why a lever has had to stop.
    on_lapse: Callable[[Finding], None] = lambda cause: None
    # What a probe has measured of the levers in workers.
    gains: WorkerGains | None = None
    _held: dict[Any, Any] = field(default_factory=dict)

    def kept(self, name: Any, make: Callable[[], T]) -> T:
        if name not in self._held:
            self._held[name] = make()
        return self._held[name]

    def get(self, name: Any) -> Any:
        return self._held.get(name)

    def drop(self, name: Any) -> None:
        self._held.pop(name, None)

    def clear(self) -> None:
        self._held.clear()
