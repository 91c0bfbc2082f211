"""A write policy for the user's step: what can be undone goes ahead, and is undone afterwards."""

import os
import tempfile
from contextlib import suppress

import psutil

from loadtune.state.files.policy import WritePolicy


class UndoingPolicy(WritePolicy):
    """Also allows new files and folders under any name, and adding to a file."""

    def __init__(self, own_folder: str) -> None:
        super().__init__(own_folder)
        self._temp_folder = os.path.realpath(tempfile.gettempdir())
        self._new: list[str] = []
        # The sizes that files had before they were added to.
        self._sizes: dict[str, int] = {}

    def allows_make(self, path: str, is_temporary: bool = False) -> bool:
        if not super().allows_make(path, is_temporary):
            path = os.path.realpath(path)
            self._new.append(path)
            self.made.add(path)
        return True

    def allows_open(self, path: str, flags: int, is_temporary: bool = False) -> bool:
        if super().allows_open(path, flags, is_temporary):
            return True
        size = os.path.getsize(path)
        if size and not flags & os.O_APPEND:
            return False
        self._sizes.setdefault(os.path.realpath(path), size)
        return True

    def is_own(self, path: str) -> bool:
        # A library may download weights into its cache at the first step.
        is_cached = ".cache" in path.split(os.sep)
        return is_cached or self._is_commands_output(path) or super().is_own(path)

    def _is_commands_output(self, path: str) -> bool:
        """Whether a subprocess wrote it beside a temporary file of the step's.

        Triton's assembler does. The audit hook cannot see that, so the name has to tell.
        """
        folder, name = os.path.split(path)
        return folder == self._temp_folder and self.is_unique(name) and os.path.isfile(path)

    def undo(self) -> None:
        """Cuts off what was added to files, and deletes the new ones.

        A new file that is still open stays, or all that is written to it later would be lost.
        """
        for path, size in self._sizes.items():
            with suppress(OSError):
                if os.path.getsize(path) > size:
                    os.truncate(path, size)
        still_open = [file.path for file in psutil.Process().open_files()] if self._new else []
        in_use = {new for new in self._new for path in still_open if path.startswith(new)}
        self.made = set(self._new) - in_use
        self.delete_made()
