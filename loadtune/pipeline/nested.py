"""The one walk over a nested sample or batch.

torch's pytree and optree see no further than a dataclass, a dict's subclass or a tokenizer's
output, and those are common batches.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from itertools import islice
from typing import Any

import numpy as np
import torch

PRIMITIVES = (type(None), bool, int, float, complex, str, bytes, range)
# Bounds that no ordinary batch reaches, and that end the walk of one that holds itself.
_DEEPEST = 8
_MOST_PARTS = 100_000


def attributes(item: Any) -> dict[str, Any]:
    """The instance's own dict where it has one; otherwise a copy of its slots."""
    try:
        own = object.__getattribute__(item, "__dict__")
        return own if isinstance(own, dict) else {}
    except AttributeError:
        slots = [name for base in type(item).__mro__ for name in vars(base).get("__slots__", ())]
        return {name: getattr(item, name) for name in slots if hasattr(item, name)}


def parts_of(item: Any) -> Iterable[tuple[Any, Any]]:
    """One level: each key, place or attribute, with its value."""
    if isinstance(item, Mapping):
        return item.items()
    return enumerate(item) if isinstance(item, list | tuple) else attributes(item).items()


def is_array(item: Any) -> bool:
    kinds = torch.Tensor | np.ndarray | np.generic
    return isinstance(item, kinds) or hasattr(type(item), "__array_interface__")


def is_flat(item: Any) -> bool:
    """A long list of numbers or words, such as token ids."""
    is_long = isinstance(item, list | tuple) and len(item) > 8
    return is_long and all(isinstance(part, PRIMITIVES) for part in item)


def flatten(
    item: Any, limit: int | None = 64, path: str = "", depth: int = _DEEPEST
) -> Iterator[tuple[str, Any]]:
    """Each part of `item` with its path, taking at most `limit` from any one container."""
    yield path, item
    if not depth or isinstance(item, PRIMITIVES) or is_array(item) or is_flat(item):
        return
    is_indexed = isinstance(item, Mapping | list | tuple)
    for key, part in islice(parts_of(item), limit if is_indexed or not callable(item) else 0):
        yield from flatten(
            part, limit, path + (f"[{key!r}]" if is_indexed else f".{key}"), depth - 1
        )
    for name, part in _extras(item).items():
        if not (isinstance(item, dict) and name in item):
            yield from flatten(part, limit, f"{path}.{name}", depth - 1)


def every_part(item: Any) -> Iterator[Any]:
    return (part for _, part in islice(flatten(item, None), _MOST_PARTS))


def tensors_in(item: Any) -> list[torch.Tensor]:
    return [part for part in every_part(item) if isinstance(part, torch.Tensor)]


def is_pinned(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and item.layout == torch.strided and item.is_pinned()


def pins_but_stays(batch: Any) -> bool:
    """Whether pinning would reach a part of `batch` that `map_tensors` does not."""
    kinds = (part for part in every_part(batch) if hasattr(part, "pin_memory"))
    return any(not (_can_move(part) or _is_walked(part)) for part in kinds)


def _is_walked(item: Any) -> bool:
    return isinstance(item, list | tuple | Mapping) or dataclasses.is_dataclass(item)


def map_tensors(batch: Any, change: Callable[[Any], Any]) -> Any:
    """`batch` with `change` applied to each tensor, and to each object with its own `to`."""
    return map_parts(batch, _can_move, change)


def _can_move(item: Any) -> bool:
    return callable(getattr(item, "to", None)) and not isinstance(item, Mapping)


def map_parts(item: Any, is_wanted: Callable[[Any], bool], change: Callable[[Any], Any]) -> Any:
    if type(item) in PRIMITIVES:
        return item
    if is_wanted(item):
        return change(item)
    if isinstance(item, list | tuple | Mapping):
        parts = {key: map_parts(part, is_wanted, change) for key, part in parts_of(item)}
        twin = _refilled(item, parts)
        for name, value in _extras(item).items():
            if name not in parts:
                attributes(twin)[name] = map_parts(value, is_wanted, change)
        return twin
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        item = copy.copy(item)
        for field in dataclasses.fields(item):
            part = map_parts(getattr(item, field.name), is_wanted, change)
            object.__setattr__(item, field.name, part)
    return item


def _extras(item: Any) -> dict[str, Any]:
    """What a subclass of a built-in container carries beside its members."""
    is_subclass = type(item) not in (list, tuple, dict) and isinstance(item, list | tuple | dict)
    return attributes(item) if is_subclass else {}


def _refilled(container: Any, parts: dict[Any, Any]) -> Any:
    """A container of the same class, whatever its constructor takes."""
    if isinstance(container, tuple):
        try:
            return tuple.__new__(type(container), parts.values())
        except TypeError:
            # A named tuple from C, such as torch.max's.
            return type(container)(list(parts.values()))
    if not isinstance(container, list | MutableMapping):
        return container if all(parts[key] is container[key] for key in parts) else parts
    twin = copy.copy(container)
    for key, part in parts.items():
        twin[key] = part
    return twin
