"""Gets the report out when the process is about to end without unwinding.

That is by a signal that the script does not handle, or by `os._exit`. The script still sees its
signals as it would on its own.
"""

import _thread
import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from types import FrameType

# What `signal.signal` takes and returns.
_Handler = Callable[[int, FrameType | None], object] | int | None

# What schedulers, launchers and terminals send. By default each ends the process at once.
_SIGNAL_NAMES = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")
# A message in the pipe is one byte: one of these kinds, plus a signal's number.
_NUMBERS_PER_KIND = 32
# The signal has arrived. Python itself writes these.
_ARRIVED = 0
# From now on the signal has its default action; or a handler of the script's.
_NOW_DEFAULT = 96
_NOW_SCRIPTS = 128
# The main thread has run our handler for it.
_HANDLED = 160
# Rules of thumb: for the main thread to stop; and for a report, well within a grace of 10 s.
_STOPPING_SECONDS = 0.5
_REPORT_SECONDS = 8.0


def exit_code_for(number: int) -> int:
    """Returns the code by which a shell shows that a signal ended a process."""
    return 128 + number


class SignalHandler:
    """Calls `on_end`, with a signal's name or an exit code, before the process ends abruptly.

    `on_signal` hears of each signal that the script handles itself. A thread makes these calls,
    since Python runs no handler while the script is stuck in a collective.
    """

    def __init__(
        self, on_end: Callable[[str | None, int | None], None], on_signal: Callable[[str], None]
    ) -> None:
        self._on_end = on_end
        self._on_signal = on_signal
        self._pid = os.getpid()
        self._real_signal = signal.signal
        self._real_getsignal = signal.getsignal
        self._real_exit = os._exit
        self._numbers = set[int]()
        # The signal that the process is to die of, once one has come.
        self._fatal = 0
        self._is_main_parked = False
        self._deferrals = 0
        # Each forking thread's signal mask from before the fork.
        self._masks = dict[int, Iterable[int]]()

    def install(self) -> None:
        os._exit = self._exit_after_report  # type: ignore[assignment]
        if sys.platform == "win32":
            return
        self._numbers = {getattr(signal, name) for name in _SIGNAL_NAMES}
        read_end, self._pipe = os.pipe()
        os.set_blocking(self._pipe, False)
        signal.set_wakeup_fd(self._pipe, warn_on_full_buffer=False)
        # Not of `threading`, whose list of threads a script may join.
        _thread.start_new_thread(self._listen, (read_end,))
        signal.signal = self._signal_for_script  # type: ignore[assignment]
        signal.getsignal = self._getsignal_for_script  # type: ignore[assignment]
        for number in self._numbers:
            if self._real_getsignal(number) is signal.SIG_DFL:
                self._signal_for_script(number, signal.SIG_DFL)
        os.register_at_fork(
            before=self._block_signals,
            after_in_parent=self._unblock_signals,
            after_in_child=self._uninstall_in_child,
        )

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Lets the main thread finish this block before a fatal signal stops it.

        It is for work that the last report would have to wait for.
        """
        self._deferrals += 1
        try:
            yield
        finally:
            self._deferrals -= 1
            if self._fatal:
                self._park_main_thread()

    def _getsignal_for_script(self, signalnum: int) -> _Handler:
        return self._hide_own(self._real_getsignal(signalnum))

    def _signal_for_script(self, signalnum: int, handler: _Handler) -> _Handler:
        """Stands in for `signal.signal`. Where the script asks for the default, it sets ours."""
        is_ours = signalnum in self._numbers and os.getpid() == self._pid
        if not is_ours or threading.get_ident() != threading.main_thread().ident:
            return self._hide_own(self._real_signal(signalnum, handler))
        # Through the pipe, so that the thread knows who had each signal when it came.
        self._send(_NOW_SCRIPTS + signalnum)
        try:
            if handler == signal.SIG_DFL:
                handler = self._handle
            return self._hide_own(self._real_signal(signalnum, handler))
        finally:
            if self._real_getsignal(signalnum) == self._handle:
                self._send(_NOW_DEFAULT + signalnum)

    def _hide_own(self, handler: _Handler) -> _Handler:
        return signal.SIG_DFL if handler == self._handle else handler

    def _send(self, message: int) -> None:
        with contextlib.suppress(OSError):
            os.write(self._pipe, bytes([message]))

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self._fatal = number
        # The script may have taken the pipe's place, as asyncio does.
        self._send(_HANDLED + number)
        if not self._deferrals:
            self._park_main_thread()

    def _park_main_thread(self) -> None:
        """Keeps the script from going further while the report is written, and then dies."""
        self._is_main_parked = True
        deadline = time.monotonic() + _REPORT_SECONDS
        while time.monotonic() < deadline:
            # torch raises here too, when the signal ends its workers.
            with contextlib.suppress(BaseException):
                time.sleep(_STOPPING_SECONDS)
        self._die()

    def _listen(self, read_end: int) -> None:
        """Reads the pipe, on a thread of its own."""
        with_default_action = set[int]()
        with contextlib.suppress(OSError):
            while message := os.read(read_end, 1):
                number = message[0] % _NUMBERS_PER_KIND
                kind = message[0] - number
                if kind == _NOW_DEFAULT:
                    with_default_action.add(number)
                elif kind == _NOW_SCRIPTS:
                    with_default_action.discard(number)
                elif kind == _HANDLED or (kind == _ARRIVED and number in with_default_action):
                    self._report_and_die(number)
                elif kind == _ARRIVED and number in self._numbers:
                    self._on_signal(signal.Signals(number).name)

    def _report_and_die(self, number: int) -> None:
        self._fatal = number
        try:
            # In case the report hangs.
            _thread.start_new_thread(self._die, (_REPORT_SECONDS,))
            deadline = time.monotonic() + _STOPPING_SECONDS
            while not self._is_main_parked and time.monotonic() < deadline:
                time.sleep(_STOPPING_SECONDS / 50)
            self._on_end(signal.Signals(number).name, None)
        finally:
            self._die()

    def _die(self, after: float = 0.0) -> None:
        """Ends the process by the fatal signal's default action."""
        time.sleep(after)
        # Unlike `signal.signal`, this works on any thread.
        ctypes.pythonapi.PyOS_setsig(int(self._fatal), None)
        os.kill(self._pid, self._fatal)
        # A container's first process is not ended by a signal that it has no handler for.
        time.sleep(_STOPPING_SECONDS)
        self._real_exit(exit_code_for(self._fatal))

    def _exit_after_report(self, status: int) -> None:
        try:
            if os.getpid() == self._pid:
                with self.deferred():
                    self._on_end(None, status)
        finally:
            self._real_exit(status)

    def _block_signals(self) -> None:
        """Blocks our signals for a fork. Python would forget one that reached the child early."""
        self._masks[threading.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, self._numbers)

    def _unblock_signals(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._masks.pop(threading.get_ident()))

    def _uninstall_in_child(self) -> None:
        for number in self._numbers:
            if self._real_getsignal(number) == self._handle:
                self._real_signal(number, signal.SIG_DFL)
        wakeup = signal.set_wakeup_fd(-1)
        if wakeup != self._pipe:
            # It is the script's own.
            signal.set_wakeup_fd(wakeup)
        self._unblock_signals()
