"""Traces the calls that this thread makes."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


@contextmanager
def calls_traced(on_call: Callable[[FrameType, str, Any], None]) -> Iterator[None]:
    """Tells `on_call` of each call in the block, as `sys.setprofile` does.

    A profiler that is already running stays, and then `on_call` hears nothing.
    """
    if sys.getprofile() is not None:
        yield
        return
    sys.setprofile(on_call)
    try:
        yield
    finally:
        sys.setprofile(None)
