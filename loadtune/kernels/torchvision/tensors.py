"""What the kernels for torchvision share. Every private name of torch's that they use is here."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

from loadtune.kernels.kernel import Kernel, LibraryFunction, noise_bytes

if TYPE_CHECKING:
    from torch import Tensor, dtype


class TensorKernel(Kernel):
    """A kernel for a call that returns a tensor. Examples are small, or torch starts threads."""

    def are_identical(self, ours: Tensor, theirs: Tensor) -> bool:
        if _describe(ours) != _describe(theirs):
            return False
        # As integers, the two zeros differ and a NaN equals itself.
        bits = torch().int32 if ours.dtype is torch().float32 else ours.dtype
        return bool(torch().equal(ours.view(bits), theirs.view(bits)))


class V2Kernel(TensorKernel):
    """A kernel for a function that torchvision's v2 transforms find in their registry."""

    def patch_references(self, original: LibraryFunction, replacement: LibraryFunction) -> None:
        dispatch = sys.modules["torchvision.transforms.v2.functional._utils"]
        for by_type in dispatch._KERNEL_REGISTRY.values():
            for kind, function in list(by_type.items()):
                if function is original:
                    by_type[kind] = replacement
                elif _is_wrapper_of(function, original, dispatch):
                    by_type[kind] = dispatch._kernel_tv_tensor_wrapper(replacement)


def torch() -> ModuleType:
    """Returns torch, which the user's code has imported."""
    return sys.modules["torch"]


def is_eager() -> bool:
    """Whether torch's calls simply run: no trace, mode or default device is to see them."""
    return not (
        torch().compiler.is_compiling()
        or torch().jit.is_tracing()
        or torch().overrides.has_torch_function_unary(0)
        or torch()._C._len_torch_dispatch_stack()
    )


def is_plain(tensor: Any, dtype: dtype) -> bool:
    """Whether this is an ordinary tensor of `dtype`, with its values in main memory."""
    return (
        type(tensor) is torch().Tensor
        and is_eager()
        and tensor.dtype is dtype
        and tensor.is_cpu
        and tensor.layout is torch().strided
        and not (tensor.requires_grad or tensor.is_nested or tensor.is_neg())
    )


def is_dense_rgb(tensor: Tensor) -> bool:
    """Whether this is one image of three channels with no gaps, in planes or interleaved.

    `ToImage` gives an interleaved one. An axis of length 1 may have any stride, so it is refused.
    """
    if tensor.ndim != 3:
        return False
    channels, height, width = tensor.shape
    planar = (height * width, width, 1)
    interleaved = (1, 3 * width, 3)
    return channels == 3 and min(height, width) > 1 and tensor.stride() in (planar, interleaved)


def empty(shape: Sequence[int], strides: Sequence[int], dtype: dtype) -> Tensor:
    return torch().empty_strided(shape, strides, dtype=dtype)


def noise(*shape: int) -> Tensor:
    """Makes a tensor of noisy bytes, for a kernel's examples."""
    data = bytearray(noise_bytes(math.prod(shape)))
    return torch().frombuffer(data, dtype=torch().uint8).view(shape)


def both_layouts(pixels: Tensor) -> list[Tensor]:
    """Turns an image of shape (H, W, C) into two of shape (C, H, W): interleaved, and in planes."""
    interleaved = pixels.permute(2, 0, 1)
    return [interleaved, interleaved.contiguous()]


def script_as(replacement: LibraryFunction, operator: str) -> None:
    """Tells TorchScript that a function stands for one of torch's operators."""
    torch().jit._builtins._register_builtin(replacement, operator)


def _describe(tensor: Tensor) -> tuple[object, ...]:
    return type(tensor), tensor.dtype, tensor.device, tensor.shape, tensor.stride()


def _is_wrapper_of(
    function: LibraryFunction, original: LibraryFunction, dispatch: ModuleType
) -> bool:
    """Whether this is torchvision's own wrapper, which keeps the class of a `tv_tensors.Image`."""
    wraps_it = getattr(function, "__wrapped__", None) is original
    return wraps_it and function.__code__.co_filename == dispatch.__file__
