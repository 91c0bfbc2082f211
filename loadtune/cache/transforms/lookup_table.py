"""The last steps of an image pipeline as a table: one value for each channel and each byte."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from loadtune.pipeline.nested import map_parts

_LEVELS = 256
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_MOST_CHANNELS = 4
# Beyond this, making the table would take more probes than it saves.
_LEAST_PIXELS = 16


class ImageFormat(NamedTuple):
    """How an 8-bit image is held. A table stands for one form only."""

    kind: type
    shape: tuple[int, ...]
    mode: str = ""


class Table(NamedTuple):
    """For each channel, the bits of 256 values of type `dtype`."""

    values: bytes
    dtype: str


class Uint8Image(NamedTuple):
    """An image's bytes, channels first, with its table. Collated, it holds one for each image."""

    pixels: torch.Tensor
    values: Any
    dtype: Any

    def to(self, device: torch.device) -> torch.Tensor:
        """The batch that the user's own steps would have made."""
        pixels = self.pixels
        tables = list(map(Table, self.values, self.dtype))
        if device.type != "cpu":
            pixels = pixels.to(device, non_blocking=device.type in ("cuda", "xpu"))
        if tables.count(tables[0]) == len(tables):
            return look_up(pixels, tables[0])
        return torch.cat([look_up(*each) for each in zip(pixels.split(1), tables, strict=True)])


def finished(sample: Any) -> Any:
    """`sample` as the dataset would have given it."""

    def finish(image: Uint8Image) -> torch.Tensor:
        return look_up(image.pixels[None], Table(image.values, image.dtype))[0]

    return map_parts(sample, lambda part: type(part) is Uint8Image, finish)


def look_up(pixels: torch.Tensor, table: Table) -> torch.Tensor:
    return (_on_host if pixels.is_cpu else look_up_with_torch)(pixels, table)


def look_up_with_torch(pixels: torch.Tensor, table: Table) -> torch.Tensor:
    values, offsets = _table_on(table, pixels.device)
    return values.index_select(0, (pixels + offsets).view(-1)).view(pixels.shape)


def _on_host(pixels: torch.Tensor, table: Table) -> torch.Tensor:
    """torch's own indexing takes several times as long on a CPU."""
    dtype = getattr(torch, table.dtype)
    images = pixels.numpy()
    rows = np.frombuffer(table.values, f"i{dtype.itemsize}").reshape(-1, _LEVELS)
    output = np.empty(images.shape, rows.dtype)
    # By whole planes where they are large, to stay in the cache; else by channels.
    is_large = images[0, 0].size > 4096
    for image in range(len(images)) if is_large else [slice(None)]:
        for channel, row in enumerate(rows):
            row.take(images[image, channel], out=output[image, channel], mode="wrap")
    return torch.from_numpy(output).view(dtype)


@lru_cache(maxsize=16)
def _table_on(table: Table, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    values = torch.frombuffer(bytearray(table.values), dtype=getattr(torch, table.dtype))
    offsets = torch.arange(0, len(values), _LEVELS, dtype=torch.int32, device="cpu")
    # These copies block, so any stream may use them afterwards.
    return values.to(device), offsets.view(-1, 1, 1).to(device)


def form_of(value: Any) -> ImageFormat | None:
    """None for anything but an 8-bit image."""
    kind = type(value)
    form = None
    if kind is Image.Image and value.mode in ("L", "RGB", "RGBA"):
        form = ImageFormat(kind, (len(value.mode), value.height, value.width), value.mode)
    elif kind is np.ndarray and value.dtype == np.uint8 and value.ndim in (2, 3):
        form = ImageFormat(kind, (*(value.shape[2:] or (1,)), *value.shape[:2]), f"{value.ndim}")
    elif issubclass(kind, torch.Tensor) and value.dtype == torch.uint8 and value.ndim == 3:
        form = ImageFormat(kind, tuple(value.shape)) if value.is_cpu and not vars(value) else None
    fits = form and form.shape[0] <= _MOST_CHANNELS and np.prod(form.shape[1:]) >= _LEAST_PIXELS
    return form if fits else None


def pixels_of(value: Any, form: ImageFormat) -> torch.Tensor:
    """A copy, channels first."""
    if form.kind is Image.Image:
        planes = bytearray().join(value.tobytes("raw", band) for band in form.mode)
        return torch.frombuffer(planes, dtype=torch.uint8).view(form.shape)
    if form.kind is np.ndarray:
        return torch.from_numpy(np.atleast_3d(value).transpose(2, 0, 1).copy())
    return torch.from_numpy(value.as_subclass(torch.Tensor).numpy().copy())


def make_table(steps: Sequence[Callable[[Any], Any]], form: ImageFormat) -> Table | None:
    """None unless the steps treat each value by itself, wherever it is and whatever is beside."""

    def run(pixels: Any) -> Any:
        value = _image(pixels, form)
        for step in steps:
            value = step(value)
        return value

    channels, height, width = form.shape
    ramps = np.arange(-(-_LEVELS // (height * width)) * height * width).astype(np.uint8)
    probes = [np.broadcast_to(ramp, form.shape) for ramp in ramps.reshape(-1, height, width)]
    outputs = list(map(run, probes))
    if not all(is_float(output) and output.shape == form.shape for output in outputs):
        return None
    bits = np.concatenate([_bits(output).reshape(channels, -1) for output in outputs], axis=1)
    table = Table(bits[:, :_LEVELS].tobytes(), str(outputs[0].dtype).removeprefix("torch."))
    return table if all(gives(table, p, run(p)) for p in _checks(form)) else None


def gives(table: Table, pixels: Any, output: Any) -> bool:
    ours = look_up(torch.as_tensor(pixels)[None], table)[0]
    is_alike = is_float(output) and output.dtype == ours.dtype
    return is_alike and np.array_equal(_bits(ours), _bits(output))


def _checks(form: ImageFormat) -> Iterator[Any]:
    """Noise shows a step that moves or mixes values. The rest show one that looks at them all."""
    noise = np.random.default_rng(0).integers(_LEVELS, size=form.shape, dtype=np.uint8)
    yield from (noise, noise // 8, noise // 128, noise // 8 + 224, np.zeros_like(noise))


def is_float(output: Any) -> bool:
    is_plain = isinstance(output, torch.Tensor) and output.is_cpu and not output.requires_grad
    return is_plain and output.is_floating_point() and output.element_size() in _BITS


def _bits(tensor: torch.Tensor) -> Any:
    return tensor.as_subclass(torch.Tensor).view(_BITS[tensor.element_size()]).numpy()


def _image(pixels: Any, form: ImageFormat) -> Any:
    if issubclass(form.kind, torch.Tensor):
        return torch.from_numpy(pixels.copy()).as_subclass(form.kind)
    array = pixels.transpose(1, 2, 0).copy()
    if form.kind is Image.Image:
        return Image.frombytes(form.mode, (form.shape[2], form.shape[1]), array.tobytes())
    return array if form.mode == "3" else array[..., 0]
