"""Which of the user's lines made a loader."""

import os
import sysconfig
from types import FrameType
from typing import Any, NamedTuple

_LIBRARIES = (sysconfig.get_path("stdlib"), os.path.dirname(os.path.dirname(__file__)), "<frozen")
_LIBRARY_FOLDERS = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")


class Origin(NamedTuple):
    """`lines` led to the constructor, the nearest first. A library may have called that."""

    lines: tuple[str, ...]
    by_library: bool = False
    by_trainer: bool = False


COPIED = Origin(("a copied loader",))


def origin_of(start: FrameType, loader: Any, folder: str) -> Origin:
    """Paths below `folder` are given from there."""
    frames = [frame for frame in _stack(start) if not _is_constructor(frame, loader)]
    own = [frame for frame in frames if not _is_library(frame)]
    # A script that is installed as a package is the user's all the same.
    own = own or [frame for frame in frames if _package(frame) == _main_package(frames)] or frames
    between = frames[: frames.index(own[0])]
    paths = (frame.f_code.co_filename.removeprefix(folder + os.sep) for frame in own)
    return Origin(
        lines=tuple(f"{path}:{frame.f_lineno}" for path, frame in zip(paths, own, strict=True)),
        by_library=bool(between),
        by_trainer=any(f.f_globals.get("__name__") == "transformers.trainer" for f in between),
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


def _is_constructor(frame: FrameType, loader: Any) -> bool:
    code = frame.f_code
    is_method = code.co_name == "__init__" and bool(code.co_varnames)
    return is_method and frame.f_locals.get(code.co_varnames[0]) is loader


def _is_library(frame: FrameType) -> bool:
    path = frame.f_code.co_filename
    return path.startswith(_LIBRARIES) or any(folder in path for folder in _LIBRARY_FOLDERS)


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__package__")).partition(".")[0]


def _main_package(frames: list[FrameType]) -> str:
    return _package(frames[-1])
