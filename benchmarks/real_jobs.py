"""Five ordinary jobs with real models, at full size for a GPU and in small for a CPU."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import Dataset, Subset, TensorDataset
from torchvision import models, transforms

from benchmarks.timing import Workload
from benchmarks.workloads import Remote, photographs
from loadtune.cli.images import ImageFiles, training_transform

# Writing all 12,800 would take minutes. Every read still opens and decodes its file.
FILES = 640
CLASSES = 5


@dataclass(frozen=True)
class Job:
    make: Callable[[Path, torch.device], Workload]
    # The grid's worker counts for 16 cores; they scale with the cores.
    counts: tuple[int, ...]
    # With heavy batches, only the fastest pinned count is run again unpinned.
    heavy: bool = False


class Tiles(Dataset):
    """32-pixel images in one array, as CIFAR-10 holds them."""

    def __init__(self, folder: Path, length: int) -> None:
        small = transforms.Compose([transforms.Resize((32, 32)), transforms.PILToTensor()])
        pixels, labels = zip(*ImageFiles(str(folder), small), strict=True)
        rows = torch.arange(length) % len(labels)
        self.pixels = torch.stack(pixels).permute(0, 2, 3, 1)[rows].numpy()
        self.labels = torch.tensor(labels)[rows].tolist()
        self.transform = transforms.Compose(
            [
                transforms.ToPILImage(),
                transforms.RandomCrop(32, padding=4),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
                transforms.Normalize((0.5,) * 3, (0.25,) * 3),
            ]
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Any:
        return self.transform(self.pixels[index]), self.labels[index]


def _job(
    dataset: Any, model: nn.Module, size: int, epochs: int, device: torch.device, **rest: Any
) -> Workload:
    arguments = {"batch_size": size, "shuffle": True}
    return Workload(dataset, epochs, model=model.to(device), arguments=arguments, **rest)


def _small(scratch: Path, device: torch.device) -> Workload:
    steps = [transforms.Resize((64, 64)), transforms.TrivialAugmentWide(), transforms.ToTensor()]
    files = ImageFiles(str(photographs(scratch, 225, (800, 600))), transforms.Compose(steps))
    layers = [
        layer
        for channels in (3, 10, 10, 10)
        for layer in (nn.Conv2d(channels, 10, 3), nn.ReLU(), nn.MaxPool2d(2))
    ]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(40, CLASSES))
    return _job(files, model, 32, 2 if device.type == "cpu" else 5, device)


def _table(scratch: Path, device: torch.device) -> Workload:
    rows = 64_000 if device.type == "cpu" else 256_000
    dataset = TensorDataset(torch.randn(rows, 64), torch.randint(CLASSES, (rows,)))
    layers = (nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU())
    return _job(dataset, nn.Sequential(*layers, nn.Linear(256, CLASSES)), 512, 2, device)


def _tiles(scratch: Path, device: torch.device) -> Workload:
    length, size, epochs = (768, 64, 1) if device.type == "cpu" else (50_000, 256, 2)
    dataset = Tiles(photographs(scratch, FILES), length)
    return _job(dataset, models.resnet18(num_classes=CLASSES), size, epochs, device)


def _photos(model: Callable[..., nn.Module], size: int, length: int, wait: float = 0.0) -> Any:
    def make(scratch: Path, device: torch.device) -> Workload:
        on_cpu = device.type == "cpu"
        crop, batch, samples = (48, 16, 256) if on_cpu else (224, size, length)
        files = ImageFiles(str(photographs(scratch, FILES)), training_transform(crop))
        dataset = Subset(files, [index % FILES for index in range(samples)])
        dataset, network = Remote(dataset, wait) if wait else dataset, model(num_classes=CLASSES)
        return _job(dataset, network, batch, 1, device, storage_is_sleep=bool(wait))

    return make


JOBS = {
    "small": Job(_small, (0, 2, 4, 8)),
    "table": Job(_table, (0, 1, 2, 4)),
    "tiles": Job(_tiles, (4, 6, 8, 12), heavy=True),
    "photos, ResNet-18": Job(_photos(models.resnet18, 128, 12_800), (12, 16, 20), heavy=True),
    "photos, ResNet-50": Job(_photos(models.resnet50, 128, 12_800), (12, 16, 20), heavy=True),
    "remote": Job(_photos(models.resnet18, 64, 8_000, wait=0.03), (32, 48, 64, 96), heavy=True),
}
