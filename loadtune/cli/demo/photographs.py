"""Writes real JPEGs with no download, by cropping the photographs that ship with scikit-image."""

import importlib.resources
import random
from pathlib import Path

from PIL import Image

CREDIT = (
    "Photographs from scikit-image: NASA and SpaceX (public domain),\n"
    "Rachel Michetti and Stefan van der Walt (CC0)."
)
_FILES = ("astronaut.png", "chelsea.png", "coffee.png", "hubble_deep_field.jpg", "rocket.jpg")


def write_crops(folder: Path, count: int, size: tuple[int, int]) -> None:
    """Writes `count` JPEGs of `size` pixels, with a class folder for each photograph."""
    data = importlib.resources.files("skimage") / "data"
    rng = random.Random(0)
    photographs = [Image.open(str(data / name)).convert("RGB") for name in _FILES]
    for number in range(count):
        which = number % len(_FILES)
        photograph = photographs[which]
        share = rng.uniform(0.6, 1.0)
        width, height = (int(side * share) for side in photograph.size)
        left = rng.randint(0, photograph.width - width)
        top = rng.randint(0, photograph.height - height)
        path = folder / Path(_FILES[which]).stem / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        photograph.resize(size, box=(left, top, left + width, top + height)).save(path, quality=90)
