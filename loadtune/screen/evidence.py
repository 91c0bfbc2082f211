"""What the screen saw, and what it concludes."""

from dataclasses import dataclass, field

from loadtune.records.config import Config
from loadtune.records.findings import Finding, Hazard, finding, stay_in_process
from loadtune.records.record import SamplePart, Savings
from loadtune.screen.in_workers import WorkerReport
from loadtune.screen.readings import Reading
from loadtune.state.writes import StateMemo


@dataclass
class Evidence:
    """Each reading comes from its own fresh copy, with no workers."""

    first: Reading | None = None
    second: Reading | None = None
    backwards: Reading | None = None
    # The same random states in the same order, with the keys the other way round.
    mirrored: Reading | None = None
    memo: StateMemo = field(default_factory=StateMemo)
    # A write that the loop could read; and state that reading uses, which cannot be compared.
    left_for_loop: Finding | None = None
    blind_spot: Finding | None = None
    workers: WorkerReport | None = None
    stages: tuple[SamplePart, ...] = ()
    savings: Savings | None = None
    used_connection: bool = False
    shares_memory: bool = False
    crash: str | None = None
    hang: str | None = None
    # An exception from loadtune's own code.
    own_error: str | None = None


@dataclass
class Verdict:
    """What the screen rules out, and what it has learnt about reading."""

    hazards: list[Hazard] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)
    # Set when nothing can be measured, and the user's settings stand.
    stop: Finding | None = None
    # Where its copy stood, if the screen ran out of time.
    stalled_at: str = ""
    # Set when even looking would do harm.
    refusal: str | None = None
    # Whether a forked child may stand in for reading in the main process.
    forkable: bool = False
    # Whether reading failed both with and without workers, which says nothing about either.
    unreadable: bool = False
    caches: bool = False
    storage_warms: bool = False
    opens_handle: bool = False
    random: bool = False
    # Whether an iterable may read differently in a worker.
    knows_worker: bool = True
    # Whether a new worker starts the dataset's generators where the last one started them.
    replays_draws: bool = False
    # Whether its transforms hold generators, which threads would share unseeded.
    has_transform_generators: bool = False
    # Set where `worker_init_fn` gives all workers one seed.
    same_seed: Finding | None = None
    memo: StateMemo = field(default_factory=StateMemo)
    sample_seconds: float | None = None
    startup_seconds: float | None = None
    outline: str = ""
    python_bytes: int = 0
    worker_bytes: int = 0
    stages: tuple[SamplePart, ...] = ()
    savings: Savings | None = None

    def rule_out_workers(self, cause: Finding, *, harmful: bool = True) -> None:
        self.hazards.append(Hazard(cause, max_workers=0, rules_out=("threads",), harmful=harmful))

    def keep_where_read(self, cause: Finding, baseline: Config) -> None:
        """Reading keeps state, which is right where the user has it: in workers, or here."""
        if not baseline.num_workers:
            self.hazards.append(stay_in_process(cause))
        else:
            note = finding("keeps-state", "Reading keeps state, and each worker has its own.")
            unasked = () if baseline.persistent_workers else ("persistent_workers",)
            self.hazards.append(Hazard(note, 1, None, ("threads", *unasked), harmful=False))

    def rule_out_device_data(self, seen: str) -> None:
        cause = finding("device-data", f"{seen} Workers and pinning both fail on such data.")
        self.hazards.append(Hazard(cause, max_workers=0, rules_out=("threads", "pin_memory")))
        self.forkable = False
