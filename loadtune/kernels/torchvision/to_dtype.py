"""`ToDtype(torch.float32, scale=True)` of torchvision's v2 transforms, in one pass."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from loadtune.kernels.compiler import compile_function
from loadtune.kernels.kernel import Arguments, LibraryFunction
from loadtune.kernels.torchvision import tensors
from loadtune.kernels.torchvision.tensors import V2Kernel

if TYPE_CHECKING:
    from torch import Tensor

    from loadtune.kernels.code import Code, Int

# Four AVX2 vectors of floats.
_LANES = 32


class ToDtype(V2Kernel):
    """Turns an RGB image of bytes into floats from 0 to 1, in the same layout."""

    name = "to_dtype_v2"
    module = "torchvision.transforms.v2.functional._misc"
    attribute = "to_dtype_image"
    setup_seconds = 0.01

    def accept(self, image: Any, dtype: Any = None, scale: Any = False) -> Arguments | None:
        torch = tensors.torch()
        if dtype is not torch.float32 or scale is not True:
            return None
        if not tensors.is_plain(image, torch.uint8) or not tensors.is_dense_rgb(image):
            return None
        return (image,) if image.numel() >= _LANES else None

    def compile(self, original: LibraryFunction) -> None:
        self._scale = compile_function(_scale)

    def run(self, image: Tensor) -> Tensor:
        result = tensors.empty(image.shape, image.stride(), tensors.torch().float32)
        self._scale(image.data_ptr(), result.data_ptr(), image.numel())
        return result

    def examples(self) -> Iterator[Arguments]:
        for image in tensors.both_layouts(tensors.noise(29, 31, 3)):
            yield image, tensors.torch().float32, True


def _scale(code: Code, source: Int, target: Int, count: Int) -> None:
    with code.chunks(count, _LANES) as index:
        levels = code.load("u8", source + index, _LANES).to("f32")
        code.store(target + index * 4, levels * (1 / 255))
