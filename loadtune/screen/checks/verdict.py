"""The screen's result."""

from collections.abc import Container
from dataclasses import dataclass, field

from loadtune.records.config import Config
from loadtune.records.findings import Finding, Hazard, finding, stay_in_process
from loadtune.records.record import SamplePart, Savings, WorkerGains
from loadtune.state.writes import StateMemo


@dataclass
class DatasetTraits:
    """How the dataset behaves when it is read. None of this is a hazard by itself."""

    # The types and shapes of one sample.
    outline: str = ""
    # Whether a sample is quicker the second time: in the same process, and in any process.
    caches: bool = False
    storage_warms: bool = False
    # Whether the first read opens a file or a connection, and keeps it open.
    opens_handle: bool = False
    # Whether an iterable's samples, or their order, may differ from one epoch to the next.
    random: bool = False
    # Whether an iterable may read differently in a worker.
    knows_worker: bool = True
    # Whether a new worker starts the dataset's generators where the last one started them.
    replays_draws: bool = False
    # Whether its transforms hold generators, which threads would share unseeded.
    has_transform_generators: bool = False


@dataclass
class DatasetCosts:
    """The time and memory that reading took in the screen. None or 0 where it was not measured."""

    sample_seconds: float | None = None
    # Where a sample's time goes: the waiting first, then each part's CPU time.
    stages: tuple[SamplePart, ...] = ()
    # The size of a sample's files on slow storage.
    file_bytes: int = 0
    # For two workers to start.
    startup_seconds: float | None = None
    # The dataset's Python objects, which each forked worker comes to copy.
    python_bytes: int = 0
    # The memory of one worker.
    worker_bytes: int = 0
    # What the speed-ups in workers would save, if the options asked for that.
    gains: WorkerGains | None = None


@dataclass
class Verdict:
    """The screen's result: the settings that it rules out, and what it has learnt about reading."""

    hazards: list[Hazard] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)
    # Set where `worker_init_fn` gives all workers one seed.
    same_seed: Finding | None = None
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
    # Which of reading's writes are harmless.
    memo: StateMemo = field(default_factory=StateMemo)
    # The result of the cache trial, if the options asked for one.
    savings: Savings | None = None
    traits: DatasetTraits = field(default_factory=DatasetTraits)
    costs: DatasetCosts = field(default_factory=DatasetCosts)

    def rule_out_workers(self, found: Finding, *, harmful: bool = True) -> None:
        """Rules out threads as well."""
        self.hazards.append(Hazard(found, max_workers=0, rules_out=("threads",), harmful=harmful))

    def keep_where_read(self, found: Finding, baseline: Config) -> None:
        """Keeps a dataset with state where the user reads it: in workers, or in their process."""
        if not baseline.num_workers:
            self.hazards.append(stay_in_process(found))
            return
        note = finding("keeps-state", "Reading keeps state, and each worker has its own.")
        levers = ("threads",) if baseline.persistent_workers else ("threads", "persistent_workers")
        self.hazards.append(Hazard(note, min_workers=1, rules_out=levers, harmful=False))

    def rule_out_device_data(self, seen: str) -> None:
        """Rules out workers, threads and pinning. `seen` is a sentence that gives the evidence."""
        found = finding("device-data", f"{seen} Workers and pinning both fail on such data.")
        self.hazards.append(Hazard(found, max_workers=0, rules_out=("threads", "pin_memory")))
        self.forkable = False

    def has_hazard_beyond(self, ignore: Container[str]) -> bool:
        """Whether there is a hazard whose code is not in `ignore`."""
        return any(hazard.finding.code not in ignore for hazard in self.hazards)
