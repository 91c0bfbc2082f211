"""Says what a loader's disk cache has done."""

from loadtune.cache.copies.blocks import CopyUsage
from loadtune.cache.decode.decoding import DecodeUsage
from loadtune.cache.decode.lookup.admission import StopReason
from loadtune.cache.disk.store import DiskCache, DiskState
from loadtune.records import units
from loadtune.records.findings import Finding, finding


def usage_finding(disk: DiskCache, decoded: DecodeUsage, copies: CopyUsage) -> Finding:
    calls = decoded.hits + decoded.misses
    file_bytes = copies.hit_bytes + copies.miss_bytes
    served = []
    if calls:
        share = units.percent(decoded.disk_hits / calls)
        served.append(f"{decoded.disk_hits:,} of {units.count(calls, 'decoder call')} ({share})")
    if file_bytes:
        share = units.percent(copies.hit_bytes / file_bytes)
        served.append(f"{share} of the {units.size(file_bytes)} read from slow storage")
    held = disk.held_bytes()
    sentences = [
        f"The disk cache served {', and '.join(served)}."
        if served
        else "The workers called no decoder that the disk cache knows, and read no slow storage.",
        f"{disk.cache_dir} holds {units.size(held)}, of at most {units.size(disk.limit)}.",
    ]
    states = disk.decoded.state, disk.copies.state
    cause = None
    if DiskState.FAILED in states:
        cause = "failed"
        sentences.append("It takes no more, because a write to the disk failed.")
    elif DiskState.FULL in states:
        cause = "full"
        sentences.append("It is full of data that is in use.")
    elif decoded.stopped not in (None, StopReason.CLOSED):
        sentences.append(f"It takes no more decoded data, because {decoded.stopped}.")
    return finding(
        "disk-cache",
        " ".join(sentences),
        cause=cause,
        hits=decoded.disk_hits,
        calls=calls,
        file_hit_bytes=copies.hit_bytes,
        file_bytes=file_bytes,
        bytes=held,
    )


def unused_finding() -> Finding:
    message = "The disk cache has not been used, because no worker has run."
    return finding("disk-cache", message, cause="no-workers")
