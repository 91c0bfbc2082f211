"""The record of a result, and its parts. `None` always means "not measured"."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta

from loadtune.records.config import Config
from loadtune.records.findings import Finding

# The bounds are checked when a file is read, and keep every view's arithmetic finite.
Amount = Annotated[float, Meta(ge=0, le=1e18)]
Positive = Annotated[float, Meta(ge=1e-12, le=1e18)]
Count = Annotated[int, Meta(ge=0, le=2**62)]
Length = Annotated[int, Meta(ge=1, le=2**62)]
Phase = Literal["sample", "search", "confirm", "live"]
Mode = Literal["probe", "live", "watch", "check"]

# Stands in for the length of an epoch that has no `len` and was not seen to end.
ASSUMED_EPOCH_BATCHES = 1000
# The GPU is busy for less of such a step than this. Measured steps were under 30% or over 95%.
_LAUNCH_BOUND = 0.7
# Two events with nothing between them are up to this far apart.
_NO_KERNEL_SECONDS = 2e-5


def is_launch_bound(step: float, busy: float | None) -> bool:
    """Whether the GPU, `busy` for that much of a `step`, mostly waits for the host's launches."""
    return busy is not None and _NO_KERNEL_SECONDS < busy < _LAUNCH_BOUND * step


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """A CUDA device, and the memory that others, or this process's leftovers, hold on it."""

    name: str
    memory_bytes: Count
    others_bytes: Count | None = None
    leftover_bytes: Count | None = None


@dataclass(frozen=True, kw_only=True)
class Machine:
    """What one rank may use."""

    cores: Positive
    host_cores: Length
    start_method: str
    cpu_quota: Positive | None = None
    local_ranks: Length = 1
    memory_free_bytes: Count | None = None
    shm_free_bytes: Count | None = None
    descriptors_free: Count | None = None
    cpu: str = ""
    system: str = ""
    python: str = ""
    torch: str = ""
    gpu: Gpu | None = None


@dataclass(frozen=True, kw_only=True)
class Work:
    """The data, the step and the length of a job."""

    dataset: str
    iterable: bool = False
    samples: Count | None = None
    batch_size: Length | None = None
    epoch_batches: Length | None = None
    epochs: Length | None = None
    steps: Length | None = None
    shapes: str = ""
    batch_bytes: Count | None = None
    float_images: bool = False
    model: str | None = None
    has_step: bool = False
    device: str = "cpu"
    allow: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    max_cache: Count | None = None
    cache_dir: str | None = None
    max_disk: Count | None = None
    max_workers: Count | None = None
    ranks: Length = 1
    origin: str | None = None

    @property
    def batches(self) -> int:
        """Batches in one scored epoch."""
        whole = self.epoch_batches or self.steps or ASSUMED_EPOCH_BATCHES
        return min(whole, self.steps) if self.steps else whole

    @property
    def on_cuda(self) -> bool:
        return self.device.startswith("cuda")

    @property
    def total_batches(self) -> int:
        return self.steps or self.batches * (self.epochs or 1)

    @property
    def epoch_count(self) -> int:
        return math.ceil(self.total_batches / self.batches)

    @property
    def has_one_epoch(self) -> bool:
        """Whether no second epoch is scored. A count of steps does not tell that of a stream."""
        return self.epoch_count < 2 and bool(self.epochs or self.epoch_batches)

    def job_seconds(self, first_epoch: float, later_epoch: float) -> float:
        return first_epoch + (self.total_batches / self.batches - 1) * later_epoch


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One run of one configuration. The `*_seconds` from `steady_seconds` on are per batch.

    In the "sample" phase only samples were read, so its job's figures are predictions.
    """

    config: Config
    phase: Phase = "search"
    error: str | None = None
    # False when loadtune ended the trial, so that the error says nothing about the settings.
    at_fault: bool = True
    # A signal's name, "exit", "hang", "pinning", "gpu-memory", "budget", or what `cause_of` tells
    # of an exception.
    cause: str | None = None
    batches: Count = 0
    seconds: Amount = 0.0
    whole_epoch: bool = False
    fresh: bool = False
    first_epoch_seconds: Positive | None = None
    later_epoch_seconds: Positive | None = None
    job_seconds: Positive | None = None
    startup_seconds: Amount | None = None
    steady_seconds: Amount | None = None
    windows: tuple[Amount, ...] = ()
    wait_seconds: Amount | None = None
    step_seconds: Amount | None = None
    receive_seconds: Amount | None = None
    batch_cpu_seconds: Amount | None = None
    batch_wait_seconds: Amount | None = None
    batch_seconds: tuple[Amount, ...] = ()
    worker_batches: tuple[Length, ...] = ()
    cpu_load: Amount | None = None
    others_load: Amount | None = None
    memory_bytes: Count | None = None
    worker_bytes: Count | None = None
    # Shares of the whole job. The first three add up to 1, and idle is the two waits together.
    gpu_busy: Amount | None = None
    gpu_data_wait: Amount | None = None
    gpu_launch_wait: Amount | None = None
    gpu_idle: Amount | None = None
    # Only in results of format 1.
    gpu_utilisation: Amount | None = None
    gpu_memory_bytes: Count | None = None

    @property
    def wait_share(self) -> float | None:
        """The part of the loop's time that it waited for data."""
        if self.wait_seconds is None or self.step_seconds is None:
            return None
        return self.wait_seconds / max(self.wait_seconds + self.step_seconds, 1e-12)


