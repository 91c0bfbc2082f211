"""A transform's output, sealed, so that any use of it by the dataset's own code shows."""

import operator
from collections.abc import Callable, Iterator
from typing import Any, Protocol

_BINARY = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
# Python looks these up on the class, past `__getattribute__`.
_SPECIAL = (
    *(f"{side}{name}" for name in _BINARY.split() for side in ("", "r", "i")),
    *("eq", "ne", "lt", "le", "gt", "ge", "hash", "neg", "pos", "abs", "invert", "round"),
    *("bool", "int", "float", "index", "len", "contains", "setitem", "delitem", "call"),
    *("str", "repr", "format", "setattr", "delattr", "copy", "deepcopy", "enter", "exit"),
)


class OutputUsed(BaseException):
    """The dataset used a token. Its `except Exception` cannot swallow this."""


class Tracer(Protocol):
    """Whoever made a token."""

    def pick(self, seal: "TraceSlot", key: Any) -> Any:
        """One member of a dict or a tuple."""

    def unpack(self, seal: "TraceSlot") -> Iterator[Any]:
        """The members of a tuple."""

    def touch(self, seal: "TraceSlot") -> None:
        """Raises Touched, unless the sample is long since finished."""


class TraceSlot:
    """What a token stands for: the value in `slot`, made by the transform of this `signature`."""

    def __init__(self, keeper: Tracer, value: Any, slot: int = 0, signature: str = "") -> None:
        self.keeper = keeper
        self.value = value
        self.slot = slot
        self.signature = signature
        self.is_used = False

    def opened(self) -> Any:
        self.keeper.touch(self)
        return self.value


class TracedOutput:
    """It can be passed on, put in a container, or taken apart if it is a dict or a tuple."""

    __slots__ = ("__weakref__", "seal")

    def __init__(self, seal: TraceSlot) -> None:
        object.__setattr__(self, "seal", seal)

    def __getattribute__(self, name: str) -> Any:
        return getattr(seal_of(self).opened(), name)

    def __getitem__(self, key: Any) -> Any:
        return seal_of(self).keeper.pick(seal_of(self), key)

    def __iter__(self) -> Iterator[Any]:
        return seal_of(self).keeper.unpack(seal_of(self))


def seal_of(token: Any) -> TraceSlot:
    return object.__getattribute__(token, "seal")


def is_token(item: Any) -> bool:
    # isinstance would ask the token for its class.
    return type(item) is TracedOutput


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda token, *args: operator.methodcaller(name, *args)(seal_of(token).opened())


for _name in _SPECIAL:
    setattr(TracedOutput, f"__{_name}__", _forwarded(f"__{_name}__"))
