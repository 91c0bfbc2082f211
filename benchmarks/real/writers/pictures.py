"""Makes any number of different photographs and masks, in memory."""

import io
import tempfile
import threading
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from loadtune.cli.demo import photographs
from loadtune.cli.demo.crops import write_crops

Size = tuple[int, int]

# Enlarged crops are smoother than a camera's files. With this much grain, a JPEG of 500 by 375
# takes about 100 kB, as ImageNet's do.
_GRAIN = 5
_QUALITY = 95
_READING_SOURCES = threading.Lock()


@cache
def _sources() -> list[Image.Image]:
    with tempfile.TemporaryDirectory() as scratch:
        write_crops(photographs.load(), Path(scratch), 25, (640, 640))
        return [Image.open(path).convert("RGB") for path in sorted(Path(scratch).rglob("*.jpg"))]


def varied_size(random: np.random.Generator, long_side: int = 500) -> Size:
    """Mostly about 4 by 3, and upright one time in four."""
    short_side = int(long_side * random.uniform(0.66, 0.84))
    return (short_side, long_side) if random.random() < 0.25 else (long_side, short_side)


def photograph(random: np.random.Generator, size: Size, grain: int = _GRAIN) -> Image.Image:
    """A random crop of a real photograph, with grain of its own."""
    with _READING_SOURCES:
        sources = _sources()
    source = sources[random.integers(len(sources))]
    ratio = random.uniform(0.7, 0.99) * source.width / max(size)
    width, height = (side * ratio for side in size)
    left = random.uniform(0, source.width - width)
    top = random.uniform(0, source.height - height)
    crop = source.resize(size, Image.Resampling.BILINEAR, (left, top, left + width, top + height))
    pixels = np.asarray(crop, np.int16)
    pixels = pixels + random.integers(-grain, grain + 1, pixels.shape, np.int16)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def jpeg(random: np.random.Generator, size: Size) -> bytes:
    file = io.BytesIO()
    photograph(random, size).save(file, "JPEG", quality=_QUALITY, subsampling="4:4:4")
    return file.getvalue()


def outline(random: np.random.Generator, size: Size) -> np.ndarray:
    """The corners of a ragged shape inside an image, as rows of x and y."""
    centre = random.uniform(0.15, 0.85, 2) * size
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    radii = random.uniform(0.08, 0.3) * min(size) * random.uniform(0.7, 1.0, len(angles))
    corners = centre + np.column_stack([radii * np.cos(angles), radii * np.sin(angles)])
    return corners.clip(0, np.subtract(size, 1))


def mask(random: np.random.Generator, size: Size) -> Image.Image:
    """A few shapes, each filled with the number of its class."""
    image = Image.new("L", size)
    for _ in range(random.integers(2, 7)):
        corners = outline(random, size).ravel().tolist()
        ImageDraw.Draw(image).polygon(corners, fill=int(random.integers(1, 21)))
    return image