@dataclass(frozen=True, kw_only=True)
class Costs:
    """The parts of a job, each measured alone. Seconds per batch, but for `startup`."""

    batch_cpu: Amount
    batch_wait: Amount
    step: Amount | None = None
    step_cpu: Amount | None = None
    # The part of the step in which the GPU runs kernels.
    step_busy: Amount | None = None
    # The host's time to queue it on an idle accelerator.
    step_launch: Amount | None = None
    startup: Amount | None = None
    # Never set; a field of format 1.
    transfer: Amount | None = None
    copy: Amount | None = None
    copy_pinned: Amount | None = None

    @property
    def pinned_copy(self) -> float:
        """The time to copy a pinned batch to the device: as measured, or else a cautious guess."""
        if self.copy_pinned is not None:
            return self.copy_pinned
        return (self.copy or 0.0) / 2

    @property
    def is_launch_bound(self) -> bool:
        return is_launch_bound(self.step or 0.0, self.step_busy)

    @property
    def step_cores(self) -> float:
        """How many cores the step keeps busy."""
        return (self.step_cpu or 0.0) / self.step if self.step else 0.0


@dataclass(frozen=True, kw_only=True)
class Compilation:
    """The step with and without `torch.compile`, and the `seconds` that compiling took."""

    seconds: Amount
    eager_step: Amount
    compiled_step: Amount
    compiled_busy: Amount | None = None
    modules: tuple[str, ...] = ("",)
    agrees: bool | None = None
    mode: str | None = None
    # Whether `eager_step` and `compiled_step` were both timed with `channels_last`.
    after_layout: bool = False

    @property
    def break_even_steps(self) -> int | None:
        """The steps after which compiling has paid for itself. None if it never does."""
        saved = self.eager_step - self.compiled_step
        return math.ceil(self.seconds / saved) if saved > 1e-12 else None


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The step as it is and with `channels_last`, and the `seconds` that the first steps cost."""

    seconds: Amount
    plain_step: Amount
    step: Amount
    busy: Amount | None = None
    agrees: bool | None = None


@dataclass(frozen=True, kw_only=True)
class Lessons:
    """Where a dataset's transforms can be cut. A transform's key is the names of its steps."""

    # The first step whose output cannot be cached.
    cuts: dict[str, Count] = field(default_factory=dict)
    # The first of the last steps, which a lookup table can replace.
    tails: dict[str, Count] = field(default_factory=dict)
    # The transforms whose output the dataset goes on to work on.
    opaque: tuple[str, ...] = ()
    keeps_state: bool = False
    # Digests of the branches of the dataset's code that gave the same twice. Ranks may differ.
    turns: tuple[Count, ...] = field(default=(), compare=False)


@dataclass(frozen=True, kw_only=True)
class Savings:
    """What one sample costs as it is, with the cache, and sent as uint8. Seconds are of CPU."""

    plain: Amount = 0.0
    sample_bytes: Count = 0
    # `hit` is None where the cache does not fit the dataset.
    miss: Amount = 0.0
    hit: Amount | None = None
    hit_wait: Amount = 0.0
    kept_bytes: Count = 0
    kept_varies: bool = False
    is_whole: bool = False
    # Whether the dataset reads with `__getitems__`. A batch then comes from the cache only whole.
    is_batchwise: bool = False
    why_not_kept: str | None = None
    # The kind of that reason, which chooses the advice.
    cause: str = ""
    # The file, line and text of the user's code that is at fault, or else of its `__getitem__`.
    place: str = ""
    # The time of the last steps, if a lookup table can replace them.
    tail: Amount | None = None
    # The table's own time on the host.
    finishing: Amount = 0.0
    # The share of a batch's bytes that is then still sent.
    byte_share: Amount = 1.0
    why_not_finished: str | None = None
    lessons: Lessons = field(default_factory=Lessons)
    # A digest of what is cached of the first samples.
    fingerprint: str = ""


class CachedShares(NamedTuple):
    """The shares of the samples whose decoded data, and whose files on slow storage, are cached."""

    decoded: float
    copied: float

    @property
    def saves_decoding(self) -> bool:
        """Whether a hit is taken to save decoding. Beside copies, that needs room for as many."""
        return self.decoded >= self.copied


@dataclass(frozen=True, kw_only=True)
class WorkerGains:
    """What faster library calls do to one sample, which takes `plain` seconds of CPU."""

    plain: Amount = 0.0
    kernels_save: Amount = 0.0
    # The kernels that it calls, and what compiling them costs once.
    kernels: tuple[str, ...] = ()
    compiling: Amount = 0.0
    # What remembering its decoded data costs and takes, and what a hit then saves.
    storing: Amount = 0.0
    decoded_bytes: Count = 0
    hit_saves: Amount = 0.0
    # The size of its files that are not on a local disk.
    file_bytes: Count = 0

    def cached_shares(self, samples: int, job_bytes: int, disk_bytes: int) -> CachedShares:
        """What fits in the decode cache and the disk cache. On the disk, copies come first."""
        files = samples * self.file_bytes
        decoded = samples * self.decoded_bytes
        left = job_bytes + max(0, disk_bytes - files)
        return CachedShares(
            decoded=min(1.0, left / decoded) if decoded else 0.0,
            copied=min(1.0, disk_bytes / files) if files else 0.0,
        )

    def share(self, seconds: float) -> float:
        """`seconds` as a share of a sample's time."""
        return seconds / self.plain if self.plain else 0.0


