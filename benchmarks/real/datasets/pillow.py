"""Images that Pillow decodes and torchvision transforms."""

import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset
from torchvision import datasets, transforms, tv_tensors
from torchvision.transforms import InterpolationMode, functional, v2

from benchmarks.real.datasets import IMAGENET_MEAN, IMAGENET_STD, DatasetAndArguments


def imagenet_transform() -> transforms.Compose:
    return transforms.Compose(
        [
            transforms.RandomResizedCrop(224),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD),
        ]
    )


def image_folder(folder: Path) -> DatasetAndArguments:
    dataset = datasets.ImageFolder(folder, imagenet_transform())
    return dataset, {"batch_size": 32, "shuffle": True}


def timm_images(folder: Path) -> DatasetAndArguments:
    from timm.data import create_dataset, create_transform

    dataset = create_dataset("", root=str(folder), is_training=True)
    dataset.transform = create_transform(
        224,
        is_training=True,
        auto_augment="rand-m9-mstd0.5-inc1",
        interpolation="bicubic",
        re_prob=0.25,
        re_mode="pixel",
    )
    return dataset, {"batch_size": 32, "shuffle": True}


def web_dataset(folder: Path) -> DatasetAndArguments:
    import webdataset

    shards = [str(path) for path in sorted(folder.glob("*.tar"))]
    dataset = (
        webdataset.WebDataset(shards, shardshuffle=100, empty_check=False)
        .shuffle(1000)
        .decode("pil")
        .to_tuple("jpg", "cls")
        .map_tuple(imagenet_transform(), int)
    )
    return dataset, {"batch_size": 32}


def collate_as_tuples(samples: list[Any]) -> tuple[Any, ...]:
    return tuple(zip(*samples, strict=True))


def coco_detection(folder: Path) -> DatasetAndArguments:
    transform = v2.Compose(
        [
            v2.ToImage(),
            v2.RandomPhotometricDistort(),
            v2.RandomZoomOut(fill={tv_tensors.Image: (123, 117, 104), "others": 0}),
            v2.RandomIoUCrop(),
            v2.RandomHorizontalFlip(),
            v2.SanitizeBoundingBoxes(),
            v2.ToDtype(torch.float32, scale=True),
        ]
    )
    dataset = datasets.CocoDetection(
        folder / "images", str(folder / "instances.json"), transforms=transform
    )
    dataset = datasets.wrap_dataset_for_transforms_v2(dataset, target_keys=("boxes", "labels"))
    return dataset, {"batch_size": 4, "shuffle": True, "collate_fn": collate_as_tuples}


class InlinePairs(Dataset):
    """An image and its mask, given the same random scale, crop and flip."""

    def __init__(self, folder: Path, size: int) -> None:
        self.images = sorted((folder / "images").iterdir())
        self.masks = sorted((folder / "masks").iterdir())
        self.size = size

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        image = Image.open(self.images[index]).convert("RGB")
        mask = Image.open(self.masks[index])
        short_side = random.randint(self.size, int(1.5 * self.size))
        image = functional.resize(image, short_side)
        mask = functional.resize(mask, short_side, InterpolationMode.NEAREST)
        left = random.randint(0, image.width - self.size)
        top = random.randint(0, image.height - self.size)
        box = (left, top, left + self.size, top + self.size)
        image = image.crop(box)
        mask = mask.crop(box)
        if random.random() < 0.5:
            image = functional.hflip(image)
            mask = functional.hflip(mask)
        pixels = functional.normalize(functional.to_tensor(image), IMAGENET_MEAN, IMAGENET_STD)
        return pixels, torch.as_tensor(np.array(mask), dtype=torch.int64)


def inline_pairs(folder: Path) -> DatasetAndArguments:
    return InlinePairs(folder, 256), {"batch_size": 16, "shuffle": True}


class TwoCrops:
    """Two random views of one image, for contrastive learning."""

    def __init__(self, transform: Callable[[Image.Image], torch.Tensor]) -> None:
        self.transform = transform

    def __call__(self, image: Image.Image) -> list[torch.Tensor]:
        return [self.transform(image), self.transform(image)]


def two_crops(folder: Path) -> DatasetAndArguments:
    view = transforms.Compose(
        [
            transforms.RandomResizedCrop(224, scale=(0.2, 1.0)),
            transforms.RandomHorizontalFlip(),
            transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)], p=0.8),
            transforms.RandomGrayscale(p=0.2),
            transforms.RandomApply([transforms.GaussianBlur(23)], p=0.5),
            transforms.ToTensor(),
            transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD),
        ]
    )
    return datasets.ImageFolder(folder, TwoCrops(view)), {"batch_size": 16, "shuffle": True}


class SmallImages(Dataset):
    """One array of 32-pixel images in memory, as torchvision holds CIFAR-10."""

    def __init__(self, folder: Path, transform: Callable[[Image.Image], torch.Tensor]) -> None:
        self.data = np.load(folder / "images.npy")
        self.targets = np.load(folder / "labels.npy").tolist()
        self.transform = transform

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = Image.fromarray(self.data[index])
        return self.transform(image), self.targets[index]


def small_images(folder: Path) -> DatasetAndArguments:
    transform = transforms.Compose(
        [
            transforms.RandomCrop(32, padding=4),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize((0.491, 0.482, 0.447), (0.247, 0.243, 0.262)),
        ]
    )
    return SmallImages(folder, transform), {"batch_size": 128, "shuffle": True}


class Patches(Dataset):
    """A random patch of a large image and a shrunk copy of it, for super-resolution."""

    def __init__(self, folder: Path, size: int, factor: int) -> None:
        self.paths = sorted(folder.glob("*.png"))
        self.crop = transforms.RandomCrop(size)
        self.shrink = transforms.Resize(size // factor, InterpolationMode.BICUBIC)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        patch = self.crop(Image.open(self.paths[index]).convert("RGB"))
        return functional.to_tensor(self.shrink(patch)), functional.to_tensor(patch)


def png_patches(folder: Path) -> DatasetAndArguments:
    return Patches(folder, 192, 4), {"batch_size": 4, "shuffle": True}
