"""soundfile's reads of a whole compressed file, by `soundfile.read` or through a `SoundFile`.

A lossy decoder's output depends on what it has done before. So only a handle's first read is
remembered, with the seeks that led to it; and if the handle is used after a hit, the read that was
skipped is made first.
"""

import io
import os
import struct
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from types import ModuleType
from typing import Any

from loadtune.cache.copies.opening import copied_file_in
from loadtune.cache.copies.stamps import ContentStamp
from loadtune.cache.decode.lookup import content
from loadtune.cache.decode.lookup.memo import Lookup, memo_for
from loadtune.cache.store.entries import Entry
from loadtune.system.process.patching import Function, patch

MODULE = "soundfile"
SHARED_OBJECT = "libsndfile"
# Outside FLAC, these are read as fast as a hit is.
_UNCOMPRESSED = ("PCM", "FLOAT", "DOUBLE", "ULAW", "ALAW")
# Where the read left the caller's file object.
_POSITION = struct.Struct("q")
# The attribute of a `SoundFile` that holds its `_HandleHistory`.
_HISTORY = "_loadtune_history"
# Rule of thumb: a handle that seeks more before its first read is not about to read everything.
_MOST_SEEKS = 8
# libsndfile knows these by their content. For others, it may go by the file's name.
_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aiff", ".aif")
# With no other arguments than these, `soundfile.read` reads the whole file.
_WHOLE_READ = frozenset({"dtype", "always_2d"})


@dataclass
class _HandleHistory:
    """What a handle has done since it was opened. It is dropped once a read has really run."""

    # A path or a file object, and its stamp or its bytes from before the handle was opened.
    source: Any
    state: ContentStamp | bytes
    start: int
    seeks: list[tuple[int, int]] = field(default_factory=list)
    # Makes the read that a hit has skipped, given the handle.
    catch_up: Function | None = None


def install(soundfile: ModuleType) -> None:
    kind = soundfile.SoundFile
    # A history is only true if all three are patched, and only `_open` starts one.
    sees_seeks = patch(kind, "seek", _noting_seek)
    if sees_seeks and patch(kind, "_cdata_io", partial(_remembering, soundfile)):
        patch(kind, "_open", _noting_open)
    patch(soundfile, "read", _reading_copies)


def _reading_copies(original: Function) -> Function:
    def read(*args: Any, **kwargs: Any) -> Any:
        is_whole = len(args) == 1 and kwargs.keys() <= _WHOLE_READ
        is_path = is_whole and isinstance(args[0], str | os.PathLike)
        is_known = is_path and os.fsdecode(args[0]).lower().endswith(_SUFFIXES)
        if is_known and (data := content.read_copied(args[0])) is not None:
            # The call is repeated on the real path, so that an error names that.
            with suppress(Exception):
                return original(io.BytesIO(data), **kwargs)
        return original(*args, **kwargs)

    return read


def _noting_open(original: Function) -> Function:
    def _open(handle: Any, file: Any, *args: Any, **kwargs: Any) -> Any:
        state = _state_of(file) if handle.mode in ("r", "rb") else None
        if state is not None:
            vars(handle)[_HISTORY] = _HandleHistory(file, state, _position_of(file))
        return original(handle, file, *args, **kwargs)

    return _open


def _noting_seek(original: Function) -> Function:
    def seek(handle: Any, frames: int, whence: int = os.SEEK_SET) -> Any:
        history = _caught_up(handle)
        # This is how `tell` asks.
        if history is not None and (frames, whence) != (0, os.SEEK_CUR):
            history.seeks.append((frames, whence))
            if len(history.seeks) > _MOST_SEEKS:
                del vars(handle)[_HISTORY]
        return original(handle, frames, whence)

    return seek


def _remembering(soundfile: ModuleType, original: Function) -> Function:
    ffi = soundfile._ffi
    version = soundfile.__version__, soundfile.__libsndfile_version__

    def _cdata_io(handle: Any, action: str, samples: Any, ctype: str, frames: int) -> Any:
        history = _caught_up(handle)
        vars(handle).pop(_HISTORY, None)
        if history is None or action != "read" or not _is_whole_and_compressed(handle, frames):
            return original(handle, action, samples, ctype, frames)
        memo = memo_for(MODULE)
        if memo is None:
            return original(handle, action, samples, ctype, frames)
        data = _content_of(history)
        if data is None:
            return original(handle, action, samples, ctype, frames)
        count = frames * handle.channels
        target = memoryview(ffi.buffer(samples, count * ffi.sizeof(ctype)))
        is_path = isinstance(history.source, str | bytes)
        before = _position_of(history.source)
        facts = ctype, count, history.start, history.seeks, before, is_path
        lookup = Lookup(memo, data, MODULE, version, facts)

        def catch_up(handle: Any) -> None:
            _move(history.source, before)
            original(handle, action, ffi.new(f"{ctype}[]", count), ctype, frames)

        if (after := lookup.recall(partial(_fill, target))) is not None:
            _move(history.source, after)
            # In a copy, since `catch_up` refers to `history`, and a cycle would keep the file.
            vars(handle)[_HISTORY] = replace(history, catch_up=catch_up)
            return frames
        done = original(handle, action, samples, ctype, frames)
        if done == frames and _state_of(history.source) == history.state:
            lookup.remember(_POSITION.pack(_position_of(history.source)), [target], len(target))
        else:
            lookup.give_up()
        return done

    return _cdata_io


def _caught_up(handle: Any) -> _HandleHistory | None:
    """The handle's history if it has read nothing yet. A skipped read is made now."""
    history: _HandleHistory | None = vars(handle).get(_HISTORY)
    if history is None or history.catch_up is None:
        return history
    del vars(handle)[_HISTORY]
    if not handle.closed:
        history.catch_up(handle)
    return None


def _is_whole_and_compressed(handle: Any, frames: int) -> bool:
    if handle.closed or not handle.seekable() or not 0 < frames == handle.frames:
        return False
    is_compressed = handle.format == "FLAC" or not handle.subtype.startswith(_UNCOMPRESSED)
    return is_compressed and handle.format != "RAW" and handle.tell() == 0


def _state_of(file: Any) -> ContentStamp | bytes | None:
    """A file's stamp, or a buffer's bytes.

    libsndfile reads by itself, so only an unchanged state shows that it has read what was hashed.
    """
    if type(file) is io.BytesIO:
        return content.read_file(file)
    if isinstance(file, str | bytes):
        return content.settled_stamp(file)
    if (copied := copied_file_in(file)) is not None:
        return copied.unchanged_stamp()
    descriptor = content.descriptor_of(file)
    return None if descriptor is None else content.settled_stamp(descriptor)


def _content_of(history: _HandleHistory) -> bytes | None:
    source = history.source
    read = content.read_path if isinstance(source, str | bytes) else content.read_file
    data = read(source)
    return data if _state_of(source) == history.state else None


def _position_of(source: Any) -> int:
    return 0 if isinstance(source, str | bytes) else int(source.tell())


def _move(source: Any, position: int) -> None:
    if not isinstance(source, str | bytes):
        source.seek(position)


def _fill(target: memoryview, header: bytes, entry: Entry) -> int:
    entry.read_into(target)
    return int(_POSITION.unpack(header)[0])
