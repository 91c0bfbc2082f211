"""What a patched decoder calls in a worker, to recall a result or to have one remembered."""

import os
import struct
import threading
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import TypeVar

import xxhash

from loadtune.cache.decode.lookup.admission import Admission, AdmissionPolicy
from loadtune.cache.decode.lookup.counts import Counts
from loadtune.cache.decode.lookup.tiers import Tiers
from loadtune.cache.disk.packing import CheckedEntry
from loadtune.cache.store.entries import Bytes, Entry

T = TypeVar("T")

# Rule of thumb: one call in this many costs next to nothing, and soon finds that hits are back.
_PROBE_EVERY = 16
# Each header starts with the seconds that decoding took.
_SECONDS = struct.Struct("d")
# The disk may fail, and another version of a library may refuse to have its memory copied.
_FAILURES = (OSError, ValueError, TypeError, AttributeError)

# This process's memos, by the name of their decoder. It stays empty in the user's process.
active: dict[str, "DecoderMemo"] = {}
_counting = threading.Lock()


class DecoderMemo:
    """One decoder's counts in one worker, and whether its calls are looked up and stored."""

    def __init__(self, store: Tiers, policy: AdmissionPolicy, admission: Admission) -> None:
        self.store = store
        self.policy = policy
        self.admission = admission
        # Since the last batch.
        self.counts = Counts()
        self._calls = 0

    @property
    def admits(self) -> bool:
        return self.admission.stopped is None and not self.store.is_closed

    @property
    def has_counts(self) -> bool:
        return bool(self.counts.lookups or self.counts.skips)

    def takes_call(self) -> bool:
        """Whether to look up the call at hand. While lookups are in vain, few are made."""
        if self.admission.looks_up:
            return True
        with _counting:
            is_probe = self._calls % _PROBE_EVERY == 0
            self._calls += 1
            if not is_probe:
                self.counts.skips += 1
        return is_probe

    def take_counts(self) -> Counts:
        with _counting:
            counts = self.counts
            self.counts = Counts()
        return counts


def memo_for(decoder: str) -> DecoderMemo | None:
    """The memo to look the call at hand up in, or None to leave it to the library."""
    memo = active.get(decoder)
    if memo is None or not memo.takes_call():
        return None
    return memo


class Lookup:
    """One call of a decoder: `recall`, and if that gives None, decode and `remember`.

    `content` is flat bytes. The `repr` of `arguments` must hold all else that decides the result.
    """

    def __init__(self, memo: DecoderMemo, content: Bytes, *arguments: object) -> None:
        self._started = perf_counter()
        self._memo = memo
        self._content = content
        self._digest = xxhash.xxh3_128_digest(content)
        self._name = xxhash.xxh3_128_digest(self._digest + repr(arguments).encode())

    def recall(self, rebuild: Callable[[bytes, Entry], T]) -> T | None:
        """What `rebuild` makes of the stored header and entry, or None on a miss."""
        try:
            entry = self._memo.store.get(self._name)
            result = None if entry is None else rebuild(entry.header[_SECONDS.size :], entry)
        except _FAILURES:
            entry = None
        if entry is None:
            self._started = perf_counter()
            return None
        seconds = perf_counter() - self._started
        (avoided,) = _SECONDS.unpack_from(entry.header)
        with _counting:
            self._memo.counts.add_hit(seconds, avoided, len(self._content) + entry.size)
            if isinstance(entry, CheckedEntry):
                self._memo.counts.disk_hits += 1
        return result

    def remember(self, header: bytes, body: Iterable[Bytes], size: int) -> None:
        """Counts a miss, and stores its result if that pays. `body` gives `size` bytes in all."""
        memo = self._memo
        seconds = perf_counter() - self._started
        moved_bytes = len(self._content) + size
        with _counting:
            memo.counts.add_miss(seconds, size, moved_bytes)
        is_wanted = memo.admits and memo.policy.is_worth_storing(seconds, moved_bytes)
        if is_wanted and self._is_unchanged():
            self._store(_SECONDS.pack(seconds) + header, body, size)

    def give_up(self) -> None:
        """Counts a miss whose result cannot be stored."""
        with _counting:
            self._memo.counts.add_miss(perf_counter() - self._started, 0, len(self._content))

    def _is_unchanged(self) -> bool:
        """Whether the content is still as it was hashed. Others may write to a buffer meanwhile."""
        content = self._content
        return type(content) is bytes or xxhash.xxh3_128_digest(content) == self._digest

    def _store(self, header: bytes, body: Iterable[Bytes], size: int) -> None:
        memo = self._memo
        started = perf_counter()
        try:
            is_stored = memo.store.put(self._name, header, body, size)
        except _FAILURES:
            with _counting:
                memo.counts.writes.failures += 1
            return
        if is_stored:
            with _counting:
                memo.counts.writes.bytes += len(header) + size
                memo.counts.writes.seconds += perf_counter() - started


def _reset_after_fork() -> None:
    """Keeps a child from reporting its parent's counts, or waiting for its parent's threads."""
    global _counting
    _counting = threading.Lock()
    for memo in active.values():
        memo.take_counts()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
