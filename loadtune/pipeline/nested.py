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
# A list of plain values that is longer than this is data, and no longer a sample's fields.
_MOST_FIELDS = 8


def attributes(item: Any) -> dict[str, Any]:
    """Returns the instance's own dict where it has one, and otherwise a copy of its slots."""
    try:
        own = object.__getattribute__(item, "__dict__")
        return own if isinstance(own, dict) else {}
    except AttributeError:
        slots = [name for base in type(item).__mro__ for name in vars(base).get("__slots__", ())]
        return {name: getattr(item, name) for name in slots if hasattr(item, name)}


def parts_of(item: Any) -> Iterable[tuple[Any, Any]]:
    """Lists the direct parts of `item`, each with its key, index or attribute name."""
    if isinstance(item, Mapping):
        return item.items()
    if isinstance(item, list | tuple):
        return enumerate(item)
    return attributes(item).items()


def is_array(item: object) -> bool:
    """Whether this is a tensor, a NumPy value, or something like an image that NumPy can read."""
    kinds = torch.Tensor | np.ndarray | np.generic
    return isinstance(item, kinds) or hasattr(type(item), "__array_interface__")


def is_flat(item: object) -> bool:
    """Whether this is a long list of numbers or words, such as token ids."""
    if not isinstance(item, list | tuple) or len(item) <= _MOST_FIELDS:
        return False
    return all(isinstance(part, PRIMITIVES) for part in item)


def flatten(
    item: Any, limit: int | None = 64, path: str = "", depth: int = _DEEPEST
) -> Iterator[tuple[str, Any]]:
    """Yields `item` and each part in it, with its path. Of a container it takes up to `limit`."""
    yield path, item
    if not depth or isinstance(item, PRIMITIVES) or is_array(item) or is_flat(item):
        return
    is_indexed = isinstance(item, Mapping | list | tuple)
    if callable(item) and not is_indexed:
        return
    for key, part in islice(parts_of(item), limit):
        step = f"[{key!r}]" if is_indexed else f".{key}"
        yield from flatten(part, limit, path + step, depth - 1)
    for name, part in _extras(item).items():
        if not (isinstance(item, dict) and name in item):
            yield from flatten(part, limit, f"{path}.{name}", depth - 1)


def every_part(item: Any) -> Iterator[Any]:
    return (part for _, part in islice(flatten(item, None), _MOST_PARTS))


def tensors_in(item: Any) -> list[torch.Tensor]:
    return [part for part in every_part(item) if isinstance(part, torch.Tensor)]


def is_pinned(item: object) -> bool:
    return isinstance(item, torch.Tensor) and item.layout == torch.strided and item.is_pinned()


def has_unmovable_pinned_part(batch: Any) -> bool:
    """Whether pinning would reach a part of `batch` that `map_tensors` does not."""
    pinnable = (part for part in every_part(batch) if hasattr(part, "pin_memory"))
    return not all(_can_move(part) or _is_container(part) for part in pinnable)


def _is_container(item: object) -> bool:
    """Whether `map_parts` looks inside it."""
    return isinstance(item, list | tuple | Mapping) or dataclasses.is_dataclass(item)


def map_tensors(batch: Any, change: Callable[[Any], Any]) -> Any:
    """Copies `batch`, applying `change` to each tensor and to each object with its own `to`."""
    return map_parts(batch, _can_move, change)


def _can_move(item: object) -> bool:
    return callable(getattr(item, "to", None)) and not isinstance(item, Mapping)


def map_parts(item: Any, is_wanted: Callable[[Any], bool], change: Callable[[Any], Any]) -> Any:
    """Copies the containers in `item`, applying `change` to each part that `is_wanted`."""
    if type(item) in PRIMITIVES:
        return item
    if is_wanted(item):
        return change(item)
    if isinstance(item, list | tuple | Mapping):
        parts = {key: map_parts(part, is_wanted, change) for key, part in parts_of(item)}
        rebuilt = _rebuild(item, parts)
        for name, value in _extras(item).items():
            if name not in parts:
                attributes(rebuilt)[name] = map_parts(value, is_wanted, change)
        return rebuilt
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        item = copy.copy(item)
        for field in dataclasses.fields(item):
            part = map_parts(getattr(item, field.name), is_wanted, change)
            object.__setattr__(item, field.name, part)
    return item


def _extras(item: Any) -> dict[str, Any]:
    """Returns the attributes that a subclass of a built-in container has beside its members."""
    is_subclass = type(item) not in (list, tuple, dict) and isinstance(item, list | tuple | dict)
    return attributes(item) if is_subclass else {}


def _rebuild(container: Any, parts: dict[Any, Any]) -> Any:
    """Puts `parts` in a new container of the same class, whatever its constructor takes."""
    if isinstance(container, tuple):
        try:
            return tuple.__new__(type(container), parts.values())
        except TypeError:
            # A named tuple from C, such as torch.max's.
            return type(container)(list(parts.values()))
    if not isinstance(container, list | MutableMapping):
        # A read-only mapping cannot be filled, so a changed one becomes a dict.
        return container if all(parts[key] is container[key] for key in parts) else parts
    rebuilt = copy.copy(container)
    for key, part in parts.items():
        rebuilt[key] = part
    return rebuilt
