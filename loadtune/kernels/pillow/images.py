"""Reaches the pixels of Pillow's images. Every private name of Pillow's that we use is here."""

from __future__ import annotations

import ctypes
import functools
import struct
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from loadtune.kernels.kernel import Kernel, noise_bytes, round_up

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow's `ImagingCore`: the C object that holds the pixels of an `Image`.
Core = Any

# Pillow keeps a pixel of three bands in four bytes.
PIXEL_BYTES = {"L": 1, "RGB": 4, "HSV": 4, "RGBA": 4, "RGBa": 4}
# Loading a file of another format, such as ICO or TIFF, may change the image's size or mode.
_PLAIN_FORMATS = (None, "JPEG", "MPO", "PNG", "WEBP", "BMP", "PPM")
# Pillow's structure for an image has been at least this long since version 5.
_STRUCTURE_BYTES = 88

# Prototypes of our own, because the attributes of `ctypes.pythonapi` are shared with the user.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Pixels:
    """An image's memory, which this keeps alive while compiled code works on it."""

    def __init__(self, core: Core) -> None:
        self.core = core
        self.mode: str = core.mode
        self.size: tuple[int, int] = core.size
        self.width, self.height = self.size
        self.row_bytes = self.width * PIXEL_BYTES[self.mode]

    @property
    def rows(self) -> int:
        """The address of the table that holds the address of each row."""
        return ctypes.c_int64.from_address(_structure(self.core) + _rows_offset()).value

    @property
    def byte_mask(self) -> int:
        """A mask for four bytes of a row, which clears the byte that RGB does not use."""
        return 0x00FFFFFF if self.mode == "RGB" else -1

    def copy(self) -> Pixels:
        return Pixels(self.core.copy())

    def as_image(self, made_from: Image) -> Image:
        """Wraps these pixels in an ordinary image, with the `info` of the one it was made from."""
        return made_from._new(self.core)


class PillowKernel(Kernel):
    """A kernel for a call of Pillow's that returns an image."""

    module = "PIL.Image"

    def are_identical(self, ours: Image, theirs: Image) -> bool:
        return _describe(ours) == _describe(theirs)


class FilterKernel(Kernel):
    """A kernel for a class in `ImageFilter`, whose method takes and returns a `Core`."""

    module = "PIL.ImageFilter"

    def are_identical(self, ours: Core, theirs: Core) -> bool:
        wrap = _module().Image()._new
        return _describe(wrap(ours)) == _describe(wrap(theirs))


def pixels_of_core(core: Any, modes: tuple[str, ...]) -> Pixels | None:
    """Returns the memory of the `Core` that a filter is given, if it is in one of `modes`."""
    if type(core).__name__ != "ImagingCore" or core.mode not in modes:
        return None
    return Pixels(core)


def is_plain(image: Any, modes: tuple[str, ...]) -> bool:
    """Whether this is an image in one of `modes`, of a class that Pillow itself defines."""
    if not type(image).__module__.startswith("PIL."):
        return False
    is_image = isinstance(image, _module().Image)
    return is_image and image.mode in modes and image.format in _PLAIN_FORMATS


def load(image: Image) -> Pixels | None:
    """Decodes an image if need be. Returns None if its memory is not what it claims to be."""
    image.load()
    core = image.im
    if core.mode != image.mode or core.size != image.size:
        return None
    return Pixels(core)


def blank(mode: str, size: tuple[int, int]) -> Pixels:
    """Allocates memory for an image with Pillow's own allocator, and writes no colour to it."""
    return Pixels(_module().core.new(mode, size))


def filled(mode: str, size: tuple[int, int], color: object) -> Pixels:
    return Pixels(_module().new(mode, size, color).im)


def solid(mode: str, color: object) -> Image:
    """Makes an image of one pixel."""
    return _module().new(mode, (1, 1), color)


def noise(mode: str, size: tuple[int, int]) -> Image:
    """Makes an image of noise, for a kernel's examples."""
    return _module().frombytes(mode, size, noise_bytes(PIXEL_BYTES[mode] * size[0] * size[1]))


def noise_core(mode: str, size: tuple[int, int]) -> Core:
    return noise(mode, size).im


def _module() -> ModuleType:
    """Returns `PIL.Image`, which the user's code has imported."""
    return sys.modules["PIL.Image"]


def _describe(image: Image) -> tuple[object, ...]:
    """Lists all that a caller can see of an image."""
    attributes = {name: value for name, value in vars(image).items() if name not in ("im", "_im")}
    return type(image), attributes, image.tobytes("raw", image.mode)


def _structure(core: Core) -> int:
    """Returns the address of the C structure that `Image.getim` offers to extensions."""
    capsule = core.ptr
    return int(_capsule_pointer(capsule, _capsule_name(capsule)))


@functools.cache
def _rows_offset() -> int:
    """Finds the table of rows in an image's C structure, whose layout differs between versions.

    It looks at an image over a buffer of ours, and follows no pointer until the fields around it
    are as expected: width and height, no palette, `image8`, no `image32`, and `image`.
    """
    width = 37
    height = 3
    buffer = ctypes.create_string_buffer(width * height)
    core = _module().core.map_buffer(buffer, (width, height), "raw", 0, ("L", 0, 1))
    fields = ctypes.string_at(_structure(core), _STRUCTURE_BYTES)
    after_size = fields.index(struct.pack("ii", width, height)) + 8
    palette_offset = round_up(after_size, 8)
    palette, image8, image32, image = struct.unpack_from("4q", fields, palette_offset)
    expected = [ctypes.addressof(buffer) + row * width for row in range(height)]
    is_table = image and image == image8 and not palette and not image32
    if not is_table or list((ctypes.c_int64 * height).from_address(image)) != expected:
        raise RuntimeError("This Pillow lays out its images in an unknown way.")
    # `image` is the fourth of those pointers.
    return palette_offset + 3 * 8
