"""What the readers of one sample cache have to agree on, kept in the header of its store."""

import pickle
from typing import NamedTuple

from loadtune.cache.store.entries import Lookups
from loadtune.cache.store.memory import MemoryStore

# The header's first words. The pickled status follows them.
_HITS, _MISSES, _VERSION, _LENGTH = range(4)
_STATUS_AT = 32
# Leaves most of the header for the cuts.
_LONGEST_REASON = 500
# The cause of a stop, where the dataset has not changed but does not suit the cache.
MISFIT = "misfit"


class CacheStatus(NamedTuple):
    """Whether the cache has been stopped, and the cuts that readers have moved since the trial."""

    # Why no reader may use the store, as a sentence for the user.
    stop: str | None
    cuts: dict[str, int]
    # Chooses the advice that goes with `stop`.
    cause: str | None = None


class SharedStatus:
    """Reads and updates the `CacheStatus` of `store`, for all processes that share it."""

    def __init__(self, store: MemoryStore) -> None:
        self._store = store
        self._words = store.header[:_STATUS_AT].cast("Q")
        self._pickled = store.header[_STATUS_AT:]

    @property
    def version(self) -> int:
        """A number that rises with each change to the status."""
        return self._words[_VERSION]

    def count_hit(self) -> int:
        """Adds a hit, and returns the total. It takes no lock, so one may be lost now and then."""
        self._words[_HITS] += 1
        return self._words[_HITS]

    def count_miss(self) -> None:
        self._words[_MISSES] += 1

    def lookups(self) -> Lookups:
        return Lookups(self._words[_HITS], self._words[_MISSES])

    def read(self) -> tuple[int, CacheStatus]:
        """The status, with its version."""
        with self._store.locked():
            return self.version, self._status()

    def post(
        self, stop: str | None = None, cuts: dict[str, int] | None = None, cause: str | None = None
    ) -> None:
        """Stops the cache, or moves cuts. The first stop stays, and a cut only moves earlier."""
        with self._store.locked():
            old = self._status()
            new_cuts = earliest_cuts(old.cuts, cuts or {})
            if old.stop or (stop is None and new_cuts == old.cuts):
                return
            if stop is not None:
                stop = stop[:_LONGEST_REASON]
            self._write(CacheStatus(stop, new_cuts, cause))

    def _status(self) -> CacheStatus:
        pickled = self._pickled[: self._words[_LENGTH]]
        return CacheStatus(*pickle.loads(pickled)) if pickled else CacheStatus(None, {})

    def _write(self, status: CacheStatus) -> None:
        pickled = pickle.dumps(tuple(status))
        if len(pickled) > len(self._pickled):
            if status.stop is None:
                status = status._replace(stop="Too many transforms are random.", cause=MISFIT)
            pickled = pickle.dumps(tuple(status._replace(cuts={})))
        self._pickled[: len(pickled)] = pickled
        self._words[_LENGTH] = len(pickled)
        self._words[_VERSION] += 1


def earliest_cuts(old: dict[str, int], new: dict[str, int]) -> dict[str, int]:
    """Merges two sets of cuts. A transform that is in both gets the earlier."""
    return old | {name: min(cut, old.get(name, cut)) for name, cut in new.items()}
