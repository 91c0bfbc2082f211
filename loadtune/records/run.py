"""A whole script under `loadtune run`. `None` always means "not measured"."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from loadtune.records.record import Amount, Count, Length, Positive, Record

# A snapshot; the script's own end, whatever its code; --max-batches; Ctrl-C; another signal.
Ending = Literal["running", "exited", "stopped", "interrupted", "killed"]


# Who takes a loader's settings: torch, a `transformers` Trainer, or loadtune's own loader. It is
# "library" where the script cannot put loadtune's in its place: for a subclass, or a library's own.
Maker = Literal["torch", "library", "trainer", "loadtune"]


@dataclass(frozen=True, kw_only=True)
class Throughput:
    """Samples per second under `--tune`: with the user's settings at the start, and later on."""

    before: Positive
    after: Positive
    # The mean number of samples in a batch.
    batch_size: Positive
    # How many batches each was timed on.
    batches_before: Length
    batches_after: Length
    # The step's time for a batch, in each.
    step_before: Amount
    step_after: Amount
    # The loop's time, and what that would have been at the pace of its start.
    tuned_seconds: Amount
    untuned_seconds: Amount
    # Whether later passes had data that is quicker to read again, even without loadtune.
    has_warmed: bool = False


@dataclass(frozen=True, kw_only=True)
class LoaderTime:
    """One loader's part of the wall time. `epochs` counts the passes that gave every batch."""

    waiting_seconds: Amount
    step_seconds: Amount
    batches: Count
    epochs: Count
    passes: Count
    # The line that called the function in which it was made.
    called_from: str | None = None
    maker: Maker = "torch"
    # Whether another thread reads it. The loop may then have waited less than that thread did.
    in_thread: bool = False
    throughput: Throughput | None = None


@dataclass(frozen=True, kw_only=True)
class Slice:
    """A stretch of the run's timeline, in seconds. Each begins where the last one ended."""

    seconds: Amount
    # For each loader.
    waiting: tuple[Amount, ...] = ()
    cpu: Amount | None = None
    # The steps on the GPU's own clock, and the part of those in which it ran kernels.
    gpu_steps: Amount | None = None
    gpu_busy: Amount | None = None


@dataclass(frozen=True, kw_only=True)
class RankTime:
    """One rank's times, as it sends them to rank 0. `change` is its advice that gains most."""

    rank: Count
    host: str
    waiting_seconds: Amount
    step_seconds: Amount
    is_over: bool
    change: str | None = None


@dataclass(frozen=True, kw_only=True)
class Run:
    """A script's wall time. Start-up, the loaders' waits and steps, and the rest add up to it."""

    script: str
    ending: Ending
    seconds: Amount
    startup_seconds: Amount
    rest_seconds: Amount = 0.0
    exit_code: int | None = None
    signal: str | None = None
    # In the order of the loaders' records.
    loaders: tuple[LoaderTime, ...] = ()
    timeline: tuple[Slice, ...] = ()
    cores: Amount | None = None
    rank: Count = 0
    ranks: Length = 1
    peers: tuple[RankTime, ...] = ()
    # The subclasses whose own `__iter__` never called torch's, so that they could not be timed.
    unseen: tuple[str, ...] = ()

    @property
    def waiting_seconds(self) -> float:
        return sum(loader.waiting_seconds for loader in self.loaders)

    @property
    def step_seconds(self) -> float:
        return sum(loader.step_seconds for loader in self.loaders)


class ResultFile(NamedTuple):
    """What one file holds: a result; or a script's run, with a result for each of its loaders."""

    records: list[Record]
    run: Run | None = None
