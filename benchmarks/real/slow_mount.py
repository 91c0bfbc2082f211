"""A real mount of a folder that serves one reader at a time, and is slow to open each file."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

SECONDS_PER_FILE = 0.005
_MOUNT_SECONDS = 10.0
# How long the kernel trusts what it has been told of a file, as for NFS.
_REMEMBERED_SECONDS = 60
_ROOT = Path(__file__).parents[2]


def why_unavailable() -> str | None:
    if find_spec("mfusepy") is None:
        return "mfusepy is not installed"
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        return "it needs /dev/fuse"
    tried = subprocess.run([sys.executable, "-c", "import mfusepy"], capture_output=True)
    return "libfuse is not installed" if tried.returncode else None


@contextmanager
def mounted(folder: Path) -> Iterator[Path]:
    """Gives a read-only view of `folder`, which another process serves."""
    with tempfile.TemporaryDirectory() as point:
        command = [sys.executable, "-m", __name__, str(folder), point]
        with subprocess.Popen(command, cwd=_ROOT) as server:
            try:
                deadline = time.monotonic() + _MOUNT_SECONDS
                while not os.path.ismount(point):
                    if server.poll() is not None or time.monotonic() > deadline:
                        raise OSError(f"{folder} could not be mounted")
                    time.sleep(0.02)
                yield Path(point)
            finally:
                # libfuse unmounts at this signal.
                server.terminate()


def _serve(folder: str, point: str) -> None:
    import mfusepy

    one_reader = threading.Lock()

    class SlowFolder(mfusepy.Operations):
        use_ns = True

        def getattr(self, path, fh=None):
            status = os.stat(folder + path)
            names = ("st_mode", "st_size", "st_ino", "st_nlink")
            times = {"st_mtime": status.st_mtime_ns, "st_ctime": status.st_ctime_ns}
            return {name: getattr(status, name) for name in names} | times

        def readdir(self, path, fh):
            with os.scandir(folder + path) as entries:
                return [(each.name, self.getattr(f"{path}/{each.name}"), 0) for each in entries]

        def open(self, path, flags):
            with one_reader:
                time.sleep(SECONDS_PER_FILE)
            return os.open(folder + path, os.O_RDONLY)

        def read(self, path, size, offset, fh):
            return os.pread(fh, size, offset)

        def release(self, path, fh):
            os.close(fh)
            return 0

    remembered = {"attr_timeout": _REMEMBERED_SECONDS, "entry_timeout": _REMEMBERED_SECONDS}
    mfusepy.FUSE(SlowFolder(), point, foreground=True, ro=True, use_ino=True, **remembered)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
