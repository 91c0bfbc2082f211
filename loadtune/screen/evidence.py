"""What the screen saw, and what it concludes."""

from dataclasses import dataclass, field

from loadtune.records.findings import Finding, Hazard, finding
from loadtune.records.record import SamplePart
from loadtune.screen.readings import Reading
from loadtune.screen.worker_check import WorkerReport


@dataclass
class Evidence:
    """`first`, `second` and `backwards` each come from their own fresh copy, with no workers."""

    first: Reading | None = None
    second: Reading | None = None
    backwards: Reading | None = None
    workers: WorkerReport | None = None
    stages: tuple[SamplePart, ...] = ()
    used_connection: bool = False
    shares_memory: bool = False
    crash: str | None = None


@dataclass
class Verdict:
    """What the screen rules out, and what it has learnt about reading."""

    hazards: list[Hazard] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)
    # Set when nothing can be measured, and the user's settings stand.
    stop: Finding | None = None
    # Set when even looking would do harm.
    refusal: str | None = None
    # Whether a forked child may stand in for reading in the main process.
    forkable: bool = False
    # Whether reading was seen to leave nothing behind: no change, handle, cache or thread.
    traceless: bool = False
    # Whether reading failed both with and without workers, which says nothing about either.
    unreadable: bool = False
    caches: bool = False
    storage_warms: bool = False
    opens_handle: bool = False
    random: bool = False
    sample_seconds: float | None = None
    startup_seconds: float | None = None
    outline: str = ""
    python_bytes: int = 0
    worker_bytes: int = 0
    stages: tuple[SamplePart, ...] = ()

    def rule_out_workers(self, cause: Finding, *, harmful: bool = True) -> None:
        self.hazards.append(Hazard(cause, max_workers=0, rules_out=("threads",), harmful=harmful))

    def rule_out_device_data(self, seen: str) -> None:
        cause = finding("device-data", f"{seen} Workers and pinning both fail on such data.")
        self.hazards.append(Hazard(cause, max_workers=0, rules_out=("threads", "pin_memory")))
        self.forkable = False
