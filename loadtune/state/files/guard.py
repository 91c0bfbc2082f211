"""Stops child processes before they change a file."""

import os
import socket
import subprocess
import sys
import uuid
from array import array
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

from loadtune.records.findings import Finding, finding
from loadtune.state.files import audit, seccomp
from loadtune.state.files.policy import Stamp, WritePolicy, is_system_path, write_report
from loadtune.state.files.seccomp import ReportedReads
from loadtune.system import torch_internals
from loadtune.system.interrupts import ctrl_c_deferred
from loadtune.system.process import descriptors

# It skips `loadtune/__init__.py`, whose imports would take longer than the rest of its start.
_START_ARBITER = """
import sys
sys.modules["loadtune"] = package = type(sys)("loadtune")
package.__path__ = [sys.argv.pop(1)]
from loadtune.state.files.arbiter import main
main()
"""
_PACKAGE_FOLDER = str(Path(__file__).parents[2])
# Room for the names of some thousands of files in one batch.
_PIPE_BYTES = 2**20
# Rule of thumb: for the arbiter to delete a copy's temporary files.
_CLEANING_SECONDS = 5.0


class WriteStopped(Exception):
    """Guarded code was stopped before it had an effect. The message is what it would have done."""

    @property
    def finding(self) -> Finding:
        message = f"Reading would {self}. loadtune stopped that, and your settings stand."
        return finding("writes-files", message)


class GuardAddress(NamedTuple):
    """What a child needs to enter a guard. `arbiter` is 0 where there is none."""

    report: str
    arbiter: int = 0

    @property
    def socket_name(self) -> str:
        return f"\0{os.path.basename(self.report)}"


class FileGuard:
    """The parent's side of a guard. Unless it `is_on`, it has no address and does nothing.

    Each child passes `address` to `enter_guard`, and is killed if it is about to change a file.
    With `deletes_made`, no temporary file of theirs outlives the guard.
    """

    def __init__(self, *, is_on: bool, deletes_made: bool) -> None:
        self._pid = os.getpid()
        self._deletes_made = deletes_made
        self._arbiter: subprocess.Popen[bytes] | None = None
        self.address: GuardAddress | None = None
        if not is_on:
            return
        folder = torch_internals.share_temp_folder()
        self.address = GuardAddress(os.path.join(folder, f"loadtune-{uuid.uuid4().hex}"))
        if seccomp.is_available() and _entered is None:
            self._arbiter = self._start_arbiter(self.address)
            self.address = self.address._replace(arbiter=self._arbiter.pid)

    def raise_if_stopped(self) -> None:
        if self.address is not None and os.path.exists(self.address.report):
            raise WriteStopped(os.fsdecode(Path(self.address.report).read_bytes())) from None

    def close(self) -> None:
        """Ends the arbiter and deletes the report. Call it once the children have ended."""
        if self._pid != os.getpid() or self.address is None:
            return
        arbiter = self._arbiter
        self._arbiter = None
        if arbiter is not None:
            with ctrl_c_deferred(), arbiter:
                if self._deletes_made:
                    _wait_for_cleaning(arbiter)
                arbiter.kill()
        with suppress(FileNotFoundError):
            os.remove(self.address.report)

    def _start_arbiter(self, address: GuardAddress) -> "subprocess.Popen[bytes]":
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server, audit.muted():
            server.bind(address.socket_name)
            server.listen(socket.SOMAXCONN)
            arguments = [
                _PACKAGE_FOLDER,
                str(server.fileno()),
                str(self._pid),
                address.report,
                "delete" if self._deletes_made else "",
            ]
            return subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _START_ARBITER, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[server.fileno()],
                # A signal to the whole job must not end it before the workers.
                start_new_session=True,
            )


