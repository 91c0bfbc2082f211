"""A dataset as its own `__getitem__` sees it, but with a tap on each transform that it calls."""

from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any

import torch
import wrapt

from loadtune.system.code_owners import is_users_class

# From the dataset to a transform: a name is an attribute, and a key is in a tuple of its own.
Path = tuple[Any, ...]
OnCall = Callable[[Path, Any, tuple[Any, ...], dict[str, Any]], Any]


def follow(item: Any, path: Path) -> Any:
    for step in path:
        item = getattr(item, step) if isinstance(step, str) else item[step[0]]
    return item


def view_of(dataset: Any, on_call: OnCall) -> Any:
    """`on_call` runs each transform in the dataset's place. All writes reach the dataset."""
    return _View(dataset, (), on_call) if _reads_in_python(dataset) else dataset


def _reads_in_python(item: Any) -> bool:
    return isinstance(getattr(type(item), "__getitem__", None), FunctionType)


def _proxy_for(item: Any) -> Any:
    kind = type(item)
    if kind in (list, tuple, dict):
        first = next(iter(item.values() if kind is dict else item), None)
        return None if type(first) in (list, tuple, dict) or not _proxy_for(first) else _Members
    is_dataset = issubclass(kind, torch.utils.data.Dataset)
    if _reads_in_python(item) and (is_dataset or (is_users_class(kind) and not callable(item))):
        return _View
    return _Tap if callable(item) and not isinstance(item, type) else None


class _Proxy(wrapt.ObjectProxy):
    """Knows its own path, and makes the proxies for its parts."""

    def __init__(self, item: Any, path: Path, on_call: OnCall) -> None:
        super().__init__(item)
        self._self_path = path
        self._self_on_call = on_call

    def _self_part(self, step: Any, item: Any) -> Any:
        proxy = _proxy_for(item)
        return item if proxy is None else proxy(item, (*self._self_path, step), self._self_on_call)


class _View(_Proxy):
    """A dataset. Its methods run on the view, so that what they call is tapped too."""

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.__wrapped__, name)
        if type(value) is MethodType and value.__self__ is self.__wrapped__:
            function = value.__func__
            return MethodType(function, self) if isinstance(function, FunctionType) else value
        return self._self_part(name, value)

    def __getitem__(self, key: Any) -> Any:
        return type(self.__wrapped__).__getitem__(self, key)


class _Members(_Proxy):
    """A list or a dict of datasets or transforms."""

    def __getitem__(self, key: Any) -> Any:
        member = self.__wrapped__[key]
        return self._self_part((key,), member) if type(key) in (int, str) else member

    def __iter__(self) -> Iterator[Any]:
        members = self.__wrapped__
        return iter(members) if type(members) is dict else (self[n] for n in range(len(members)))


class _Tap(_Proxy):
    """A transform."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._self_on_call(self._self_path, self.__wrapped__, args, kwargs)
