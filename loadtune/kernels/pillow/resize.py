"""`Image.resize`: one pass for each axis, of exact sums in 32 bits."""

from __future__ import annotations

from array import array
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any

from loadtune.kernels.compiler import compile_function
from loadtune.kernels.kernel import Arguments, LibraryFunction, are_numbers
from loadtune.kernels.pillow import images
from loadtune.kernels.pillow.images import PIXEL_BYTES, PillowKernel, Pixels
from loadtune.kernels.pillow.resize_weights import (
    BICUBIC,
    BILINEAR,
    PRECISION,
    REACH,
    Axis,
    WeightCalculator,
)

if TYPE_CHECKING:
    from PIL.Image import Image

    from loadtune.kernels.code import Code, Int, Value

# Pillow resizes RGBA by a call of its own on RGBa.
_MODES = ("RGB", "L", "RGBa")
# The pass across takes this many rows at once, and this many bytes of each: one AVX2 vector of
# sums. The pass down takes four such vectors.
_ROWS = 4
_BYTES_ACROSS = 8
_BYTES_DOWN = 32
# Pillow 12 has an order of passes of its own for images this many times taller than wide.
_TALL = 100
# Below this many pixels, old and new together, Pillow is done before the kernel has started.
_FEWEST_PIXELS = 10_000
# Far above real images, and low enough for every length to be exact in single precision.
_LONGEST = 2**16


