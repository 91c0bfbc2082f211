"""A small process that answers the system calls which the filter holds, by the write policy.

It cannot be a thread of the guarded process, since a C library may make such a call while it holds
the GIL. It starts with each set of workers, so it imports next to nothing.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import fcntl
import os
import select
import struct
import sys

from loadtune.state.files.policy import (
    WRITE_FLAGS,
    WritePolicy,
    is_system_path,
    stamp_of,
    write_report,
)
from loadtune.state.files.syscalls import Syscalls

# From linux/seccomp.h and linux/fcntl.h.
_RECEIVE = 0xC0502100
_SEND = 0xC0182101
_IS_PENDING = 0x80082102
_CONTINUE = 1
_REQUEST = struct.Struct("QIIiIQ6Q")
_RESPONSE = struct.Struct("QqiI")
_CURRENT_FOLDER = -100
_LONGEST_PATH = 4096
# The mode with which `mkstemp` makes a file, in any language.
_PRIVATE = 0o600
# Rule of thumb: soon enough that nobody sees an orphan.
_POLL_MILLISECONDS = 200


class _Client:
    """A guarded process, with everything that it has started."""

    def __init__(self, connection: _socket.socket, pid: int, policy: WritePolicy) -> None:
        self.connection = connection
        self.pid = pid
        self.policy = policy
        # The pipe on which it is told of the files that its C libraries read.
        self.reads = -1
        # The inodes of the files that were open for writing when it was forked.
        self.inherited_inodes: set[int] = set()

    def objection(self, caller: int, kind: str, has_folder: bool, values: list[int]) -> str | None:
        """What the call would do, in words, if it is not allowed."""
        policy = self.policy
        if kind in ("write", "overwrite", "truncate"):
            return self._objection_to_descriptor(f"/proc/{caller}/fd/{values[0]}")
        if kind == "symlink":
            # The text of the link is no path that it changes.
            del values[0]
        try:
            path = _take_path(caller, has_folder, values)
            target = _take_path(caller, has_folder, values) if kind in ("link", "rename") else ""
        except OSError:
            # Yama hides the memory of a command that the guarded process has started.
            only_reads = kind == "open" and not values[0] & WRITE_FLAGS
            return None if only_reads else "run a command that writes a file"
        if kind in ("open", "create"):
            flags, mode = values[:2] if kind == "open" else (WRITE_FLAGS, 0)
            if not flags & WRITE_FLAGS:
                self._report_read(path)
            is_temporary = bool(flags & os.O_EXCL) and mode & 0o777 == _PRIVATE
            return None if policy.allows_open(path, flags, is_temporary) else f"write {path}"
        if kind == "change":
            return None if policy.allows_write(path) else f"change {path}"
        if kind == "delete":
            return None if policy.allows_delete(path) else f"delete {path}"
        if kind == "rename":
            return policy.objection_to_rename(path, target)
        if kind == "link":
            path = target
        is_temporary = os.path.basename(path).startswith("torch-shm-dir-")
        return None if policy.allows_make(path, is_temporary) else f"make {path}"

    def _objection_to_descriptor(self, link: str) -> str | None:
        try:
            path = os.readlink(link)
            is_inherited = os.stat(link).st_ino in self.inherited_inodes
        except OSError:
            return None
        return f"write {path}" if is_inherited or not self.policy.allows_write(path) else None

    def _report_read(self, path: str) -> None:
        if is_system_path(path) or self.policy.has_made(path):
            return
        stamp = " ".join(map(str, stamp_of(path) or ()))
        try:
            os.write(self.reads, os.fsencode(f"{stamp}:{path}\0"))
        except OSError:
            # The pipe is full, or its reader has gone.
            return


def _take_path(caller: int, has_folder: bool, values: list[int]) -> str:
    """Takes a path's arguments from the front of `values`, and returns it as an absolute path."""
    folder = None
    if has_folder:
        # The descriptor is a signed 32-bit number, in a 64-bit register.
        (folder,) = struct.unpack("i4x", struct.pack("Q", values.pop(0)))
    if not (address := values.pop(0)):
        # `futimens` names its file by the descriptor alone.
        return os.readlink(f"/proc/{caller}/fd/{folder}")
    memory = os.open(f"/proc/{caller}/mem", os.O_RDONLY)
    try:
        path = os.fsdecode(os.pread(memory, _LONGEST_PATH, address).partition(b"\0")[0])
    finally:
        os.close(memory)
    if path.startswith("/"):
        return path
    base = "cwd" if folder in (None, _CURRENT_FOLDER) else f"fd/{folder}"
    return os.path.join(os.readlink(f"/proc/{caller}/{base}"), path)


