"""Which changes to files have no effect on the user, and the stamp that tells a changed file.

The arbiter imports this each time that it starts, so it imports next to nothing.
"""

import os
import stat

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# What compilers keep for themselves, by the start of a folder's name.
_CACHES = ("__pycache__", "torchinductor_", ".triton", ".nv")
_CACHE_VARIABLES = (
    "PYTHONPYCACHEPREFIX",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "NUMBA_CACHE_DIR",
)
# How torch, multiprocessing, OpenMP and loadtune name the memory that processes share.
_BUFFERS = (
    "/dev/shm/torch_",
    "/dev/shm/sem.",
    "/dev/shm/pym-",
    "/dev/shm/__KMP",
    "/memfd:loadtune",
)
# The folder within a `cache_dir` that holds loadtune's own files.
DISK_CACHE_FOLDER = "loadtune-disk-cache"
# Readers of SQLite and LMDB sign in to these. They hold no data.
_READER_TABLES = ("-shm", "lock.mdb", ".lmdb-lock")
# Rule of thumb: a random name is used soon after it is drawn.
_MOST_TOKENS = 64

# What `stamp_of` gives. None stands for a file that is not there.
Stamp = tuple[int, ...] | None
# The real one, since an added worker wraps `os.stat` to see what reading asks for.
stat_file = os.stat


def stamp_of(path: str) -> Stamp:
    """A value that changes when the file is written, replaced, made or deleted."""
    try:
        status = stat_file(path)
    except (OSError, ValueError):
        return None
    if not status.st_size and path.endswith("-wal"):
        # SQLite's readers make an empty journal, and delete it.
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def write_report(report: str, effect: str) -> None:
    """Tells the parent of a stopped effect, through the file `report`. The first one stands."""
    if not os.path.exists(report):
        partial = f"{report}.{os.getpid()}"
        with open(partial, "wb") as file:
            file.write(os.fsencode(effect))
        os.replace(partial, report)


def is_system_path(path: str) -> bool:
    """Whether it is a device, a view of the kernel, a buffer between processes or our cache."""
    if path.startswith("/dev/") and not path.startswith("/dev/shm/"):
        return True
    return path.startswith(("/proc/", "/sys/", *_BUFFERS)) or f"/{DISK_CACHE_FOLDER}/" in f"{path}/"


class WritePolicy:
    """Allows changes to files that the guarded code has made itself, under a unique name.

    A name is unique if it holds a token: the id of a guarded process, or something freshly drawn.
    """

    def __init__(self, own_folder: str) -> None:
        folders = [own_folder, *filter(None, map(os.environ.get, _CACHE_VARIABLES))]
        self._own_folders = tuple(os.path.realpath(folder) + os.sep for folder in folders)
        self._pids: set[str] = set()
        self._tokens: list[str] = []
        self.made: set[str] = set()

    def add_process(self, pid: int) -> None:
        self._pids.add(str(pid))

    def add_token(self, token: str) -> None:
        self._tokens.append(token)
        del self._tokens[:-_MOST_TOKENS]

    def is_unique(self, name: str) -> bool:
        for pid in self._pids:
            before, found, after = name.partition(pid)
            if found and not before[-1:].isdigit() and not after[:1].isdigit():
                return True
        return any(token in name for token in self._tokens)

    def allows_open(self, path: str, flags: int, is_temporary: bool = False) -> bool:
        """Whether this `open` is allowed. `is_temporary` says that it comes from `mkstemp`."""
        if not flags & WRITE_FLAGS or is_system_path(path):
            return True
        path = os.path.realpath(path)
        # SQLite opens its files for writing just to read them. A real write is stopped later.
        if not flags & os.O_TRUNC and _is_sqlite(path.removesuffix("-wal")):
            return True
        if not os.path.exists(path):
            return not flags & os.O_CREAT or self.allows_make(path, is_temporary)
        return bool(flags & os.O_EXCL) or self.allows_write(path)

    def allows_write(self, path: str) -> bool:
        if is_system_path(path):
            return True
        path = os.path.realpath(path)
        return not os.path.isfile(path) or self.is_own(path)

    def allows_make(self, path: str, is_temporary: bool = False) -> bool:
        """Whether a new file, folder or link is allowed. Notes it in `made`, if so.

        Where the name is taken, the call is allowed, and fails by itself.
        """
        if is_system_path(path):
            return True
        path = _resolve_folder(path)
        if os.path.lexists(path) or self.is_own(path):
            return True
        if is_temporary or self.is_unique(os.path.basename(path)):
            self.made.add(path)
            return True
        return False

    def allows_delete(self, path: str) -> bool:
        if is_system_path(path):
            return True
        path = _resolve_folder(path)
        if not os.path.lexists(path) or _is_empty_journal(path):
            return True
        is_own = self.is_own(path)
        self.made.discard(path)
        return is_own

    def objection_to_rename(self, path: str, target: str) -> str | None:
        """What the renaming would do, in words, if it is not allowed."""
        if is_system_path(path) or not os.path.lexists(path):
            return None
        path = _resolve_folder(path)
        target = _resolve_folder(target)
        if not self.is_own(path):
            return f"rename {path}"
        is_allowed = self.is_own(target) if os.path.lexists(target) else self.allows_make(target)
        if is_allowed:
            return None
        # It was written only to be moved into place, which will not happen now.
        if path in self.made:
            _delete(path)
        return f"write {target}"

    def has_made(self, path: str) -> bool:
        """Whether the guarded code has made this path, or a folder above it."""
        parts = path.split(os.sep) if self.made else []
        return any(os.sep.join(parts[:end]) in self.made for end in range(len(parts), 1, -1))

    def delete_made(self) -> None:
        """Deletes what the guarded code would have, had it not been ended."""
        for path in list(self.made):
            _delete(path)

    def is_own(self, path: str) -> bool:
        """Whether the guarded code may do anything to this path."""
        if path.startswith(self._own_folders) or path.endswith(_READER_TABLES):
            return True
        return self.has_made(path) or any(part.startswith(_CACHES) for part in path.split(os.sep))


def _delete(path: str) -> None:
    try:
        if stat.S_ISDIR(os.lstat(path).st_mode):
            import shutil

            shutil.rmtree(path)
        else:
            os.remove(path)
    except OSError:
        return


def _resolve_folder(path: str) -> str:
    """Like `realpath`, but it does not follow the path itself if that is a link."""
    folder, name = os.path.split(os.path.abspath(path))
    return os.path.join(os.path.realpath(folder), name)


def _is_sqlite(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            return file.read(15) == b"SQLite format 3"
    except OSError:
        return False


def _is_empty_journal(path: str) -> bool:
    return path.endswith("-wal") and not os.path.getsize(path)
