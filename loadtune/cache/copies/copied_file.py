"""An open file whose blocks come from local copies, for as long as the original is unchanged."""

import errno
import io
import os
from time import perf_counter
from typing import Any

from loadtune.cache.copies.blocks import BLOCK_BYTES, BlockCopies, FileVersion
from loadtune.cache.copies.stamps import ContentStamp

# Rules of thumb. In a larger file, scattered small reads are not worth a whole block each.
_SMALL_FILE_BYTES = 16 * BLOCK_BYTES
_LEAST_RUN_BYTES = BLOCK_BYTES // 4


class CopiedFile(io.RawIOBase):
    """Stands in for `io.FileIO`. It opens the original only when it needs that.

    Whoever asks for its descriptor gets the original's, so that maps, locks and C code act on that.
    """

    mode = "rb"

    def __init__(self, name: str | bytes, version: FileVersion, copies: BlockCopies) -> None:
        self.name = name
        # None once the original has changed, or its descriptor has been given out.
        self._version: FileVersion | None = version
        self._opened_as = version
        self._copies = copies
        self._original: io.FileIO | None = None
        self._position = 0
        # The bytes that have been asked for since the last jump.
        self._run = 0
        self._block: tuple[int, bytes] | None = None
        self._has_given_bytes = False
        # Whether the server itself has said that the file is in that state.
        self._is_confirmed = False
        # What opening the original took, until that is counted with a block.
        self._opening_seconds = 0.0

    def begin(self) -> None:
        """Finds the first block's copy, or else opens the original. Raises OSError."""
        block = self._recall(self._opened_as, 0)
        if block is not None:
            self._block = 0, block
        elif not self.open_original().seekable():
            self.close()
            raise io.UnsupportedOperation("the file cannot be read in blocks")

    def open_original(self) -> io.FileIO:
        """Opens the original, after which a change to that is seen at the next read."""
        if self._original is not None:
            return self._original
        started = perf_counter()
        original = io.FileIO(self._opened_as.path)
        self._opening_seconds = perf_counter() - started
        is_replaced = os.fstat(original.fileno()).st_ino != self._opened_as.stamp.inode
        if is_replaced and self._has_given_bytes:
            original.close()
            # As a network mount answers when an open file has been replaced.
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE), self.name)
        if self._original is None:
            self._original = original
        else:
            # Another thread was first.
            original.close()
        return self._original

    def content(self, most_bytes: int) -> bytes | None:
        """All of the file, if it is no larger than that. The position stays."""
        try:
            size = self._size()
            parts = self._read_from(0) if 0 < size <= most_bytes else []
        except OSError:
            return None
        return b"".join(parts) or None

    def unchanged_stamp(self) -> ContentStamp | None:
        """The stamp that it was opened with, for as long as it reads the file in that state."""
        version = self._unchanged_version()
        return None if version is None else version.stamp

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return False

    def fileno(self) -> int:
        self._check_open()
        self._leave_copies()
        return self.open_original().fileno()

    def tell(self) -> int:
        self._check_open()
        return self.open_original().tell() if self._version is None else self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._check_open()
        starts = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size()}
        if whence not in starts or starts[whence] + offset < 0 or self._is_faster_without():
            self._leave_copies()
        if self._version is None:
            return self.open_original().seek(offset, whence)
        if starts[whence] + offset != self._position:
            self._run = 0
        self._position = starts[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._check_open()
        target = memoryview(buffer).cast("B")
        if self._version is None:
            return self.open_original().readinto(target)
        self._run += len(target)
        part = self._read_at(self._position, len(target), self._run >= _LEAST_RUN_BYTES)
        target[: len(part)] = part
        self._advance(len(part))
        return len(part)

    def readall(self) -> bytes:
        self._check_open()
        if self._version is None:
            return self.open_original().readall()
        data = b"".join(self._read_from(self._position))
        self._advance(len(data))
        return data

    def close(self) -> None:
        self._block = None
        if self._original is not None:
            self._original.close()
        super().close()

    def _check_open(self) -> None:
        if self.closed:
            raise ValueError("I/O operation on closed file")

    def _advance(self, size: int) -> None:
        self._position += size
        if self._version is None:
            # The read has found the original changed.
            self.open_original().seek(self._position)

    def _is_faster_without(self) -> bool:
        """Whether the original is open, and so quick that blocks would only slow a jump down."""
        if self._version is None or self._original is None:
            return False
        return not self._copies.times_of(self._version.stamp).has_faster_copies

    def _size(self) -> int:
        version = self._unchanged_version()
        return os.fstat(self.fileno()).st_size if version is None else version.stamp.size

    def _unchanged_version(self) -> FileVersion | None:
        if self._version is not None and self._original is not None:
            stamp = ContentStamp.of(os.fstat(self._original.fileno()))
            if stamp != self._version.stamp:
                self._leave_copies()
        return self._version

    def _leave_copies(self) -> None:
        if self._version is not None:
            self.open_original().seek(self._position)
            self._version = None
            self._block = None

    def _read_from(self, position: int) -> list[bytes | memoryview]:
        parts = []
        while part := self._read_at(position, BLOCK_BYTES, is_long_run=True):
            parts.append(part)
            position += len(part)
        return parts

    def _read_at(self, position: int, most: int, is_long_run: bool) -> bytes | memoryview:
        """Up to `most` bytes from `position` on. No bytes means the end of the file."""
        version = self._unchanged_version()
        if version is not None and position >= version.stamp.size:
            return b""
        number, offset = divmod(position, BLOCK_BYTES)
        block = None if version is None else self._block_at(version, number, is_long_run)
        if block is None:
            return self._read_original(most, position)[0]
        self._has_given_bytes = True
        return memoryview(block)[offset : offset + most]

    def _block_at(self, version: FileVersion, number: int, is_long_run: bool) -> bytes | None:
        """A block: the last one, its copy or the original's. None if that is not worth reading."""
        last = self._block
        if last is not None and last[0] == number:
            return last[1]
        block = self._recall(version, number)
        if block is None and (is_long_run or version.stamp.size <= _SMALL_FILE_BYTES):
            block = self._copy_block(version, number)
        if block is not None:
            self._block = number, block
        return block

    def _recall(self, version: FileVersion, number: int) -> bytes | None:
        block = self._copies.recall(version, number, asks_server=not self._is_confirmed)
        if block is not None:
            self._is_confirmed = True
        return block

    def _copy_block(self, version: FileVersion, number: int) -> bytes | None:
        start = number * BLOCK_BYTES
        size = min(BLOCK_BYTES, version.stamp.size - start)
        # The extra byte shows a file that is longer than its size says.
        is_last = start + size == version.stamp.size
        block, seconds = self._read_original(size + 1 if is_last else size, start)
        if len(block) != size:
            self._leave_copies()
        if self._unchanged_version() is None:
            return None
        self._copies.remember(version, number, block, seconds)
        return block

    def _read_original(self, most: int, position: int) -> tuple[bytes, float]:
        """The bytes, and the time that they took."""
        descriptor = self.open_original().fileno()
        started = perf_counter()
        part = os.pread(descriptor, most, position)
        seconds = perf_counter() - started + self._opening_seconds
        self._opening_seconds = 0.0
        if self._version is not None:
            self._copies.count_miss(self._version, len(part), seconds)
        return part, seconds
