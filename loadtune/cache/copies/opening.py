"""Has a worker's `open` give a `CopiedFile` for a file on slow storage."""

import functools
import importlib
import io
import os
import sys
import weakref
from contextlib import suppress
from typing import Any

from loadtune.cache.copies.blocks import BlockCopies, FileVersion
from loadtune.cache.copies.copied_file import CopiedFile
from loadtune.state.files import audit
from loadtune.state.files.policy import is_system_path
from loadtune.system.process.patching import Function, patch

# `io.open` itself may have been replaced by now.
_REAL_OPEN = sys.modules["_io"].open
# The names under which modules hold `open`. A notebook's own `open` calls IPython's.
_NAMES_OF_OPEN = {
    "builtins": "open",
    "io": "open",
    "tarfile": "bltn_open",
    "bz2": "_builtin_open",
    "IPython.core.interactiveshell": "io_open",
}
# The homes, by version, of the test by which NumPy chooses to read through a descriptor.
_NUMPY_FORMATS = ("numpy.lib.format", "numpy.lib._format_impl")
_TEXT_MODES = ("r", "rt")
_TEXT_ARGUMENTS = frozenset({"encoding", "errors", "newline"})
_PARAMETERS = ("file", "mode", "buffering", "encoding", "errors", "newline", "closefd", "opener")
_DEFAULTS = [("buffering", -1), ("closefd", True), ("opener", None)]
_DEFAULTS += [(name, None) for name in _TEXT_ARGUMENTS]

# This worker's copies. It stays None in the user's process.
_active: BlockCopies | None = None
_opened_in_batch: "weakref.WeakSet[CopiedFile]" = weakref.WeakSet()


def install(copies: BlockCopies) -> None:
    """In a worker: patches `open` in the modules that have been imported so far."""
    global _active
    _active = copies
    for name, attribute in _NAMES_OF_OPEN.items():
        module = sys.modules.get(name)
        if getattr(module, attribute, None) is _REAL_OPEN:
            setattr(module, attribute, _copying_open)
    for name in _NUMPY_FORMATS:
        if name in sys.modules:
            patch(sys.modules[name], "isfileobj", _unless_copied)
    if "PIL.Image" in sys.modules:
        # Pillow 13 asks for a file's descriptor only to learn its size.
        patch(importlib.import_module("PIL.ImageFile"), "_get_fp_length", _size_from_copy)


def open_originals() -> None:
    """Has the files that are still open follow their originals from now on."""
    # Other threads may add to the set, or empty it, meanwhile.
    with suppress(KeyError):
        while _opened_in_batch:
            file = _opened_in_batch.pop()
            if not file.closed:
                # One that has been replaced goes on as the old file, as a descriptor would.
                with suppress(OSError):
                    file.open_original()


def open_copied(file: Any) -> io.BufferedReader | None:
    """Opens a file on slow storage for reading. None leaves any other file to the caller."""
    if _active is None or not isinstance(file, str | bytes | os.PathLike):
        return None
    try:
        name = os.fspath(file)
        path = _absolute(os.fsdecode(name))
        stamp = _active.stamp_if_elsewhere(path)
        if stamp is None or is_system_path(path):
            return None
        # A mount that keeps no times cannot show a change.
        shows_changes = stamp.size and stamp.modified_ns and stamp.is_settled
        if not (shows_changes and _active.times_of(stamp).takes_file()):
            return None
        audit.announce_read(path)
        raw = CopiedFile(name, FileVersion(path, stamp), _active)
        raw.begin()
    except (OSError, TypeError, ValueError):
        # The caller then meets the error in its own way.
        return None
    _opened_in_batch.add(raw)
    return io.BufferedReader(raw)


def copied_file_in(file: object) -> CopiedFile | None:
    """The `CopiedFile` beneath an open file from `open_copied`."""
    raw = file.raw if type(file) is io.BufferedReader else None
    return raw if isinstance(raw, CopiedFile) and not raw.closed else None


def _absolute(path: str) -> str:
    """Unlike `abspath`, it leaves `..`, whose meaning depends on links."""
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


class _CopyingOpen:
    """Replaces `open`. As a function it would become a method in a class that keeps it."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        named = dict(zip(_PARAMETERS, args, strict=False))
        is_valid = len(named) == len(args) and not named.keys() & kwargs.keys()
        opened = _open_for_reading(named | kwargs) if is_valid else None
        return _REAL_OPEN(*args, **kwargs) if opened is None else opened

    def __reduce__(self) -> str:
        return "open"


def _open_for_reading(arguments: dict[str, Any]) -> io.IOBase | None:
    """What `open` should give, if the call is a plain one that reads a file on slow storage."""
    file = arguments.pop("file", None)
    mode = arguments.pop("mode", "r")
    rest = {name: value for name, value in arguments.items() if (name, value) not in _DEFAULTS}
    if mode == "rb" and not rest:
        return open_copied(file)
    if mode not in _TEXT_MODES:
        # It may be about to write a file that it has open for reading.
        open_originals()
        return None
    buffer = open_copied(file) if rest.keys() <= _TEXT_ARGUMENTS else None
    if buffer is None:
        return None
    text = io.TextIOWrapper(buffer, **rest)
    text.mode = mode  # type: ignore[misc]
    return text


def _unless_copied(original: Function) -> Function:
    def isfileobj(file: object) -> bool:
        return copied_file_in(file) is None and original(file)

    return isfileobj


def _size_from_copy(original: Function) -> Function:
    def _get_fp_length(file: object) -> int:
        copied = copied_file_in(file)
        stamp = None if copied is None else copied.unchanged_stamp()
        return original(file) if stamp is None else stamp.size

    return _get_fp_length


_copying_open = functools.update_wrapper(_CopyingOpen(), _REAL_OPEN)
