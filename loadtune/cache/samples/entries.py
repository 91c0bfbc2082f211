"""One reader's use of the store: the names of its entries, which it keeps, and which it checks."""

from typing import Any

import numpy as np
import torch

from loadtune.cache.samples.codec import Packed, exact_digest
from loadtune.cache.samples.notices import NoticeBoard
from loadtune.cache.samples.proof import Route, is_blank
from loadtune.cache.samples.recording import contents
from loadtune.cache.store.memory import Store
from loadtune.cache.transforms.cuts import TransformCuts

# Hits 1, 2, 4 and so on are made again, and then one in this many: a fifth of a percent.
REMAKE_EVERY = 512
DRAWS_BY_COUNT = "The dataset draws random numbers only now and then."


class Entries:
    """It follows the notices of the other readers. With no `store`, nothing is ever kept."""

    def __init__(self, store: Store | None, wiring: TransformCuts) -> None:
        self._store = store
        self._wiring = wiring
        self._board = None if store is None else NoticeBoard(store)
        self._version = 0
        self._is_stopped = False
        self._has_remade = False

    def open_store(self) -> Store | None:
        """None once any reader has stopped the cache."""
        if self._board is not None and self._board.version != self._version:
            self._version, notice = self._board.read()
            self._is_stopped = notice.stop is not None
            for signature, cut in notice.cuts.items():
                self._wiring.cuts[signature] = min(cut, self._wiring.cuts.get(signature, cut))
        return None if self._is_stopped else self._store

    def name_of(self, key: Any) -> bytes:
        """Empty for a key that is not plainly the same each time."""
        if not _is_plain(key):
            return b""
        return f"{self._version} {key!r}".encode(errors="backslashreplace")

    def keep_if_proved(self, name: bytes, entry: Packed, route: Route) -> None:
        """An entry that was made by an untried route waits for a second read to give the same."""
        if self._store is None or is_blank(entry):
            return
        if not route.is_among(self._wiring.proved_turns):
            digest = exact_digest(contents(entry)).encode()
            if not self._store.has_seen(name + digest):
                return
        self._store.put(name, entry)

    def is_due(self) -> bool:
        """Counts a hit, and says whether to check it. A new reader checks its first, since the
        dataset that it has may be new too."""
        if self._board is None:
            return False
        hits = self._board.count_hit()
        is_first = not self._has_remade
        self._has_remade = True
        return is_first or not hits % REMAKE_EVERY or not hits & (hits - 1)

    def post(self, stop: str | None = None, cuts: dict[str, int] | None = None) -> None:
        if self._board is not None:
            self._board.post(stop, cuts)


def _is_plain(key: Any) -> bool:
    if type(key) is tuple:
        return all(map(_is_plain, key))
    if type(key) is torch.Tensor:
        return key.ndim == 0 and not key.is_floating_point()
    return type(key) in (int, str, bytes) or isinstance(key, np.integer | np.str_)
