"""Placeholders for a transform's output, which show whether the dataset's own code uses it.

A hit skips `__getitem__`. That is only right if `__getitem__` does nothing with the output of a
random transform but return it, or pass it to another transform.
"""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

_BINARY = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
# Python looks these up on the class, past `__getattribute__`.
_SPECIAL = (
    *(f"{side}{name}" for name in _BINARY.split() for side in ("", "r", "i")),
    *("eq", "ne", "lt", "le", "gt", "ge", "hash", "neg", "pos", "abs", "invert", "round"),
    *("bool", "int", "float", "index", "len", "contains", "setitem", "delitem", "call"),
    *("str", "repr", "format", "setattr", "delattr", "copy", "deepcopy", "enter", "exit"),
)


class OutputUsedError(BaseException):
    """Ends a read that has used a placeholder. The dataset's `except Exception` cannot catch it."""


class Tracer(Protocol):
    """Decides what happens when code does something with a placeholder."""

    def get_member(self, slot: "Slot", key: Any) -> Any:
        """Answers `placeholder[key]`."""

    def iterate(self, slot: "Slot") -> Iterator[Any]:
        """Answers `iter(placeholder)`."""

    def on_use(self, slot: "Slot") -> None:
        """Hears of any other use. It raises OutputUsedError, unless the read is over."""


@dataclass(eq=False)
class Slot:
    """The value that a placeholder stands for."""

    tracer: Tracer
    value: Any
    # Its position among the slots of one read.
    number: int = 0
    # Of the chain that made the value.
    signature: str = ""
    # Whether the placeholder has turned up again: in the sample, or as a transform's input.
    is_found: bool = False

    def use(self) -> Any:
        """Reports a use to the tracer, and returns the value if that allows it."""
        self.tracer.on_use(self)
        return self.value


class Placeholder:
    """Stands for a value, and reports each use of it to the slot's tracer.

    It can be passed on, put in a container, or taken apart if the value is a dict or a tuple.
    """

    __slots__ = ("__weakref__", "slot")

    def __init__(self, slot: Slot) -> None:
        object.__setattr__(self, "slot", slot)

    def __getattribute__(self, name: str) -> Any:
        return getattr(slot_of(self).use(), name)

    def __getitem__(self, key: Any) -> Any:
        slot = slot_of(self)
        return slot.tracer.get_member(slot, key)

    def __iter__(self) -> Iterator[Any]:
        slot = slot_of(self)
        return slot.tracer.iterate(slot)


def slot_of(placeholder: Placeholder) -> Slot:
    return object.__getattribute__(placeholder, "slot")


def is_placeholder(item: object) -> bool:
    # isinstance would ask the placeholder for its class, which is a use.
    return type(item) is Placeholder


def _special_method(name: str) -> Callable[..., Any]:
    def method(placeholder: Placeholder, *args: Any) -> Any:
        return operator.methodcaller(name, *args)(slot_of(placeholder).use())

    return method


for _name in _SPECIAL:
    setattr(Placeholder, f"__{_name}__", _special_method(f"__{_name}__"))
