"""Makes a folder of JPEGs from a few pictures."""

import random
from collections.abc import Mapping
from pathlib import Path

from PIL import Image


def write_crops(
    pictures: Mapping[str, Image.Image], folder: Path, count: int, size: tuple[int, int]
) -> None:
    """Writes `count` random crops as JPEGs of `size` pixels, in a class folder per picture."""
    rng = random.Random(0)
    names = list(pictures)
    for number in range(count):
        name = names[number % len(names)]
        picture = pictures[name]
        share = rng.uniform(0.6, 1.0)
        width, height = (int(side * share) for side in picture.size)
        left = rng.randint(0, picture.width - width)
        top = rng.randint(0, picture.height - height)
        path = folder / name / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        picture.resize(size, box=(left, top, left + width, top + height)).save(path, quality=90)
