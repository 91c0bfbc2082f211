"""The base class of the kernels, and helpers for checking their arguments."""

import ctypes
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from typing import Any

LibraryFunction = Callable[..., Any]
Arguments = tuple[Any, ...]

# Any number below this fits a C `int`, as libraries require of some arguments.
_LARGEST = 2**31


class Kernel(ABC):
    """A compiled version of one library call, with identical output."""

    name: str
    # Where the call is: a module, and "function" or "Class.method" in it.
    module: str
    attribute: str
    # CPU time to compile and check the kernel, on a 2-core EPYC virtual machine.
    setup_seconds: float

    @abstractmethod
    def accept(self, *args: Any, **kwargs: Any) -> Arguments | None:
        """Turns the arguments of the library's call into those of `run`.

        Returns None for a call that the kernel does not cover, which the library then runs.
        """

    @abstractmethod
    def compile(self, original: LibraryFunction) -> None:
        """Compiles what `run` needs. It may call `original`, to learn which version that is."""

    @abstractmethod
    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Returns what the library would, and changes no argument."""

    @abstractmethod
    def examples(self) -> Iterable[Arguments]:
        """Gives arguments for the library's call on which its versions and builds may differ."""

    @abstractmethod
    def are_identical(self, ours: Any, theirs: Any) -> bool:
        """Whether no caller could tell two results apart."""

    def examples_start_threads(self) -> bool:
        """Whether the library would start threads for the examples.

        They are then checked at the first real call, so that compiling starts no thread.
        """
        return False

    def code_path(self, *args: Any, **kwargs: Any) -> Hashable:
        """Names the path that the library takes, given the arguments of `run`.

        The first real calls on each path are compared with the library.
        """
        return None

    def patch_references(self, original: LibraryFunction, replacement: LibraryFunction) -> None:
        """Points other references to `original`, such as a registry's, at its replacement."""
        return None


def is_number(value: Any, integer: bool = False) -> bool:
    """Whether this is one of Python's own numbers, finite and of moderate size."""
    is_plain = type(value) is int or (isinstance(value, float) and not integer)
    return is_plain and -_LARGEST < value < _LARGEST


def are_numbers(values: Any, count: int, integer: bool = False) -> bool:
    """Whether this is a tuple or list of `count` values that pass `is_number`."""
    is_sequence = isinstance(values, (tuple, list)) and len(values) == count
    return is_sequence and all(is_number(value, integer) for value in values)


def round_up(number: int, multiple: int) -> int:
    return number + -number % multiple


def to_float32(number: float) -> float:
    return ctypes.c_float(number).value


def noise_bytes(count: int) -> bytes:
    """Makes random-looking bytes that are the same every time and draw from no generator."""
    return hashlib.shake_128(str(count).encode()).digest(count)
