"""Turns the names on a command line into a dataset and a model."""

import difflib
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from loadtune.records.errors import LoadtuneError, describe_error

# ImageNet's, as torchvision has it.
_DEFAULT_CLASSES = 1000


def load_data(target: str, image_size: int) -> Any:
    """Returns the dataset or loader that `target` names, calling it first if it is a factory."""
    if os.path.isdir(target):
        from loadtune.cli.images import ImageFiles, training_transform

        return ImageFiles(target, training_transform(image_size))
    if not _is_reference(target):
        problem = "is a file, not a folder" if os.path.exists(target) else "does not exist"
        raise LoadtuneError(
            f"{target} {problem}. Give a folder of images, or name a dataset as file.py:name."
        )
    found = _resolve(target)
    if callable(found) and not _is_data(found):
        return _call(found, target)
    return found


def load_model(name: str, classes: int | None) -> torch.nn.Module:
    """Returns the user's model that `name` refers to, or an untrained one of torchvision's."""
    if _is_reference(name):
        model = _resolve(name)
        if callable(model) and not isinstance(model, torch.nn.Module):
            model = _call(model, name)
        if not isinstance(model, torch.nn.Module):
            raise LoadtuneError(f"{name} gives a {type(model).__name__}, not a torch.nn.Module.")
        return model
    from torchvision import models

    # Classifiers only: the other kinds download a backbone's weights.
    known = models.list_models(module=models)
    if name.lower() not in known:
        close = difflib.get_close_matches(name.lower(), known, n=3) or ["resnet18"]
        raise LoadtuneError(
            f"torchvision has no classifier named {name}. Try {' or '.join(close)}, or name your "
            "own as file.py:name."
        )
    return models.get_model(name, weights=None, num_classes=classes or _DEFAULT_CLASSES)


def _is_data(found: object) -> bool:
    if isinstance(found, torch.utils.data.Dataset | torch.utils.data.DataLoader):
        return True
    return not isinstance(found, type) and hasattr(found, "__getitem__")


def _is_reference(text: str) -> bool:
    """Whether `text` has the form file.py:name or module:name."""
    module, _, name = text.rpartition(":")
    return bool(module) and all(part.isidentifier() for part in name.split("."))


def _resolve(reference: str) -> object:
    """Imports the file or module of a reference, and returns the object that it names."""
    where, _, name = reference.rpartition(":")
    is_file = where.endswith(".py")
    if is_file and not os.path.isfile(where):
        raise LoadtuneError(f"The file {where} does not exist. Check the path in {reference}.")
    try:
        sys.path.insert(0, os.path.dirname(os.path.abspath(where)) if is_file else os.getcwd())
        found: object = _import_file(where) if is_file else importlib.import_module(where)
    except (Exception, SystemExit) as error:
        raise LoadtuneError(
            f"Importing {where} raised {describe_error(error)}. It must import without error; put "
            'any training under if __name__ == "__main__".'
        ) from error
    for part in name.split("."):
        if not hasattr(found, part):
            close = difflib.get_close_matches(part, dir(found), n=1)
            hint = f"Did you mean {close[0]}?" if close else "Name something at its top level."
            raise LoadtuneError(f"{where} has nothing named {name}. {hint}")
        found = getattr(found, part)
    return found


def _import_file(path: str) -> ModuleType:
    """Imports a file under its own name if that is free, so that spawned workers can do so too."""
    path = os.path.abspath(path)
    name = os.path.basename(path).removesuffix(".py")
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == path:
            return sys.modules[name]
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    spec.loader.exec_module(module)
    return module


def _call(factory: Callable[[], object], reference: str) -> object:
    try:
        return factory()
    except (Exception, SystemExit) as error:
        raise LoadtuneError(
            f"Calling {reference}() raised {describe_error(error)}. It must work with no arguments."
        ) from error