class _Arbiter:
    """Serves the clients that connect to `server`, until its parent says so or ends."""

    def __init__(self, server: int, report: str) -> None:
        self._server = _socket.socket(fileno=server)
        self._report = report
        self._kinds = Syscalls().kinds
        self._poller = select.poll()
        self._poller.register(sys.stdin, select.POLLIN)
        self._poller.register(server, select.POLLIN)
        # By the descriptor of its connection, and by that of its filter's listener.
        self._clients: dict[int, _Client] = {}
        self.policy = WritePolicy(os.path.dirname(report))

    def serve(self, parent: int) -> None:
        while os.getppid() == parent:
            for descriptor, event in self._poller.poll(_POLL_MILLISECONDS):
                client = self._clients.get(descriptor)
                if descriptor == sys.stdin.fileno():
                    return
                if client is None:
                    self._accept()
                elif not event & select.POLLIN:
                    self._poller.unregister(descriptor)
                elif descriptor == client.connection.fileno():
                    if not self._read_messages(client):
                        self._poller.unregister(descriptor)
                else:
                    # A name is sent before it is used.
                    self._read_messages(client)
                    self._answer(client, descriptor)

    def _accept(self) -> None:
        descriptor = self._server._accept()[0]  # type: ignore[attr-defined]
        connection = _socket.socket(fileno=descriptor)
        peer = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
        pid, user, _ = struct.unpack("iII", peer)
        if user != os.geteuid():
            connection.close()
            return
        connection.setblocking(False)
        self.policy.add_process(pid)
        self._add(descriptor, _Client(connection, pid, self.policy))

    def _add(self, descriptor: int, client: _Client) -> None:
        self._clients[descriptor] = client
        self._poller.register(descriptor, select.POLLIN)

    def _read_messages(self, client: _Client) -> bool:
        """Handles the client's waiting messages. Returns whether it is still connected."""
        while True:
            try:
                message, attached, _, _ = client.connection.recvmsg(2**16, _socket.CMSG_SPACE(8))
            except BlockingIOError:
                return True
            except OSError:
                return False
            subject, _, text = os.fsdecode(message).partition(" ")
            if subject == "filter":
                listener, client.reads = struct.unpack("ii", attached[0][2])
                client.inherited_inodes = set(map(int, text.split()))
                self._add(listener, client)
            elif subject == "process":
                self.policy.add_process(int(text))
            elif subject == "token":
                self.policy.add_token(text)
            else:
                return False

    def _answer(self, client: _Client, listener: int) -> None:
        """Lets one held call go ahead, or else reports it and kills its caller."""
        request = bytearray(_REQUEST.size)
        try:
            fcntl.ioctl(listener, _RECEIVE, request)
            call, caller, _, number, _, _, *values = _REQUEST.unpack(request)
            effect = client.objection(caller, *self._kinds[number], values)
            if effect is None:
                fcntl.ioctl(listener, _SEND, _RESPONSE.pack(call, 0, 0, _CONTINUE))
                return
            # This raises if the caller has died meanwhile, and what was read of it means nothing.
            fcntl.ioctl(listener, _IS_PENDING, struct.pack("Q", call))
            write_report(self._report, effect)
            # A refused call could be caught or passed over, and an old file read in its place.
            os.kill(client.pid, _signal.SIGKILL)
            os.kill(caller, _signal.SIGKILL)
        except (FileNotFoundError, ProcessLookupError):
            # The caller has ended, or a signal has interrupted its call.
            return


def main() -> None:
    server, parent, report, deletes_made = sys.argv[1:]
    arbiter = _Arbiter(int(server), report)
    arbiter.serve(int(parent))
    if deletes_made:
        arbiter.policy.delete_made()
    os._exit(0)
