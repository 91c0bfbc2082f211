"""Keeps a forked child from freeing what it inherited.

Freeing a CUDA tensor or event calls CUDA, which aborts a forked process. The parent's uncollected
garbage may hold such objects, and the child's collector would find them.
"""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

_thread = threading.local()


@contextmanager
def inherited_objects_kept() -> Iterator[None]:
    """Keeps a child that this thread forks in the block from collecting its parent's objects."""
    _install_hook()
    outer = getattr(_thread, "collects", None)
    collects = gc.isenabled()
    # Whether the child is to turn its collector on again. None outside any such block.
    _thread.collects = collects or bool(outer)
    # A child runs other libraries' fork hooks before ours, and they allocate.
    gc.disable()
    try:
        yield
    finally:
        _thread.collects = outer
        if collects:
            gc.enable()


@cache
def _install_hook() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_freeze_in_child)


def _freeze_in_child() -> None:
    collects = getattr(_thread, "collects", None)
    _thread.collects = None
    if collects is not None:
        gc.freeze()
    if collects:
        gc.enable()
