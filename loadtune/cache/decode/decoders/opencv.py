"""OpenCV's `imread` and `imdecode`."""

import os
import struct
from collections.abc import Callable
from functools import partial
from pathlib import Path, PosixPath
from types import ModuleType
from typing import Any

import numpy as np

from loadtune.cache.decode.lookup import content
from loadtune.cache.decode.lookup.memo import Lookup, memo_for
from loadtune.cache.store.entries import Entry
from loadtune.system.process.patching import Function, patch

MODULE = "cv2"
SHARED_OBJECT = r"cv2\."
# `IMREAD_LOAD_GDAL`. That reader also looks at the file's name, and at the files beside it.
_LOAD_GDAL = 8
# `IMREAD_UNCHANGED`, which has every bit set.
_UNCHANGED = -1


def install(cv2: ModuleType) -> None:
    version = cv2.__version__
    patch(cv2, "imread", lambda original: _remembering_imread(original, version))
    patch(cv2, "imdecode", lambda original: _remembering_imdecode(original, version))


def _remembering_imread(original: Function, version: str) -> Function:
    def imread(*args: Any, **kwargs: Any) -> Any:
        path, flags = _source_and_flags(args, kwargs, "filename")
        if type(path) not in (str, PosixPath):
            return original(*args, **kwargs)
        memo = memo_for(MODULE)
        data = content.read_copied(path) if memo is None else content.read_path(path)
        if data is None:
            return original(*args, **kwargs)
        decode = partial(_read_from_memory, original, data, flags, as_text=type(path) is str)
        if memo is None:
            image = decode()
        else:
            # Older versions refuse a `Path`.
            lookup = Lookup(memo, data, "cv2.imread", version, flags, type(path))
            image = _recall_or_decode(lookup, decode)
        return original(*args, **kwargs) if image is None else image

    return imread


def _remembering_imdecode(original: Function, version: str) -> Function:
    def imdecode(*args: Any, **kwargs: Any) -> Any:
        buffer, flags = _source_and_flags(args, kwargs, "buf")
        memo = memo_for(MODULE) if _is_plain_bytes(buffer) else None
        if memo is None:
            return original(*args, **kwargs)
        lookup = Lookup(memo, buffer.data.cast("B"), "cv2.imdecode", version, flags, buffer.shape)
        return _recall_or_decode(lookup, partial(original, *args, **kwargs))

    return imdecode


def _recall_or_decode(lookup: Lookup, decode: Callable[[], Any]) -> Any:
    image = lookup.recall(_rebuild)
    if image is None:
        image = decode()
        _remember(lookup, image)
    return image


def _source_and_flags(
    args: tuple[Any, ...], kwargs: dict[str, Any], name: str
) -> tuple[Any, tuple[int, ...]]:
    """Parses a call whose first parameter is `name`. The source is None for any other form."""
    keywords = (name, "flags")[len(args) : len(args) + len(kwargs)]
    if set(keywords) != kwargs.keys() or not 1 <= len(args) + len(keywords) <= 2:
        return None, ()
    values = args + tuple(kwargs[keyword] for keyword in keywords)
    flags = values[1:]
    if not all(map(_is_plain_flags, flags)):
        return None, ()
    return values[0], flags


def _is_plain_flags(flags: object) -> bool:
    return type(flags) is int and (flags == _UNCHANGED or not flags & _LOAD_GDAL)


def _is_plain_bytes(buffer: Any) -> bool:
    is_bytes = type(buffer) in (np.ndarray, np.memmap) and buffer.dtype == np.uint8
    return is_bytes and buffer.size > 0 and buffer.flags.c_contiguous


def _read_from_memory(imread: Function, data: bytes, flags: tuple[int, ...], as_text: bool) -> Any:
    """Decodes the very bytes that were hashed. `imdecode` would differ on truncated files."""
    try:
        with open(os.memfd_create("loadtune-content"), "wb", buffering=0) as file:
            if file.write(data) < len(data):
                return None
            path = f"/proc/self/fd/{file.fileno()}"
            return imread(path if as_text else Path(path), *flags)
    except Exception:
        # The caller repeats the call on the real path, so that the error names that.
        return None


def _remember(lookup: Lookup, image: object) -> None:
    if type(image) is np.ndarray and image.size and image.flags.c_contiguous:
        header = struct.pack(f"{image.ndim}Qc", *image.shape, image.dtype.char.encode())
        lookup.remember(header, [image.data.cast("B")], image.nbytes)
    else:
        lookup.give_up()


def _rebuild(header: bytes, entry: Entry) -> np.ndarray:
    *shape, dtype = struct.unpack(f"{len(header) // 8}Qc", header)
    image = np.empty(shape, dtype.decode())
    entry.read_into(image.data.cast("B"))
    return image
