"""Replaces last steps such as `ToTensor` and `Normalize` with a table of their 256 results."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from loadtune.pipeline.nested import map_parts

_LEVELS = 256
# By size in bytes: the integer type in which floats are compared and copied.
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_MOST_CHANNELS = 4
# Below this, making the table would take more probes than it saves.
_LEAST_PIXELS = 16
# Rule of thumb: in pixels, a plane that is worth looking up by itself, to stay in the CPU's cache.
_LARGE_PLANE = 4096


class ImageFormat(NamedTuple):
    """How an 8-bit image is held. A table serves one format only."""

    kind: type
    shape: tuple[int, ...]
    # A PIL image's mode, or an array's number of dimensions.
    mode: str = ""


class LookupTable(NamedTuple):
    """For each channel, the bits of 256 values of type `dtype`."""

    values: bytes
    dtype: str


class Uint8Image(NamedTuple):
    """An image's bytes, channels first, with its table. Collated, it holds one for each image."""

    pixels: torch.Tensor
    values: Any
    dtype: Any

    def to(self, device: torch.device) -> torch.Tensor:
        """Moves a collated batch, and there makes the floats that the user's steps would have."""
        pixels = self.pixels
        tables = list(map(LookupTable, self.values, self.dtype))
        if device.type != "cpu":
            pixels = pixels.to(device, non_blocking=device.type in ("cuda", "xpu"))
        if tables.count(tables[0]) == len(tables):
            return look_up(pixels, tables[0])
        return torch.cat([look_up(*each) for each in zip(pixels.split(1), tables, strict=True)])


def apply_tables(sample: Any) -> Any:
    """Turns each Uint8Image in an uncollated `sample` into the floats that it stands for."""

    def to_floats(image: Uint8Image) -> torch.Tensor:
        return look_up(image.pixels[None], LookupTable(image.values, image.dtype))[0]

    return map_parts(sample, lambda part: type(part) is Uint8Image, to_floats)


def look_up(pixels: torch.Tensor, table: LookupTable) -> torch.Tensor:
    """Turns a batch of 8-bit images into floats, on the device that they are on."""
    if pixels.is_cpu:
        return _look_up_with_numpy(pixels, table)
    return look_up_with_torch(pixels, table)


def look_up_with_torch(pixels: torch.Tensor, table: LookupTable) -> torch.Tensor:
    values, offsets = _table_on(table, pixels.device)
    return values.index_select(0, (pixels + offsets).view(-1)).view(pixels.shape)


def _look_up_with_numpy(pixels: torch.Tensor, table: LookupTable) -> torch.Tensor:
    """Looks up on the CPU, where torch's own indexing takes several times as long."""
    dtype = getattr(torch, table.dtype)
    images = pixels.numpy()
    rows = np.frombuffer(table.values, f"i{dtype.itemsize}").reshape(-1, _LEVELS)
    output = np.empty(images.shape, rows.dtype)
    groups: Sequence[int | slice] = [slice(None)]
    if images[0, 0].size > _LARGE_PLANE:
        groups = range(len(images))
    for group in groups:
        for channel, row in enumerate(rows):
            row.take(images[group, channel], out=output[group, channel], mode="wrap")
    return torch.from_numpy(output).view(dtype)


