"""Small stand-ins for samples and batches, to compare across processes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from loadtune.pipeline.nested import every_part, flatten, is_array
from loadtune.state.values.arrays import dense_values
from loadtune.state.values.digest import part_checksum, sampled_values, values_checksum

# Rule of thumb: enough values to tell two arrays of floats apart.
_PROBES = 64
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
        """Whether they are equal, but for the rounding of floats."""
        if self.kind != other.kind or not self.probes:
            return (self.kind, self.digest) == (other.kind, other.digest)
        ours = np.nan_to_num(self.probes)
        theirs = np.nan_to_num(other.probes)
        return bool(np.allclose(ours, theirs, rtol=0, atol=_TOLERANCE * np.abs(ours).max()))


# By the path of each part.
Summary = dict[str, Leaf]


def summarise(item: Any) -> Summary:
    return {path: _leaf(part) for path, part in flatten(item)}


def differing(one: Summary, other: Summary, *, exact: bool = True) -> set[str]:
    """The paths at which two summaries differ."""

    def same(a: Leaf, b: Leaf) -> bool:
        return (a.kind, a.digest) == (b.kind, b.digest) or (not exact and a.close_to(b))

    shared = one.keys() & other.keys()
    return (one.keys() ^ other.keys()) | {at for at in shared if not same(one[at], other[at])}


def shapes_of(batch: Any) -> str:
    """Describes a batch by its first arrays, as in "float32[4, 3] int64[4]"."""
    parts = [part for _, part in flatten(batch) if isinstance(part, torch.Tensor | np.ndarray)]
    names = [f"{str(part.dtype).removeprefix('torch.')}{_shape(part)}" for part in parts[:8]]
    return " ".join(names) or type(batch).__name__


def bytes_of(batch: Any) -> int:
    """The size of the arrays and the text in a batch."""
    total = 0
    for part in every_part(batch):
        if isinstance(part, torch.Tensor):
            total += dense_values(part).nbytes
        elif isinstance(part, np.ndarray):
            total += part.nbytes
        elif isinstance(part, str | bytes):
            total += len(part)
    return total


def _shape(array: Any) -> list[int] | str:
    return "[nested]" if getattr(array, "is_nested", False) else list(np.shape(array))


def _leaf(item: Any) -> Leaf:
    # A spawned worker names the script's module differently, so only the class name counts.
    kind = type(item).__name__
    if not is_array(item):
        return Leaf(kind, part_checksum(item), (item,) if isinstance(item, float) else ())
    values = sampled_values(item)
    kind = f"{kind} {values.dtype} {_shape(item)}"
    return Leaf(kind, values_checksum(values), _probes(values), values.size)


def _probes(values: np.ndarray) -> tuple[float, ...]:
    """The mean of an array of floats, and a few of its values."""
    if values.dtype.kind != "f" or not values.size:
        return ()
    spread = values[:: values.size // _PROBES + 1]
    with np.errstate(all="ignore"):
        return float(values.mean(dtype=np.float64)), *map(float, spread)
