"""Predicts what a `cache_dir` gains for the next job, and words that as a hint or a note."""

from dataclasses import replace
from typing import NamedTuple

from loadtune.records import units
from loadtune.records.config import Config
from loadtune.records.findings import Finding, finding
from loadtune.records.projection import BatchCosts
from loadtune.records.record import WorkerGains
from loadtune.search.advisor import Advisor
from loadtune.search.explain.diagnosis import WORTH_A_MENTION

# Rule of thumb, for a cache that the free memory cannot hold: a slow SSD.
_DISK_BYTES_PER_SECOND = 5e8


class _NextJob(NamedTuple):
    """How much faster a job is that finds `size` bytes in the disk cache."""

    gain: float
    size: float

    def sentence(self, place: str) -> str:
        return (
            f"With about {units.size(self.size)} {place}, the next job is predicted to be up to "
            f"{self.gain:.2f} times as fast."
        )


def disk_cache_hint(advisor: Advisor, config: Config, gains: WorkerGains) -> Finding | None:
    """The hint for a job with no `cache_dir`, if one would pay.

    `gains` tells what decoding and files still cost a sample in the advisor's model.
    """
    folder = advisor.space.room.disk_folder
    if advisor.space.work.cache_dir or folder is None:
        return None
    then = _next_job(advisor, config, gains)
    if then is None:
        return None
    message = then.sentence(f"in cache_dir={folder!r}")
    return finding("disk-cache-would-help", message, gain=then.gain, bytes=then.size)


def disk_cache_note(advisor: Advisor, config: Config) -> Finding | None:
    """The note for a search that was given a `cache_dir`, which its trials do not touch."""
    if not advisor.space.work.cache_dir:
        return None
    message = "These times are of a job that finds the disk cache empty."
    then = _next_job(advisor, config, advisor.model.gains)
    if then is None:
        return finding("disk-cache", message)
    cause = None if config.num_workers else "no-workers"
    message += f" {then.sentence('in it')}"
    return finding("disk-cache", message, cause=cause, gain=then.gain, bytes=then.size)


def _next_job(advisor: Advisor, config: Config, gains: WorkerGains) -> _NextJob | None:
    """None unless it is predicted to be notably faster than one under `config`."""
    space = advisor.space
    model = advisor.model
    work = space.work
    room = space.room
    if not work.samples or config.sample_cache:
        return None
    if not (work.epochs or work.steps) and work.samples * gains.decoded_bytes < room.decode_bytes:
        # One epoch was scored, and all later ones would come from the decode cache.
        gains = replace(gains, decoded_bytes=0)
    shares = gains.cached_shares(work.samples, job_bytes=0, disk_bytes=room.disk_bytes)
    size = work.samples * (shares.decoded * gains.decoded_bytes + shares.copied * gains.file_bytes)
    if not size:
        return None
    saved = shares.decoded * gains.share(gains.hit_saves) * model.costs.batch_cpu
    is_in_memory = size < (space.machine.memory_free_bytes or 0)
    reading = 0.0 if is_in_memory else size / work.batches / _DISK_BYTES_PER_SECOND

    def with_hits(parts: BatchCosts) -> BatchCosts:
        return parts._replace(
            cpu=max(parts.cpu - saved, parts.cpu / 20),
            wait=(1 - shares.copied) * parts.wait + reading,
            storage=max((1 - shares.copied) * parts.storage, reading),
        )

    counts = {each.num_workers for each in space.allowed() if each.num_workers}
    variants = [replace(config, num_workers=count, threads=0) for count in counts]
    if not variants:
        return None
    # Against the best count without it, so that none of a count's gain is credited to it.
    now = min(model.structural(each) for each in (config, *variants))
    then = min(model.structural(replace(each, decode_cache=0), with_hits) for each in variants)
    return _NextJob(now / then, size) if now / then > WORTH_A_MENTION else None
