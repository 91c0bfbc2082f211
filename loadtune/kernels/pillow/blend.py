"""`Image.blend`, with which `ImageEnhance` changes brightness, contrast, colour and sharpness."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from loadtune.kernels.compiler import compile_function
from loadtune.kernels.kernel import Arguments, LibraryFunction, is_number
from loadtune.kernels.pillow import images
from loadtune.kernels.pillow.images import PIXEL_BYTES, PillowKernel, Pixels

if TYPE_CHECKING:
    from PIL.Image import Image

    from loadtune.kernels.code import Code, Float, Int


_MODES = ("RGB", "L", "RGBA")
# Four AVX2 vectors of floats.
_BYTES = 32
# Below this, Pillow is done before the kernel has started.
_FEWEST_BYTES = 50_000
# Far above real factors, and low enough for every result to fit an i32 before it is clipped.
_LARGEST_ALPHA = 1000


class Blend(PillowKernel):
    """Interpolates between two images, or extrapolates beyond them."""

    name = "blend"
    attribute = "blend"
    setup_seconds = 0.01

    def accept(self, im1: Any, im2: Any, alpha: Any) -> Arguments | None:
        if not is_number(alpha) or abs(alpha) > _LARGEST_ALPHA:
            return None
        if not images.is_plain(im1, _MODES) or not images.is_plain(im2, (im1.mode,)):
            return None
        row_bytes = im1.width * PIXEL_BYTES[im1.mode]
        if im1.size != im2.size or row_bytes < _BYTES or row_bytes * im1.height < _FEWEST_BYTES:
            return None
        first = images.load(im1)
        second = images.load(im2)
        if first is None or second is None:
            return None
        return im1, first, second, alpha

    def compile(self, original: LibraryFunction) -> None:
        self._blend = compile_function(_blend)
        # Pillow 13 rounds to the nearest level, where earlier versions round down.
        black, white = (images.solid("L", level) for level in (0, 1))
        self._rounding = 0.5 if original(black, white, 0.75).getpixel((0, 0)) else 0.0

    def run(self, image: Image, first: Pixels, second: Pixels, alpha: float) -> Image:
        result = images.blank(first.mode, first.size)
        self._blend(
            first.rows,
            second.rows,
            result.rows,
            first.row_bytes,
            first.height,
            alpha,
            self._rounding,
        )
        return result.as_image(image)

    def examples(self) -> Iterator[Arguments]:
        first = images.noise("RGB", (131, 101))
        second = images.noise("RGB", (131, 102)).crop((0, 0, 131, 101))
        # With tenths, many results are within one rounding of a whole number.
        for alpha in (0, 0.1, 0.7, 1, 1.3, 1.9, -0.6):
            yield first, second, alpha


def _blend(
    code: Code,
    first: Int,
    second: Int,
    target: Int,
    row_bytes: Int,
    height: Int,
    alpha: Float,
    rounding: Float,
) -> None:
    with code.each(height) as y:
        first_row = code.row(first, y)
        second_row = code.row(second, y)
        new_row = code.row(target, y)
        with code.chunks(row_bytes, _BYTES) as x:
            start = code.load("u8", first_row + x, _BYTES).to("f32")
            end = code.load("u8", second_row + x, _BYTES).to("f32")
            mixed = start + (end - start) * alpha + rounding
            code.store(new_row + x, mixed.to("i32").clip(0, 255).to("u8"))
