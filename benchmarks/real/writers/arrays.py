"""Writes satellite tiles, CT volumes and a table."""

from pathlib import Path

import numpy as np
from numpy.random import Generator

from benchmarks.real.writers import for_each_sample
from benchmarks.real.writers.pictures import mask, photograph

_TILE = (256, 256)
_VOLUME = (160, 160, 60)
_FEATURES = 40


def compressed_tiles(folder: Path, count: int) -> None:
    """Four bands of 11 bits, with a sensor's noise in the lowest."""

    def write(number: int, random: Generator) -> None:
        colours = np.asarray(photograph(random, _TILE), np.uint16).transpose(2, 0, 1)
        bands = 8 * np.stack([*colours, colours.max(axis=0)])
        bands += random.integers(0, 8, bands.shape, np.uint16)
        labels = np.asarray(mask(random, _TILE))
        np.savez_compressed(folder / f"{number:06}.npz", bands=bands, mask=labels)

    for_each_sample(write, count)


def nifti_volumes(folder: Path, count: int) -> None:
    """A noisy body in air, in Hounsfield units, with one labelled organ."""
    import nibabel

    x, y, z = np.meshgrid(*(np.linspace(-1, 1, n) for n in _VOLUME), indexing="ij", sparse=True)
    affine = np.diag([1.2, 1.2, 2.5, 1.0])

    def write(number: int, random: Generator) -> None:
        centre = random.uniform(-0.3, 0.3, 3)
        distance = np.sqrt((x - centre[0]) ** 2 + (y - centre[1]) ** 2 + (z - centre[2]) ** 2)
        organ = distance < random.uniform(0.2, 0.35)
        tissue = 40 + 70 * organ + random.normal(0, 20, _VOLUME)
        image = np.where(x**2 + y**2 < 0.8, tissue, -1000)
        volumes = {"images": image.astype(np.int16), "labels": organ.astype(np.uint8)}
        for kind, values in volumes.items():
            nibabel.save(nibabel.Nifti1Image(values, affine), folder / kind / f"{number:06}.nii.gz")

    (folder / "images").mkdir()
    (folder / "labels").mkdir()
    for_each_sample(write, count)


def table(folder: Path, count: int) -> None:
    """Columns of mixed types: a name, measurements and a class."""
    import pandas

    random = np.random.default_rng(0)
    names = [f"feature_{number}" for number in range(_FEATURES)]
    frame = pandas.DataFrame(random.normal(size=(count, _FEATURES)).round(4), columns=names)
    frame["id"] = [f"row-{number}" for number in range(count)]
    frame["target"] = random.integers(0, 2, count)
    frame.to_csv(folder / "train.csv", index=False)
