"""Proxies that intercept each transform that a dataset calls, and leave the dataset as it is."""

from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any

import torch
import wrapt

from loadtune.system.code_owners import is_users_class

# From the dataset to a transform: a name is an attribute, and a key is in a tuple of its own.
AttributePath = tuple[str | tuple[int | str], ...]
OnCall = Callable[[AttributePath, Any, tuple[Any, ...], dict[str, Any]], Any]


def follow(item: Any, path: AttributePath) -> Any:
    """The part of `item` at `path`."""
    for step in path:
        item = getattr(item, step) if isinstance(step, str) else item[step[0]]
    return item


def view_of(dataset: Any, on_call: OnCall) -> Any:
    """A proxy for `dataset` whose transforms are run by `on_call`. All writes reach the dataset."""
    return _DatasetProxy(dataset, (), on_call) if _reads_in_python(dataset) else dataset


def _reads_in_python(item: Any) -> bool:
    return isinstance(getattr(type(item), "__getitem__", None), FunctionType)


def _proxy_class(item: Any) -> "type[_Proxy] | None":
    """The kind of proxy for `item`, or None if it cannot lead to a transform."""
    kind = type(item)
    if kind in (list, tuple, dict):
        first = next(iter(item.values() if kind is dict else item), None)
        if type(first) in (list, tuple, dict) or _proxy_class(first) is None:
            return None
        return _ContainerProxy
    is_dataset = issubclass(kind, torch.utils.data.Dataset)
    if _reads_in_python(item) and (is_dataset or (is_users_class(kind) and not callable(item))):
        return _DatasetProxy
    return _TransformProxy if callable(item) and not isinstance(item, type) else None


class _Proxy(wrapt.ObjectProxy):
    """Knows its own path, and makes the proxies for its parts.

    wrapt passes every attribute on to the item, but for those whose names start with `_self_`.
    """

    def __init__(self, item: Any, path: AttributePath, on_call: OnCall) -> None:
        super().__init__(item)
        self._self_path = path
        self._self_on_call = on_call

    def _self_part(self, step: str | tuple[int | str], item: Any) -> Any:
        proxy = _proxy_class(item)
        return item if proxy is None else proxy(item, (*self._self_path, step), self._self_on_call)


class _DatasetProxy(_Proxy):
    """A dataset. Its methods run on the view, so that what they call is intercepted too."""

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.__wrapped__, name)
        if type(value) is MethodType and value.__self__ is self.__wrapped__:
            function = value.__func__
            return MethodType(function, self) if isinstance(function, FunctionType) else value
        return self._self_part(name, value)

    def __getitem__(self, key: Any) -> Any:
        return type(self.__wrapped__).__getitem__(self, key)


class _ContainerProxy(_Proxy):
    """A list or a dict of datasets or transforms."""

    def __getitem__(self, key: Any) -> Any:
        member = self.__wrapped__[key]
        return self._self_part((key,), member) if type(key) in (int, str) else member

    def __iter__(self) -> Iterator[Any]:
        members = self.__wrapped__
        if type(members) is dict:
            return iter(members)
        return (self[index] for index in range(len(members)))


class _TransformProxy(_Proxy):
    """A transform, whose calls go to `on_call`."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._self_on_call(self._self_path, self.__wrapped__, args, kwargs)
