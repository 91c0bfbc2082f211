"""Finds a local disk for temporary data: one whose cached pages the system can take back."""

import contextlib
import functools
import os
import struct
import sys
import tempfile
from pathlib import Path

# As Linux names them. Others may be memory, such as tmpfs, or on the network.
_LOCAL_TYPES = frozenset({"ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "zfs", "bcachefs", "jfs"})
_MEMORY_TYPES = frozenset({"tmpfs", "ramfs", "devtmpfs"})
# From linux/fs.h and linux/fiemap.h: a request for the number of extents in the first byte.
_FS_IOC_FIEMAP = 0xC020660B
_EXTENTS_REQUEST = struct.pack("QQIIII", 0, 1, 0, 0, 0, 0)


def local_folder() -> str | None:
    """The first of the usual folders for temporary files that is writable and on a local disk."""
    if sys.platform != "linux":
        return None
    chosen = [tempfile.tempdir, *(os.environ.get(name) for name in ("TMPDIR", "TEMP", "TMP"))]
    for folder in (*chosen, "/tmp", "/var/tmp", os.path.expanduser("~/.cache")):
        if folder and _is_usable(folder):
            return folder
    return None


def is_remote(path: str) -> bool:
    """Whether `path` is neither on a local disk nor in memory."""
    return _file_system_at(path) not in _LOCAL_TYPES | _MEMORY_TYPES | {"overlay"}


def why_not_local(path: str) -> str | None:
    """Why `path`, which need not exist, is not on a local disk. As text, it follows "because"."""
    kind = _file_system_at(path)
    if kind in _LOCAL_TYPES or kind == "overlay":
        return None
    if kind in _MEMORY_TYPES:
        return f"it is in memory ({kind}), which the system cannot take back for the job"
    return f"its file system ({kind}) is not a local disk's"


def free_bytes(folder: str) -> int:
    try:
        status = os.statvfs(folder)
    except OSError:
        return 0
    return status.f_bavail * status.f_frsize


def nameless_file(folder: str) -> int:
    """A read-only descriptor of a new, empty file, which is deleted when it is last closed."""
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        return os.open(f"/proc/self/fd/{file.fileno()}", os.O_RDONLY)


@functools.cache
def _is_usable(folder: str) -> bool:
    with contextlib.suppress(OSError):
        kind = _file_system_at(folder)
        if kind in _LOCAL_TYPES or kind == "overlay":
            descriptor = nameless_file(folder)
            try:
                return kind != "overlay" or _has_extents(descriptor)
            finally:
                os.close(descriptor)
    return False


def _file_system_at(path: str) -> str:
    mounts = os.fsdecode(Path("/proc/self/mounts").read_bytes())
    return file_system_of(os.path.realpath(path), mounts)


def file_system_of(path: str, mounts: str) -> str:
    """The type of the file system that holds `path`, by a table in the form of /proc/mounts."""
    found = ""
    longest = -1
    for line in mounts.splitlines():
        _, point, kind, *_ = line.split(" ")
        point = point.replace("\\040", " ").rstrip("/") + "/"
        # Of two mounts at one point, the later hides the earlier.
        if f"{path}/".startswith(point) and len(point) >= longest:
            found = kind
            longest = len(point)
    return found


def _has_extents(descriptor: int) -> bool:
    """Whether a file is on a disk. A container's overlay does not say what lies beneath it."""
    import fcntl

    try:
        fcntl.ioctl(descriptor, _FS_IOC_FIEMAP, _EXTENTS_REQUEST)
    except OSError:
        return False
    return True
