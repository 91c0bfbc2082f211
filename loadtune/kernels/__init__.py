"""Compiled versions of the dearest library calls of a dataset, with identical output.

A kernel is compared with the installed library before use, and on some real calls. After any
difference or failure, the library's own call runs. No library is imported on the user's behalf.
"""

from collections.abc import Callable

from loadtune.kernels.gate import Gate
from loadtune.kernels.resize import Resize

__all__ = ["install", "prepare", "usage"]

KERNELS = (Resize,)

_gates = [Gate(kernel()) for kernel in KERNELS]


def install(on_wanted: Callable[[], None] = lambda: None) -> None:
    """Patches the calls of the libraries that are loaded. For workers only; may be repeated.

    A kernel is compiled once the library's call has taken as long as that will. It then calls
    `on_wanted`, if it has passed its check.
    """
    for gate in _gates:
        gate.install(on_wanted)


def prepare() -> None:
    """Compiles and checks the kernels of the loaded libraries now, and patches nothing."""
    for gate in _gates:
        gate.prepare()


def usage() -> dict[str, int]:
    """How many calls each kernel has served in this process. Those with none are left out."""
    return {gate.kernel.name: gate.calls_served for gate in _gates if gate.calls_served}
