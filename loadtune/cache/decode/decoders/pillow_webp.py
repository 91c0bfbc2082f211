"""Pillow's WebP images of one frame."""

import struct
import sys
from types import ModuleType
from typing import Any

from loadtune.cache.decode.lookup.memo import Lookup, memo_for
from loadtune.cache.store.entries import Entry
from loadtune.system.process.patching import Function, patch

MODULE = "PIL._webp"
SHARED_OBJECT = r"_webp\."
_TIMESTAMP = struct.Struct("q")
# Where the number of frames is, in what a decoder's `get_info` gives, counted from the end.
_FRAMES = -2


def install(webp: ModuleType) -> None:
    # Older versions of Pillow do not give libwebp's version.
    version = sys.modules["PIL"].__version__, getattr(webp, "webpdecoder_version", None)
    patch(webp, "WebPAnimDecoder", lambda original: _remembering(original, version))


def _remembering(original: Function, version: object) -> Function:
    def make_decoder(*args: Any) -> Any:
        decoder = original(*args)
        if len(args) == 1 and type(args[0]) is bytes and decoder.get_info()[_FRAMES] == 1:
            return _CachingWebPDecoder(decoder, args[0], version)
        return decoder

    return make_decoder


class _CachingWebPDecoder:
    """A decoder whose first call of `get_next` may be answered from the store."""

    def __init__(self, decoder: Any, data: bytes, version: object) -> None:
        self._decoder = decoder
        self._data: bytes | None = data
        self._version = version
        self._has_skipped_frame = False
        self.get_info = decoder.get_info
        self.get_chunk = decoder.get_chunk

    def reset(self) -> None:
        self._has_skipped_frame = False
        self._decoder.reset()

    def get_next(self) -> Any:
        if self._has_skipped_frame:
            self._has_skipped_frame = False
            self._decoder.get_next()
        data = self._data
        self._data = None
        if data is None:
            return self._decoder.get_next()
        memo = memo_for(MODULE)
        if memo is None:
            return self._decoder.get_next()
        lookup = Lookup(memo, data, MODULE, self._version)
        if (frame := lookup.recall(_rebuild)) is not None:
            self._has_skipped_frame = True
            return frame
        frame = self._decoder.get_next()
        if frame is not None:
            pixels, timestamp = frame
            lookup.remember(_TIMESTAMP.pack(timestamp), [pixels], len(pixels))
        return frame


def _rebuild(header: bytes, entry: Entry) -> tuple[bytes, int]:
    return entry.read(), _TIMESTAMP.unpack(header)[0]
