"""The kernels by name."""

from collections.abc import Callable, Container
from functools import partial

from loadtune.kernels import _gates

NAMES = tuple(gate.kernel.name for gate in _gates)


def install(on_wanted: Callable[[str], None] = lambda name: None) -> None:
    for gate in _gates:
        gate.install(partial(on_wanted, gate.kernel.name))


def prepare(names: Container[str]) -> None:
    for gate in _gates:
        if gate.kernel.name in names:
            gate.prepare()


def called() -> set[str]:
    return {gate.kernel.name for gate in _gates if gate._library_seconds or gate.calls_served}
