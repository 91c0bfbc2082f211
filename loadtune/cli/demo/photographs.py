"""The photographs that ship with scikit-image, which is an optional dependency."""

import importlib.util
from pathlib import Path

from PIL import Image

from loadtune.records.errors import LoadtuneError

CREDIT = (
    "Photographs from scikit-image: NASA and SpaceX (public domain),\n"
    "Rachel Michetti and Stefan van der Walt (CC0)."
)
HOW_TO_GET = "For photographs, run: pip install scikit-image"
_FILES = ("astronaut.png", "chelsea.png", "coffee.png", "hubble_deep_field.jpg", "rocket.jpg")


def are_installed() -> bool:
    return bool(_paths())


def load() -> dict[str, Image.Image]:
    """Returns each photograph by its name. Raises `LoadtuneError` if they are not installed."""
    if not are_installed():
        raise LoadtuneError(f"scikit-image's photographs are not installed. {HOW_TO_GET}")
    return {path.stem: Image.open(path).convert("RGB") for path in _paths()}


def _paths() -> list[Path]:
    """Returns the path of each photograph, or none if any is missing."""
    # Only its files are needed, so the package is found but not imported.
    package = importlib.util.find_spec("skimage")
    if package is None or package.origin is None:
        return []
    paths = [Path(package.origin).parent / "data" / name for name in _FILES]
    return paths if all(path.is_file() for path in paths) else []
