"""Compiles a module in place, in a way that makes graphs on every supported torch."""

import inspect
import types
import weakref
from functools import partial
from typing import Any

import torch

from loadtune.system import torch_internals

# For each of torch's own modules that was compiled, the function through which dynamo enters it.
_entries = weakref.WeakKeyDictionary[torch.nn.Module, types.FunctionType]()


class _GraphGradients:
    """Copies gradients out of CUDA graphs' memory, before a replay overwrites them.

    A backward pass leaves `.grad` there, and the loop may still hold it at the next step of any
    graph, to accumulate or as zeros.
    """

    def __init__(self) -> None:
        self._parameters = weakref.WeakKeyDictionary[torch.nn.Module, list[torch.nn.Parameter]]()
        self._copies = weakref.WeakValueDictionary[int, torch.Tensor]()

    def watch(self, model: torch.nn.Module) -> None:
        self._parameters[model] = list(model.parameters())

    def copy_out(self) -> None:
        for parameters in self._parameters.values():
            for parameter in parameters:
                gradient = parameter.grad
                if gradient is not None and id(gradient) not in self._copies:
                    # One that is made in inference mode could not be added to afterwards.
                    with torch.inference_mode(False):
                        gradient = gradient.clone()
                        parameter.grad = gradient
                    self._copies[id(gradient)] = gradient


_gradients = _GraphGradients()


def compile_options(mode: str | None) -> dict[str, Any]:
    """torch.compile's keywords for a `Config.compile_mode`."""
    if mode == "cudagraphs":
        # With dynamic shapes, this backend replays one shape's graph for another, which raises.
        return {"backend": mode, "dynamic": False}
    return {} if mode is None else {"mode": mode}


def compile_in_place(
    module: torch.nn.Module, mode: str | None = None, model: torch.nn.Module | None = None
) -> None:
    """Compiles `module`; with a `mode`, as CUDA graphs. `model` is the whole that holds it."""
    _compile(module, mode)
    if mode is not None:
        _gradients.watch(module if model is None else model)
        replay = torch_internals.compiled_call(module)
        torch_internals.set_compiled_call(module, partial(_with_gradients_kept, replay))


def _with_gradients_kept(replay: Any, /, *args: Any, **kwargs: Any) -> Any:
    _gradients.copy_out()
    return replay(*args, **kwargs)


def _compile(module: torch.nn.Module, mode: str | None) -> None:
    # Older dynamo never starts tracing in torch's own code, so there `nn.Sequential.compile()`
    # compiles nothing. Such a module is entered through a function of ours.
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
