"""Draws pictures for the demo, where scikit-image's photographs are not installed."""

import numpy as np
from PIL import Image, ImageDraw

# Each class is one kind of regular polygon, by its number of sides.
_SIDES = {"triangles": 3, "squares": 4, "pentagons": 5, "hexagons": 6, "octagons": 8}
_WIDTH = 600
_HEIGHT = 450
_POLYGONS = 60
# Flat colours decode faster than a photograph. With this much noise, the JPEGs are about as large
# as those that are cut from the photographs.
_NOISE = 4


def draw() -> dict[str, Image.Image]:
    """Returns a picture for each class, by its name. They are the same in every call."""
    rng = np.random.default_rng(0)
    return {name: _scattered_polygons(sides, rng) for name, sides in _SIDES.items()}


def _scattered_polygons(sides: int, rng: np.random.Generator) -> Image.Image:
    picture = Image.new("RGB", (_WIDTH, _HEIGHT), _random_colour(rng))
    canvas = ImageDraw.Draw(picture)
    for _ in range(_POLYGONS):
        x = rng.uniform(0, _WIDTH)
        y = rng.uniform(0, _HEIGHT)
        radius = rng.uniform(15, 60)
        rotation = rng.uniform(0, 360)
        canvas.regular_polygon((x, y, radius), sides, rotation, fill=_random_colour(rng))
    noisy = np.asarray(picture) + rng.normal(0, _NOISE, (_HEIGHT, _WIDTH, 3))
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


def _random_colour(rng: np.random.Generator) -> tuple[int, ...]:
    return tuple(rng.integers(256, size=3).tolist())
