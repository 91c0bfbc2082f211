"""Guards files from code that runs in the user's own process. Only Python's own calls are seen."""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from loadtune.state.files import audit
from loadtune.state.files.guard import WriteStopped
from loadtune.state.files.policy import WritePolicy
from loadtune.system import torch_internals

_thread = threading.local()


class _Stop(SystemExit):
    """Passes through the `except Exception` of code that retries, and ends a thread silently."""


class ThreadGuard:
    """Stops a thread before it changes a file.

    While the guard is `installed`, a `with` block guards the calling thread, and those on which
    autograd runs its backward passes, and raises WriteStopped. Entering is cheap enough to do for
    each timed step. Of two blocks, the inner one applies.
    """

    def __init__(
        self, policy: WritePolicy, *, allows_commands: bool, covers_new_threads: bool
    ) -> None:
        self._policy = policy
        self._allows_commands = allows_commands
        self._covers_new_threads = covers_new_threads
        self._pid = os.getpid()
        self._older_threads = set(threading.enumerate())
        self._effect: str | None = None
        self._is_entered = False
        self._outer: ThreadGuard | None = None
        # The garbage collector's phases, "start" and "stop", with the latest last.
        self._phases: dict[str, object] = {}

    @contextmanager
    def installed(self) -> Iterator[None]:
        hooks = audit.policy_applied(
            self._policy, self._stop, allows_commands=self._allows_commands, applies=self._applies
        )
        # A callback in Python would swallow a Ctrl-C. These two move each phase to the end.
        callbacks = self._phases.pop, self._phases.__setitem__
        gc.callbacks.extend(callbacks)
        try:
            with hooks:
                yield
        finally:
            for callback in callbacks:
                gc.callbacks.remove(callback)

    def __enter__(self) -> None:
        self._outer = getattr(_thread, "guard", None)
        _thread.guard = self
        self._is_entered = True

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        _thread.guard = self._outer
        self._is_entered = False
        effect = self._effect
        self._effect = None
        # The guarded code may have caught the first exception, or raised another in its place.
        if effect is not None and kind is not KeyboardInterrupt:
            raise WriteStopped(effect) from None

    def _applies(self) -> bool:
        # The collector runs the finalizers of the user's own garbage, on whichever thread it is.
        if os.getpid() != self._pid or list(self._phases)[-1:] == ["start"]:
            return False
        if (guard := getattr(_thread, "guard", None)) is not None:
            return guard is self
        if self._is_entered and torch_internals.is_in_backward():
            return True
        return self._covers_new_threads and threading.current_thread() not in self._older_threads

    def _stop(self, effect: str) -> NoReturn:
        if self._effect is None:
            self._effect = effect
        raise _Stop
