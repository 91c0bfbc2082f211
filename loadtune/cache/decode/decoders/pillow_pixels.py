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
    width, height = pixels.size
    return width * height * PIXEL_BYTES[pixels.mode]


def copy_out(core: ModuleType, pixels: Any) -> Iterator[memoryview]:
    """Yields the image's memory in strips, each of which is overwritten by the next."""
    width, height = pixels.size
    for top, buffer, strip in _strips(core, pixels):
        strip.paste(pixels, (0, -top, width, height - top))
        yield buffer


def copy_in(core: ModuleType, pixels: Any, entry: Entry) -> None:
    width, height = pixels.size
    for top, buffer, strip in _strips(core, pixels):
        entry.read_into(buffer, top * (entry.size // height))
        pixels.paste(strip, (0, top, width, top + strip.size[1]))


def _strips(core: ModuleType, pixels: Any) -> Iterator[tuple[int, memoryview, Any]]:
    """Each strip's first row, its bytes, and an image whose memory is those bytes."""
    width, height = pixels.size
    # Pillow 13 cannot map mode "1", which is laid out as "L" is.
    mode = "L" if pixels.mode == "1" else pixels.mode
    row_bytes = width * PIXEL_BYTES[mode]
    most_rows = min(max(_STRIP_BYTES // row_bytes, 1), height)
    whole = np.empty(most_rows * row_bytes, np.uint8).data
    for top in range(0, height, most_rows):
        rows = min(most_rows, height - top)
        buffer = whole[: rows * row_bytes]
        yield top, buffer, core.map_buffer(buffer, (width, rows), "raw", 0, (mode, row_bytes, 1))
