"""Compiles a module in place, in a way that makes graphs on every supported torch."""

import inspect
import types
import weakref
from functools import partial
from typing import Any

import torch

from loadtune.system import torch_internals

_entries: "weakref.WeakKeyDictionary[torch.nn.Module, Any]" = weakref.WeakKeyDictionary()


def compile_options(mode: str | None) -> dict[str, Any]:
    """torch.compile's keywords for a `Config.compile_mode`."""
    return {} if mode is None else {"backend" if mode == "cudagraphs" else "mode": mode}


def compile_in_place(module: torch.nn.Module, mode: str | None = None) -> None:
    """Older dynamo never starts tracing in torch's own code, so there `nn.Sequential.compile()`
    compiles nothing. Such a module is entered through a function of ours."""
    if not type(module).forward.__module__.startswith("torch."):
        module.compile(**compile_options(mode))
        return
    if module not in _entries:
        # dynamo keeps graphs with the code, and only a few with each. So each module has its own.
        call = torch_internals.call_eagerly
        _entries[module] = types.FunctionType(call.__code__.replace(), call.__globals__)
    compiled = torch.compile(_entries[module], **compile_options(mode))
    torch_internals.set_compiled_call(module, partial(compiled, module))


def has_graphs(module: torch.nn.Module) -> bool:
    """Whether dynamo holds a graph for the module, or for a part of it."""
    forwards = [inspect.unwrap(type(part).forward) for part in module.modules()]
    codes = [getattr(entry, "__code__", None) for entry in (_entries.get(module), *forwards)]
    return any(torch_internals.graphs_held(code) for code in codes if code is not None)
