"""Applies the write policy to Python's own calls, through an audit hook. It works on any system."""

import inspect
import os
import secrets
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from types import FrameType
from typing import Any, TypeVar

from loadtune.state.files.policy import WritePolicy
from loadtune.system import torch_internals

T = TypeVar("T")
Listener = Callable[[str, tuple[Any, ...]], None]

_COMMANDS = frozenset({"subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn"})
_NEW_NAMES = frozenset({"tempfile.mkstemp", "tempfile.mkdtemp"})
READ_EVENTS = frozenset({"open", "os.listdir", "os.scandir", "sqlite3.connect"})
_CHANGES = frozenset(
    {"os.remove", "os.rmdir", "shutil.rmtree", "os.rename", "os.mkdir", "os.link"}
    | {"os.symlink", "os.truncate", "os.chmod", "os.utime"}
)
_EVENTS = _COMMANDS | _NEW_NAMES | READ_EVENTS | _CHANGES
# Programs often cut a UUID short.
_TOKEN_LETTERS = 6

_listeners: list[Listener] = []
_thread = threading.local()


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Tells `listener` of each file event, in any thread."""
    _install_hook()
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@contextmanager
def muted() -> Iterator[None]:
    """Keeps this thread's events from the listeners."""
    was_muted = is_muted()
    _thread.is_muted = True
    try:
        yield
    finally:
        _thread.is_muted = was_muted


def is_muted() -> bool:
    return getattr(_thread, "is_muted", False)


def announce_read(path: str) -> None:
    """Tells the listeners of a file whose content is read without opening it."""
    _hook("open", (path, "rb", os.O_RDONLY))


@cache
def _install_hook() -> None:
    """Installs the one hook, which Python cannot remove. It idles while nobody listens."""
    sys.addaudithook(_hook)


def _hook(event: str, arguments: tuple[Any, ...]) -> None:
    if _listeners and event in _EVENTS and not is_muted():
        with muted():
            for listener in _listeners[::-1]:
                listener(event, arguments)


@contextmanager
def tokens_reported(report: Callable[[str], None]) -> Iterator[None]:
    """Tells `report` of each random text from which a unique name could be made."""

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _NEW_NAMES:
            report(_stem(arguments[0]))

    def reporting(
        function: Callable[..., T], token_of: Callable[[T], str], /, *args: object, **kwargs: object
    ) -> T:
        value = function(*args, **kwargs)
        token = token_of(value)
        if len(token) >= _TOKEN_LETTERS and not _is_for_a_handshake(inspect.currentframe()):
            report(token)
        return value

    sources = (os, "urandom", _hex), (secrets, "token_bytes", _hex), (tempfile, "mktemp", _stem)
    with ExitStack() as stack:
        stack.enter_context(listening(on_event))
        for module, name, token_of in sources:
            function = getattr(module, name)
            stack.callback(setattr, module, name, function)
            setattr(module, name, partial(reporting, function, token_of))
        yield


def _is_for_a_handshake(frame: FrameType | None) -> bool:
    """Whether multiprocessing called this frame, as it does for each tensor that it hands over."""
    caller = frame and frame.f_back
    return caller is not None and caller.f_globals.get("__name__") == "multiprocessing.connection"


def _hex(drawn: bytes) -> str:
    return drawn.hex()[:_TOKEN_LETTERS]


def _stem(path: str | bytes) -> str:
    return os.path.splitext(os.path.basename(os.fsdecode(path)))[0]


@contextmanager
def policy_applied(
    policy: WritePolicy,
    on_effect: Callable[[str], None],
    *,
    allows_commands: bool,
    applies: Callable[[], bool] = lambda: True,
) -> Iterator[None]:
    """Calls `on_effect` before each change that `policy` forbids, with the words for it.

    `on_effect` must not return. The policy holds only while `applies()` is true.
    """

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if not applies():
            return
        if event in _COMMANDS and not allows_commands:
            on_effect("run a command, which could write files")
        elif effect := _objection(policy, event, arguments):
            on_effect(effect)

    def before_save(path: str) -> None:
        _hook("open", (path, "wb", os.O_WRONLY | os.O_CREAT | os.O_TRUNC))

    with (
        listening(on_event),
        tokens_reported(policy.add_token),
        torch_internals.saves_announced(before_save),
    ):
        yield


def _objection(policy: WritePolicy, event: str, arguments: tuple[Any, ...]) -> str | None:
    """What the call would do, in words, if it is not allowed."""
    if event == "os.rename":
        path = _path(arguments[0], arguments[2])
        target = _path(arguments[1], arguments[3])
        return policy.objection_to_rename(path, target) if path and target else None
    path = _path_changed_by(event, arguments)
    if path is None:
        return None
    if event in ("os.remove", "os.rmdir"):
        return None if policy.allows_delete(path) else f"delete {path}"
    if event == "shutil.rmtree":
        return None if policy.is_own(path) or not os.path.exists(path) else f"delete {path}"
    if event == "open":
        return None if policy.allows_open(path, arguments[2]) else f"write {path}"
    if event in ("os.mkdir", "os.link", "os.symlink"):
        return None if policy.allows_make(path) else f"make {path}"
    return None if policy.allows_write(path) else f"change {path}"


def _path_changed_by(event: str, arguments: tuple[Any, ...]) -> str | None:
    """The path that the call could change, if there is one."""
    if event in ("os.remove", "os.rmdir", "shutil.rmtree"):
        return _path(*arguments)
    if event in ("open", "os.truncate", "os.chmod", "os.utime"):
        return _path(arguments[0])
    if event == "os.mkdir":
        return _path(arguments[0], arguments[-1])
    if event in ("os.link", "os.symlink"):
        return _path(arguments[1], arguments[-1])
    return None


def _path(name: str | bytes | int, folder: int | None = None) -> str | None:
    """The absolute path of `name`, within the folder that has the descriptor `folder`.

    None if `name` is itself a descriptor, or if the folder's path cannot be had, as off Linux.
    """
    if isinstance(name, int):
        return None
    if folder is None or folder < 0:
        return os.path.abspath(os.fsdecode(name))
    with suppress(OSError):
        return os.path.join(os.readlink(f"/proc/self/fd/{folder}"), os.fsdecode(name))
    return None
