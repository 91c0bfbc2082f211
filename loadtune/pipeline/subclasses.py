"""Tells a subclass of DataLoader that only chooses arguments from one that behaves differently."""

from typing import Any

from torch.utils.data import DataLoader

from loadtune.records.findings import Finding, finding

# Overriding these does not change how batches are made.
_HARMLESS = frozenset({"__init__", "__len__", "check_worker_number_rationality"})


def class_name(item: object) -> str:
    """The name of the class of `item`, with its module, since many are called DataLoader."""
    kind = type(item)
    return f"{kind.__module__}.{kind.__qualname__}"


def is_subclassed(loader: DataLoader[Any]) -> bool:
    return bool(_subclasses(loader))


def own_methods(loader: DataLoader[Any]) -> list[str]:
    """The methods and properties that its subclasses define, other than the constructor."""
    members = (member for kind in _subclasses(loader) for member in vars(kind).items())
    # What `__dict__` and `__weakref__` hold is no method, though it can be bound like one.
    methods = {name for name, value in members if hasattr(value, "__get__")}
    return sorted(methods - {"__init__", "__dict__", "__weakref__"})


def custom_loader_finding(loader: DataLoader[Any]) -> Finding | None:
    """Why loadtune cannot make this loader's batches in its place, if there is a reason."""
    replaced = [
        name for name in own_methods(loader) if name in vars(DataLoader) and name not in _HARMLESS
    ]
    if not replaced:
        return None
    message = (
        f"{class_name(loader)} cannot be tuned in place, since it has its own "
        f"{' and '.join(replaced)}."
    )
    return finding("custom-loader", message)


def _subclasses(loader: DataLoader[Any]) -> list[type]:
    """The classes of `loader` that are neither torch's nor loadtune's, mixins included."""
    return [
        kind
        for kind in type(loader).__mro__
        if kind not in DataLoader.__mro__ and not kind.__module__.startswith("loadtune.")
    ]
