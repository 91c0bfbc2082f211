"""The files, pipes and sockets that a forked child inherits. Only Linux can list them."""

import contextlib
import os
import socket
import stat
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from loadtune.system import torch_internals


class _Descriptor(NamedTuple):
    """One open descriptor. `kind` is a file type from `stat`."""

    number: int
    kind: int
    inode: int
    flags: int

    @property
    def is_readable(self) -> bool:
        return not self.flags & os.O_WRONLY


def _listed(*kinds: int) -> Iterator[_Descriptor]:
    if sys.platform == "linux":
        import fcntl

        for number in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                status = os.fstat(number)
                if (kind := stat.S_IFMT(status.st_mode)) in kinds:
                    yield _Descriptor(
                        number, kind, status.st_ino, fcntl.fcntl(number, fcntl.F_GETFL)
                    )


def open_files() -> dict[int, str]:
    """Descriptors of the regular files open for reading, with their paths."""
    numbers = (file.number for file in _listed(stat.S_IFREG) if file.is_readable)
    return {number: os.readlink(f"/proc/self/fd/{number}") for number in numbers}


class WritableFile(NamedTuple):
    """A regular file that is open for writing. A log is one that is only added to."""

    number: int
    inode: int
    path: str
    is_log: bool


def open_for_writing() -> list[WritableFile]:
    """The regular files that are open for writing, but for standard output and error."""
    files = [file for file in _listed(stat.S_IFREG) if file.flags & (os.O_WRONLY | os.O_RDWR)]
    printed_to = {1, 2}
    for output in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            printed_to.add(output.fileno())
    outputs = {file.inode for file in files if file.number in printed_to}
    return [
        WritableFile(
            file.number,
            file.inode,
            os.readlink(f"/proc/self/fd/{file.number}"),
            bool(file.flags & (os.O_WRONLY | os.O_APPEND)),
        )
        for file in files
        if file.inode not in outputs
    ]


def descriptor_of(inode: int) -> int | None:
    """A descriptor that reads the file with this inode, which may no longer have a name."""
    files = _listed(stat.S_IFREG)
    return next((file.number for file in files if file.inode == inode and file.is_readable), None)


def own_files() -> None:
    """Gives this process its own offset in each inherited file, and no share in its lock."""
    for file in list(_listed(stat.S_IFREG)):
        if not _needs_own(file):
            continue
        with contextlib.suppress(OSError):
            mode = file.flags & (os.O_RDWR | os.O_WRONLY | os.O_APPEND)
            private = os.open(f"/proc/self/fd/{file.number}", mode)
            os.lseek(private, os.lseek(file.number, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(private, file.number)
            os.close(private)


def _needs_own(file: _Descriptor) -> bool:
    """Whether it is readable or locked. Writers to one log must go on sharing their offset."""
    if file.number in (1, 2):
        return False
    with contextlib.suppress(OSError):
        return file.is_readable or "lock:" in Path(f"/proc/self/fdinfo/{file.number}").read_text()
    return False


def external_channels() -> set[int]:
    """The inodes of the pipes and TCP sockets that another program may wait to see closed.

    Inodes, since a thread could close a descriptor and use its number anew before the fork.
    """
    pipes = list(_listed(stat.S_IFIFO))
    spared = (1, 2, torch_internals.resource_tracker_descriptor())
    # A pipe with both ends here is a queue between this job's own processes.
    own = {pipe.inode for pipe in pipes if pipe.is_readable or pipe.number in spared}
    sockets = (each for each in _listed(stat.S_IFSOCK) if each.number > 2 and _is_tcp(each.number))
    return {each.inode for each in (*pipes, *sockets)} - own


def _is_tcp(number: int) -> bool:
    # A socket object would switch a shared descriptor's blocking mode to its own.
    with contextlib.suppress(OSError, AttributeError):
        return os.getxattr(f"/proc/self/fd/{number}", "system.sockprotoname").startswith(b"TCP")
    return False


def close_channels(inodes: set[int]) -> None:
    """Closes this process's ends of these pipes and sockets.

    Their numbers stay taken, so that a use of one fails and cannot reach some other file.
    """
    if not inodes:
        return
    with open(os.devnull, "rb") as nothing:
        for each in list(_listed(stat.S_IFIFO, stat.S_IFSOCK)):
            if each.inode in inodes:
                os.dup2(nothing.fileno(), each.number)


class Tripwire:
    """Replaces inherited sockets and pipes with one that shows whether anything read from it."""

    def __init__(self) -> None:
        self._decoy, self._far_end = socket.socketpair()
        self._far_end.sendall(b"\n")
        self._far_end.shutdown(socket.SHUT_WR)

    def arm(self, spared: Iterable[int]) -> None:
        """In a forked child: replaces all but the `spared` descriptors.

        What the child took from the real ones, its parent would never get.
        """
        channels = {
            each.number for each in _listed(stat.S_IFSOCK, stat.S_IFIFO) if each.is_readable
        }
        for number in channels.difference(spared, [self._far_end.fileno()]):
            os.dup2(self._decoy.fileno(), number)

    def close(self) -> None:
        self._decoy.close()
        self._far_end.close()

    @property
    def tripped(self) -> bool:
        return not self._decoy.recv(1, socket.MSG_PEEK)
