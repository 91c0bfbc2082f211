"""Decides, call by call, whether a kernel or the library runs."""

import contextlib
import sys
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from types import BuiltinFunctionType
from typing import Any

from loadtune.kernels import compiler
from loadtune.kernels.kernel import Arguments, Function, Kernel
from loadtune.system.clock import perf_counter
from loadtune.system.process.patching import patch

# A compared call costs as much as 5 to 20 others, so these add 2% to 7% to a kernel's time. The
# interval is prime, so that the calls of a sample take turns at being compared.
FIRST_COMPARED = 3
COMPARE_EVERY = 307

_preparing = threading.Lock()


class Gate:
    """Stands before a library's call: compiles its kernel once that pays, and keeps checking it."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.is_ready = False
        # Whether the library has had a call that the kernel could take.
        self.is_called = False
        # Why the library's own call runs for good, if it does.
        self.off_because: str | None = None
        self._is_checked = False
        self._served: Counter[Hashable] = Counter()
        self._library_seconds = 0.0
        self._library: Function | None = None
        self._on_wanted: Callable[[], None] = lambda: None

    @property
    def calls_served(self) -> int:
        return sum(list(self._served.values()))

    def install(self, on_wanted: Callable[[], None]) -> None:
        """Patches the call, if its library is loaded and nobody else has patched it."""
        self._on_wanted = on_wanted
        if self._library is not None or self.off_because is not None:
            return
        library = self._find_library()
        owner, name = self._place()
        if library is not None and patch(owner, name, self._wrap):
            # Without this, some calls only miss the kernel.
            with contextlib.suppress(Exception):
                self.kernel.redirect(library, getattr(owner, name))

    def prepare(self) -> bool:
        """Compiles and checks the kernel. Returns whether this call has made it ready."""
        library = self._library or self._find_library()
        # Nobody waits for the lock: a fork may have left it held by a thread that is gone.
        if library is None or not _preparing.acquire(blocking=False):
            return False
        try:
            if self.is_ready or self.off_because is not None:
                return False
            self.kernel.compile(library)
            if not self.kernel.examples_start_threads():
                self._check_examples(library)
            self.is_ready = True
        except Exception as error:
            self._turn_off(repr(error))
        finally:
            _preparing.release()
        return self.is_ready

    def _place(self) -> tuple[Any, str]:
        owner = sys.modules.get(self.kernel.module)
        class_name, _, name = self.kernel.attribute.rpartition(".")
        if class_name:
            owner = getattr(owner, class_name, None)
        return owner, name

    def _find_library(self) -> Function | None:
        """The library's own function, if that is what its name is bound to."""
        owner, name = self._place()
        function = getattr(owner, name, None)
        if function is None or isinstance(function, BuiltinFunctionType):
            return function
        file = getattr(getattr(function, "__code__", None), "co_filename", None)
        return function if file == sys.modules[self.kernel.module].__file__ else None

    def _check_examples(self, library: Function) -> None:
        for example in self.kernel.examples():
            accepted = self.kernel.accept(*example)
            if accepted is None:
                raise ValueError("The kernel does not accept its own example.")
            if not self.kernel.same(self.kernel.run(*accepted), library(*example)):
                raise ValueError("The library gives another result on an example.")
        self._is_checked = True

    def _wrap(self, library: Function) -> Function:
        self._library = library

        def call(*args: Any, **kwargs: Any) -> Any:
            accepted = self._accept(args, kwargs)
            if accepted is None:
                return library(*args, **kwargs)
            self.is_called = True
            if self.is_ready:
                return self._serve(accepted, library, args, kwargs)
            started = perf_counter()
            result = library(*args, **kwargs)
            self._charge(perf_counter() - started)
            return result

        # TorchScript compiles this in place of the wrapper.
        call.__prepare_scriptable__ = lambda: library  # type: ignore[attr-defined]
        return call

    def _accept(self, args: Arguments, kwargs: dict[str, Any]) -> Arguments | None:
        if self.off_because is not None:
            return None
        # Only arguments that do not fit are caught. The error of a damaged file has to pass,
        # because Pillow may not raise it when it is asked to load the image a second time.
        try:
            return self.kernel.accept(*args, **kwargs)
        except TypeError:
            return None

    def _charge(self, seconds: float) -> None:
        self._library_seconds += seconds
        cost = self.kernel.setup_seconds + compiler.start_seconds()
        if self._library_seconds >= cost and self.prepare():
            self._on_wanted()

    def _serve(
        self, accepted: Arguments, library: Function, args: Arguments, kwargs: dict[str, Any]
    ) -> Any:
        try:
            if not self._is_checked:
                self._check_examples(library)
            ours = self.kernel.run(*accepted)
        except Exception as error:
            self._turn_off(repr(error))
        if self.off_because is not None:
            return library(*args, **kwargs)
        variant = self.kernel.variant(*accepted)
        earlier = self._served[variant]
        if earlier >= FIRST_COMPARED and earlier % COMPARE_EVERY:
            self._served[variant] += 1
            return ours
        theirs = library(*args, **kwargs)
        if self._are_same(ours, theirs):
            self._served[variant] += 1
        else:
            self._turn_off("The library gives another result on a real call.")
        return theirs

    def _are_same(self, ours: Any, theirs: Any) -> bool:
        try:
            return self.kernel.same(ours, theirs)
        except Exception:
            return False

    def _turn_off(self, reason: str) -> None:
        self.off_because = reason
        self.is_ready = False
