"""A loader's disk cache, as its workers share it. Whatever goes wrong in it is a miss."""

import ctypes
import multiprocessing
import os
import threading
import time
import weakref
from collections.abc import Iterable
from contextlib import suppress
from enum import IntEnum
from functools import partial
from typing import Any

from loadtune.cache.disk.allowance import Allowance
from loadtune.cache.disk.files import Shelf
from loadtune.cache.disk.folder import CacheFolder, prepare
from loadtune.cache.disk.packing import CheckedEntry
from loadtune.cache.disk.shelf import NoRoom, OpenShelf
from loadtune.cache.store.entries import Bytes
from loadtune.records.errors import LoadtuneError

_stores: "weakref.WeakSet[DiskStore]" = weakref.WeakSet()


class DiskState(IntEnum):
    """Why one of a loader's workers has stopped adding to a shelf, if any has."""

    TAKING = 0
    FULL = 1
    FAILED = 2


class _SharedState(ctypes.Structure):
    """What a loader and its workers know of one shelf."""

    _fields_ = (
        # It grows whenever workers that have stopped are to try again.
        ("attempt", ctypes.c_uint32),
        ("state", ctypes.c_uint8),
        ("is_repeating", ctypes.c_bool),
    )


class DiskStore:
    """One shelf of a `cache_dir`. It reaches workers by a fork, or by being pickled."""

    def __init__(self, cache_dir: str, shelf: Shelf, allowance: Allowance) -> None:
        self._open_shelf = partial(OpenShelf, cache_dir, shelf, allowance)
        self._shared = multiprocessing.RawValue(_SharedState)
        # Each process stops for itself, since others may have room left in their segments.
        self._failed_attempt: int | None = None
        self._open: OpenShelf | None = None
        self._writing = threading.Lock()
        _stores.add(self)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open": None, "_writing": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget_files()
        _stores.add(self)

    @property
    def state(self) -> DiskState:
        return DiskState(self._shared.state)

    @property
    def is_taking(self) -> bool:
        """Whether this process still tries to add entries."""
        return bool(self._failed_attempt != self._shared.attempt)

    def try_again(self) -> None:
        self._shared.attempt += 1
        self._shared.state = DiskState.TAKING

    def note_repeats(self) -> None:
        self._shared.is_repeating = True

    def get(self, name: bytes) -> CheckedEntry | None:
        try:
            return self._opened().get(name, self._shared.is_repeating)
        except OSError:
            return None

    def put(self, name: bytes, header: bytes, body: Iterable[Bytes], size: int) -> bool:
        """Adds an entry if it can. `body` gives flat buffers, of `size` bytes in all."""
        if not self.is_taking:
            return False
        with self._writing:
            try:
                return self._opened().put(name, header, body, size)
            except NoRoom:
                self._shared.state = DiskState.FULL
            except OSError:
                self._shared.state = DiskState.FAILED
                # The folder may have been deleted, and made again.
                self._open = None
        self._failed_attempt = self._shared.attempt
        return False

    def _opened(self) -> OpenShelf:
        shelf = self._open or self._open_shelf()
        self._open = shelf
        return shelf

    def _forget_files(self) -> None:
        """Has this process open the files for itself, so that it shares no lock or position."""
        self._open = None
        self._writing = threading.Lock()


class DiskCache:
    """The stores that one loader has in `cache_dir`."""

    def __init__(self, cache_dir: str, max_disk: int | None) -> None:
        self.cache_dir = cache_dir
        self._allowance = Allowance(max_disk, since_ns=time.time_ns())
        self.decoded = DiskStore(cache_dir, Shelf.DECODED, self._allowance)
        self.copies = DiskStore(cache_dir, Shelf.COPIES, self._allowance)
        # Both are 0 while the folder cannot be opened.
        self.limit = 0
        self.device = 0

    def before_workers(self) -> None:
        """Makes the folder again if it has gone, and brings it within the limit."""
        with suppress(LoadtuneError, OSError):
            prepare(self.cache_dir)
            self.limit = self._allowance.trim(CacheFolder(self.cache_dir))
            self.device = os.stat(self.cache_dir).st_dev
        self.decoded.try_again()
        self.copies.try_again()

    def first_pass_ended(self) -> None:
        """From now on, what the workers read has been in memory once."""
        self.decoded.note_repeats()
        self.copies.note_repeats()

    def held_bytes(self) -> int:
        """What the folder holds, whichever job has put it there."""
        try:
            return sum(file.written_bytes for file in CacheFolder(self.cache_dir).files())
        except OSError:
            return 0


def _forget_files_after_fork() -> None:
    for store in list(_stores):
        store._forget_files()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_files_after_fork)
