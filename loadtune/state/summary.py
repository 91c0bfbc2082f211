"""Small stand-ins for samples and batches, to compare across processes."""

import contextlib
import hashlib
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from loadtune.pipeline.nested import PRIMITIVES, every_part, flatten, is_array, is_flat

# Enough values to tell arrays apart, and few enough to take a millisecond.
_PROBES = 64
_HASHED_VALUES = 2**20
# Wide enough for sums that depend on the number of threads.
_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Leaf:
    """One part of a sample: its type and shape, a checksum, and a few of its values."""

    kind: str
    digest: int = 0
    probes: tuple[float, ...] = ()
    size: int = 1

    def close_to(self, other: "Leaf") -> bool:
        if self.kind != other.kind or not self.probes:
            return (self.kind, self.digest) == (other.kind, other.digest)
        ours = np.nan_to_num(self.probes)
        theirs = np.nan_to_num(other.probes)
        return bool(np.allclose(ours, theirs, rtol=0, atol=_TOLERANCE * np.abs(ours).max()))


Summary = dict[str, Leaf]


def summarise(item: Any) -> Summary:
    return {path: _leaf(part) for path, part in flatten(item)}


def differing(one: Summary, other: Summary, *, exact: bool = True) -> set[str]:
    """The paths at which two summaries differ."""

    def same(a: Leaf, b: Leaf) -> bool:
        return (a.kind, a.digest) == (b.kind, b.digest) or (not exact and a.close_to(b))

    shared = one.keys() & other.keys()
    return (one.keys() ^ other.keys()) | {at for at in shared if not same(one[at], other[at])}


def digests(item: Any) -> dict[str, int]:
    return {
        path: array_digest(part) if is_array(part) else _leaf(part).digest
        for path, part in flatten(item)
    }


def checksum(item: Any) -> int:
    return whole_digest(digests(item))


def whole_digest(parts: dict[str, int]) -> int:
    """Of 64 bits, so that no two of an epoch's samples share one."""
    return int.from_bytes(
        hashlib.blake2b(repr(sorted(parts.items())).encode(), digest_size=8).digest(), "little"
    )


def shapes_of(batch: Any) -> str:
    parts = [part for _, part in flatten(batch) if isinstance(part, torch.Tensor | np.ndarray)]
    names = [f"{str(part.dtype).removeprefix('torch.')}{_shape(part)}" for part in parts[:8]]
    return " ".join(names) or type(batch).__name__


def bytes_of(batch: Any) -> int:
    total = 0
    for part in every_part(batch):
        if isinstance(part, torch.Tensor):
            total += _dense_part(part).nbytes
        elif isinstance(part, np.ndarray):
            total += part.nbytes
        elif isinstance(part, str | bytes):
            total += len(part)
    return total


def array_digest(array: Any) -> int:
    """Exact up to a million values; beyond that, of values spread evenly through the array."""
    return _crc(_values(array))


def _crc(values: Any) -> int:
    if values.dtype.hasobject:
        return zlib.crc32(repr([_leaf(value).digest for value in values[:_PROBES]]).encode())
    return zlib.crc32(np.ascontiguousarray(values).view(np.uint8).data)


def _shape(array: Any) -> list[int] | str:
    return "[nested]" if getattr(array, "is_nested", False) else list(np.shape(array))


def _dense_part(tensor: torch.Tensor) -> torch.Tensor:
    with contextlib.suppress(RuntimeError):
        if tensor.is_sparse:
            return tensor.coalesce().values()
        if tensor.is_quantized:
            return tensor.int_repr()
        return tensor.values() if tensor.layout != torch.strided or tensor.is_nested else tensor
    return torch.zeros(0)


def _values(array: Any) -> Any:
    """Nothing, for the kinds whose values cannot be read: they are compared by type and shape."""
    with contextlib.suppress(Exception):
        if not isinstance(array, torch.Tensor):
            values = np.asarray(array)
            return _thinned(values, values.size).reshape(-1)
        # Reading a device's memory could abort a forked child.
        if array.is_cpu:
            tensor = _thinned(_dense_part(array.detach()), array.numel())
            tensor = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
            return tensor.numpy().reshape(-1)
    return np.zeros(0)


def _thinned(array: Any, size: int) -> Any:
    return array[:: size // _HASHED_VALUES + 1] if size > _HASHED_VALUES else array


def _leaf(item: Any) -> Leaf:
    # A spawned worker names the script's module differently, so only the class name counts.
    kind = type(item).__name__
    if is_array(item):
        values = _values(item)
        probes: tuple[float, ...] = ()
        if values.dtype.kind == "f" and values.size:
            spread = values[:: values.size // _PROBES + 1]
            with np.errstate(all="ignore"):
                probes = (float(values.mean(dtype=np.float64)), *map(float, spread))
        return Leaf(f"{kind} {values.dtype} {_shape(item)}", _crc(values), probes, values.size)
    if isinstance(item, PRIMITIVES) or is_flat(item):
        digest = zlib.crc32(item if isinstance(item, bytes) else ascii(item).encode())
        return Leaf(kind, digest, (item,) if isinstance(item, float) else ())
    return Leaf(kind, len(item) if isinstance(item, Mapping | list | tuple) else 0)
