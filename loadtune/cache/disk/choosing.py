"""Turns the user's `cache_dir` and `max_disk` into a folder that can be used, or suggests one."""

import os
import sys
import warnings

from loadtune.cache.disk.allowance import Allowance
from loadtune.cache.disk.folder import CacheFolder, prepare
from loadtune.records.errors import LoadtuneError
from loadtune.records.options import DiskOptions, disk_options
from loadtune.system import local_disks


def usable_disk(cache_dir: object, max_disk: object) -> DiskOptions | None:
    """Checks both arguments, and makes the folder. None if there is to be no disk cache."""
    disk = disk_options(cache_dir, max_disk)
    if disk is None:
        return None
    if sys.platform != "linux":
        warnings.warn("loadtune: cache_dir needs Linux, so it is passed over.", stacklevel=3)
        return None
    prepare(disk.cache_dir)
    return disk


def inherited_disk(cache_dir: str, max_disk: int | None) -> DiskOptions | None:
    """The disk cache that a result names. It may come from another machine, so this only warns."""
    try:
        return usable_disk(cache_dir, max_disk)
    except LoadtuneError as error:
        warnings.warn(f"loadtune: this loader runs with no disk cache. {error}", stacklevel=3)
        return None


def suggested_folder() -> str | None:
    """A `cache_dir` that would do on this machine."""
    temporary = local_disks.local_folder()
    if temporary is None:
        return None
    in_home = "~/.cache/loadtune"
    if local_disks.why_not_local(os.path.expanduser(in_home)) is None:
        return in_home
    return os.path.join(temporary, f"loadtune-{os.geteuid()}")


def disk_room(cache_dir: str | None, max_disk: int | None) -> int:
    """The most bytes that a job may have in `cache_dir`, which need not exist."""
    if cache_dir is None:
        return 0
    path = os.path.abspath(os.path.expanduser(cache_dir))
    try:
        folder = CacheFolder(path)
        return Allowance(max_disk, since_ns=0).limit(folder, folder.files())
    except OSError:
        while not os.path.exists(path):
            path = os.path.dirname(path)
        return min(local_disks.free_bytes(path) // 2, max_disk or sys.maxsize)
