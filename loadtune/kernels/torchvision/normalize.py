"""torchvision's `normalize`, in both versions of its transforms, in one pass."""

from __future__ import annotations

from array import array
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any

from loadtune.kernels.compiler import compile_function
from loadtune.kernels.kernel import Arguments, LibraryFunction, are_numbers
from loadtune.kernels.torchvision import tensors
from loadtune.kernels.torchvision.tensors import TensorKernel, V2Kernel

if TYPE_CHECKING:
    from torch import Tensor

    from loadtune.kernels.code import Code, Int


# Three AVX2 vectors of floats, which hold whole pixels of three channels.
_LANES = 24


class Normalize(TensorKernel):
    """Subtracts a mean from each channel of an image, and divides by a deviation."""

    name = "normalize"
    module = "torchvision.transforms.functional"
    attribute = "normalize"
    setup_seconds = 0.01
    channel_counts: tuple[int, ...] = (1, 3)

    def accept(self, tensor: Any, mean: Any, std: Any, inplace: Any = False) -> Arguments | None:
        if inplace is not False or not tensors.is_plain(tensor, tensors.torch().float32):
            return None
        if tensor.ndim != 3:
            return None
        channels, height, width = tensor.shape
        if channels not in self.channel_counts or min(height, width) < 2 or height * width < _LANES:
            return None
        if not (tensor.is_contiguous() or tensors.is_dense_rgb(tensor)):
            return None
        means = _per_channel(mean, channels)
        deviations = _per_channel(std, channels)
        if means is None or deviations is None or not all(deviations):
            return None
        return tensor, means, deviations

    def compile(self, original: LibraryFunction) -> None:
        self._normalize = compile_function(_normalize)

    def run(self, tensor: Tensor, means: array[float], deviations: array[float]) -> Tensor:
        result = tensors.empty(tensor.shape, tensor.stride(), tensor.dtype)
        # An interleaved image counts as one plane, along which the channels take turns.
        planes = len(means) if tensor.is_contiguous() else 1
        # For each plane, a vector of means and one of deviations.
        terms = array("f")
        for plane in range(planes):
            for numbers in (means, deviations):
                period = numbers[plane::planes]
                terms += period * (_LANES // len(period))
        address, _ = terms.buffer_info()
        count = tensor.numel() // planes
        self._normalize(tensor.data_ptr(), result.data_ptr(), planes, count, address)
        return result

    def examples(self) -> Iterator[Arguments]:
        for channels in self.channel_counts:
            mean = (0.485, 0.456, 0.406)[:channels]
            std = (0.229, 0.224, 0.225)[:channels]
            yield tensors.noise(channels, 19, 23).float() / 255, mean, std
            yield (tensors.noise(19, 23, channels).float() / 255).permute(2, 0, 1), mean, std

    def code_path(self, tensor: Tensor, means: array[float], deviations: array[float]) -> Hashable:
        return len(means), tensor.is_contiguous()


class NormalizeV2(Normalize, V2Kernel):
    """Normalizes for the v2 transforms, whose function names its first argument `image`."""

    name = "normalize_v2"
    module = "torchvision.transforms.v2.functional._misc"
    attribute = "normalize_image"
    # With one channel, torch chooses that axis's stride by rules of its own.
    channel_counts = (3,)

    def accept(self, image: Any, mean: Any, std: Any, inplace: Any = False) -> Arguments | None:
        return super().accept(image, mean, std, inplace)


def _per_channel(numbers: Any, channels: int) -> array[float] | None:
    """Reads `mean` or `std`, if it has one plain number for each channel."""
    # timm passes tensors.
    if tensors.is_plain(numbers, tensors.torch().float32) and numbers.shape == (channels,):
        numbers = numbers.tolist()
    return array("f", numbers) if are_numbers(numbers, channels) else None


def _normalize(code: Code, source: Int, target: Int, planes: Int, count: Int, terms: Int) -> None:
    with code.each(planes) as plane:
        mean = code.load("f32", terms + plane * (8 * _LANES), _LANES)
        deviation = code.load("f32", terms + plane * (8 * _LANES) + 4 * _LANES, _LANES)
        with code.chunks(count, _LANES) as index:
            offset = (plane * count + index) * 4
            old = code.load("f32", source + offset, _LANES)
            code.store(target + offset, (old - mean) / deviation)
