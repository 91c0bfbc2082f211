"""Copies the memory of Pillow's images out and in, in strips that stay in the CPU's cache."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np

from loadtune.cache.store.entries import Entry

# Measured: smaller strips are slower, and larger ones no faster.
_STRIP_BYTES = 2**18
# Pillow pads pixels of two or three bands to four bytes.
PIXEL_BYTES = {
    **dict.fromkeys(("1", "L", "P"), 1),
    **dict.fromkeys(("I;16", "I;16L", "I;16B"), 2),
    **dict.fromkeys(("LA", "PA", "RGB", "RGBA", "RGBX", "CMYK", "YCbCr", "LAB", "I", "F"), 4),
}


def bytes_in(pixels: Any) -> int:
    """The size in memory of `pixels`, which is an image of Pillow's C module, as `Image.im` is."""
    _, height = pixels.size
    return height * _row_bytes(pixels)


def copy_out(core: ModuleType, pixels: Any) -> Iterator[memoryview]:
    """Yields the image's memory in strips, each of which is overwritten by the next."""
    width, height = pixels.size
    for top, buffer in _strips(pixels):
        _image_over(core, pixels, buffer).paste(pixels, (0, -top, width, height - top))
        yield buffer


def copy_in(core: ModuleType, pixels: Any, entry: Entry) -> None:
    width, _ = pixels.size
    for top, buffer in _strips(pixels):
        strip = _image_over(core, pixels, entry.part(top * _row_bytes(pixels), buffer))
        pixels.paste(strip, (0, top, width, top + strip.size[1]))


def _strips(pixels: Any) -> Iterator[tuple[int, memoryview]]:
    """Each strip's first row, and a buffer of its size."""
    _, height = pixels.size
    row_bytes = _row_bytes(pixels)
    most_rows = min(max(_STRIP_BYTES // row_bytes, 1), height)
    whole = np.empty(most_rows * row_bytes, np.uint8).data
    for top in range(0, height, most_rows):
        yield top, whole[: min(most_rows, height - top) * row_bytes]


def _image_over(core: ModuleType, pixels: Any, buffer: memoryview) -> Any:
    """An image as wide as `pixels`, whose memory is `buffer`."""
    # Pillow 13 cannot map mode "1", which is laid out as "L" is.
    mode = "L" if pixels.mode == "1" else pixels.mode
    row_bytes = _row_bytes(pixels)
    size = pixels.size[0], len(buffer) // row_bytes
    return core.map_buffer(buffer, size, "raw", 0, (mode, row_bytes, 1))


def _row_bytes(pixels: Any) -> int:
    width, _ = pixels.size
    return width * PIXEL_BYTES[pixels.mode]
