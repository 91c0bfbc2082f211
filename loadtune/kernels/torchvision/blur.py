"""The convolution inside torchvision's `gaussian_blur`, in both versions of its transforms."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any

from loadtune.kernels.compiler import compile_function
from loadtune.kernels.kernel import Arguments, LibraryFunction, are_numbers
from loadtune.kernels.torchvision import tensors
from loadtune.kernels.torchvision.tensors import TensorKernel

if TYPE_CHECKING:
    from torch import Tensor

    from loadtune.kernels.code import Code, Int, Value


# Two rows of four AVX2 vectors, which share each load. With three, the registers run out.
_ROWS = 2
_LANES = 32


class TensorBlur(TensorKernel):
    """Convolves three planes with the same weights.

    oneDNN adds the products row by row, each with one rounding, and so does this. It is faster
    because oneDNN fills its vectors with channels, of which there are only three.
    """

    name = "tensor_blur"
    module = "torchvision.transforms._functional_tensor"
    attribute = "conv2d"
    setup_seconds = 0.02

    def accept(
        self,
        image: Any,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: Any = 1,
    ) -> Arguments | None:
        options = (stride, padding, dilation, groups)
        if bias is not None or not are_numbers(options, 4, integer=True) or options != (1, 0, 1, 3):
            return None
        torch = tensors.torch()
        if not all(tensors.is_plain(each, torch.float32) for each in (image, weight)):
            return None
        if torch.is_autocast_enabled("cpu"):
            return None
        if image.shape[:-2] != (1, 3) or weight.shape[:-2] != (3, 1) or weight.stride(0) != 0:
            return None
        if not image.is_contiguous() or not weight[0].is_contiguous():
            return None
        if weight.shape[2] < _ROWS or weight.shape[3] == 0:
            return None
        height = image.shape[2] - weight.shape[2] + 1
        width = image.shape[3] - weight.shape[3] + 1
        if height < _ROWS or width < _LANES:
            return None
        return image, weight, height, width

    def compile(self, original: LibraryFunction) -> None:
        self._convolve = compile_function(_convolve)

    def run(self, image: Tensor, weight: Tensor, height: int, width: int) -> Tensor:
        strides = (3 * height * width, height * width, width, 1)
        result = tensors.empty((1, 3, height, width), strides, image.dtype)
        self._convolve(
            image.data_ptr(), result.data_ptr(), height, width, weight.data_ptr(), *weight.shape[2:]
        )
        return result

    def examples(self) -> Iterator[Arguments]:
        image = tensors.noise(1, 3, 31, 57).float()
        for shape in ((3, 3), (9, 5), (23, 23)):
            weight = tensors.noise(*shape).float() / 7000
            yield image, weight.expand(3, 1, *shape), None, 1, 0, 1, 3

    def examples_start_threads(self) -> bool:
        # oneDNN uses several threads even for the smallest convolution.
        return bool(tensors.torch().get_num_threads() > 1)

    def code_path(self, image: Tensor, weight: Tensor, height: int, width: int) -> Hashable:
        torch = tensors.torch()
        return weight.shape, torch.backends.mkldnn.enabled, torch.get_num_threads()

    def patch_references(self, original: LibraryFunction, replacement: LibraryFunction) -> None:
        tensors.script_as(replacement, "aten::conv2d")


def _convolve(
    code: Code,
    source: Int,
    target: Int,
    height: Int,
    width: Int,
    weights: Int,
    taps_down: Int,
    taps_across: Int,
) -> None:
    """Fills the target, of `height` and `width`, in tiles of `_ROWS` by `_LANES` pixels."""
    old_row_bytes = (width + taps_across - 1) * 4

    def add_row(sums: list[Value], corner: Value, index: Value, rows: range) -> list[Value]:
        """Adds the old row that is `index` below the tile's corner to the sums of `rows`."""
        old_row = corner + index * old_row_bytes
        row_weights = {row: weights + (index - row) * taps_across * 4 for row in rows}
        with code.loop(taps_across * 4, 4, carry=sums) as tap:
            old = code.load("f32", old_row + tap.index, _LANES)
            for row in rows:
                weight = code.load("f32", row_weights[row] + tap.index)
                tap.carried[row] = old.fma(weight, tap.carried[row])
        return tap.carried

    planes = code.constant("i64", 3)
    with (
        code.each(planes) as plane,
        code.chunks(height, _ROWS) as y,
        code.chunks(width, _LANES) as x,
    ):
        corner = source + (plane * (height + taps_down - 1) + y) * old_row_bytes + x * 4
        sums = [code.constant("f32", 0, _LANES)] * _ROWS
        # The first and the last old rows count toward only some of the new ones.
        for index in range(_ROWS - 1):
            sums = add_row(sums, corner, code.constant("i64", index), range(index + 1))
        with code.loop(taps_down - (_ROWS - 1), carry=sums) as down:
            down.carried = add_row(down.carried, corner, down.index + (_ROWS - 1), range(_ROWS))
        sums = down.carried
        for index in range(_ROWS - 1):
            sums = add_row(sums, corner, taps_down + index, range(index + 1, _ROWS))
        for row in range(_ROWS):
            code.store(target + ((plane * height + y + row) * width + x) * 4, sums[row])
