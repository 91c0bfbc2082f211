"""Everything that the screen observed, for the checks to judge."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from loadtune.records.findings import Finding
from loadtune.records.record import Savings, WorkerGains
from loadtune.screen.reading.breakdown import Breakdown
from loadtune.screen.reading.in_workers import WorkerEvidence
from loadtune.screen.reading.readings import Reading
from loadtune.state.writes import StateMemo


class AbortKind(Enum):
    """What a copy of the dataset did that cut the screen's reading short."""

    CRASH = auto()
    HANG = auto()
    # It used one of the user's sockets or pipes.
    CONNECTION = auto()


class Abort(NamedTuple):
    """Why the screen's reading was cut short, with a description for the user."""

    kind: AbortKind
    description: str = ""


@dataclass
class StateEvidence:
    """What reading does with the dataset's state."""

    memo: StateMemo = field(default_factory=StateMemo)
    # Set if reading writes something that the training loop could read.
    left_for_loop: Finding | None = None
    # Set if reading uses state that cannot be compared, so that a change would be missed.
    blind_spot: Finding | None = None
    # Whether the dataset holds memory that a forked child shares with its parent.
    shares_memory: bool = False


@dataclass
class Evidence:
    """The screen's observations. Each reading is from a fresh copy; None means it was not taken."""

    first: Reading | None = None
    # The same reads again, from another copy.
    second: Reading | None = None
    # The same reads in reverse order, each key with the random state that it had before.
    backwards: Reading | None = None
    # The keys in reverse order, but the random states in the same order as before.
    mirrored: Reading | None = None
    workers: WorkerEvidence | None = None
    state: StateEvidence = field(default_factory=StateEvidence)
    breakdown: Breakdown = field(default_factory=Breakdown)
    savings: Savings | None = None
    gains: WorkerGains | None = None
    abort: Abort | None = None
    # Set if loadtune's own code raised.
    own_error: Finding | None = None
