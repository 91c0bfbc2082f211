"""`Image.tobytes` for RGB, through which `np.array`, `pil_to_tensor` and `ToImage` read pixels."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from loadtune.kernels.compiler import compile_function
from loadtune.kernels.kernel import Arguments, Kernel, LibraryFunction
from loadtune.kernels.pillow import images
from loadtune.kernels.pillow.images import Pixels

if TYPE_CHECKING:
    from loadtune.kernels.code import Code, Int


# They make three vectors of 16 bytes.
_PIXELS = 16
# Below this, Pillow is done before the kernel has started.
_FEWEST_PIXELS = 128 * 128

# Python's C interface allows filling a new `bytes` until it is shared.
_new_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)
_address_of_bytes = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(
    ("PyBytes_AsString", ctypes.pythonapi)
)


class ToBytes(Kernel):
    """Drops each pixel's unused byte, straight into the result. Pillow joins pieces of 64 kB."""

    name = "to_bytes"
    module = "PIL.Image"
    attribute = "Image.tobytes"
    setup_seconds = 0.01

    def accept(self, image: Any, *encoder: Any, **options: Any) -> Arguments | None:
        if encoder or options or not images.is_plain(image, ("RGB",)):
            return None
        if image.width < _PIXELS or image.width * image.height < _FEWEST_PIXELS:
            return None
        source = images.load(image)
        return None if source is None else (source,)

    def compile(self, original: LibraryFunction) -> None:
        self._pack = compile_function(_pack)

    def run(self, source: Pixels) -> bytes:
        result = _new_bytes(None, 3 * source.width * source.height)
        self._pack(source.rows, _address_of_bytes(result), source.width, source.height)
        return result

    def examples(self) -> Iterator[Arguments]:
        yield (images.noise("RGB", (131, 127)),)

    def are_identical(self, ours: bytes, theirs: object) -> bool:
        return type(theirs) is bytes and ours == theirs


def _pack(code: Code, source: Int, target: Int, width: Int, height: Int) -> None:
    used = [lane for lane in range(4 * _PIXELS) if lane % 4 != 3]
    with code.each(height) as y:
        old_row = code.row(source, y)
        new_row = target + y * width * 3
        with code.chunks(width, _PIXELS) as x:
            # Each 16 new bytes come from two runs of 16 old ones.
            for part in range(3):
                low = code.load("u8", old_row + x * 4 + 16 * part, 16)
                high = code.load("u8", old_row + x * 4 + 16 * (part + 1), 16)
                lanes = [lane - 16 * part for lane in used[16 * part : 16 * part + 16]]
                code.store(new_row + x * 3 + 16 * part, low.take(lanes, high))
