"""torchvision's `to_tensor` on Pillow images: one pass in place of five."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any

from loadtune.kernels.compiler import compile_function
from loadtune.kernels.kernel import Arguments, LibraryFunction
from loadtune.kernels.pillow import images
from loadtune.kernels.pillow.images import Pixels
from loadtune.kernels.torchvision import tensors
from loadtune.kernels.torchvision.tensors import TensorKernel

if TYPE_CHECKING:
    from torch import Tensor

    from loadtune.kernels.code import Code, Int


# One AVX2 vector of floats.
_LANES = 8
_CHANNELS = {"RGB": 3, "L": 1}


class ToTensor(TensorKernel):
    """Turns an image into planes of floats from 0 to 1."""

    name = "to_tensor"
    module = "torchvision.transforms.functional"
    attribute = "to_tensor"
    setup_seconds = 0.015

    def accept(self, pic: Any) -> Arguments | None:
        if not images.is_plain(pic, ("RGB", "L")) or pic.width < _LANES or pic.height < 2:
            return None
        torch = tensors.torch()
        if not tensors.is_eager() or torch.get_default_dtype() is not torch.float32:
            return None
        source = images.load(pic)
        return None if source is None else (source,)

    def compile(self, original: LibraryFunction) -> None:
        self._split = {mode: compile_function(_split, mode=mode) for mode in _CHANNELS}

    def run(self, source: Pixels) -> Tensor:
        width, height = source.size
        channels = _CHANNELS[source.mode]
        # A single channel keeps the stride that it had as the last axis.
        strides = (width * height if channels > 1 else 1, width, 1)
        result = tensors.empty((channels, height, width), strides, tensors.torch().float32)
        self._split[source.mode](source.rows, result.data_ptr(), width, height)
        return result

    def examples(self) -> Iterator[Arguments]:
        for mode in _CHANNELS:
            yield (images.noise(mode, (61, 43)),)

    def code_path(self, source: Pixels) -> Hashable:
        return source.mode


def _split(code: Code, source: Int, target: Int, width: Int, height: Int, *, mode: str) -> None:
    with code.each(height) as y:
        old_row = code.row(source, y)
        new_rows = [target + (height * plane + y) * width * 4 for plane in range(_CHANNELS[mode])]
        with code.chunks(width, _LANES) as x:
            if mode == "L":
                bands = [code.load("u8", old_row + x, _LANES)]
            else:
                pixels = code.load("i32", old_row + x * 4, _LANES)
                bands = [(pixels >> shift) & 255 for shift in (0, 8, 16)]
            for band, new_row in zip(bands, new_rows, strict=True):
                code.store(new_row + x * 4, band.to("f32") / 255)