@dataclass(frozen=True, kw_only=True)
class SamplePart:
    """One part of making a sample."""

    name: str
    seconds: Amount


@dataclass(frozen=True, kw_only=True)
class Skip:
    """Settings that were ruled out, and why."""

    config: Config
    reason: str


@dataclass(frozen=True, kw_only=True)
class Choice:
    """A change of settings by the live loader."""

    seconds: Amount
    batch: Count
    config: Config
    reason: str


@dataclass(frozen=True, kw_only=True)
class TuningState:
    """What a live loader has measured. It holds for the `setting` that it was measured in."""

    setting: str
    config: Config
    costs: Costs
    trials: tuple[Trial, ...] = ()
    # How many batches the loop took of its last epochs, and the epoch that the trials are for.
    taken: tuple[Length, ...] = ()
    length: Length | None = None


@dataclass(frozen=True, kw_only=True)
class Pick:
    """Settings, and how much faster than the baseline they are."""

    config: Config
    speedup: Positive | None = None
    speedup_error: Amount | None = None
    predicted: bool = False
    job_seconds: Positive | None = None


@dataclass(frozen=True, kw_only=True)
class Record:
    """All that a result holds. Every view is drawn from this alone."""

    mode: Mode
    version: str
    work: Work
    machine: Machine
    baseline: Config
    best: Pick
    stock: Pick
    # The best settings for a loader that is given no device, where `best` needs one.
    without_device: Pick | None = None
    findings: tuple[Finding, ...] = ()
    trials: tuple[Trial, ...] = ()
    skipped: tuple[Skip, ...] = ()
    costs: Costs | None = None
    stages: tuple[SamplePart, ...] = ()
    compilation: Compilation | None = None
    layout: Layout | None = None
    savings: Savings | None = None
    choices: tuple[Choice, ...] = ()
    seconds: Amount | None = None
    waited_seconds: Amount | None = None
    delivered_batches: Count | None = None
    # A check's answer. None if it could not tell.
    safe: bool | None = None
    key: dict[str, str] = field(default_factory=dict)
