"""Pillow's JPEG, MPO and PNG: first frames only.

Pillow's own `load` runs on a hit as on a miss, so all that it does in Python still happens. Only
the C decoder is replaced, by one that fills in the pixels and repeats the recorded answers.
"""

import importlib
import io
import sys
import threading
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NamedTuple

from loadtune.cache.decode.decoders import pillow_pixels
from loadtune.cache.decode.lookup import content
from loadtune.cache.decode.lookup.memo import DecoderMemo, Lookup, memo_for
from loadtune.cache.store.entries import Entry
from loadtune.system.process.patching import Function, patch

MODULE = "PIL.Image"
SHARED_OBJECT = r"_imaging\."
# An image's class is known by its module, since a subclass of the user's may read in its own way.
_PLUGINS = frozenset({"PIL.JpegImagePlugin", "PIL.MpoImagePlugin", "PIL.PngImagePlugin"})
_C_DECODERS = frozenset({"jpeg", "zip", "libtiff"})
# A file that is larger than 16-bit RGBA pixels, and a megabyte of metadata, holds something else.
_MOST_BYTES_PER_PIXEL = 8
_METADATA_BYTES = 2**20


class PendingLoad(NamedTuple):
    """A load that is under way. `facts` is what decides the pixels, besides the content."""

    memo: DecoderMemo
    data: bytes
    facts: tuple[object, ...]
    # Whether the decoder has surely been given `data`. It is asked after decoding.
    has_read_data: Callable[[], bool] = lambda: True


class _ThreadLoad(threading.local):
    """Tells `_getdecoder` which load is calling it."""

    load: PendingLoad | None = None


_current = _ThreadLoad()


def install(image_module: ModuleType) -> None:
    # Pillow imports this part of itself with the first image, which would then go unseen.
    image_file = importlib.import_module("PIL.ImageFile")
    if patch(
        image_module, "_getdecoder", lambda original: _wrapping_decoders(original, image_module)
    ):
        patch(image_file.ImageFile, "load", lambda original: _remembering(original, image_file))


def begin_load(image: Any, decoder: str) -> tuple[DecoderMemo, bytes] | None:
    """The memo and the file's content, if `image` is about to decode its first frame."""
    # Pillow 11 renamed `im`.
    has_pixels = vars(image).get("_im", vars(image).get("im")) is not None
    if has_pixels or len(image.tile) != 1 or image.tell() != 0:
        return None
    if (memo := memo_for(decoder)) is None:
        return None
    width, height = image.size
    data = content.read_file(image.fp, width * height * _MOST_BYTES_PER_PIXEL + _METADATA_BYTES)
    return None if data is None else (memo, data)


def run_load(original: Function, image: Any, load: PendingLoad) -> Any:
    """Calls `original`, whose first C decoder is then replaced."""
    _current.load = load
    try:
        return original(image)
    finally:
        _current.load = None


def _remembering(original: Function, image_file: ModuleType) -> Function:
    def load(image: Any) -> Any:
        if type(image).__module__ not in _PLUGINS or not image.tile:
            return original(image)
        begun = begin_load(image, MODULE)
        if begun is None:
            return original(image)
        memo, data = begun
        facts = (
            tuple(image.tile[0]),
            image.decodermaxblock,
            bool(image_file.LOAD_TRUNCATED_IMAGES),
            # The length of a PNG's first block of data, as it was when the file was opened.
            getattr(image, "_PngImageFile__prepare_idat", None),
        )
        with reading_from(data, image):
            return run_load(original, image, PendingLoad(memo, data, facts))

    return load


@contextmanager
def reading_from(data: bytes, image: Any) -> Iterator[None]:
    """Has `image` read `data`, which is its file's content, in place of the file."""
    file = image.fp
    copy = _FileCopy(data)
    copy.seek(file.tell())
    _replace_file(image, file, copy)
    try:
        yield
    finally:
        _replace_file(image, copy, file)
        if copy.was_closed:
            file.close()
        else:
            file.seek(copy.tell())


class _FileCopy(io.BytesIO):
    """Stands in for the file during a load, so that it is read once, and decoded as hashed."""

    was_closed = False

    def close(self) -> None:
        self.was_closed = True


def _replace_file(image: Any, old: object, new: object) -> None:
    for owner, name in ((image, "fp"), (image, "_fp"), (getattr(image, "png", None), "fp")):
        if getattr(owner, name, None) is old:
            setattr(owner, name, new)


def _wrapping_decoders(original: Function, image_module: ModuleType) -> Function:
    version = sys.modules["PIL"].__version__

    def _getdecoder(mode: str, decoder_name: str, args: Any, extra: Any = ()) -> Any:
        decoder = original(mode, decoder_name, args, extra)
        load = _current.load
        _current.load = None
        if load is None or decoder_name not in _C_DECODERS or decoder_name in image_module.DECODERS:
            return decoder
        if mode not in pillow_pixels.PIXEL_BYTES:
            return decoder
        # `args` is left out: the tile holds the same, without the descriptor that libtiff gets.
        facts = (*load.facts, "PIL", version, mode, decoder_name, extra)
        return _CachingDecoder(decoder, image_module.core, load, facts)

    return _getdecoder


class _CachingDecoder:
    """A decoder that replays a stored decoding, or else records the real decoder's."""

    pulls_fd = False

    def __init__(
        self, decoder: Any, core: ModuleType, load: PendingLoad, facts: tuple[object, ...]
    ) -> None:
        self._decoder = decoder
        self._core = core
        self._load = load
        self._facts = facts
        # For each call of `decode`: the bytes that it took, or -1 at the end; and an error code.
        self._answers = array("i")
        self._is_finished = False

    def setimage(self, pixels: Any, extents: Any) -> None:
        self._decoder.setimage(pixels, extents)
        self._pixels = pixels
        self._lookup = Lookup(self._load.memo, self._load.data, self._facts, pixels.size)
        self._replayed = self._lookup.recall(self._rebuild)
        self._is_finished = self._replayed is not None

    def decode(self, data: bytes) -> tuple[int, int]:
        if self._replayed is not None:
            return next(self._replayed), next(self._replayed)
        taken, error = self._decoder.decode(data)
        self._answers.extend((taken, error))
        has_ended_well = taken < 0 and error >= 0
        if has_ended_well and self._load.has_read_data():
            self._is_finished = True
            strips = pillow_pixels.copy_out(self._core, self._pixels)
            size = pillow_pixels.bytes_in(self._pixels)
            self._lookup.remember(self._answers.tobytes(), strips, size)
        return taken, error

    def cleanup(self) -> None:
        if self._answers and not self._is_finished:
            self._lookup.give_up()
        self._decoder.cleanup()

    def _rebuild(self, header: bytes, entry: Entry) -> Iterator[int]:
        pillow_pixels.copy_in(self._core, self._pixels, entry)
        return iter(array("i", header))
