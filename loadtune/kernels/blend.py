"""`Image.blend`, with which `ImageEnhance` changes brightness, contrast, colour and sharpness."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from loadtune.kernels import pillow
from loadtune.kernels.compiler import compile_function
from loadtune.kernels.kernel import Arguments, Function, is_number
from loadtune.kernels.pillow import PIXEL_BYTES, PillowKernel, Pixels

if TYPE_CHECKING:
    from loadtune.kernels.code import Code, Float, Int


_MODES = ("RGB", "L", "RGBA")
# Four AVX2 vectors of floats.
_BYTES = 32
# Below this, Pillow is done before the kernel has started.
_FEWEST_BYTES = 50_000
# Far above real factors, and low enough for every result to fit an i32 before it is clipped.
_LARGEST_ALPHA = 1000


class Blend(PillowKernel):
    """Goes from one image toward another, or beyond it."""

    name = "blend"
    attribute = "blend"
    setup_seconds = 0.01

    def accept(self, im1: Any, im2: Any, alpha: Any) -> Arguments | None:
        if not is_number(alpha) or abs(alpha) > _LARGEST_ALPHA:
            return None
        if not pillow.is_plain(im1, _MODES) or not pillow.is_plain(im2, (im1.mode,)):
            return None
        row_bytes = im1.width * PIXEL_BYTES[im1.mode]
        if im1.size != im2.size or row_bytes < _BYTES or row_bytes * im1.height < _FEWEST_BYTES:
            return None
        first = pillow.load(im1)
        second = pillow.load(im2)
        return None if first is None or second is None else (im1, first, second, alpha)

    def compile(self, library: Function) -> None:
        self._blend = compile_function(_blend)

    def run(self, image: Any, first: Pixels, second: Pixels, alpha: float) -> Any:
        result = pillow.blank(first.mode, first.size)
        self._blend(first.rows, second.rows, result.rows, first.row_bytes, first.height, alpha)
        return result.as_image(image)

    def examples(self) -> Iterator[Arguments]:
        first = pillow.noise("RGB", (131, 101))
        second = pillow.noise("RGB", (131, 102)).crop((0, 0, 131, 101))
        # With tenths, many results are within one rounding of a whole number.
        for alpha in (0, 0.1, 0.7, 1, 1.3, 1.9, -0.6):
            yield first, second, alpha


def _blend(
    code: Code, first: Int, second: Int, target: Int, row_bytes: Int, height: Int, alpha: Float
) -> None:
    with code.cover(height) as y:
        first_row, second_row, new_row = (code.row(rows, y) for rows in (first, second, target))
        with code.cover(row_bytes, _BYTES) as x:
            start = code.load("u8", first_row + x, _BYTES).to("f32")
            end = code.load("u8", second_row + x, _BYTES).to("f32")
            mixed = start + (end - start) * alpha
            code.store(new_row + x, mixed.to("i32").clip(0, 255).to("u8"))
