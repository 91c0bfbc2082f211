"""Turns a part of a sample into bytes, and back into a copy with the same types and strides."""

import hashlib
import io
import pickle
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from loadtune.cache.samples.transforms.placeholders import is_placeholder, slot_of
from loadtune.cache.store.entries import Bytes
from loadtune.pipeline.nested import PRIMITIVES, attributes, flatten, is_flat
from loadtune.state.values.digest import digest_of

# A pickle, and then the large values that it refers to.
Packed = list[Bytes]

# By size in bytes: a type that NumPy has, to view any tensor as.
_NUMBERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
# The rest have a palette, or lose bits on the way to bytes.
_PLAIN_MODES = ("RGB", "RGBA", "L", "LA", "I", "F", "CMYK")
# The path at which a MetaTensor holds the address of a transform.
_ADDRESS = re.compile(r"_operations'.*\[(<TraceKeys.ID: 'id'>|'?id'?)\]$")
# A tensor's meta may hold a tensor with a meta of its own. This ends one that holds itself.
_DEEPEST_CARRIED = 2


def _slot(number: int) -> Any:
    """Marks a placeholder in a pickle. It is never called: the unpickler puts a value there."""
    raise AssertionError(number)


class _SamplePickler(pickle.Pickler):
    """Sets large values aside as parts of their own, so that they are copied only once on a hit."""

    def __init__(self, file: io.BytesIO) -> None:
        parts: Packed = []
        own: list[pickle.PickleBuffer] = []
        self.parts = parts
        self._own = own

        # A method here would make a cycle, which would keep the parts in memory.
        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            # Another library might make its object a view of the part.
            if not (own and buffer is own[-1]):
                return True
            parts.append(buffer.raw())
            return False

        super().__init__(file, 5, buffer_callback=stays_inside)

    def reducer_override(self, item: Any) -> Any:
        kind = type(item)
        if is_placeholder(item):
            return _slot, (slot_of(item).number,)
        if kind is np.ndarray and not item.dtype.hasobject:
            layout = item.shape, item.strides, item.dtype, item.flags.writeable
            return _rebuild_array, (self._set_aside(_in_memory_order(item).tobytes()), *layout)
        if kind is Image.Image and item.mode in _PLAIN_MODES:
            values = self._set_aside(item.tobytes())
            return _rebuild_image, (values, item.mode, item.size, item.info)
        if issubclass(kind, torch.Tensor):
            return self._reduce_tensor(item)
        return NotImplemented

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        if tensor.requires_grad or not tensor.is_cpu:
            raise pickle.PicklingError("a tensor has a gradient, or is not on the CPU")
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            return NotImplemented
        if type(tensor) is not torch.Tensor or vars(tensor):
            return _rebuild_subclass, (tensor.as_subclass(torch.Tensor), type(tensor), vars(tensor))
        values = self._set_aside(_in_memory_order(_as_array(tensor)).tobytes())
        return _rebuild_tensor, (values, tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def _set_aside(self, values: bytes) -> pickle.PickleBuffer:
        self._own.append(pickle.PickleBuffer(values))
        return self._own[-1]


class _SampleUnpickler(pickle.Unpickler):
    """Puts values in place of the placeholders that were packed."""

    slots: Sequence[Any]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _slot.__name__):
            return self.slots.__getitem__
        return super().find_class(module, name)


def pack(item: Any) -> Packed:
    file = io.BytesIO()
    pickler = _SamplePickler(file)
    pickler.dump(item)
    return [file.getvalue(), *pickler.parts]


def unpack(parts: Iterator[Bytes], slots: Sequence[Any] = ()) -> Any:
    """Rebuilds one item, and takes only its own from `parts`. `slots` fill its placeholders."""
    unpickler = _SampleUnpickler(io.BytesIO(next(parts)), buffers=parts)
    unpickler.slots = slots
    return unpickler.load()


def strict_digest(item: Any, *, has_addresses: bool = False) -> str:
    """Hashes every type, stride and bit, and what a tensor carries, such as MONAI's meta.

    MONAI notes the address of each transform that it applies. Those differ between processes, and
    count only with `has_addresses`.
    """
    digest = hashlib.blake2b(digest_size=16)
    for path, part in _every_part(item):
        digest.update(f"{path} {type(part).__name__}".encode(errors="backslashreplace"))
        if type(part) is int and not has_addresses and _ADDRESS.search(path):
            continue
        if isinstance(part, torch.Tensor) and part.layout == torch.strided:
            digest.update(f"{part.dtype} {part.stride()}".encode())
            part = _as_array(part.detach().as_subclass(torch.Tensor).cpu())
        elif isinstance(part, Image.Image):
            digest.update(f"{part.mode} {part.getpalette()}".encode())
            part = np.asarray(part)
        if isinstance(part, np.ndarray | np.generic):
            digest.update(f"{part.dtype} {part.shape} {part.strides}".encode())
            digest.update(ascii(part.tolist()).encode() if part.dtype.hasobject else part.tobytes())
        elif isinstance(part, PRIMITIVES) or is_flat(part):
            digest.update(ascii(part).encode())
        elif isinstance(part, set | frozenset):
            digest.update(ascii(sorted(map(digest_of, part))).encode())
        elif not (isinstance(part, Mapping | list | tuple) or attributes(part)):
            # It has no parts to walk, as a date has none.
            digest.update(ascii(digest_of(part)).encode())
    return digest.hexdigest()


def _every_part(
    item: Any, root: str = "", depth: int = _DEEPEST_CARRIED
) -> Iterator[tuple[str, Any]]:
    for path, part in flatten(item, None, root):
        yield path, part
        if depth and isinstance(part, torch.Tensor) and vars(part):
            yield from _every_part(vars(part), path, depth - 1)


def _as_array(tensor: torch.Tensor) -> np.ndarray:
    """The same memory, in a type that NumPy has."""
    return tensor.view(_NUMBERS[tensor.element_size()]).numpy()


def _in_memory_order(array: np.ndarray) -> np.ndarray:
    if array.flags.c_contiguous:
        return array
    return array.transpose(sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis])))


def _fill(array: np.ndarray, values: Bytes) -> None:
    target = _in_memory_order(array)
    target[...] = np.frombuffer(values, array.dtype).reshape(target.shape)


def _rebuild_array(
    values: Bytes, shape: Sequence[int], strides: Sequence[int], dtype: np.dtype, is_writeable: bool
) -> np.ndarray:
    reaches = [max(0, length - 1) * step for length, step in zip(shape, strides, strict=True)]
    memory = np.empty(sum(map(abs, reaches)) + dtype.itemsize, np.uint8)
    # With a negative stride, the first element is not at the start of the memory.
    offset = -sum(reach for reach in reaches if reach < 0)
    array: np.ndarray = np.ndarray(shape, dtype, memory.data, offset, strides)
    _fill(array, values)
    array.flags.writeable = is_writeable
    return array


def _rebuild_tensor(
    values: Bytes, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    _fill(_as_array(tensor), values)
    return tensor


def _rebuild_subclass(
    tensor: torch.Tensor, kind: type[torch.Tensor], own: dict[str, Any]
) -> torch.Tensor:
    tensor = tensor.as_subclass(kind)
    vars(tensor).update(own)
    return tensor


def _rebuild_image(values: Bytes, mode: str, size: tuple[int, int], info: Any) -> Image.Image:
    image = Image.new(mode, size, None)
    image.frombytes(values)
    image.info = info
    return image
