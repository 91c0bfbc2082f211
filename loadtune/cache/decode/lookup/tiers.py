"""Where one decoder's results go: to the disk cache while that has room, or else to the job's."""

from collections.abc import Iterable
from typing import NamedTuple

import xxhash

from loadtune.cache.decode.lookup.builds import build_of
from loadtune.cache.decode.lookup.shared_counts import SharedCounts
from loadtune.cache.disk.store import DiskStore
from loadtune.cache.store.entries import Bytes, Entry
from loadtune.cache.store.temp_file import BoundedStore


class Tiers(NamedTuple):
    """A loader's stores. It fills `temporary` until `counts` is closed."""

    temporary: BoundedStore
    counts: SharedCounts
    disk: DiskStore | None = None
    # The pattern of the decoder's shared object, whose build is part of each name on the disk.
    shared_object: str | None = None

    @property
    def takes_to_disk(self) -> bool:
        return self.disk is not None and self.disk.is_taking

    @property
    def is_closed(self) -> bool:
        """Whether nothing would read a new entry: no later epoch, and no later job."""
        return self.counts.is_closed and not self.takes_to_disk

    def get(self, name: bytes) -> Entry | None:
        entry: Entry | None = None
        if self.disk is not None and (lasting := self._lasting_name(name)):
            entry = self.disk.get(lasting)
        return self.temporary.get(name) if entry is None else entry

    def put(self, name: bytes, header: bytes, body: Iterable[Bytes], size: int) -> bool:
        if self.disk is not None and self.takes_to_disk and (lasting := self._lasting_name(name)):
            return self.disk.put(lasting, header, body, size)
        return not self.counts.is_closed and self.temporary.put(name, header, body, size)

    def _lasting_name(self, name: bytes) -> bytes | None:
        build = build_of(self.shared_object)
        return None if build is None else xxhash.xxh3_128_digest(build + name)
