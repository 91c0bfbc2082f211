"""Pillow's filters of 3 by 3 pixels, such as the `SMOOTH` with which sharpness is changed."""

from __future__ import annotations

import sys
from array import array
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from loadtune.kernels.compiler import compile_function
from loadtune.kernels.kernel import Arguments, LibraryFunction, are_numbers, to_float32
from loadtune.kernels.pillow import images
from loadtune.kernels.pillow.images import PIXEL_BYTES, Core, FilterKernel, Pixels

if TYPE_CHECKING:
    from loadtune.kernels.code import Code, Int


# Two AVX2 vectors of floats.
_BYTES = 16
# Far above real filters, and low enough for every sum to fit an i32 before it is clipped.
_LARGEST_WEIGHT = 10_000


class Filter3x3(FilterKernel):
    """Sums each pixel's neighbours with weights. The border is copied."""

    name = "filter_3x3"
    attribute = "BuiltinFilter.filter"
    setup_seconds = 0.015

    def accept(self, image_filter: Any, image: Any) -> Arguments | None:
        source = images.pixels_of_core(image, ("RGB", "L"))
        arguments = getattr(image_filter, "filterargs", None)
        if source is None or not isinstance(arguments, tuple) or len(arguments) != 4:
            return None
        size, divisor, offset, weights = arguments
        if not are_numbers(size, 2, integer=True) or tuple(size) != (3, 3):
            return None
        if not are_numbers(weights, 9) or not are_numbers((divisor, offset), 2):
            return None
        if source.height < 3 or (source.width - 2) * PIXEL_BYTES[source.mode] < _BYTES:
            return None
        if to_float32(divisor) == 0:
            return None
        # The nine weights, and then the offset with the half that rounds the sum.
        terms = array("f", [to_float32(weight) / to_float32(divisor) for weight in weights])
        terms.append(to_float32(offset) + 0.5)
        if max(map(abs, terms)) > _LARGEST_WEIGHT:
            return None
        return source, terms

    def compile(self, original: LibraryFunction) -> None:
        self._filter = compile_function(_filter)

    def run(self, source: Pixels, terms: array[float]) -> Core:
        result = source.copy()
        address, _ = terms.buffer_info()
        self._filter(
            source.rows,
            result.rows,
            source.row_bytes,
            source.height,
            PIXEL_BYTES[source.mode],
            address,
            source.byte_mask,
        )
        return result.core

    def examples(self) -> Iterator[Arguments]:
        filters = sys.modules[self.module]
        # It is lopsided, and its tenths put many sums within one rounding of a whole number.
        lopsided = filters.Kernel((3, 3), (1, 2, -3, 4, 9, -1, 3, 0, -5), 10, 2)
        for mode in ("RGB", "L"):
            image = images.noise_core(mode, (61, 43))
            yield filters.SMOOTH(), image
            yield lopsided, image


def _filter(
    code: Code,
    source: Int,
    target: Int,
    row_bytes: Int,
    height: Int,
    pixel_bytes: Int,
    terms: Int,
    byte_mask: Int,
) -> None:
    *weights, offset = (code.load("f32", terms + 4 * index) for index in range(10))
    with code.each(height - 2) as y:
        # Pillow's first weights are for the row below.
        old_rows = [code.row(source, y + down) for down in (2, 1, 0)]
        new_row = code.row(target, y + 1) + pixel_bytes
        with code.chunks(row_bytes - pixel_bytes * 2, _BYTES) as x:
            total = offset
            for index, row in enumerate(old_rows):
                left, middle, right = (
                    code.load("u8", row + x + pixel_bytes * column, _BYTES).to("f32")
                    * weights[3 * index + column]
                    for column in range(3)
                )
                total = total + (left + middle + right)
            levels = total.to("i32").clip(0, 255).to("u8")
            code.store(new_row + x, levels.view("i32") & byte_mask.to("i32"))
