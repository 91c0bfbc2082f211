"""What stages, guards and the tuner report to a loader's supervisor.

They append to a queue, which the supervisor empties before it is next asked for its settings. So
nothing calls its owner, and nothing keeps its owner alive.
"""

from collections import deque
from typing import NamedTuple

from loadtune.records.config import Config
from loadtune.records.findings import Finding, Hazard


class ReaderStarted(NamedTuple):
    """A new reader was asked for at the time `began`, and took `seconds` to start."""

    config: Config
    began: float
    seconds: float


class ReaderFailed(NamedTuple):
    """A reader lost a batch that the fallback settings could make. `cause` is as in `Trial`."""

    config: Config
    reason: str
    cause: str | None = None


class CacheStopped(NamedTuple):
    """A cache has had to stop, or found no room to start."""

    finding: Finding


class ScreenEnded:
    """The screen has given a verdict, which may rule out the settings in use."""


class TimingFailed:
    """loadtune's own timing has raised, so nothing more is known of the settings in use."""


class MoveProposed(NamedTuple):
    """Settings that the tuner would move to, and why."""

    config: Config
    reason: str


Event = (
    Hazard | ReaderStarted | ReaderFailed | CacheStopped | ScreenEnded | TimingFailed | MoveProposed
)
EventQueue = deque[Event]
