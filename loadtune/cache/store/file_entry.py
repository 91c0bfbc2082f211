"""An entry whose body is still in its file, so that a hit can read it straight into the result."""

import errno
import os
from typing import NamedTuple


class FileEntry(NamedTuple):
    """A stored header, and where its body of `size` bytes is. Reads raise OSError."""

    header: bytes
    size: int
    descriptor: int
    offset: int

    def read(self) -> bytes:
        return read_exactly(self.descriptor, self.size, self.offset)

    def read_into(self, buffer: memoryview, start: int = 0) -> None:
        """Fills `buffer`, which is flat bytes, from the body's byte `start` on."""
        done = os.preadv(self.descriptor, [buffer], self.offset + start)
        if done == len(buffer):
            return
        if done == 0:
            raise _cut_short()
        # Linux moves at most 2 GiB in a call.
        self.read_into(buffer[done:], start + done)


def read_exactly(descriptor: int, size: int, offset: int) -> bytes:
    data = os.pread(descriptor, size, offset)
    if len(data) < size:
        raise _cut_short()
    return data


def _cut_short() -> OSError:
    return OSError(errno.EIO, "an entry could not be read to its end")
