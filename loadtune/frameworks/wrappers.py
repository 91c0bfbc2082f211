"""Objects that hold a DataLoader and pass on its batches, as timm's `PrefetchLoader` does."""

from collections.abc import Iterable

import torch

from loadtune.pipeline.nested import attributes
from loadtune.pipeline.subclasses import class_name
from loadtune.records.errors import LoadtuneError


def loader_attribute(item: object) -> str | None:
    """The attribute in which `item` holds its DataLoader. None if it is no such wrapper."""
    is_data = isinstance(item, torch.utils.data.DataLoader | torch.utils.data.Dataset)
    if is_data or not isinstance(item, Iterable):
        return None
    held = attributes(item).items()
    names = [name for name, value in held if isinstance(value, torch.utils.data.DataLoader)]
    if len(names) > 1:
        raise LoadtuneError(
            f"{class_name(item)} holds several DataLoaders: {', '.join(names)}. Pass one of them."
        )
    return names[0] if names else None


def cannot_time_error(wrapper: object, name: str) -> LoadtuneError:
    return LoadtuneError(
        f"{class_name(wrapper)} wraps a DataLoader, and may change its batches. Pass "
        f"`loader.{name}` to autotune, with a step that takes the batches as that gives them. "
        "`result.apply(loader)` then takes the wrapper."
    )
