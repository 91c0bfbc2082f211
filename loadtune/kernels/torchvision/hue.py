"""The hue of torchvision's v2 transforms, on tensors of bytes: one pass in place of about 50."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from loadtune.kernels.hsv import rgb_in_sector
from loadtune.kernels.kernel import Arguments, LibraryFunction
from loadtune.kernels.torchvision import tensors
from loadtune.kernels.torchvision.colors import ColorKernel, ColorMap

if TYPE_CHECKING:
    from torch import Tensor

    from loadtune.kernels.code import Value


class Hue(ColorKernel):
    """Turns each pixel's hue, with torchvision's steps in single precision."""

    name = "hue_v2"
    attribute = "adjust_hue_image"
    factor_name = "hue_factor"
    factor_range = (-0.5, 0.5)
    setup_seconds = 0.04

    def compile(self, original: LibraryFunction) -> None:
        self._turn = ColorMap(_turn_hue, keeps_layout=False)

    def run(self, image: Tensor, factor: float) -> Tensor:
        result = tensors.torch().empty(image.shape, dtype=image.dtype)
        return self._turn(image, result, factor)

    def examples(self) -> Iterator[Arguments]:
        for image in tensors.both_layouts(tensors.noise(29, 31, 3)):
            for factor in (-0.5, -0.037, 0.0, 0.25):
                yield image, factor

    def examples_start_threads(self) -> bool:
        # `torch.aminmax` uses several threads even for the smallest image.
        return bool(tensors.torch().get_num_threads() > 1)


def _turn_hue(channels: list[Value], numbers: list[Value]) -> list[Value]:
    hue, saturation, top = _to_hsv(*(channel * (1 / 255) for channel in channels))
    factor, _, _ = numbers
    sixths = _fraction(hue + factor) * 6
    part = saturation * _fraction(sixths)
    bottom = (1 - saturation) * top
    falling = (1 - part) * top
    rising = (part + (1 - saturation)) * top
    levels = rgb_in_sector(sixths.to("i32"), top, bottom, falling, rising)
    # torchvision's scale, which gives each byte an equal share of the range.
    return [(level.clip(0, 1) * 255.999).to("u8") for level in levels]


def _to_hsv(red: Value, green: Value, blue: Value) -> tuple[Value, Value, Value]:
    top = red.at_least(green).at_least(blue)
    span = top - red.at_most(green).at_most(blue)
    is_gray = span.equals(0)
    lacks_red, lacks_green, lacks_blue = (
        (top - channel) / is_gray.choose(1, span) for channel in (red, green, blue)
    )
    if_not_red = green.equals(top).choose(lacks_red + 2 - lacks_blue, lacks_green + 4 - lacks_red)
    sixths = red.equals(top).choose(lacks_blue - lacks_green, if_not_red)
    hue = _fraction(sixths * (1 / 6) + 1)
    saturation = span / is_gray.choose(1, top)
    return hue, saturation, top


def _fraction(value: Value) -> Value:
    return value - value.floor()
