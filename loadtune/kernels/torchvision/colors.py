"""Applies a formula to each pixel of an RGB tensor of bytes, for torchvision's v2 transforms."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

from loadtune.kernels.compiler import compile_function
from loadtune.kernels.kernel import Arguments
from loadtune.kernels.torchvision import tensors
from loadtune.kernels.torchvision.tensors import V2Kernel

if TYPE_CHECKING:
    from torch import Tensor

    from loadtune.kernels.code import Code, Float, Int, Value


# One AVX2 vector of floats.
LANES = 8

# Takes red, green and blue as floats from 0 to 255, and three numbers. Returns the new channels.
Formula = Callable[[list["Value"], list["Value"]], list["Value"]]


class ColorKernel(V2Kernel):
    """A kernel for a function of an RGB image of bytes and one factor."""

    module = "torchvision.transforms.v2.functional._color"
    # The name of the factor's argument, and the factors that the kernel takes.
    factor_name: str
    factor_range: tuple[float, float]

    def accept(self, image: Any, *args: Any, **kwargs: Any) -> Arguments | None:
        if len(args) + len(kwargs) != 1:
            return None
        factor: Any = args[0] if args else kwargs.get(self.factor_name)
        low, high = self.factor_range
        # torch multiplies bytes by an `int` as bytes, and by a `float` in its default dtype.
        if not isinstance(factor, float) or not low <= factor <= high:
            return None
        torch = tensors.torch()
        if torch.get_default_dtype() is not torch.float32:
            return None
        if not tensors.is_plain(image, torch.uint8) or not tensors.is_dense_rgb(image):
            return None
        if image.numel() < 3 * LANES:
            return None
        return image, factor

    def code_path(self, image: Tensor, factor: float) -> Hashable:
        return image.is_contiguous()


class ColorMap:
    """A formula, compiled for images in planes and for interleaved ones.

    Unless it `keeps_layout`, the result is in planes. A formula may then give floats.
    """

    def __init__(self, formula: Formula, keeps_layout: bool = True) -> None:
        self._by_layout = {
            is_interleaved: compile_function(
                _map_colors,
                formula=formula,
                reads_interleaved=is_interleaved,
                writes_interleaved=is_interleaved and keeps_layout,
            )
            for is_interleaved in (False, True)
        }

    def __call__(
        self, image: Tensor, result: Tensor, first: float = 0, second: float = 0, third: float = 0
    ) -> Tensor:
        """Fills `result` and returns it. The three numbers are handed to the formula."""
        is_interleaved = not image.is_contiguous()
        apply = self._by_layout[is_interleaved]
        apply(image.data_ptr(), result.data_ptr(), image.numel() // 3, first, second, third)
        return result


def _map_colors(
    code: Code,
    source: Int,
    target: Int,
    count: Int,
    first: Float,
    second: Float,
    third: Float,
    *,
    formula: Formula,
    reads_interleaved: bool,
    writes_interleaved: bool,
) -> None:
    with code.chunks(count, LANES) as index:
        if reads_interleaved:
            old = _load_interleaved(code, source + index * 3)
        else:
            old = [code.load("u8", source + count * plane + index, LANES) for plane in range(3)]
        new = formula([channel.to("f32") for channel in old], [first, second, third])
        if writes_interleaved:
            _store_interleaved(code, target + index * 3, new)
        else:
            for plane, channel in enumerate(new):
                item_bytes = 4 if channel.dtype == "f32" else 1
                code.store(target + (count * plane + index) * item_bytes, channel)


def _load_interleaved(code: Code, address: Value) -> list[Value]:
    # Two vectors of 16 bytes cover the 24, and overlap by 8.
    low = code.load("u8", address, 16)
    high = code.load("u8", address + 8, 16)
    lanes = [*range(16), *range(24, 32)]
    return [low.take(lanes[channel::3], high) for channel in range(3)]


def _store_interleaved(code: Code, address: Value, channels: list[Value]) -> None:
    red, green, blue = channels
    low = red.concat(green)
    high = blue.concat(blue)
    lanes = [channel * LANES + pixel for pixel in range(LANES) for channel in range(3)]
    code.store(address, low.take(lanes[:16], high))
    code.store(address + 16, low.take(lanes[16:], high))
