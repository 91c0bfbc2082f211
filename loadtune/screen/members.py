"""A batch's own members of a store that is too large to compare whole.

A worker sums them up as it found them, and the loop's process as they are when the batch is due.
"""

import bisect
import zlib
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from loadtune.pipeline.nested import attributes
from loadtune.pipeline.source import Source

# Rules of thumb, for a few microseconds a sample: labels and fields, but no pixels or long texts.
_MOST_ROW_BYTES, _MOST_FIELDS, _MOST_LETTERS = 256, 16, 64
_NUMBERS = frozenset({int, float, bool, type(None)})


def inner_keys(source: Source, keys: Any) -> list[int | str]:
    """A batch's keys, as the dataset inside torch's wrappers gets them."""
    keys = keys if source.batched and isinstance(keys, list) else [keys]
    inner = (_unwrapped(source.dataset, key) for key in keys)
    return [key for key in inner if isinstance(key, int | str)]


def sum_at(store: Any, keys: Sequence[Any]) -> int | None:
    """None for a store that keys do not index."""
    if isinstance(store, dict):
        members = [dict.get(store, key) for key in keys]
    elif isinstance(store, list) or (isinstance(store, np.ndarray) and store.ndim):
        rows = [key for key in keys if isinstance(key, int) and 0 <= key < len(store)]
        if isinstance(store, list):
            members = [list.__getitem__(store, row) for row in rows]
        elif store.dtype.hasobject or store[:1].nbytes > _MOST_ROW_BYTES:
            return None
        else:
            return zlib.crc32(np.asarray(store)[rows].tobytes())
    else:
        return None
    return zlib.crc32(ascii(list(map(_outline, members))).encode())


def _unwrapped(dataset: Any, key: Any) -> Any:
    while True:
        key = int(key) if isinstance(key, np.integer) else key
        if type(key) is not int or type(dataset) not in (Subset, ConcatDataset):
            return key
        if not 0 <= key < len(dataset):
            return None
        if type(dataset) is Subset:
            dataset, key = dataset.dataset, dataset.indices[key]
        else:
            part = bisect.bisect_right(dataset.cumulative_sizes, key)
            dataset, key = dataset.datasets[part], key - [0, *dataset.cumulative_sizes][part]


def _outline(member: Any) -> Any:
    if type(member) in _NUMBERS or type(member) is str:
        return _plain(member)
    if type(member) not in (list, tuple):
        member = dict.values(member if isinstance(member, dict) else attributes(member))
    return list(map(_plain, islice(member, _MOST_FIELDS)))


def _plain(value: Any) -> Any:
    if type(value) in _NUMBERS or isinstance(value, np.number):
        return value
    return (len(value), value[:_MOST_LETTERS]) if type(value) is str else type(value).__name__
