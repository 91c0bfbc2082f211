"""`Image.transform` with bilinear or bicubic sampling, which rotates, shears and shifts."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from loadtune.kernels.compiler import compile_function
from loadtune.kernels.kernel import Arguments, LibraryFunction, are_numbers, is_number
from loadtune.kernels.pillow import images
from loadtune.kernels.pillow.images import PillowKernel, Pixels
from loadtune.kernels.pillow.resize_weights import BICUBIC, BILINEAR

if TYPE_CHECKING:
    from PIL.Image import Image

    from loadtune.kernels.code import Code, Int, Value


# The numbers of `Image.Transform`, and how many coefficients each takes.
_AFFINE = 0
_PERSPECTIVE = 2
_COEFFICIENTS = {_AFFINE: 6, _PERSPECTIVE: 8}
# Far above real images. Pillow reports sizes that it cannot allocate.
_LONGEST = 2**15
# One AVX2 vector of doubles.
_LANES = 4


class Warp(PillowKernel):
    """Applies an affine or perspective map to an RGB image, all bands of a pixel at once."""

    name = "warp"
    attribute = "Image.transform"
    setup_seconds = 0.04

    def accept(
        self,
        image: Any,
        size: Any,
        method: Any,
        data: Any = None,
        resample: Any = 0,
        fill: Any = 1,
        fillcolor: Any = None,
    ) -> Arguments | None:
        if not isinstance(resample, int) or resample not in (BILINEAR, BICUBIC):
            return None
        if not isinstance(method, int) or method not in _COEFFICIENTS:
            return None
        if not are_numbers(data, _COEFFICIENTS[method]):
            return None
        if type(size) is not tuple or not are_numbers(size, 2, integer=True):
            return None
        if not 0 < min(size) <= max(size) <= _LONGEST:
            return None
        is_color = type(fillcolor) is tuple and are_numbers(fillcolor, 3, integer=True)
        if not (fillcolor is None or is_color or is_number(fillcolor, integer=True)):
            return None
        # An affine map is a perspective whose divisor is exactly 1.
        matrix = (*data, 0, 0)[:8]
        # Pillow's result is undefined where the divisor is 0.
        if min(matrix[6] * size[0], 0) + min(matrix[7] * size[1], 0) < -0.999:
            return None
        if not images.is_plain(image, ("RGB",)):
            return None
        source = images.load(image)
        if source is None:
            return None
        return image, source, size, matrix, int(resample), fillcolor

    def compile(self, original: LibraryFunction) -> None:
        self._warp = {
            BILINEAR: compile_function(_warp, taps=range(2), interpolate=_linear),
            BICUBIC: compile_function(_warp, taps=range(-1, 3), interpolate=_cubic),
        }

    def run(
        self,
        image: Image,
        source: Pixels,
        size: tuple[int, int],
        matrix: Sequence[float],
        resample: int,
        fillcolor: object,
    ) -> Image:
        result = images.filled(source.mode, size, fillcolor)
        coefficients = array("d", matrix)
        address, _ = coefficients.buffer_info()
        positions = np.empty((result.width + _LANES, 2), np.float64)
        self._warp[resample](
            source.rows, *source.size, result.rows, *size, address, positions.ctypes.data
        )
        return result.as_image(image)

    def examples(self) -> Iterator[Arguments]:
        image = images.noise("RGB", (47, 41))
        for resample in (BILINEAR, BICUBIC):
            yield image, (53, 45), _AFFINE, (0.93, 0.36, -8.1, -0.36, 0.93, 7.7), resample
            # With tenths, many results are within one rounding of a whole number.
            yield image, (47, 41), _AFFINE, (1, 0.3, -2, 0, 1, 0.1), resample, 1, (124, 116, 104)
            yield image, (40, 50), _PERSPECTIVE, (1.1, 0.1, -3, 0.2, 1, -4, 2e-3, -1e-3), resample

    def code_path(self, *accepted: Any) -> Hashable:
        *_, resample, _ = accepted
        return resample


def _linear(levels: Sequence[Value], offset: Value) -> Value:
    first, second = levels
    return first + (second - first) * offset


def _cubic(levels: Sequence[Value], offset: Value) -> Value:
    before, first, second, after = levels
    slope = second - before
    square = (before - first) * 2 + second - after
    cube = first - before - second + after
    return first + offset * (slope + offset * (square + offset * cube))


def _locate(code: Code, positions: Value, width: Value, y: Value, matrix: list[Value]) -> None:
    """Stores where in the source each pixel of a row comes from, as pairs of x and y."""
    from_y = [matrix[index] * (y.to("f64") + 0.5) for index in (1, 4, 7)]
    with code.loop(width, _LANES) as run:
        middle = code.vector("f64", [lane + 0.5 for lane in range(_LANES)]) + run.index.to("f64")
        divisor = matrix[6] * middle + from_y[2] + 1
        old_x = (matrix[0] * middle + from_y[0] + matrix[2]) / divisor
        old_y = (matrix[3] * middle + from_y[1] + matrix[5]) / divisor
        pairs = [lane + half for lane in range(_LANES) for half in (0, _LANES)]
        code.store(positions + run.index * 16, old_x.take(pairs, old_y))


def _warp(
    code: Code,
    source: Int,
    old_width: Int,
    old_height: Int,
    target: Int,
    width: Int,
    height: Int,
    coefficients: Int,
    positions: Int,
    *,
    taps: range,
    interpolate: Callable[[Sequence[Value], Value], Value],
) -> None:
    """Overwrites those pixels of the target that come from inside the source."""
    matrix = [code.load("f64", coefficients + 8 * index) for index in range(8)]

    def neighbours(position: Value, length: Value) -> tuple[list[Value], Value]:
        """Gives the indices to interpolate between, and how far between the middle two it is."""
        floor = (position - 0.5).floor()
        indices = [(floor.to("i64") + tap).clip(0, length - 1) for tap in taps]
        return indices, (position - 0.5 - floor).broadcast(4)

    def sample(old_x: Value, old_y: Value) -> Value:
        xs, x_offset = neighbours(old_x, old_width)
        ys, y_offset = neighbours(old_y, old_height)
        rows = [code.row(source, y) for y in ys]
        grid = [[code.load("u8", row + x * 4, 4).to("f64") for x in xs] for row in rows]
        levels = interpolate([interpolate(line, x_offset) for line in grid], y_offset)
        return levels.to("i32").clip(0, 255).to("u8").view("i32")

    with code.each(height) as y:
        new_row = code.row(target, y)
        _locate(code, positions, width, y, matrix)
        with code.each(width) as x:
            old_x = code.load("f64", positions + x * 16)
            old_y = code.load("f64", positions + x * 16 + 8)
            is_within_x = (old_x >= 0) & (old_x < old_width.to("f64"))
            is_within_y = (old_y >= 0) & (old_y < old_height.to("f64"))
            with code.when(is_within_x & is_within_y):
                unused_byte = code.load("i32", new_row + x * 4) & ~0xFFFFFF
                code.store(new_row + x * 4, (sample(old_x, old_y) & 0xFFFFFF) | unused_byte)
