"""Decides, call by call, whether a kernel or the library runs."""

import contextlib
import sys
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from types import BuiltinFunctionType
from typing import Any

from loadtune.kernels.compiler import start_seconds
from loadtune.kernels.kernel import Arguments, Kernel, LibraryFunction
from loadtune.system.clock import perf_counter
from loadtune.system.process.patching import patch

# A compared call costs as much as 5 to 20 others, so these add 2% to 7% to a kernel's time. The
# interval is prime, so that the calls of a sample take turns at being compared.
FIRST_COMPARED = 3
COMPARE_EVERY = 307

_preparing = threading.Lock()


class Gate:
    """Wraps a library's function, compiles its kernel once that pays, and keeps comparing them."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.is_ready = False
        # Whether the library has had a call that the kernel could take.
        self.is_called = False
        # Once this is set, only the library's own function runs.
        self.disabled_because: str | None = None
        self._has_passed_examples = False
        # How many calls the kernel has served, on each of its code paths.
        self._served: Counter[Hashable] = Counter()
        self._original_seconds = 0.0
        self._original: LibraryFunction | None = None
        self._on_wanted: Callable[[], None] = lambda: None

    @property
    def is_disabled(self) -> bool:
        return self.disabled_because is not None

    @property
    def calls_served(self) -> int:
        # A copy, since another thread may add a code path meanwhile.
        return sum(list(self._served.values()))

    def install(self, on_wanted: Callable[[], None]) -> None:
        """Patches the call, if its library is loaded and nobody else has patched it."""
        self._on_wanted = on_wanted
        if self._original is not None or self.is_disabled:
            return
        original = self._find_original()
        owner, name = self._owner_and_name()
        if original is not None and patch(owner, name, self._wrap):
            # If this fails, some calls miss the kernel, which does no harm.
            with contextlib.suppress(Exception):
                self.kernel.patch_references(original, getattr(owner, name))

    def prepare(self) -> bool:
        """Compiles and checks the kernel. Returns whether this call has made it ready."""
        original = self._original or self._find_original()
        # Nobody waits for the lock: a fork may have left it held by a thread that is gone.
        if original is None or not _preparing.acquire(blocking=False):
            return False
        try:
            if self.is_ready or self.is_disabled:
                return False
            self.kernel.compile(original)
            if not self.kernel.examples_start_threads():
                self._check_examples(original)
            self.is_ready = True
        except Exception as error:
            self._disable(repr(error))
        finally:
            _preparing.release()
        return self.is_ready

    def _owner_and_name(self) -> tuple[object, str]:
        """Finds the module or class that holds the function. It is None if that is not loaded."""
        owner: object = sys.modules.get(self.kernel.module)
        class_name, _, name = self.kernel.attribute.rpartition(".")
        if class_name:
            owner = getattr(owner, class_name, None)
        return owner, name

    def _find_original(self) -> LibraryFunction | None:
        """Returns the library's function, or None if it is not loaded or has been patched."""
        owner, name = self._owner_and_name()
        function = getattr(owner, name, None)
        if function is None or isinstance(function, BuiltinFunctionType):
            return function
        code = getattr(function, "__code__", None)
        file = getattr(code, "co_filename", None)
        return function if file == sys.modules[self.kernel.module].__file__ else None

    def _check_examples(self, original: LibraryFunction) -> None:
        for example in self.kernel.examples():
            accepted = self.kernel.accept(*example)
            if accepted is None:
                raise ValueError("The kernel does not accept its own example.")
            if not self.kernel.are_identical(self.kernel.run(*accepted), original(*example)):
                raise ValueError("The library gives another result on an example.")
        self._has_passed_examples = True

    def _wrap(self, original: LibraryFunction) -> LibraryFunction:
        self._original = original

        def call(*args: Any, **kwargs: Any) -> Any:
            accepted = self._accept(args, kwargs)
            if accepted is None:
                return original(*args, **kwargs)
            self.is_called = True
            if self.is_ready:
                return self._serve(accepted, original, args, kwargs)
            started = perf_counter()
            result = original(*args, **kwargs)
            self._count_time(perf_counter() - started)
            return result

        # TorchScript compiles this in place of the wrapper.
        call.__prepare_scriptable__ = lambda: original  # type: ignore[attr-defined]
        return call

    def _accept(self, args: Arguments, kwargs: dict[str, Any]) -> Arguments | None:
        if self.disabled_because is not None:
            return None
        # Only arguments that do not fit are caught. The error of a damaged file has to pass,
        # because Pillow may not raise it when it is asked to load the image a second time.
        try:
            return self.kernel.accept(*args, **kwargs)
        except TypeError:
            return None

    def _count_time(self, seconds: float) -> None:
        """Adds to the library's time, and compiles the kernel once that exceeds what it costs."""
        self._original_seconds += seconds
        cost = self.kernel.setup_seconds + start_seconds()
        if self._original_seconds >= cost and self.prepare():
            self._on_wanted()

    def _serve(
        self,
        accepted: Arguments,
        original: LibraryFunction,
        args: Arguments,
        kwargs: dict[str, Any],
    ) -> Any:
        """Runs the kernel. Some calls run the library too, and return its result."""
        try:
            if not self._has_passed_examples:
                self._check_examples(original)
            ours = self.kernel.run(*accepted)
        except Exception as error:
            self._disable(repr(error))
        if self.disabled_because is not None:
            return original(*args, **kwargs)
        code_path = self.kernel.code_path(*accepted)
        served = self._served[code_path]
        is_compared = served < FIRST_COMPARED or served % COMPARE_EVERY == 0
        if not is_compared:
            self._served[code_path] += 1
            return ours
        theirs = original(*args, **kwargs)
        if self._are_identical(ours, theirs):
            self._served[code_path] += 1
        else:
            self._disable("The library gives another result on a real call.")
        return theirs

    def _are_identical(self, ours: object, theirs: object) -> bool:
        try:
            return self.kernel.are_identical(ours, theirs)
        except Exception:
            return False

    def _disable(self, reason: str) -> None:
        self.disabled_because = reason
        self.is_ready = False
