"""Brightness, contrast and saturation of torchvision's v2 transforms, on tensors of bytes.

torchvision blends by torch's `add` with an `alpha`, which rounds once. So these use `fma`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from loadtune.kernels.kernel import Arguments, LibraryFunction
from loadtune.kernels.torchvision import tensors
from loadtune.kernels.torchvision.colors import LANES, ColorKernel, ColorMap

if TYPE_CHECKING:
    from torch import Tensor

    from loadtune.kernels.code import Value


class _TensorBlend(ColorKernel):
    """Moves each pixel toward some gray, or away from it."""

    # Far above real factors, and low enough for every result to fit an i32 before it is clipped.
    factor_range = (0, 1000)

    def examples(self) -> Iterator[Arguments]:
        for pixels in (tensors.noise(29, 31, 3), _colors_of_whole_gray()):
            for image in tensors.both_layouts(pixels):
                # With tenths, many results are within one rounding of a whole number.
                yield image, 0.7
                yield image, 1.3


class Brightness(_TensorBlend):
    """Blends with black."""

    name = "brightness_v2"
    attribute = "adjust_brightness_image"
    factor_name = "brightness_factor"
    setup_seconds = 0.02

    def compile(self, original: LibraryFunction) -> None:
        self._brighten = ColorMap(_brighten)

    def run(self, image: Tensor, factor: float) -> Tensor:
        return self._brighten(image, _empty_like(image), factor)


class Saturation(_TensorBlend):
    """Blends with each pixel's own gray."""

    name = "saturation_v2"
    attribute = "adjust_saturation_image"
    factor_name = "saturation_factor"
    setup_seconds = 0.025

    def compile(self, original: LibraryFunction) -> None:
        self._saturate = ColorMap(_saturate)

    def run(self, image: Tensor, factor: float) -> Tensor:
        return self._saturate(image, _empty_like(image), factor, 1.0 - factor)


class Contrast(_TensorBlend):
    """Blends with the mean gray."""

    name = "contrast_v2"
    attribute = "adjust_contrast_image"
    factor_name = "contrast_factor"
    setup_seconds = 0.035

    def compile(self, original: LibraryFunction) -> None:
        self._to_gray = ColorMap(lambda channels, _: [_gray(channels)], keeps_layout=False)
        self._blend = ColorMap(_blend)

    def run(self, image: Tensor, factor: float) -> Tensor:
        torch = tensors.torch()
        gray = self._to_gray(image, torch.empty((1, *image.shape[1:]), dtype=torch.float32))
        # The mean depends on the order of additions, so it is left to torch.
        mean = torch.mean(gray, dim=(-3, -2, -1), keepdim=True).item()
        return self._blend(image, _empty_like(image), factor, 1.0 - factor, mean)


def _empty_like(image: Tensor) -> Tensor:
    return tensors.empty(image.shape, image.stride(), image.dtype)


def _colors_of_whole_gray() -> Tensor:
    """Makes an image whose grays are whole numbers, which the least error rounds down by one."""
    red, green, blue = np.ogrid[0:256:10, 0:256:5, 0:256]
    is_whole = (2989 * red + 5870 * green + 1140 * blue) % 10_000 == 0
    found = np.argwhere(is_whole) * (10, 5, 1)
    return tensors.torch().from_numpy(np.resize(found.astype(np.uint8), (29, 31, 3)))


def _gray(channels: list[Value]) -> Value:
    red, green, blue = channels
    return blue.fma(0.114, green.fma(0.587, red * 0.2989)).floor()


def _to_bytes(levels: Value) -> Value:
    return levels.to("i32").clip(0, 255).to("u8")


def _brighten(channels: list[Value], numbers: list[Value]) -> list[Value]:
    factor, _, _ = numbers
    return [_to_bytes(channel * factor) for channel in channels]


def _blend(channels: list[Value], numbers: list[Value]) -> list[Value]:
    factor, rest, gray = numbers
    gray = gray.broadcast(LANES)
    return [_to_bytes(gray.fma(rest, channel * factor)) for channel in channels]


def _saturate(channels: list[Value], numbers: list[Value]) -> list[Value]:
    factor, rest, _ = numbers
    return _blend(channels, [factor, rest, _gray(channels)])
