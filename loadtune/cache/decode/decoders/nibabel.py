"""nibabel's reads of a whole gzipped volume, such as `.nii.gz`, before its values are scaled."""

import gzip
import io
import math
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from loadtune.cache.decode.lookup import content
from loadtune.cache.decode.lookup.memo import Lookup, memo_for
from loadtune.cache.store.entries import Entry
from loadtune.system.process.patching import Function, patch

MODULE = "nibabel.arrayproxy"
SHARED_OBJECT = None
_GZIPPED = (".gz", ".mgz")


def install(arrayproxy: ModuleType) -> None:
    patch(arrayproxy.ArrayProxy, "_get_unscaled", partial(_remembering, arrayproxy))


def _remembering(arrayproxy: ModuleType, original: Function) -> Function:
    def _get_unscaled(proxy: Any, slicer: Any) -> Any:
        memo = memo_for(MODULE) if _is_whole_gzipped_file(proxy, slicer) else None
        if memo is None:
            return original(proxy, slicer)
        data = content.read_path(proxy.file_like)
        if data is None:
            return original(proxy, slicer)
        size = math.prod(proxy.shape) * proxy.dtype.itemsize
        # The entry is a range of the inflated file, which no version of nibabel can change.
        lookup = Lookup(memo, data, "gzip", proxy.offset, size)
        if (volume := lookup.recall(partial(_rebuild, proxy))) is not None:
            return volume
        try:
            with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
                volume = arrayproxy.array_from_file(
                    proxy.shape, proxy.dtype, file, proxy.offset, proxy.order, mmap=False
                )
        except Exception:
            volume = None
        if volume is None:
            # Read it again, so that the error is nibabel's own and names the file.
            return original(proxy, slicer)
        lookup.remember(b"", [volume.ravel(proxy.order).view(np.uint8).data], size)
        return volume

    return _get_unscaled


def _is_whole_gzipped_file(proxy: Any, slicer: object) -> bool:
    is_whole = slicer is Ellipsis or (type(slicer) is tuple and not slicer)
    path = proxy.file_like
    is_gzipped = type(path) is str and path.endswith(_GZIPPED)
    # A file that is kept open may no longer be the one at its path.
    is_reopened = not getattr(proxy, "_keep_file_open", True)
    return is_whole and is_gzipped and is_reopened and min(proxy.shape, default=0) > 0


def _rebuild(proxy: Any, _: bytes, entry: Entry) -> np.ndarray:
    buffer = np.empty(entry.size, np.uint8)
    entry.read_into(buffer.data)
    return np.ndarray(proxy.shape, proxy.dtype, buffer, order=proxy.order)
