"""A dataset over a folder of images, and the usual training transform."""

import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from PIL import Image
from torchvision import transforms

from loadtune.records.errors import LoadtuneError, describe_error

EXTENSIONS = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif",
    ".tif", ".tiff", ".ppm", ".pgm",
)  # fmt: skip
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


class ImageFiles(torch.utils.data.Dataset[tuple[Any, int]]):
    """The images below `root`, with a class for each of its folders that holds any.

    If `root` is split into `train`, `val` and the like, only the training split is read.
    """

    def __init__(self, root: str, transform: Callable[[Image.Image], Any]) -> None:
        root = _training_split(root)
        self.paths = list(_image_paths(root))
        if not self.paths:
            raise LoadtuneError(
                f"The folder {root} holds no images. loadtune reads {', '.join(EXTENSIONS)}."
            )
        prefix = os.path.join(root, "")
        subfolders = (os.path.dirname(path.removeprefix(prefix)) for path in self.paths)
        folders = [subfolder.split(os.sep)[0] for subfolder in subfolders]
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
                without_palette = image.convert("RGBA") if image.mode == "P" else image
                picture = without_palette.convert("RGB")
        except Exception as error:
            raise OSError(f"the image {path} is damaged ({describe_error(error)})") from error
        return self.transform(picture), self.labels[index]


def training_transform(size: int) -> Callable[[Image.Image], Any]:
    return transforms.Compose(
        [
            transforms.RandomResizedCrop(size),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(_IMAGENET_MEAN, _IMAGENET_STD),
        ]
    )


def _is_clutter(name: str) -> bool:
    """Whether a file or folder is hidden, or was left by an archiver or a NAS."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def _training_split(root: str) -> str:
    """Returns the training folder if `root` holds splits, and otherwise `root`."""
    try:
        folders = {entry.name.lower(): entry.path for entry in os.scandir(root) if entry.is_dir()}
    except OSError as error:
        raise LoadtuneError(f"Cannot read the folder {root}: {error.strerror}.") from error
    names = {name for name in folders if not _is_clutter(name)}
    # Among other classes, "train" may be the vehicle.
    if len(names & _SPLITS) > 1 or names <= _SPLITS:
        return folders.get("train") or folders.get("training") or root
    return root


def _image_paths(root: str) -> Iterator[str]:
    visited = set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        real = os.path.realpath(folder)
        # A link back up the tree would never end.
        if real in visited:
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not _is_clutter(name))
        for name in sorted(names):
            if name.lower().endswith(EXTENSIONS) and not _is_clutter(name):
                yield os.path.join(folder, name)
