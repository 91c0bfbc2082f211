"""Predicts what a `cache_dir` would gain for the next job, and words that as a hint."""

from dataclasses import replace

from loadtune.records import units
from loadtune.records.config import Config
from loadtune.records.findings import Finding, finding
from loadtune.records.projection import BatchCosts
from loadtune.records.record import WorkerGains
from loadtune.search.advisor import Advisor
from loadtune.search.explain.diagnosis import WORTH_A_MENTION

# Rule of thumb, for a cache that the free memory cannot hold: a slow SSD.
_DISK_BYTES_PER_SECOND = 5e8


def disk_cache_hint(advisor: Advisor, config: Config, gains: WorkerGains) -> Finding | None:
    """The hint for a job with no `cache_dir`, if one would pay.

    `gains` tells what a sample's decoding and files cost under `config`, its caches aside.
    """
    space = advisor.space
    work = space.work
    room = space.room
    if work.cache_dir or not room.disk_folder or not work.samples or config.sample_cache:
        return None
    if not (work.epochs or work.steps) and work.samples * gains.decoded_bytes < room.decode_bytes:
        # One epoch was scored, and all later ones would come from the decode cache.
        gains = replace(gains, decoded_bytes=0)
    shares = gains.cached_shares(work.samples, job_bytes=0, disk_bytes=room.disk_bytes)
    sample_bytes = shares.decoded * gains.decoded_bytes + shares.copied * gains.file_bytes
    size = work.samples * sample_bytes
    counts = {each.num_workers for each in space.allowed() if each.num_workers}
    if not size or not counts:
        return None
    model = advisor.model
    saved = shares.decoded * gains.share(gains.hit_saves) * model.costs.batch_cpu
    is_in_memory = size < (space.machine.memory_free_bytes or 0)
    reading = 0.0 if is_in_memory else size / work.batches / _DISK_BYTES_PER_SECOND

    def with_hits(parts: BatchCosts) -> BatchCosts:
        return parts._replace(
            cpu=max(parts.cpu - saved, parts.cpu / 20),
            wait=(1 - shares.copied) * parts.wait + reading,
            storage=max((1 - shares.copied) * parts.storage, reading),
        )

    variants = [replace(config, num_workers=count, threads=0) for count in counts]
    # Against the best count without it, so that none of a count's gain is credited to it.
    now = min(model.structural(each) for each in (config, *variants))
    then = min(model.structural(replace(each, decode_cache=0), with_hits) for each in variants)
    gain = now / then
    if gain <= WORTH_A_MENTION:
        return None
    message = (
        f"With a disk cache of about {units.size(size)}, the next job is predicted to be up to "
        f"{gain:.2f} times as fast."
    )
    fill = {"folder": room.disk_folder}
    return finding("disk-cache-would-help", message, fill=fill, gain=gain, bytes=size)
