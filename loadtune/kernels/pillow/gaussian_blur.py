"""`ImageFilter.GaussianBlur`: three box blurs along each axis, of exact sums in 32 bits."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from loadtune.kernels.compiler import compile_function
from loadtune.kernels.kernel import Arguments, LibraryFunction, is_number, to_float32
from loadtune.kernels.pillow import images
from loadtune.kernels.pillow.images import PIXEL_BYTES, Core, FilterKernel, Pixels

if TYPE_CHECKING:
    from loadtune.kernels.code import Code, Int, Value


_PASSES = 3
# Pillow's weights are integers with this many bits after the point.
_PRECISION = 24
# Four AVX2 vectors of sums.
_BYTES = 32
# The kernel's time grows with the radius and Pillow's does not. They would meet at about 22.
_LARGEST_RADIUS = 12


class GaussianBlur(FilterKernel):
    """Blurs with the same radius along both axes."""

    name = "gaussian_blur"
    attribute = "GaussianBlur.filter"
    setup_seconds = 0.025

    def accept(self, image_filter: Any, image: Any) -> Arguments | None:
        source = images.pixels_of_core(image, ("RGB", "L", "RGBA"))
        radius: Any = getattr(image_filter, "radius", None)
        if source is None or source.row_bytes < _BYTES or source.height == 0:
            return None
        if not is_number(radius) or not 0 < radius <= _LARGEST_RADIUS:
            return None
        return source, radius

    def compile(self, original: LibraryFunction) -> None:
        self._blur_across = compile_function(_blur_across)
        self._blur_down = compile_function(_blur_down)

    def run(self, source: Pixels, radius: float) -> Core:
        reach, weight, edge_weight = _box(radius)
        pixel_bytes = PIXEL_BYTES[source.mode]
        shared = (source.row_bytes, source.height, reach, weight, edge_weight)
        padded_row = np.empty(source.row_bytes + 2 * (reach + 1) * pixel_bytes, np.uint8)
        scratch = padded_row.ctypes.data
        current = images.blank(source.mode, source.size)
        spare = images.blank(source.mode, source.size)
        for _ in range(_PASSES):
            self._blur_across(source.rows, current.rows, *shared, pixel_bytes, scratch)
            source = current
        for _ in range(_PASSES):
            self._blur_down(current.rows, spare.rows, *shared)
            blurred = spare
            spare = current
            current = blurred
        return current.core

    def examples(self) -> Iterator[Arguments]:
        blur = sys.modules[self.module].GaussianBlur
        for mode, size in (("RGB", (45, 37)), ("L", (45, 37)), ("RGBA", (9, 5))):
            image = images.noise_core(mode, size)
            for radius in (0.1, 0.77, 2, 7.3):
                yield blur(radius), image


def _box(radius: float) -> tuple[int, int, int]:
    """Computes how many whole pixels a box reaches, their weight, and that of the next pixel.

    From Gwosdek and others, "Theoretical foundations of Gaussian convolution by extended box
    filtering", rounded where Pillow rounds.
    """
    f32 = to_float32
    variance = f32(f32(f32(radius) ** 2) / _PASSES)
    whole = math.floor((f32(math.sqrt(12 * variance + 1)) - 1) / 2)
    excess = f32((2 * whole + 1) * f32(whole * (whole + 1) - f32(3 * variance)))
    fraction = f32(excess / f32(6 * f32(variance - (whole + 1) ** 2)))
    box_radius = f32(whole + fraction)
    reach = int(box_radius)
    weight = int(f32(2**_PRECISION / f32(2 * box_radius + 1)))
    # Pillow subtracts without a sign, in 32 bits.
    rest = (2**_PRECISION - (2 * reach + 1) * weight) % 2**32
    return reach, weight, rest // 2


def _box_sum(
    code: Code,
    address_at: Callable[[Value], Value],
    reach: Value,
    weight: Value,
    edge_weight: Value,
) -> Value:
    """Blurs one vector of bytes. `address_at(n)` is where the bytes n pixels further on are."""

    def load(distance: Value) -> Value:
        return code.load("u8", address_at(distance), _BYTES).to("i32")

    with code.loop(reach * 2 + 1, carry=[code.constant("i32", 0, _BYTES)]) as tap:
        tap.carried = [tap.carried[0] + load(tap.index - reach)]
    edges = load(-1 - reach) + load(reach + 1)
    total = tap.carried[0] * weight.to("i32") + edges * edge_weight.to("i32")
    return ((total + (1 << (_PRECISION - 1))) >> _PRECISION).to("u8")


def _blur_across(
    code: Code,
    source: Int,
    target: Int,
    row_bytes: Int,
    height: Int,
    reach: Int,
    weight: Int,
    edge_weight: Int,
    pixel_bytes: Int,
    scratch: Int,
) -> None:
    """Blurs each row. It reads a copy that repeats the row's ends, so `target` may be `source`."""
    margin = (reach + 1) * pixel_bytes
    copy = scratch + margin
    with code.each(height) as y:
        old_row = code.row(source, y)
        new_row = code.row(target, y)
        with code.chunks(row_bytes, _BYTES) as x:
            code.store(copy + x, code.load("u8", old_row + x, _BYTES))
        with code.each(margin) as x:
            # `pixel_bytes` is 1 or 4, so this is `x % pixel_bytes`.
            first_pixel = old_row + (x & (pixel_bytes - 1))
            code.store(scratch + x, code.load("u8", first_pixel))
            code.store(copy + row_bytes + x, code.load("u8", first_pixel + row_bytes - pixel_bytes))
        with code.chunks(row_bytes, _BYTES) as x:

            def address_at(distance: Value) -> Value:
                return copy + x + distance * pixel_bytes

            code.store(new_row + x, _box_sum(code, address_at, reach, weight, edge_weight))


def _blur_down(
    code: Code,
    source: Int,
    target: Int,
    row_bytes: Int,
    height: Int,
    reach: Int,
    weight: Int,
    edge_weight: Int,
) -> None:
    """Blurs each column. The first and the last rows stand for those outside the image."""
    with code.each(height) as y:
        new_row = code.row(target, y)
        with code.chunks(row_bytes, _BYTES) as x:

            def address_at(distance: Value) -> Value:
                return code.row(source, (y + distance).clip(0, height - 1)) + x

            code.store(new_row + x, _box_sum(code, address_at, reach, weight, edge_weight))
