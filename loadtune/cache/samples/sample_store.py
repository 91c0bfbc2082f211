"""One reader's access to the sample cache: naming entries, storing them, and checking hits."""

from typing import Any

import numpy as np
import torch

from loadtune.cache.samples.code_paths import CodePath
from loadtune.cache.samples.codec import Packed, strict_digest
from loadtune.cache.samples.entry import contents
from loadtune.cache.samples.status import MISFIT, SharedStatus, earliest_cuts
from loadtune.cache.samples.transforms.cuts import TransformCuts
from loadtune.cache.store.memory import MemoryStore

# Hits 1, 2, 4 and so on are read again, and then one in this many: a fifth of a percent.
CHECK_EVERY = 512
# Rule of thumb: a larger part with nothing but zeros stands in for an image that was not read.
_LEAST_BLANK_BYTES = 64


class SampleStore:
    """Wraps the shared `store` for one reader, and keeps its `cuts` in step with the others'.

    With no `store`, nothing is ever cached.
    """

    def __init__(self, store: MemoryStore | None, cuts: TransformCuts) -> None:
        self._store = store
        self._cuts = cuts
        self._status = None if store is None else SharedStatus(store)
        self._version = 0
        self._is_stopped = False
        self._has_checked_hit = False

    def open(self) -> MemoryStore | None:
        """Catches up with the other readers. Returns the store, or None once it is stopped."""
        if self._status is not None and self._status.version != self._version:
            self._version, status = self._status.read()
            self._is_stopped = status.stop is not None
            self._cuts.positions = earliest_cuts(self._cuts.positions, status.cuts)
        return None if self._is_stopped else self._store

    def name_of(self, key: Any) -> bytes:
        """The name of a sample's entry. Empty for a key that is not plainly the same each time."""
        if not _is_plain(key):
            return b""
        return f"{self._version} {key!r}".encode(errors="backslashreplace")

    def put_if_verified(self, name: bytes, entry: Packed, code_path: CodePath) -> None:
        """Stores an entry. One from an untried code path waits for a second read to match it."""
        if self._store is None or _is_blank(entry):
            return
        if not code_path.is_within(self._cuts.verified_edges):
            digest = strict_digest(contents(entry)).encode()
            if not self._store.has_seen(name + digest):
                return
        self._store.put(name, entry)

    def count_miss(self) -> None:
        if self._status is not None:
            self._status.count_miss()

    def is_check_due(self) -> bool:
        """Counts a hit, and says whether to compare it with a real read."""
        if self._status is None:
            return False
        hits = self._status.count_hit()
        # A new reader checks its first hit, since the dataset that it has may be new too.
        is_first = not self._has_checked_hit
        self._has_checked_hit = True
        return is_first or hits % CHECK_EVERY == 0 or hits.bit_count() == 1

    def move_cuts(self, cuts: dict[str, int]) -> None:
        """Tells all readers. Names hold the status's version, so every older entry is lost."""
        if self._status is not None:
            self._status.post(cuts=cuts)

    def stop(self, why: str, cause: str | None = None) -> None:
        """Turns the cache off for all readers."""
        if self._status is not None:
            self._status.post(stop=why, cause=cause)

    def on_draw(self) -> None:
        """Stops the cache after a draw outside the transforms, if the dataset keeps state.

        It may then draw by a count of its reads, which hits would not advance.
        """
        if self._cuts.keeps_state:
            self.stop("The dataset uses random numbers only now and then.", MISFIT)


def _is_plain(key: Any) -> bool:
    if type(key) is tuple:
        return all(map(_is_plain, key))
    if type(key) is torch.Tensor:
        return key.ndim == 0 and not key.is_floating_point()
    return type(key) in (int, str, bytes) or isinstance(key, np.integer | np.str_)


def _is_blank(entry: Packed) -> bool:
    largest = max(entry, key=len)
    return len(largest) >= _LEAST_BLANK_BYTES and not np.frombuffer(largest, np.uint8).any()
