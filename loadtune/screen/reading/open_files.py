"""Detects reading that depends on the position in a file which was open beforehand."""

import contextlib
import io
import os
from collections.abc import Sequence

from loadtune.pipeline.nested import attributes
from loadtune.state.graph.cells import ANY_KEY, Cell, CellForm
from loadtune.state.graph.walk import Graph
from loadtune.state.values.digest import estimate_digest
from loadtune.state.values.kinds import is_handle
from loadtune.system.process import descriptors

# The methods that move a file's position.
_MOVING = ("seek", "read", "readinto", "readline", "readlines")


class OpenFiles:
    """Watches the files that are open before the first read, whose positions workers would share.

    `named` is the graph of what the reading code names, and `held` that of all the dataset holds.
    """

    def __init__(self, named: Graph, held: Graph, *, watches_process: bool) -> None:
        self.moved: set[str] = set()
        self._named = _files_in(named)
        self._paths = _files_in(held)
        if watches_process:
            self._paths |= descriptors.open_files()
        self._offsets = {descriptor: _offset(descriptor) for descriptor in self._paths}
        self._takes_descriptors = False

    def check_offsets(self) -> None:
        for descriptor, offset in self._offsets.items():
            if _offset(descriptor) not in (offset, None):
                self.moved.add(self._paths[descriptor])

    def note_call(self, method: str, owner: object) -> None:
        """Takes a call of a C method. This finds a reader that seeks back when it is done."""
        if method in _MOVING:
            descriptor = _descriptor(owner)
            if descriptor is not None and descriptor in self._paths:
                self.moved.add(self._paths[descriptor])
        elif method == "fileno" and _descriptor(owner) in self._named:
            # As `os.pread` and `mmap` need. A read through it would move the position.
            self._takes_descriptors = True

    def unexplained(self) -> set[str]:
        """The open files that the code names, unless it was seen to read one by its descriptor."""
        return set() if self._takes_descriptors else set(self._named.values())

    def prefilled_pools(self, changes: Sequence[Cell]) -> set[str]:
        """The containers to which reading added a file that it moves through, and which held a
        handle already. Other samples may well move through that one."""
        added = [
            cell for cell in changes if cell.form is CellForm.ENTRY and _holds_handle(cell.read())
        ]
        if not added:
            return set()
        opened = descriptors.open_files().keys() - self._paths.keys()
        if not any(map(_offset, opened)):
            return set()
        new = {id(cell.read()) for cell in added}
        pools = set()
        for cell in added:
            members = cell.store.values() if isinstance(cell.store, dict) else cell.store
            if any(id(member) not in new and _holds_handle(member) for member in members):
                pools.add(cell.path.removesuffix(ANY_KEY))
        return pools


def _holds_handle(item: object) -> bool:
    return estimate_digest(item).has_handle


def _files_in(graph: Graph) -> dict[int, str]:
    """The path of each open file with a position, by its descriptor."""
    files: dict[int, str] = {}
    for node in graph.nodes:
        if not is_handle(type(node.item)):
            continue
        own = attributes(node.item)
        # An archive keeps its file in one of these two attributes.
        for item in (node.item, own.get("fp"), own.get("fileobj")):
            descriptor = _descriptor(item)
            if descriptor is not None and _offset(descriptor) is not None:
                files.setdefault(descriptor, node.path)
    return files


def _descriptor(item: object) -> int | None:
    """The descriptor of a readable file, or None."""
    # A member of a tar file, say, is a file whose `fileno` raises AttributeError.
    with contextlib.suppress(Exception):
        if isinstance(item, io.IOBase) and item.readable():
            return item.fileno()
    return None


def _offset(descriptor: int) -> int | None:
    with contextlib.suppress(OSError):
        return os.lseek(descriptor, 0, os.SEEK_CUR)
    return None