class Resize(PillowKernel):
    """Resizes with any of Pillow's five classic filters that sum pixels."""

    name = "resize"
    attribute = "Image.resize"
    setup_seconds = 0.07

    def accept(
        self, image: Any, size: Any, resample: Any = None, box: Any = None, reducing_gap: Any = None
    ) -> Arguments | None:
        if resample is None:
            resample = BICUBIC
        if not isinstance(resample, int) or resample not in REACH or reducing_gap is not None:
            return None
        if not images.is_plain(image, _MODES) or not are_numbers(size, 2, integer=True):
            return None
        if box is None:
            box = (0, 0, *image.size)
        if not are_numbers(box, 4) or min(box) < 0:
            return None
        left, top, right, bottom = array("f", box)
        across = Axis(image.width, left, right, size[0], int(resample))
        down = Axis(image.height, top, bottom, size[1], int(resample))
        if not _fits(across, down, PIXEL_BYTES[image.mode]):
            return None
        source = images.load(image)
        return None if source is None else (image, source, across, down)

    def compile(self, original: LibraryFunction) -> None:
        self._compute_weights = WeightCalculator()
        self._sum_across = {
            size: compile_function(_sum_across, pixel_bytes=size) for size in (1, 4)
        }
        self._sum_down = compile_function(_sum_down)
        # The order of the two passes changes the rounding. An example shows which this Pillow has.
        self._may_start_down = False
        example = (images.noise("RGB", (60, 180)), (56, 20), BILINEAR)
        accepted = self.accept(*example)
        assert accepted is not None
        width_first = self.run(*accepted)
        self._may_start_down = not self.are_identical(width_first, original(*example))

    def run(self, image: Image, source: Pixels, across: Axis, down: Axis) -> Image:
        if not down.changes:
            result = self._resize_across(source, across, range(source.height))
        elif not across.changes:
            result = self._resize_down(source, down)
        elif self._starts_down(across, down):
            shorter = self._resize_down(source, down)
            result = self._resize_across(shorter, across, range(down.size))
        else:
            result = self._resize_down(source, down, across)
        return result.as_image(image)

    def examples(self) -> Iterator[Arguments]:
        for mode in _MODES:
            image = images.noise(mode, (91, 105))
            for resample in REACH:
                yield image, (37, 45), resample
            yield image, (99, 110), BICUBIC, (3.3, 1.5, 50.1, 70)
        # Each side of the line at which Pillow 13 changes the order of its passes.
        image = images.noise("RGB", (91, 105))
        for size in ((81, 84), (81, 85), (95, 104), (95, 106), (91, 40), (40, 105)):
            yield image, size, BILINEAR
            yield image, size, BILINEAR, (2, 30, 40, 70)

    def code_path(self, image: Image, source: Pixels, across: Axis, down: Axis) -> Hashable:
        return source.mode, across.resample

    def _starts_down(self, across: Axis, down: Axis) -> bool:
        """Whether the height is resized first.

        Pillow 13 does that if the height shrinks, and by more than twice what the width does.
        """
        lost_rows = down.length - down.size
        lost_columns = across.length - across.size
        return self._may_start_down and lost_rows > max(0, 2 * lost_columns)

    def _resize_across(self, source: Pixels, axis: Axis, rows: range) -> Pixels:
        """Resizes the width of the given rows."""
        pixel_bytes = PIXEL_BYTES[source.mode]
        weights = self._compute_weights(axis, _BYTES_ACROSS // pixel_bytes)
        result = images.blank(source.mode, (axis.size, len(rows)))
        self._sum_across[pixel_bytes](
            source.rows + 8 * rows.start,
            result.rows,
            result.width,
            result.height,
            weights.starts_address,
            weights.address,
            weights.taps,
            source.byte_mask,
        )
        return result

    def _resize_down(self, source: Pixels, axis: Axis, across: Axis | None = None) -> Pixels:
        """Resizes the height. With `across`, it first resizes the width of the rows it needs."""
        weights = self._compute_weights(axis, 1)
        first_row = 0
        if across is not None:
            source = self._resize_across(source, across, weights.used)
            first_row = weights.used.start
        result = images.blank(source.mode, (source.width, axis.size))
        self._sum_down(
            source.rows - 8 * first_row,
            result.rows,
            result.row_bytes,
            result.height,
            weights.starts_address,
            weights.address,
            weights.taps,
            source.byte_mask,
        )
        return result


def _fits(across: Axis, down: Axis, pixel_bytes: int) -> bool:
    """Whether the call is valid, is a true resize, and is large enough for whole vectors."""
    for axis in (across, down):
        if not (axis.low < axis.high <= axis.length <= _LONGEST and 0 < axis.size <= _LONGEST):
            return False
    # Pillow may only crop, if the box has the new size.
    if all(abs(axis.high - axis.low - axis.size) < 0.5 for axis in (across, down)):
        return False
    return (
        across.length * down.length + across.size * down.size >= _FEWEST_PIXELS
        and down.length <= _TALL * across.length
        and min(across.length, across.size) * pixel_bytes >= _BYTES_DOWN
        and across.length >= across.most_taps(_BYTES_ACROSS // pixel_bytes)
        and down.length >= down.most_taps(1)
    )


def _to_bytes(sums: Value, byte_mask: Value) -> Value:
    """Rounds fixed-point sums to bytes, and clears the byte that RGB does not use."""
    rounded = (sums + (1 << (PRECISION - 1))) >> PRECISION
    return (rounded.clip(0, 255).to("u8").view("i32") & byte_mask.to("i32")).view("u8")


def _sum_across(
    code: Code,
    source: Int,
    target: Int,
    width: Int,
    height: Int,
    starts: Int,
    weights: Int,
    taps: Int,
    byte_mask: Int,
    *,
    pixel_bytes: int,
) -> None:
    """Makes each new pixel a weighted sum of `taps` neighbours in its row."""
    taps_at_once = _BYTES_ACROSS // pixel_bytes
    zeros = code.constant("i32", 0, _BYTES_ACROSS)
    with code.loop(height, _ROWS) as band:
        # Past the end, the last row is done again.
        ys = [(band.index + row).at_most(height - 1) for row in range(_ROWS)]
        old_rows = [code.row(source, y) for y in ys]
        new_rows = [code.row(target, y) for y in ys]
        with code.each(width) as x:
            start = code.load("i32", starts + x * 4).to("i64")
            with code.loop(taps, taps_at_once, carry=[zeros] * _ROWS) as tap:
                factors = code.load("i32", weights + (x * taps + tap.index) * 4, taps_at_once)
                factors = factors.take(lane // pixel_bytes for lane in range(_BYTES_ACROSS))
                offset = (start + tap.index) * pixel_bytes
                tap.carried = [
                    sums + code.load("u8", row + offset, _BYTES_ACROSS).to("i32") * factors
                    for sums, row in zip(tap.carried, old_rows, strict=True)
                ]
            first, second, third, fourth = tap.carried
            sums = _add_taps(first.concat(second).concat(third.concat(fourth)), pixel_bytes)
            pixel_dtype = "u8" if pixel_bytes == 1 else "i32"
            pixels = _to_bytes(sums, byte_mask).view(pixel_dtype)
            for lane, row in enumerate(new_rows):
                code.store(row + x * pixel_bytes, pixels.take([lane]))


def _add_taps(sums: Value, pixel_bytes: int) -> Value:
    """Adds neighbouring pixels in the vector, until one is left for each row."""
    while sums.lanes > _ROWS * pixel_bytes:
        even = [lane for lane in range(sums.lanes) if lane // pixel_bytes % 2 == 0]
        sums = sums.take(even) + sums.take(lane + pixel_bytes for lane in even)
    return sums


def _sum_down(
    code: Code,
    source: Int,
    target: Int,
    row_bytes: Int,
    height: Int,
    starts: Int,
    weights: Int,
    taps: Int,
    byte_mask: Int,
) -> None:
    """Makes each new row a weighted sum of `taps` old rows."""
    with code.each(height) as y:
        old_rows = source + code.load("i32", starts + y * 4).to("i64") * 8
        factors = weights + y * taps * 4
        new_row = code.row(target, y)
        with code.chunks(row_bytes, _BYTES_DOWN) as x:
            with code.loop(taps, carry=[code.constant("i32", 0, _BYTES_DOWN)]) as tap:
                old = code.load("u8", code.row(old_rows, tap.index) + x, _BYTES_DOWN).to("i32")
                tap.carried = [tap.carried[0] + old * code.load("i32", factors + tap.index * 4)]
            code.store(new_row + x, _to_bytes(tap.carried[0], byte_mask))
