"""What a kernel has to provide."""

import ctypes
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from typing import Any

Function = Callable[..., Any]
Arguments = tuple[Any, ...]

# Any number below this fits a C `int`, as libraries require of some arguments.
_LARGEST = 2**31


class Kernel(ABC):
    """A compiled version of one library call, with identical output."""

    name: str
    # Where the call is: a module, and "function" or "Class.method" in it.
    module: str
    attribute: str
    # CPU time to compile and check it, on a 2-core EPYC virtual machine.
    setup_seconds: float

    @abstractmethod
    def accept(self, *args: Any, **kwargs: Any) -> Arguments | None:
        """Takes the library's arguments. Returns those of `run`, or None to leave it the call."""

    @abstractmethod
    def compile(self, library: Function) -> None:
        """Makes `run` ready. It may call the library's function, to learn which version it is."""

    @abstractmethod
    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Returns what the library would, and changes no argument."""

    @abstractmethod
    def examples(self) -> Iterable[Arguments]:
        """Arguments for the library's call, on which its versions and builds may differ."""

    @abstractmethod
    def same(self, ours: Any, theirs: Any) -> bool:
        """Whether no caller could tell two results apart."""

    def examples_start_threads(self) -> bool:
        """Whether the library would start threads for them. Then they wait for a real call."""
        return False

    def variant(self, *args: Any, **kwargs: Any) -> Hashable:
        """Which of its paths the library takes. The first real calls on each are compared."""
        return None

    def redirect(self, library: Function, replacement: Function) -> None:
        """Reaches what else refers to the library's function, once its name has been patched."""
        return None


def is_number(value: Any, whole: bool = False) -> bool:
    """Whether this is one of Python's own numbers, finite and of moderate size."""
    is_plain = type(value) is int or (isinstance(value, float) and not whole)
    return is_plain and -_LARGEST < value < _LARGEST


def are_numbers(values: Any, count: int, whole: bool = False) -> bool:
    """Whether this is a tuple or list of `count` such numbers."""
    is_sequence = isinstance(values, (tuple, list)) and len(values) == count
    return is_sequence and all(is_number(value, whole) for value in values)


def single(number: float) -> float:
    """Rounds to single precision."""
    return ctypes.c_float(number).value


def noise_bytes(count: int) -> bytes:
    """Bytes for examples, which are the same every time and draw from no generator."""
    return hashlib.shake_128(str(count).encode()).digest(count)
