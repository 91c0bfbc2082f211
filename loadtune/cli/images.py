"""A folder of images as people really have it, with the usual training transform."""

import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from PIL import Image
from torchvision import transforms

from loadtune.records.errors import LoadtuneError, describe_error

EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif"),
    *(".tif", ".tiff", ".ppm", ".pgm"),
)
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


class ImageFiles(torch.utils.data.Dataset[tuple[Any, int]]):
    """Each folder in `root` that holds images is a class. With a `train` folder, only that is."""

    def __init__(self, root: str, transform: Callable[[Any], Any]) -> None:
        root = _training_part(root)
        self.paths = list(_image_paths(root))
        if not self.paths:
            raise LoadtuneError(
                f"The folder {root} holds no images. loadtune reads {', '.join(EXTENSIONS)}."
            )
        start = len(os.path.join(root, ""))
        folders = [os.path.dirname(path[start:]).split(os.sep)[0] for path in self.paths]
        self.classes = sorted(set(folders))
        labels = {name: label for label, name in enumerate(self.classes)}
        self.labels = [labels[folder] for folder in folders]
        self.transform = transform

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        path = self.paths[index]
        try:
            with Image.open(path) as image:
                # Pillow warns when a palette with transparency goes straight to RGB.
                opaque = image.convert("RGBA") if image.mode == "P" else image
                picture = opaque.convert("RGB")
        except Exception as error:
            raise OSError(f"the image {path} is damaged ({describe_error(error)})") from error
        return self.transform(picture), self.labels[index]


def training_transform(size: int) -> Callable[[Any], Any]:
    return transforms.Compose(
        [
            transforms.RandomResizedCrop(size),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(_IMAGENET_MEAN, _IMAGENET_STD),
        ]
    )


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def _training_part(root: str) -> str:
    try:
        folders = {e.name.lower(): e.path for e in os.scandir(root) if e.is_dir()}
    except OSError as error:
        raise LoadtuneError(f"Cannot read the folder {root}: {error.strerror}.") from error
    splits = {"train", "training", "val", "valid", "validation", "test", "testing"}
    names = {name for name in folders if not _is_clutter(name)}
    # Among other classes, "train" may be the vehicle.
    if len(names & splits) > 1 or names <= splits:
        return folders.get("train") or folders.get("training") or root
    return root


def _image_paths(root: str) -> Iterator[str]:
    visited = set()
    for folder, inner, names in os.walk(root, followlinks=True):
        real = os.path.realpath(folder)
        # A link back up the tree would never end.
        if real in visited:
            inner.clear()
            continue
        visited.add(real)
        inner[:] = sorted(name for name in inner if not _is_clutter(name))
        for name in sorted(names):
            if name.lower().endswith(EXTENSIONS) and not _is_clutter(name):
                yield os.path.join(folder, name)
