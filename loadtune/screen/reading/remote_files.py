"""Measures the files that reading opens on storage which is not a local disk."""

import os
import stat
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from loadtune.state.files import audit
from loadtune.state.files.policy import WRITE_FLAGS, is_system_path
from loadtune.system import local_disks
from loadtune.system.code_owners import is_library


@contextmanager
def noting_opened_files() -> Iterator[set[str]]:
    """Gives the paths that Python opens for reading within the block."""
    paths: set[str] = set()

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not (isinstance(arguments[0], int) or arguments[2] & WRITE_FLAGS):
            paths.add(os.fsdecode(arguments[0]))

    with audit.listening(on_event):
        yield paths


def bytes_per_sample(paths: Collection[str], samples: int) -> int:
    """A sample's share of those of `paths` that are on slow storage.

    It is 0 where samples share their files, since a few samples do not tell how many do.
    """
    if sys.platform != "linux":
        return 0
    sizes = []
    for path in paths:
        if is_system_path(path) or is_library(path):
            continue
        with suppress(OSError, ValueError):
            status = os.stat(path)
            if stat.S_ISREG(status.st_mode) and local_disks.is_remote(path):
                sizes.append(status.st_size)
    return sum(sizes) // samples if len(sizes) >= samples else 0
