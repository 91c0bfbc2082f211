"""`Image.convert` between RGB and HSV or L, as changes of hue, saturation and contrast use it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any

from loadtune.kernels.compiler import compile_function
from loadtune.kernels.hsv import rgb_in_sector
from loadtune.kernels.kernel import Arguments, LibraryFunction
from loadtune.kernels.pillow import images
from loadtune.kernels.pillow.images import PIXEL_BYTES, PillowKernel, Pixels

if TYPE_CHECKING:
    from PIL.Image import Image

    from loadtune.kernels.code import Code, Int, Value


# One AVX2 vector of pixels.
_LANES = 8
# Below this, Pillow's conversions of L are done before the kernel has started.
_FEWEST_PIXELS = 128 * 128


class Convert(PillowKernel):
    """Converts RGB to HSV or L, and back."""

    name = "convert"
    attribute = "Image.convert"
    setup_seconds = 0.04

    def accept(self, image: Any, mode: Any = None, *more: Any, **options: Any) -> Arguments | None:
        if more or options or type(mode) is not str:
            return None
        if (getattr(image, "mode", None), mode) not in _FORMULAS:
            return None
        if not images.is_plain(image, ("RGB", "HSV", "L")) or image.width < _LANES:
            return None
        if "L" in (image.mode, mode) and image.width * image.height < _FEWEST_PIXELS:
            return None
        source = images.load(image)
        if source is None or "transparency" in image.info:
            return None
        return image, source, mode

    def compile(self, original: LibraryFunction) -> None:
        self._convert = {modes: compile_function(_convert, modes=modes) for modes in _FORMULAS}

    def run(self, image: Image, source: Pixels, mode: str) -> Image:
        result = images.blank(mode, source.size)
        self._convert[source.mode, mode](source.rows, result.rows, source.width, source.height)
        return result.as_image(image)

    def examples(self) -> Iterator[Arguments]:
        for old_mode, new_mode in _FORMULAS:
            yield images.noise(old_mode, (251, 131)), new_mode

    def code_path(self, image: Image, source: Pixels, mode: str) -> Hashable:
        return source.mode, mode


def _convert(
    code: Code, source: Int, target: Int, width: Int, height: Int, *, modes: tuple[str, str]
) -> None:
    old_bytes, new_bytes = (PIXEL_BYTES[mode] for mode in modes)
    pixel_dtype = "u8" if old_bytes == 1 else "i32"
    with code.each(height) as y:
        old_row = code.row(source, y)
        new_row = code.row(target, y)
        with code.chunks(width, _LANES) as x:
            old = code.load(pixel_dtype, old_row + x * old_bytes, _LANES)
            code.store(new_row + x * new_bytes, _FORMULAS[modes](old))


def _bands(pixels: Value) -> list[Value]:
    """Splits pixels of four bytes into their first three."""
    return [(pixels >> shift) & 255 for shift in (0, 8, 16)]


def _with_bands(pixels: Value, first: Value, second: Value, third: Value) -> Value:
    """Replaces three bands, and keeps the fourth byte as Pillow does."""
    return first | (second << 8) | (third << 16) | (pixels & ~0xFFFFFF)


def _rgb_to_gray(pixels: Value) -> Value:
    red, green, blue = _bands(pixels)
    # The weights of ITU-R 601-2, times 2**16.
    return ((red * 19595 + green * 38470 + blue * 7471 + 0x8000) >> 16).to("u8")


def _gray_to_rgb(gray: Value) -> Value:
    return (gray.to("i32") * 0x010101) | ~0xFFFFFF


def _rgb_to_hsv(pixels: Value) -> Value:
    """Converts with the precision that each step has in Pillow, which mixes f32 and f64."""
    red, green, blue = (band.to("f32") for band in _bands(pixels))
    top = red.at_least(green).at_least(blue)
    span = top - red.at_most(green).at_most(blue)

    def by_top(if_red: Value, if_green: Value, if_blue: Value) -> Value:
        """Chooses by which band is the brightest."""
        return red.equals(top).choose(if_red, green.equals(top).choose(if_green, if_blue))

    ahead = (top - by_top(blue, red, green)) / span.at_least(1)
    behind = (top - by_top(green, blue, red)) / span.at_least(1)
    base = by_top(*(pixels.code.constant("f32", sixths, _LANES) for sixths in (0, 2, 4)))
    sixths = (base.to("f64") + ahead.to("f64") - behind.to("f64")).to("f32")
    turns = sixths.to("f64") / 6 + 1
    hue = (turns - turns.floor()).to("f32").to("f64") * 255
    saturation = (span / top.at_least(1)).to("f64") * 255
    return _with_bands(pixels, hue.to("i32"), saturation.to("i32"), top.to("i32"))


def _hsv_to_rgb(pixels: Value) -> Value:
    """Converts with the precision that each step has in Pillow, which mixes f32 and f64."""
    hue, saturation, top = _bands(pixels)
    sixths = hue.to("f64") * 6 / 255
    sector = sixths.to("i32")
    fraction = (sixths - sector.to("f64")).to("f32")
    strength = saturation.to("f32") / 255

    def top_dimmed_by(share: Value) -> Value:
        return (top.to("f64") * (1 - share) + 0.5).to("i32")

    bottom = top_dimmed_by(strength.to("f64"))
    falling = top_dimmed_by((strength * fraction).to("f64"))
    rising = top_dimmed_by(strength.to("f64") * (1 - fraction.to("f64")))
    return _with_bands(pixels, *rgb_in_sector(sector, top, bottom, falling, rising))


# By the old mode and the new one.
_FORMULAS: dict[tuple[str, str], Callable[[Value], Value]] = {
    ("RGB", "HSV"): _rgb_to_hsv,
    ("HSV", "RGB"): _hsv_to_rgb,
    ("RGB", "L"): _rgb_to_gray,
    ("L", "RGB"): _gray_to_rgb,
}
