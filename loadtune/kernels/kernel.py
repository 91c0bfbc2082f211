"""What a kernel has to provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from typing import Any

Function = Callable[..., Any]
Arguments = tuple[Any, ...]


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

    def variant(self, *args: Any, **kwargs: Any) -> Hashable:
        """Which of its paths the library takes. The first real calls on each are compared."""
        return None
