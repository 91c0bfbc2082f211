"""Sends the dataset to a spawned worker of the screen, or says why it cannot be sent."""

import io
import os
import pickle
import tempfile
from multiprocessing.reduction import ForkingPickler
from typing import Any

from loadtune.pipeline.source import Source
from loadtune.records.errors import DescribedError, cause_of, describe_error
from loadtune.system.process.start_methods import script_that_children_run


class CannotSend(DescribedError):
    """The dataset cannot reach a spawned worker. The message names the object."""


class SourceFile:
    """Pickles as the path of a file that holds `source`, which `load_source` reads.

    Sent through the start-up pipe, the source would block this process for ever if the worker
    died before reading it all.
    """

    def __init__(self, source: Source, folder: str) -> None:
        self._source = source
        self._folder = folder

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        descriptor, path = tempfile.mkstemp(dir=self._folder)
        with os.fdopen(descriptor, "wb") as file:
            try:
                _ValuePickler(file).dump(self._source)
            except CannotSend:
                raise
            except Exception as error:
                raise CannotSend(describe_error(error), cause_of(error)) from error
        return str, (path,)


def load_source(path: str) -> Source:
    """In a worker: reads what a `SourceFile` wrote. Raises CannotSend."""
    try:
        with open(path, "rb") as file:
            return pickle.load(file)
    except Exception as error:
        raise CannotSend(describe_error(error), cause_of(error)) from error


class _ValuePickler(ForkingPickler):
    """Pickles as for a spawned worker, but without moving tensors into shared memory."""

    def __init__(self, file: io.BufferedIOBase) -> None:
        super().__init__(file)
        self.dispatch_table = {
            kind: reduce
            for kind, reduce in self.dispatch_table.items()
            if not kind.__module__.startswith("torch")
        }
        self._main_is_importable = script_that_children_run() is not None

    def reducer_override(self, item: object) -> Any:
        """Raises CannotSend for a function or a class that a worker could not import."""
        name = getattr(item, "__qualname__", None) if callable(item) else None
        if isinstance(name, str) and not hasattr(item, "__self__"):
            if "<" in name:
                kind = "a lambda" if name.endswith("<lambda>") else "defined inside a function"
                raise CannotSend(f"{name} is {kind}")
            if getattr(item, "__module__", None) == "__main__" and not self._main_is_importable:
                raise CannotSend(f"{name} is defined in a notebook or an interactive session")
        return NotImplemented
