"""Hears of each call that this thread makes."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


@contextmanager
def calls_heard(on_call: Callable[[FrameType, str, Any], None]) -> Iterator[None]:
    """A profiler that is already running keeps its place, and then nothing is heard."""
    if sys.getprofile() is not None:
        yield
        return
    sys.setprofile(on_call)
    try:
        yield
    finally:
        sys.setprofile(None)
