"""Finds the line of the user's code that keeps the cache from fitting."""

import inspect
import linecache
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FrameType
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from loadtune.cache.samples.transforms.views import AttributePath
from loadtune.pipeline.nested import attributes
from loadtune.state.draws import DrawDetector
from loadtune.system.code_owners import is_users_file

# The longest line that common formatters allow.
_LONGEST_TEXT = 120
# Looking at the generators takes some 30 microseconds for each line, so this is under a second.
_MOST_LINES = 20_000


def location_of_reading(dataset: Any, method: str = "__getitem__") -> str:
    """Where the user's code for reading a sample begins. Empty if it is all a library's."""
    for function in _reading_functions(dataset, method):
        if not callable(function):
            continue
        code = getattr(inspect.unwrap(function), "__code__", None)
        if code is not None and is_users_file(code.co_filename):
            return _location(code.co_filename, code.co_firstlineno)
    return ""


def location_of_error(error: BaseException | None) -> str:
    """The innermost line of the user's that the error, or one that led to it, passed through."""
    while error is not None:
        for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
            if is_users_file(frame.f_code.co_filename):
                return _location(frame.f_code.co_filename, line)
        error = error.__context__
    return ""


def _reading_functions(dataset: Any, method: str) -> Iterator[Any]:
    """Yields the functions that read a sample, from the outermost dataset inwards."""
    yield getattr(type(dataset), method, None)
    # Where a Hugging Face dataset holds the function that was given to `set_transform`.
    options = attributes(dataset).get("_format_kwargs")
    if type(options) is dict:
        yield options.get("transform")
    if isinstance(dataset, Subset):
        yield from _reading_functions(dataset.dataset, method)
    elif isinstance(dataset, ConcatDataset):
        for member in dataset.datasets:
            yield from _reading_functions(member, "__getitem__")


def _location(file: str, line: int) -> str:
    text = linecache.getline(file, line).strip()[:_LONGEST_TEXT]
    location = f"{file}:{line}: {text}" if text else f"{file}:{line}"
    # A terminal would obey a control character, and JSON cannot hold half a surrogate pair.
    return "".join(char if char.isprintable() else "?" for char in location)


class _DrawFoundError(BaseException):
    """Ends the read. The dataset's `except Exception` cannot swallow this."""


class DrawLocator:
    """Follows one read line by line, up to its first draw outside a transform."""

    def __init__(self, draws: DrawDetector) -> None:
        self._draws = draws
        self._mark = draws.mark()
        self._line: tuple[str, int] | None = None
        self._lines = 0
        self._is_in_transform = False
        self._has_found = False

    def locate(self, read: Callable[[], Any]) -> str | None:
        """Returns the line that drew: empty if it is not known, None if none did."""
        outer = sys.gettrace()
        with self._draws.tracing_calls(), suppress(_DrawFoundError, Exception):
            sys.settrace(self._trace)
            try:
                read()
            finally:
                sys.settrace(outer)
            self._check()
        if not self._has_found:
            return None
        if self._line is None or self._lines > _MOST_LINES:
            return ""
        return _location(*self._line)

    def call_transform(
        self, path: AttributePath, transform: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Runs a transform for a view of the dataset. Its draws do not count."""
        self._check()
        self._is_in_transform = True
        try:
            return transform(*args, **kwargs)
        finally:
            self._is_in_transform = False
            self._mark = self._draws.mark()

    def _trace(self, frame: FrameType, event: str, _: object) -> Any:
        if self._is_in_transform or self._has_found or self._lines > _MOST_LINES:
            return None
        if not is_users_file(frame.f_code.co_filename):
            return None
        self._check()
        self._lines += 1
        running = _users_caller(frame) if event == "return" else frame
        if running is not None:
            self._line = running.f_code.co_filename, running.f_lineno
        return self._trace

    def _check(self) -> None:
        if self._draws.mark() != self._mark:
            self._has_found = True
            raise _DrawFoundError


def _users_caller(frame: FrameType) -> FrameType | None:
    """The frame of the user's that goes on when this one returns, if it is within the read."""
    caller = frame.f_back
    while caller is not None and caller.f_code is not DrawLocator.locate.__code__:
        if is_users_file(caller.f_code.co_filename):
            return caller
        caller = caller.f_back
    return None
