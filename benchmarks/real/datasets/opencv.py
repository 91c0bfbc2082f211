"""Images that OpenCV decodes, transformed by albumentations or by hand."""

import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch.utils.data import Dataset

from benchmarks.real.datasets import DatasetAndArguments


class ListedImages(Dataset):
    """Images that a data frame names, as competition notebooks read them."""

    def __init__(self, frame: Any, folder: Path, transform: Callable[..., dict[str, Any]]) -> None:
        self.frame = frame
        self.folder = folder
        self.transform = transform

    def __len__(self) -> int:
        return len(self.frame)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        row = self.frame.iloc[index]
        image = cv2.imread(str(self.folder / row["file"]))
        image = cv2.cvtColor(image, cv2.COLOR_BGR2RGB)
        image = self.transform(image=image)["image"]
        return {"image": image, "target": torch.tensor(row["label"], dtype=torch.long)}


def albumentations_images(folder: Path) -> DatasetAndArguments:
    import albumentations
    import pandas
    from albumentations.pytorch import ToTensorV2

    transform = albumentations.Compose(
        [
            albumentations.RandomResizedCrop(size=(384, 384)),
            albumentations.HorizontalFlip(),
            albumentations.Affine(scale=(0.9, 1.1), rotate=(-15, 15), p=0.5),
            albumentations.RandomBrightnessContrast(),
            albumentations.Normalize(),
            ToTensorV2(),
        ]
    )
    dataset = ListedImages(pandas.read_csv(folder / "train.csv"), folder, transform)
    return dataset, {"batch_size": 32, "shuffle": True}


class MaskedImages(Dataset):
    """An image and its PNG mask, through one albumentations pipeline."""

    def __init__(self, folder: Path, transform: Callable[..., dict[str, Any]]) -> None:
        self.images = sorted(map(str, (folder / "images").iterdir()))
        self.masks = sorted(map(str, (folder / "masks").iterdir()))
        self.transform = transform

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        image = cv2.cvtColor(cv2.imread(self.images[index]), cv2.COLOR_BGR2RGB)
        mask = cv2.imread(self.masks[index], cv2.IMREAD_GRAYSCALE)
        augmented = self.transform(image=image, mask=mask)
        return augmented["image"], augmented["mask"].long()


def albumentations_masks(folder: Path) -> DatasetAndArguments:
    import albumentations
    from albumentations.pytorch import ToTensorV2

    transform = albumentations.Compose(
        [
            albumentations.PadIfNeeded(320, 320),
            albumentations.RandomCrop(320, 320),
            albumentations.HorizontalFlip(),
            albumentations.RandomBrightnessContrast(),
            albumentations.Normalize(),
            ToTensorV2(),
        ]
    )
    return MaskedImages(folder, transform), {"batch_size": 16, "shuffle": True}


class Mosaics(Dataset):
    """Four images around a random point, zoomed and recoloured, as YOLO detectors train."""

    def __init__(self, folder: Path, size: int) -> None:
        self.paths = sorted(map(str, folder.rglob("*.jpg")))
        self.size = size

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        indices = [index, *random.choices(range(len(self)), k=3)]
        random.shuffle(indices)
        canvas, boxes = self.tile(indices)
        zoom = random.uniform(0.5, 1.5)
        shift = self.size / 2 - zoom * self.size
        matrix = np.array([[zoom, 0, shift], [0, zoom, shift]])
        image = cv2.warpAffine(canvas, matrix, (self.size, self.size), borderValue=(114, 114, 114))
        boxes = (boxes * zoom + shift).clip(0, self.size)
        image = self.recolour(image)
        channels_first = np.ascontiguousarray(image.transpose(2, 0, 1)[::-1])
        return torch.from_numpy(channels_first), torch.from_numpy(boxes)

    def read(self, index: int) -> np.ndarray:
        image = cv2.imread(self.paths[index])
        ratio = self.size / max(image.shape[:2])
        return cv2.resize(image, None, fx=ratio, fy=ratio, interpolation=cv2.INTER_LINEAR)

    def tile(self, indices: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """A canvas of twice the size, and the box that each image takes on it."""
        side = 2 * self.size
        canvas = np.full((side, side, 3), 114, np.uint8)
        x, y = (random.randint(side // 4, 3 * side // 4) for _ in range(2))
        boxes = []
        for corner, index in enumerate(indices):
            image = self.read(index)
            is_right, is_below = corner % 2, corner // 2
            width = min(image.shape[1], side - x if is_right else x)
            height = min(image.shape[0], side - y if is_below else y)
            left = x if is_right else x - width
            top = y if is_below else y - height
            canvas[top : top + height, left : left + width] = image[:height, :width]
            boxes.append((left, top, left + width, top + height))
        return canvas, np.array(boxes, np.float32)

    def recolour(self, image: np.ndarray) -> np.ndarray:
        gains = 1 + np.random.uniform(-1, 1, 3) * (0.015, 0.7, 0.4)
        levels = np.arange(256)
        hue, saturation, value = cv2.split(cv2.cvtColor(image, cv2.COLOR_BGR2HSV))
        hue = cv2.LUT(hue, (levels * gains[0] % 180).astype(np.uint8))
        saturation = cv2.LUT(saturation, (levels * gains[1]).clip(0, 255).astype(np.uint8))
        value = cv2.LUT(value, (levels * gains[2]).clip(0, 255).astype(np.uint8))
        return cv2.cvtColor(cv2.merge((hue, saturation, value)), cv2.COLOR_HSV2BGR)


def mosaics(folder: Path) -> DatasetAndArguments:
    return Mosaics(folder, 640), {"batch_size": 16, "shuffle": True}
