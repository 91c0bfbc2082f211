"""Writes images, in the layouts that training code expects."""

import io
import json
import math
import tarfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator

from benchmarks.real.writers import for_each_sample
from benchmarks.real.writers.pictures import jpeg, mask, outline, photograph, varied_size

_CLASSES = 10
# So many shards split evenly between most counts of workers.
_SHARDS = 48


def class_folders(folder: Path, count: int) -> None:
    """JPEGs in a folder for each class, and `train.csv`, which lists them."""

    def write(number: int, random: Generator) -> str:
        label = number % _CLASSES
        name = f"{label}/{number:06}.jpg"
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(jpeg(random, varied_size(random)))
        return f"{name},{label}\n"

    lines = for_each_sample(write, count)
    (folder / "train.csv").write_text("file,label\n" + "".join(lines), "utf-8")


def images_and_masks(folder: Path, count: int) -> None:
    def write(number: int, random: Generator) -> None:
        size = varied_size(random)
        (folder / "images" / f"{number:06}.jpg").write_bytes(jpeg(random, size))
        mask(random, size).save(folder / "masks" / f"{number:06}.png")

    (folder / "images").mkdir()
    (folder / "masks").mkdir()
    for_each_sample(write, count)


def coco(folder: Path, count: int) -> None:
    def write(number: int, random: Generator) -> dict[str, Any]:
        width, height = varied_size(random, 640)
        name = f"{number:06}.jpg"
        (folder / "images" / name).write_bytes(jpeg(random, (width, height)))
        return {"id": number, "file_name": name, "width": width, "height": height}

    (folder / "images").mkdir()
    images = for_each_sample(write, count)
    random = np.random.default_rng(0)
    annotations: list[dict[str, Any]] = []
    for image in images:
        for _ in range(random.integers(2, 13)):
            annotations.append({"id": len(annotations), **_coco_object(random, image)})
    categories = [{"id": label, "name": str(label)} for label in range(_CLASSES)]
    instances = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "instances.json").write_text(json.dumps(instances), "utf-8")


def _coco_object(random: Generator, image: dict[str, Any]) -> dict[str, Any]:
    corners = outline(random, (image["width"], image["height"]))
    extent = np.ptp(corners, axis=0)
    return {
        "image_id": image["id"],
        "category_id": int(random.integers(_CLASSES)),
        "segmentation": [corners.ravel().tolist()],
        "bbox": [*corners.min(axis=0), *extent],
        "area": extent.prod(),
        "iscrowd": 0,
    }


def _jpegs(count: int) -> list[bytes]:
    return for_each_sample(lambda _, random: jpeg(random, varied_size(random)), count)


def arrow_table(folder: Path, count: int) -> None:
    """A Hugging Face dataset that holds the JPEGs' bytes, as one from the Hub does."""
    import datasets

    datasets.disable_progress_bars()
    columns = {
        "image": [{"bytes": content, "path": None} for content in _jpegs(count)],
        "label": [number % _CLASSES for number in range(count)],
    }
    label = datasets.ClassLabel(num_classes=_CLASSES)
    features = datasets.Features({"image": datasets.Image(), "label": label})
    datasets.Dataset.from_dict(columns, features).save_to_disk(folder)


def tar_shards(folder: Path, count: int) -> None:
    contents = _jpegs(count)
    per_shard = math.ceil(count / _SHARDS)
    for first in range(0, count, per_shard):
        with tarfile.open(folder / f"{first:06}.tar", "w") as shard:
            for number, content in enumerate(contents[first : first + per_shard], first):
                _add_member(shard, f"{number:06}.jpg", content)
                _add_member(shard, f"{number:06}.cls", str(number % _CLASSES).encode())


def _add_member(shard: tarfile.TarFile, name: str, content: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size = len(content)
    shard.addfile(member, io.BytesIO(content))


def small_images(folder: Path, count: int) -> None:
    def make(_: int, random: Generator) -> np.ndarray:
        return np.asarray(photograph(random, (32, 32)))

    np.save(folder / "images.npy", np.stack(for_each_sample(make, count)))
    np.save(folder / "labels.npy", np.arange(count) % _CLASSES)


def large_pngs(folder: Path, count: int) -> None:
    """As large as DIV2K's, in pixels and in bytes."""

    def write(number: int, random: Generator) -> None:
        image = photograph(random, varied_size(random, 2040), grain=2)
        image.save(folder / f"{number:06}.png", compress_level=3)

    for_each_sample(write, count)
