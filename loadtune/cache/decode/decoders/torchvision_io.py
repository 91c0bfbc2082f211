"""torchvision's decoders on the CPU, at the operators that all of `torchvision.io` calls."""

import ctypes
import sys
from array import array
from types import ModuleType
from typing import Any

import torch

from loadtune.cache.decode.lookup import content
from loadtune.cache.decode.lookup.memo import Lookup, memo_for
from loadtune.cache.store.entries import Entry

MODULE = "torchvision.io.image"
SHARED_OBJECT = r"image(_stable)?\.so"
_OPERATORS = ("decode_image", "decode_jpeg", "decode_png", "decode_webp", "decode_gif")
_DTYPES = (torch.uint8, torch.uint16)
# Only ever sliced. A type for each length would take longer to make than a hit does.
_ANY_BYTES = ctypes.c_ubyte * (sys.maxsize // 2)


def install(_: ModuleType) -> None:
    version = sys.modules["torchvision"].__version__
    for name in (*_OPERATORS, "read_file"):
        operator: Any = getattr(torch.ops.image, name, None)
        # The object stays the same, so that TorchScript knows it and every alias is covered.
        base = type(operator)
        if base.__name__ == "OpOverloadPacket":
            is_decoder = name in _OPERATORS
            operator.__class__ = _remembering(base, name, version) if is_decoder else _copying(base)


def _copying(base: Any) -> type:
    class CopyingOperator(base):
        """torch's operator that reads a file, which takes one on slow storage from its copy."""

        def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
            is_plain = not kwargs and len(args) == 1 and type(args[0]) is str and _is_eager()
            data = content.read_copied(args[0]) if is_plain else None
            if data is None:
                return super().__call__(*args, **kwargs)
            tensor = torch.empty(len(data), dtype=torch.uint8, device="cpu")
            _memory_at(tensor.data_ptr(), len(data))[:] = data
            return tensor

    return CopyingOperator


def _remembering(base: Any, name: str, version: str) -> type:
    class RememberingOperator(base):
        """One of torch's operators, which looks for its result before it runs."""

        def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
            memo = memo_for(MODULE) if _is_plain_call(args, kwargs) else None
            if memo is None:
                return super().__call__(*args, **kwargs)
            data, *options = args
            encoded = _memory_at(data.data_ptr(), len(data))
            lookup = Lookup(memo, encoded, MODULE, version, name, options)
            if (image := lookup.recall(_rebuild)) is None:
                image = super().__call__(*args)
                _remember(lookup, image)
            return image

    return RememberingOperator


def _is_plain_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if kwargs or not args or any(type(option) not in (int, bool) for option in args[1:]):
        return False
    data = args[0]
    if type(data) is not torch.Tensor or not _is_eager():
        return False
    is_bytes = data.is_cpu and data.dtype is torch.uint8 and data.layout is torch.strided
    return is_bytes and data.ndim == 1 and len(data) > 0 and data.is_contiguous()


def _is_eager() -> bool:
    return not (torch.jit.is_tracing() or torch.compiler.is_compiling())


def _memory_at(address: int, size: int) -> memoryview:
    """A view of a tensor's bytes. After `Tensor.numpy`, the tensor could never be resized."""
    return memoryview(_ANY_BYTES.from_address(address)).cast("B")[:size]


def _remember(lookup: Lookup, image: torch.Tensor) -> None:
    storage = image.untyped_storage()
    if image.dtype not in _DTYPES or storage.nbytes() != image.nbytes or not image.nbytes:
        lookup.give_up()
        return
    header = array("q", [_DTYPES.index(image.dtype), *image.shape, *image.stride()])
    lookup.remember(header.tobytes(), [_memory_at(storage.data_ptr(), image.nbytes)], image.nbytes)


def _rebuild(header: bytes, entry: Entry) -> torch.Tensor:
    dtype, *layout = array("q", header)
    shape = layout[: len(layout) // 2]
    strides = layout[len(layout) // 2 :]
    image = torch.empty_strided(shape, strides, dtype=_DTYPES[dtype], device="cpu")
    entry.read_into(_memory_at(image.data_ptr(), image.nbytes))
    return image
