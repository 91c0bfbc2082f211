"""Finds the line of the user's that made each loader."""

import os
import sysconfig
import weakref
from types import FrameType
from typing import NamedTuple

# The standard library, loadtune itself, and modules that are built into the interpreter.
_LIBRARY_PREFIXES = (
    sysconfig.get_path("stdlib"),
    os.path.dirname(os.path.dirname(__file__)),
    "<frozen",
)
_LIBRARY_FOLDERS = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")


class CallSite(NamedTuple):
    """Where a loader's constructor was called."""

    # The user's lines on the stack, as "file:number", the nearest first.
    lines: tuple[str, ...]
    # Whether a library made the call for the user, and whether that was the `Trainer`.
    by_library: bool = False
    by_trainer: bool = False


# For a loader that came from `copy` or `pickle`, and so ran no constructor.
_UNKNOWN = CallSite(("a copied loader",))


class CallSites:
    """Remembers the call site of each loader for as long as that lives."""

    def __init__(self) -> None:
        self._folder = os.getcwd()
        # By the loader's id, since a subclass may not be hashable. With its dataset's id.
        self._known: dict[int, tuple[CallSite, int]] = {}

    def add(self, loader: object, caller: FrameType) -> None:
        """Notes a loader whose constructor was called from the frame `caller`."""
        site = _find_call_site(caller, loader, self._folder)
        dataset_id = id(getattr(loader, "dataset", None))
        if site.by_library and not site.by_trainer:
            # Accelerate and Lightning rebuild a loader. Its settings are where the first was made.
            site = self._latest_for(dataset_id) or site
        self._known[id(loader)] = site, dataset_id
        weakref.finalize(loader, self._known.pop, id(loader), None)

    def of(self, loader: object) -> CallSite:
        known = self._known.get(id(loader))
        return _UNKNOWN if known is None else known[0]

    def _latest_for(self, dataset_id: int) -> CallSite | None:
        for site, its_dataset_id in reversed(list(self._known.values())):
            if its_dataset_id == dataset_id:
                return site
        return None


def _find_call_site(caller: FrameType, loader: object, folder: str) -> CallSite:
    """Reads the stack from `caller` down. Paths below `folder` are given from there."""
    frames = [frame for frame in _stack(caller) if not _is_constructor(frame, loader)]
    users = _users_frames(frames)
    in_library = frames[: frames.index(users[0])]
    modules = {frame.f_globals.get("__name__") for frame in in_library}
    return CallSite(
        lines=tuple(_file_and_line(frame, folder) for frame in users),
        by_library=bool(in_library),
        by_trainer="transformers.trainer" in modules,
    )


def _stack(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame is not None:
        frames.append(frame)
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__":
            # Below the script lies only loadtune.
            break
        frame = frame.f_back
    return frames


def _users_frames(frames: list[FrameType]) -> list[FrameType]:
    outside_libraries = [frame for frame in frames if not _is_library(frame)]
    if outside_libraries:
        return outside_libraries
    # A script that is installed as a package is the user's all the same.
    main_package = _package(frames[-1])
    return [frame for frame in frames if _package(frame) == main_package]


def _is_constructor(frame: FrameType, loader: object) -> bool:
    """Whether the frame runs an `__init__` of `loader`, such as a subclass's."""
    code = frame.f_code
    if code.co_name != "__init__" or not code.co_varnames:
        return False
    return frame.f_locals.get(code.co_varnames[0]) is loader


def _is_library(frame: FrameType) -> bool:
    path = frame.f_code.co_filename
    return path.startswith(_LIBRARY_PREFIXES) or any(folder in path for folder in _LIBRARY_FOLDERS)


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__package__")).partition(".")[0]


def _file_and_line(frame: FrameType, folder: str) -> str:
    path = frame.f_code.co_filename.removeprefix(folder + os.sep)
    return f"{path}:{frame.f_lineno}"