@lru_cache(maxsize=16)
def _table_on(table: LookupTable, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    values = torch.frombuffer(bytearray(table.values), dtype=getattr(torch, table.dtype))
    offsets = torch.arange(0, len(values), _LEVELS, dtype=torch.int32, device="cpu")
    # These copies block, so any CUDA stream may use them afterwards.
    return values.to(device), offsets.view(-1, 1, 1).to(device)


def format_of(value: Any) -> ImageFormat | None:
    """The format of an 8-bit image that a table can serve. None for anything else."""
    image_format = _any_format_of(value)
    if image_format is None:
        return None
    channels, height, width = image_format.shape
    if channels > _MOST_CHANNELS or height * width < _LEAST_PIXELS:
        return None
    return image_format


def _any_format_of(value: Any) -> ImageFormat | None:
    kind = type(value)
    if kind is Image.Image and value.mode in ("L", "RGB", "RGBA"):
        return ImageFormat(kind, (len(value.mode), value.height, value.width), value.mode)
    if kind is np.ndarray and value.dtype == np.uint8 and value.ndim in (2, 3):
        channels = value.shape[2] if value.ndim == 3 else 1
        return ImageFormat(kind, (channels, *value.shape[:2]), str(value.ndim))
    if issubclass(kind, torch.Tensor) and value.dtype == torch.uint8 and value.ndim == 3:
        # A tensor's own attributes would be lost.
        is_plain = value.is_cpu and not vars(value)
        return ImageFormat(kind, tuple(value.shape)) if is_plain else None
    return None


def pixels_of(value: Any, image_format: ImageFormat) -> torch.Tensor:
    """Copies an image's bytes into a tensor, channels first."""
    if image_format.kind is Image.Image:
        planes = bytearray().join(value.tobytes("raw", band) for band in image_format.mode)
        return torch.frombuffer(planes, dtype=torch.uint8).view(image_format.shape)
    if image_format.kind is np.ndarray:
        return torch.from_numpy(np.atleast_3d(value).transpose(2, 0, 1).copy())
    return torch.from_numpy(value.as_subclass(torch.Tensor).numpy().copy())


def make_table(
    steps: Sequence[Callable[[Any], Any]], image_format: ImageFormat
) -> LookupTable | None:
    """Makes the table that does what `steps` do.

    Returns None unless they treat each value by itself, wherever it is and whatever is beside it.
    """

    def run(pixels: np.ndarray) -> Any:
        value = _image_from(pixels, image_format)
        for step in steps:
            value = step(value)
        return value

    channels, height, width = image_format.shape
    # As many images as it takes to hold every byte.
    images = math.ceil(_LEVELS / (height * width))
    ramps = np.arange(images * height * width).astype(np.uint8)
    probes = [
        np.broadcast_to(ramp, image_format.shape) for ramp in ramps.reshape(-1, height, width)
    ]
    outputs = list(map(run, probes))
    if not all(is_float(output) and output.shape == image_format.shape for output in outputs):
        return None
    bits = np.concatenate([_bits(output).reshape(channels, -1) for output in outputs], axis=1)
    table = LookupTable(bits[:, :_LEVELS].tobytes(), str(outputs[0].dtype).removeprefix("torch."))
    for pixels in _test_images(image_format):
        if not reproduces(table, pixels, run(pixels)):
            return None
    return table


def reproduces(table: LookupTable, pixels: torch.Tensor | np.ndarray, output: Any) -> bool:
    """Whether the table turns `pixels` into exactly `output`."""
    ours = look_up(torch.as_tensor(pixels)[None], table)[0]
    is_alike = is_float(output) and output.dtype == ours.dtype
    return is_alike and np.array_equal(_bits(ours), _bits(output))


def _test_images(image_format: ImageFormat) -> Iterator[np.ndarray]:
    """Images that show up a step that no table can replace.

    Noise shows one that moves or mixes values. The rest show one that looks at them all.
    """
    noise = np.random.default_rng(0).integers(_LEVELS, size=image_format.shape, dtype=np.uint8)
    yield from (noise, noise // 8, noise // 128, noise // 8 + 224, np.zeros_like(noise))


def is_float(output: Any) -> bool:
    is_plain = isinstance(output, torch.Tensor) and output.is_cpu and not output.requires_grad
    return is_plain and output.is_floating_point() and output.element_size() in _BITS


def _bits(tensor: torch.Tensor) -> np.ndarray:
    return tensor.as_subclass(torch.Tensor).view(_BITS[tensor.element_size()]).numpy()


def _image_from(pixels: np.ndarray, image_format: ImageFormat) -> Any:
    if issubclass(image_format.kind, torch.Tensor):
        return torch.from_numpy(pixels.copy()).as_subclass(image_format.kind)
    array = pixels.transpose(1, 2, 0).copy()
    if image_format.kind is Image.Image:
        _, height, width = image_format.shape
        return Image.frombytes(image_format.mode, (width, height), array.tobytes())
    return array if image_format.mode == "3" else array[..., 0]
