"""Pillow's compressed TIFF files of one page, which it gives to libtiff."""

import io
from types import ModuleType
from typing import Any

from loadtune.cache.copies.opening import copied_file_in
from loadtune.cache.decode.decoders import pillow
from loadtune.cache.decode.decoders.pillow import PendingLoad, begin_load, reading_from, run_load
from loadtune.cache.decode.lookup import content
from loadtune.system.process.patching import Function, patch

MODULE = "PIL.TiffImagePlugin"
SHARED_OBJECT = pillow.SHARED_OBJECT


def install(plugin: ModuleType) -> None:
    patch(plugin.TiffImageFile, "_load_libtiff", _remembering)


def _remembering(original: Function) -> Function:
    def _load_libtiff(image: Any) -> Any:
        if type(image).__module__ != MODULE or image.is_animated:
            return original(image)
        if copied_file_in(image.fp) is not None:
            return _load_from_copy(original, image)
        is_in_memory = type(image.fp) is io.BytesIO
        # libtiff reads a real file by itself, so only the file's stamp shows what it has read.
        descriptor = content.descriptor_of(image.fp)
        stamp = None if descriptor is None else content.settled_stamp(descriptor)
        if not is_in_memory and stamp is None:
            return original(image)
        begun = begin_load(image, MODULE)
        if begun is None:
            return original(image)
        memo, data = begun

        def has_read_data() -> bool:
            if descriptor is None:
                return bool(image.fp.getvalue() == data)
            return content.settled_stamp(descriptor) == stamp

        facts = (tuple(image.tile[0]), is_in_memory)
        return run_load(original, image, PendingLoad(memo, data, facts, has_read_data))

    return _load_libtiff


def _load_from_copy(original: Function, image: Any) -> Any:
    """Gives libtiff the content, since a descriptor would lead it to the slow storage."""
    begun = begin_load(image, MODULE)
    if begun is None:
        return original(image)
    memo, data = begun
    with reading_from(data, image):
        return run_load(original, image, PendingLoad(memo, data, (tuple(image.tile[0]), True)))