def _wait_for_cleaning(arbiter: "subprocess.Popen[bytes]") -> None:
    """Tells the arbiter to delete the children's temporary files and end, and waits for that."""
    with suppress(subprocess.TimeoutExpired):
        if arbiter.stdin is None or arbiter.stdin.closed:
            # The garbage collector may close the pipe before a finalizer closes the guard. The
            # arbiter takes that for the same order.
            arbiter.wait(_CLEANING_SECONDS)
        else:
            arbiter.communicate(b"\n", _CLEANING_SECONDS)


class EnteredGuard:
    """The child's side of a guard. It lasts for good, and covers what the child forks or runs."""

    def __init__(self, address: GuardAddress, reads: ReportedReads) -> None:
        self._address = address
        # The pipe on which the arbiter reports reads. None without an arbiter.
        self._reads: int | None = None
        self._hooks = ExitStack()
        self.policy = WritePolicy(os.path.dirname(address.report))
        self.policy.add_process(os.getpid())
        if address.arbiter and self._connect(reads):
            self._hooks.enter_context(audit.tokens_reported(self._add_token))
        else:
            hooks = audit.policy_applied(self.policy, self.stop, allows_commands=False)
            self._hooks.enter_context(hooks)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._add_this_process)

    @property
    def descriptors(self) -> list[int]:
        """The descriptors that the guard itself needs."""
        return [] if self._reads is None else [self._reads, self._connection.fileno()]

    def stop(self, effect: str) -> NoReturn:
        """Reports `effect` to the parent, and ends this process."""
        with audit.muted():
            write_report(self._address.report, effect)
        os._exit(1)

    def take_reads(self) -> dict[str, Stamp]:
        """The files that C libraries and commands have opened since the last call.

        Raises if the arbiter has gone, since calls may then have failed.
        """
        if self._reads is None:
            return {}
        try:
            text = os.fsdecode(os.read(self._reads, _PIPE_BYTES))
        except BlockingIOError:
            return {}
        if not text:
            raise ChildProcessError("the process that guards its files has ended")
        reads: dict[str, Stamp] = {}
        # Backwards, so that a file's first stamp stands.
        for line in reversed(text.split("\0")[:-1]):
            stamp, _, path = line.partition(":")
            reads[path] = tuple(map(int, stamp.split())) if stamp else None
        return reads

    def _connect(self, reads: ReportedReads) -> bool:
        """Installs the filter, and hands it to the arbiter. False if the kernel refuses it."""
        import fcntl

        torch_internals.start_sharing_manager()
        files = [file for file in descriptors.open_for_writing() if not is_system_path(file.path)]
        readable = [file.number for file in files if not file.is_log]
        logs = [file.number for file in files if file.is_log]
        seccomp.show_memory_to(self._address.arbiter)
        self._connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._connection.settimeout(None)
        self._connection.connect(self._address.socket_name)
        if (listener := seccomp.install(readable, logs, reads)) is None:
            return False
        self._reads, far_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        if reads is not ReportedReads.NONE:
            with suppress(OSError):
                fcntl.fcntl(far_end, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        message = " ".join(["filter", *(str(file.inode) for file in files)])
        attached = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", [listener, far_end]))
        self._connection.sendmsg([message.encode()], [attached])
        os.close(listener)
        os.close(far_end)
        return True

    def _add_token(self, token: str) -> None:
        self.policy.add_token(token)
        self._send(f"token {token}")

    def _add_this_process(self) -> None:
        self.policy.add_process(os.getpid())
        if self._reads is not None:
            seccomp.show_memory_to(self._address.arbiter)
            self._send(f"process {os.getpid()}")

    def _send(self, message: str) -> None:
        # If the arbiter has gone, `take_reads` tells.
        with suppress(OSError):
            self._connection.send(os.fsencode(message))


_entered: EnteredGuard | None = None


def enter_guard(address: GuardAddress, reads: ReportedReads = ReportedReads.NONE) -> EnteredGuard:
    """Guards this child process for good. One that has inherited a guard stays in that."""
    global _entered
    if _entered is None:
        _entered = EnteredGuard(address, reads)
    return _entered


def entered_guard() -> EnteredGuard | None:
    return _entered
