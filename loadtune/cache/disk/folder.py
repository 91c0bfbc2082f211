"""The folder of a disk cache: whether it may be used, and what may be done to the files in it."""

import errno
import os
import stat
import time
import weakref
from contextlib import suppress

from loadtune.cache.disk.files import OPEN_MODE, CacheFile
from loadtune.records.errors import LoadtuneError
from loadtune.state.files.policy import DISK_CACHE_FOLDER
from loadtune.system import local_disks

_PRIVATE = 0o700
# These may pass, and are no fault of the argument's.
_PASSING_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.EIO)


def prepare(cache_dir: str) -> None:
    """Makes the folder, if the disk has room for that.

    Raises:
        LoadtuneError: if `cache_dir` is not local, or is not the user's own.
    """
    if why := local_disks.why_not_local(cache_dir):
        raise _refusal(cache_dir, why, "Give a folder on this machine's own disk.")
    try:
        for path in (cache_dir, os.path.join(cache_dir, DISK_CACHE_FOLDER)):
            os.makedirs(path, _PRIVATE, exist_ok=True)
            if os.stat(path).st_uid != os.geteuid():
                advice = "Give a folder of your own. One that does not exist yet is made."
                raise _refusal(path, "it belongs to another user", advice)
        CacheFolder(cache_dir)
    except FileExistsError as error:
        raise _refusal(error.filename, "it is not a folder", "Give another path.") from None
    except OSError as error:
        if error.errno not in _PASSING_ERRORS:
            why = f"it cannot be opened ({error.strerror})"
            raise _refusal(cache_dir, why, "Give a folder that you can write to.") from None


def _refusal(path: str, why: str, advice: str) -> LoadtuneError:
    return LoadtuneError(f"{path} cannot be the cache_dir, because {why}. {advice}")


class CacheFolder:
    """loadtune's own folder within a `cache_dir`, held open. Its methods raise OSError."""

    def __init__(self, cache_dir: str) -> None:
        path = os.path.join(cache_dir, DISK_CACHE_FOLDER)
        self._descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        weakref.finalize(self, os.close, self._descriptor)
        status = os.fstat(self._descriptor)
        if status.st_uid != os.geteuid():
            raise PermissionError(errno.EACCES, "It belongs to another user", path)
        if stat.S_IMODE(status.st_mode) != _PRIVATE:
            os.fchmod(self._descriptor, _PRIVATE)
        # This leads to the folder that was checked, whatever someone puts in its place.
        self._path = _path_of(self._descriptor)

    @property
    def own_bytes(self) -> int:
        """What the folder itself takes of the disk."""
        return os.fstat(self._descriptor).st_size

    def disk_status(self) -> os.statvfs_result:
        return os.fstatvfs(self._descriptor)

    def open(self, name: str, flags: int) -> int:
        """Opens a file. It follows no link, and does not wait if that is a named pipe."""
        return os.open(f"{self._path}/{name}", flags | os.O_NOFOLLOW | os.O_NONBLOCK, OPEN_MODE)

    def has(self, name: str) -> bool:
        return os.access(f"{self._path}/{name}", os.F_OK)

    def files(self) -> list[CacheFile]:
        """The files that loadtune has made, the one that has gone unused for longest first."""
        found = []
        with os.scandir(self._path) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    found.append(CacheFile.of(entry.name, entry.stat(follow_symlinks=False)))
        return sorted(filter(None, found), key=lambda file: (file.used_ns, file.number is None))

    def mark_used(self, *names: str) -> None:
        now = time.time_ns()
        for name in names:
            with suppress(OSError):
                os.utime(f"{self._path}/{name}", ns=(now, now), follow_symlinks=False)

    def delete(self, name: str, *, even_if_locked: bool = False) -> bool:
        """Deletes a file, and frees its space at once. False if a job is writing to it."""
        try:
            descriptor = self.open(name, os.O_RDONLY)
        except FileNotFoundError:
            return True
        try:
            if not (try_lock(descriptor) or even_if_locked):
                return False
            with suppress(FileNotFoundError):
                os.unlink(f"{self._path}/{name}")
            # Workers may hold it open. With a link left, it is also someone's backup.
            if not os.fstat(descriptor).st_nlink:
                os.fchmod(descriptor, OPEN_MODE)
                os.truncate(_path_of(descriptor), 0)
            return True
        finally:
            os.close(descriptor)


def _path_of(descriptor: int) -> str:
    return f"/proc/self/fd/{descriptor}"


def try_lock(descriptor: int) -> bool:
    """Locks a file until it is closed, or its process ends. False if another has locked it."""
    import fcntl

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
