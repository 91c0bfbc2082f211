"""The compressed members of NumPy's `.npz` files.

What is stored is a member's inflated bytes. NumPy's own code makes the array from them each time.
"""

import copy
import io
import zipfile
import zlib
from types import ModuleType, SimpleNamespace
from typing import IO, Any

from loadtune.cache.copies.opening import copied_file_in
from loadtune.cache.decode.lookup import content
from loadtune.cache.decode.lookup.memo import Lookup, memo_for
from loadtune.system.process.patching import Function, patch

MODULE = "numpy"
SHARED_OBJECT = None
# How a member's header, which ends at its first line break, names Python objects. Their data is
# a pickle.
_OBJECTS = b"'|O'"
# A member's flag, from the ZIP format.
_ENCRYPTED = 1


def install(numpy: ModuleType) -> None:
    kind = numpy.lib.npyio.NpzFile
    patch(kind, "__getitem__", lambda original: _remembering(original, kind))


def _remembering(original: Function, kind: type) -> Function:
    def __getitem__(npz: Any, key: Any) -> Any:
        is_own_class = type(npz) is kind
        if not is_own_class or not _is_plain(npz.zip):
            return original(npz, key)
        # Not a copy, which would close the file when it is dropped.
        stand_in = SimpleNamespace(**vars(npz))
        stand_in.zip = _CachingArchive(npz.zip)
        return original(stand_in, key)

    return __getitem__


def _is_plain(archive: object) -> bool:
    if type(archive) is not zipfile.ZipFile:
        return False
    file = archive.fp
    is_on_disk = content.descriptor_of(file) is not None or copied_file_in(file) is not None
    return is_on_disk or type(file) is io.BytesIO


class _CachingArchive:
    """Stands in for a `ZipFile` during one call, in which older versions open a member twice."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._inflated: dict[str, bytes | None] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._archive, name)

    def open(self, name: str) -> IO[bytes]:
        if name not in self._inflated:
            self._inflated[name] = _inflate(self._archive, self._archive.getinfo(name))
        inflated = self._inflated[name]
        return self._archive.open(name) if inflated is None else io.BytesIO(inflated)


def _inflate(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes | None:
    """A member's bytes. None leaves it to NumPy, which then meets any damage in its own way."""
    if member.compress_type != zipfile.ZIP_DEFLATED or member.flag_bits & _ENCRYPTED:
        return None
    if member.file_size > content.MOST_BYTES:
        return None
    memo = memo_for(MODULE)
    if memo is None:
        return None
    try:
        data = _read_compressed(archive, member)
        lookup = Lookup(memo, data, "deflate", member.file_size, member.CRC)
        if (inflated := lookup.recall(lambda _, entry: entry.read())) is not None:
            return inflated
        inflated = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, member.file_size + 1)
    except (OSError, EOFError, zipfile.BadZipFile, zlib.error):
        return None
    if len(inflated) != member.file_size or zlib.crc32(inflated) != member.CRC:
        return None
    # The search for the line break starts after the header's length, which is in binary.
    if inflated.find(_OBJECTS, 0, inflated.find(b"\n", 12)) < 0:
        lookup.remember(b"", [inflated], len(inflated))
    else:
        lookup.give_up()
    return inflated


def _read_compressed(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    """Reads the member as if it were stored without compression, and without a checksum."""
    stored = copy.copy(member)
    stored.compress_type = zipfile.ZIP_STORED
    stored.file_size = member.compress_size
    del stored.CRC
    with archive.open(stored) as file:
        return file.read()
