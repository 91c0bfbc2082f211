"""What the readers of one sample cache tell each other, in the header of its store."""

import pickle
from typing import NamedTuple

from loadtune.cache.store.memory import Store

# The header's first words. The notice follows them.
_HITS, _VERSION, _LENGTH = range(3)
_NOTICE_AT = 24
_LONGEST_REASON = 500


class Notice(NamedTuple):
    """Why no reader may use the store, and where to cut each transform."""

    stop: str | None
    cuts: dict[str, int]


class NoticeBoard:
    """A view of `store`. Any number of them show the same."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._words = store.header[:_NOTICE_AT].cast("Q")
        self._text = store.header[_NOTICE_AT:]

    @property
    def version(self) -> int:
        """Rises with each change to the notice."""
        return self._words[_VERSION]

    def count_hit(self) -> int:
        """Without the lock, so one may be lost now and then."""
        self._words[_HITS] += 1
        return self._words[_HITS]

    def read(self) -> tuple[int, Notice]:
        with self._store.locked():
            return self.version, self._notice()

    def post(self, stop: str | None = None, cuts: dict[str, int] | None = None) -> None:
        """A reason to stop stays, and a cut only ever moves earlier."""
        cuts = cuts or {}
        stop = stop and stop[:_LONGEST_REASON]
        with self._store.locked():
            old = self._notice()
            earlier = {name: cut for name, cut in cuts.items() if cut < old.cuts.get(name, cut + 1)}
            if old.stop or not (stop or earlier):
                return
            text = pickle.dumps((stop, old.cuts | earlier))
            if len(text) > len(self._text):
                text = pickle.dumps((stop or "Too many transforms draw.", {}))
            self._text[: len(text)] = text
            self._words[_LENGTH] = len(text)
            self._words[_VERSION] += 1

    def _notice(self) -> Notice:
        text = self._text[: self._words[_LENGTH]]
        return Notice(*pickle.loads(text)) if text else Notice(None, {})
