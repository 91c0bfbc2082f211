"""The files and environment variables that a batch was made from.

A worker notes them as it reads, and the loop's process looks at them again when the batch is due.
"""

import os
import stat
import sys
import types
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from loadtune.state.files import audit
from loadtune.state.files.guard import EnteredGuard
from loadtune.state.files.policy import Stamp, is_system_path, stamp_of, stat_file
from loadtune.state.files.seccomp import ReportedReads
from loadtune.state.graph.walk import Graph
from loadtune.system.code_owners import is_library, is_users_module, package_of

# Rule of thumb: what reading loads once and keeps is among the first files that it opens.
_LASTING_FILES = 8
_CODE = (".py", ".pyc", ".so")
# These open files through Python, or without O_CLOEXEC.
_KNOWN_PACKAGES = frozenset(
    {*sys.stdlib_module_names, "__main__", "loadtune", "torch", "torchvision", "numpy", "PIL"}
    | {"cv2", "pandas", "pyarrow", "scipy", "sklearn", "h5py", "albumentations", "webdataset"}
    | {"datasets", "tokenizers", "transformers"}
)


@dataclass
class Inputs:
    """The files and environment variables that reading used, each as it found it."""

    files: dict[str, Stamp] = field(default_factory=dict)
    # The folders of which it only asked whether they exist.
    folders: list[str] = field(default_factory=list)
    variables: dict[str, str | None] = field(default_factory=dict)

    def first_changed(self) -> str | None:
        """Names the first that is no longer as it was, in words for a message."""
        for path, stamp in self.files.items():
            if stamp_of(path) != stamp:
                return f"the file {path}"
        for path in self.folders:
            if not os.path.isdir(path):
                return f"the folder {path}"
        for name, value in self.variables.items():
            if os.environ.get(name) != value:
                return f"the environment variable {name}"
        return None


def reads_to_report(graph: Graph) -> ReportedReads:
    """Chooses which of a worker's reads the seccomp filter must report.

    All of them, if an unknown library is in reach. Like Rust, it may open files with O_CLOEXEC, and
    yet past Python's audit hook.
    """
    packages = {_package_of(node.item) for node in graph.nodes}
    modules = (sys.modules.get(name) for name in packages - _KNOWN_PACKAGES)
    is_unknown = any(module is not None and not is_users_module(module) for module in modules)
    return ReportedReads.ALL if is_unknown else ReportedReads.WITHOUT_CLOEXEC


def _package_of(item: Any) -> str:
    kind = type(item)
    if issubclass(kind, types.ModuleType):
        return item.__name__.partition(".")[0]
    is_code = issubclass(kind, type | types.FunctionType | types.BuiltinFunctionType)
    return package_of(item if is_code else kind)


class InputRecorder:
    """Records the inputs that are used between `start` and `stop`.

    It is for a worker only, since it wraps `os.stat` and `os.environ` for good.
    """

    def __init__(self, guard: EnteredGuard | None) -> None:
        self._guard = guard
        self._inputs = Inputs()
        # The first files that it opened. They count as inputs of every batch.
        self._lasting: dict[str, Stamp] | None = None
        self._is_recording = False
        self._hooks = ExitStack()
        self._hooks.enter_context(audit.listening(self._on_event))
        os.stat = self._stat  # type: ignore[assignment]
        self._record_environment()

    def start(self) -> None:
        if self._guard is not None:
            self._guard.take_reads()
        self._inputs = Inputs()
        self._is_recording = True

    def stop(self) -> Inputs:
        self._is_recording = False
        inputs = self._inputs
        if self._guard is not None:
            reads = self._guard.take_reads()
            inputs.files |= {path: reads[path] for path in reads if self._is_input(path)}
        if self._lasting is None:
            self._lasting = dict(islice(inputs.files.items(), _LASTING_FILES))
        inputs.files |= self._lasting
        return inputs

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self._is_recording or event not in audit.READ_EVENTS:
            return
        path = self._new_path(arguments[0])
        # Python opens a temporary file by the name of its folder.
        if path is None or (event == "open" and _writes(arguments[2])):
            return
        self._inputs.files[path] = stamp_of(path)
        if event == "sqlite3.connect":
            self._inputs.files[f"{path}-wal"] = stamp_of(f"{path}-wal")

    def _stat(self, name: Any, **options: Any) -> os.stat_result:
        is_plain = self._is_recording and not options.get("dir_fd") and not audit.is_muted()
        path = self._new_path(name) if is_plain else None
        try:
            status = stat_file(name, **options)
        except FileNotFoundError:
            if path is not None:
                self._inputs.files[path] = None
            raise
        if path is not None and stat.S_ISDIR(status.st_mode):
            self._inputs.folders.append(path)
        elif path is not None:
            self._inputs.files[path] = stamp_of(path)
        return status

    def _new_path(self, name: Any) -> str | None:
        """The path, if it is an input that has not been noted yet."""
        if isinstance(name, int) or not name:
            return None
        path = os.fsdecode(name).removeprefix("file:")
        return path if path not in self._inputs.files and self._is_input(path) else None

    def _is_input(self, path: str) -> bool:
        if path.endswith(_CODE) or is_system_path(path) or is_library(path):
            return False
        return self._guard is None or not self._guard.policy.is_unique(path)

    def _record_environment(self) -> None:
        recorder = self
        base: Any = type(os.environ)
        own: set[str] = set()

        class RecordingEnviron(base):
            """Notes each variable that is asked for, unless this process has set it itself."""

            def __getitem__(self, name: str) -> str:
                value = None
                try:
                    value = super().__getitem__(name)
                finally:
                    if recorder._is_recording and name not in own:
                        recorder._inputs.variables.setdefault(name, value)
                return value

            def __setitem__(self, name: str, value: str) -> None:
                own.add(name)
                recorder._inputs.variables.pop(name, None)
                super().__setitem__(name, value)

        os.environ.__class__ = RecordingEnviron


def _writes(flags: int) -> bool:
    return bool(flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL))
