"""Opens the caches that a loader's workers have beneath the dataset, and keeps them for it."""

from contextlib import suppress
from functools import partial

from loadtune.cache.copies.blocks import BlockCopies, CopyUsage
from loadtune.cache.decode.decoding import DecodeCache, default_size
from loadtune.cache.disk import choosing
from loadtune.cache.disk.store import DiskCache
from loadtune.pipeline.resources import LoaderResources
from loadtune.pipeline.source import Source, length_of
from loadtune.records.record import WorkerGains

# Their names among a loader's resources.
_DISK = "disk cache"
_COPIES = "copies"


def disk_in(resources: LoaderResources) -> DiskCache | None:
    return resources.get(_DISK)


def copy_usage(resources: LoaderResources) -> CopyUsage:
    copies = resources.get(_COPIES)
    return CopyUsage() if copies is None else copies.usage()


def prepare_disk(resources: LoaderResources) -> None:
    """Has the disk cache ready for new workers. A trial has none: it must start cold."""
    if resources.disk is not None and not resources.is_trial:
        resources.get_or_make(_DISK, partial(DiskCache, *resources.disk)).before_workers()


def copies_for(resources: LoaderResources) -> BlockCopies | None:
    """The loader's copies of slow files, if it has a `cache_dir`."""
    return resources.get_or_make(_COPIES, partial(_open_copies, resources))


def open_decode_cache(
    source: Source, resources: LoaderResources, size: int, taken: int
) -> DecodeCache | None:
    """A cache of at most `size` bytes beside the disk. `taken` of `max_cache` is another's."""
    if resources.is_trial:
        return _open_for_trial(source, resources, size)
    # A result may come from a machine with more room.
    size = min(size, default_size())
    if resources.max_cache is not None:
        size = max(0, min(size, resources.max_cache - taken))
    disk = disk_in(resources)
    if not size and disk is None:
        return None
    cache = DecodeCache.open(size, length_of(source.dataset), source.batch_size or 1, disk)
    if cache is not None and disk is not None and resources.has_one_epoch:
        cache.close_admission()
    return cache


def _open_copies(resources: LoaderResources) -> BlockCopies | None:
    with suppress(OSError):
        if disk := disk_in(resources):
            return BlockCopies(disk.copies, disk.device)
        if options := resources.disk:
            return BlockCopies.private(options.cache_dir, choosing.disk_room(*options))
    return None


def _open_for_trial(source: Source, resources: LoaderResources, size: int) -> DecodeCache | None:
    """A cache that ends with the trial, and holds as much as the job's would."""
    if resources.disk is None:
        return DecodeCache.private(size)
    room = choosing.disk_room(*resources.disk)
    gains = resources.gains or WorkerGains()
    shares = gains.cached_shares(length_of(source.dataset) or 1, size, room)
    cache = DecodeCache.private(size + room)
    if cache is not None and not shares.saves_decoding:
        cache.close_admission()
    return cache
