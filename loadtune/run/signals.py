"""Gets the report out when the process is about to end without unwinding: by a signal that the
script does not handle, or by `os._exit`. The script sees its signals as it would on its own."""

import _thread
import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

# What schedulers, launchers and terminals send. By default each ends the process at once.
_NAMES = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")
# Python writes a signal's own number to the pipe. These are added to it for the other messages.
_NOW_DEFAULT = 96
_NOW_THEIRS = 128
_HANDLED = 160
_SPAN = 32
# Rules of thumb: for the script to come to rest; and for a report, well within a grace of 10 s.
_RESTING_SECONDS = 0.5
_REPORT_SECONDS = 8.0


class Endings:
    """`on_end` gets a signal's name or an exit code. `on_signal` hears of the script's own.

    A thread does the work, since Python runs no handler while the script is stuck in a collective.
    """

    def __init__(
        self, on_end: Callable[[str | None, int | None], None], on_signal: Callable[[str], None]
    ) -> None:
        self._on_end = on_end
        self._on_signal = on_signal
        self._pid = os.getpid()
        self._set = signal.signal
        self._get = signal.getsignal
        self._exit = os._exit
        self._numbers = set[int]()
        self._is_dying = self._is_resting = False
        self._busy = 0
        self._masks = dict[int, Any]()

    def install(self) -> None:
        os._exit = self._exit_after_report  # type: ignore[assignment]
        if sys.platform == "win32":
            return
        self._numbers = {getattr(signal, name) for name in _NAMES}
        reading, self._pipe = os.pipe()
        os.set_blocking(self._pipe, False)
        signal.set_wakeup_fd(self._pipe, warn_on_full_buffer=False)
        # Not of `threading`, whose list of threads a script may join.
        _thread.start_new_thread(self._listen, (reading,))
        signal.signal, signal.getsignal = self._set_as_asked, self._get_as_asked  # type: ignore[assignment]
        for number in self._numbers:
            if self._get(number) is signal.SIG_DFL:
                signal.signal(number, signal.SIG_DFL)
        os.register_at_fork(
            before=self._hold, after_in_parent=self._release, after_in_child=self._leave_child
        )

    @contextlib.contextmanager
    def undisturbed(self) -> Iterator[None]:
        """For work that the last report would have to wait for. A signal takes effect after it."""
        self._busy += 1
        try:
            yield
        finally:
            self._busy -= 1
            if self._is_dying:
                self._rest()

    def _is_ours(self, number: int) -> bool:
        return number in self._numbers and os.getpid() == self._pid

    def _as_asked(self, handler: Any) -> Any:
        return signal.SIG_DFL if handler == self._handle else handler

    def _get_as_asked(self, signalnum: int) -> Any:
        return self._as_asked(self._get(signalnum))

    def _set_as_asked(self, signalnum: int, handler: Any) -> Any:
        if not self._is_ours(signalnum) or threading.get_ident() != threading.main_thread().ident:
            return self._as_asked(self._set(signalnum, handler))
        # Through the pipe, so that the thread knows who had each signal when it came.
        self._tell(_NOW_THEIRS + signalnum)
        try:
            is_default = handler == signal.SIG_DFL
            return self._as_asked(self._set(signalnum, self._handle if is_default else handler))
        finally:
            if self._get(signalnum) == self._handle:
                self._tell(_NOW_DEFAULT + signalnum)

    def _tell(self, message: int) -> None:
        with contextlib.suppress(OSError):
            os.write(self._pipe, bytes([message]))

    def _handle(self, number: int, frame: object) -> None:
        self._is_dying = True
        self._fatal = number
        # The script may have taken the pipe's place, as asyncio does.
        self._tell(_HANDLED + number)
        if not self._busy:
            self._rest()

    def _rest(self) -> None:
        """The script goes no further. torch raises here too, when the signal ends its workers."""
        self._is_resting = True
        deadline = time.monotonic() + _REPORT_SECONDS
        while time.monotonic() < deadline:
            with contextlib.suppress(BaseException):
                time.sleep(_RESTING_SECONDS)
        self._die()

    def _listen(self, pipe: int) -> None:
        defaults = set[int]()
        with contextlib.suppress(OSError):
            while message := os.read(pipe, 1):
                number = message[0] % _SPAN
                if (kind := message[0] - number) == _NOW_DEFAULT:
                    defaults.add(number)
                elif kind == _NOW_THEIRS:
                    defaults.discard(number)
                elif kind == _HANDLED or (not kind and number in defaults):
                    self._report_and_die(number)
                elif not kind and number in self._numbers:
                    self._on_signal(signal.Signals(number).name)

    def _report_and_die(self, number: int) -> None:
        self._fatal = number
        self._is_dying = True
        try:
            _thread.start_new_thread(self._die, (_REPORT_SECONDS,))
            deadline = time.monotonic() + _RESTING_SECONDS
            while not self._is_resting and time.monotonic() < deadline:
                time.sleep(_RESTING_SECONDS / 50)
            self._on_end(signal.Signals(number).name, None)
        finally:
            self._die()

    def _die(self, after: float = 0.0) -> None:
        time.sleep(after)
        # Unlike `signal.signal`, this works on any thread.
        ctypes.pythonapi.PyOS_setsig(int(self._fatal), None)
        os.kill(self._pid, self._fatal)
        # A container's first process is not ended by a signal that it has no handler for.
        time.sleep(_RESTING_SECONDS)
        self._exit(128 + self._fatal)

    def _exit_after_report(self, status: int) -> None:
        try:
            if os.getpid() == self._pid:
                with self.undisturbed():
                    self._on_end(None, status)
        finally:
            self._exit(status)

    def _hold(self) -> None:
        """Python would forget a signal that reached a child before `_leave_child` had run."""
        self._masks[threading.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, self._numbers)

    def _release(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._masks.pop(threading.get_ident()))

    def _leave_child(self) -> None:
        for number in self._numbers:
            if self._get(number) == self._handle:
                self._set(number, signal.SIG_DFL)
        if (theirs := signal.set_wakeup_fd(-1)) != self._pipe:
            signal.set_wakeup_fd(theirs)
        self._release()
