"""The jobs that are timed. A sleep that stands in for a GPU or for storage is named as one."""

import re
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, TensorDataset, get_worker_info

from benchmarks.timing import Workload
from loadtune.cli.demo.crops import write_crops
from loadtune.cli.demo.photographs import load as load_photographs
from loadtune.cli.images import ImageFiles, training_transform


class Waiting(Dataset):
    def __init__(self, length: int, seconds: float, every: int = 1) -> None:
        self.length, self.seconds, self.every = length, seconds, every

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        if index % self.every == 0:
            time.sleep(self.seconds)
        return torch.full((64,), float(index)), index % 10


class Remote(Dataset):
    """`files` behind a network's delay."""

    def __init__(self, files: Dataset, seconds: float) -> None:
        self.files, self.seconds = files, seconds

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Any:
        time.sleep(self.seconds)
        return self.files[index]


class PurePython(Dataset):
    def __len__(self) -> int:
        return 1024

    def __getitem__(self, index: int) -> Any:
        value = index
        for _ in range(20_000):
            value = (value * 31 + 7) % 1_000_003
        return torch.full((64,), float(value)), index % 10


class Pixels(Dataset):
    """Decoded photographs in memory, flipped at random and made float."""

    def __init__(self, folder: Path, length: int, size: int) -> None:
        images = ImageFiles(str(folder), lambda image: np.array(image.resize((size, size))))
        self.pixels, self.length = [images[index] for index in range(0, len(images), 4)], length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        pixels, label = self.pixels[index % len(self.pixels)]
        pixels = pixels[:, ::-1] if np.random.rand() < 0.5 else pixels
        return torch.from_numpy(pixels.transpose(2, 0, 1).astype(np.float32, order="C")), label


class Text(Dataset):
    """Passages of Python's reference manual, split into word pieces as they are read."""

    def __init__(self) -> None:
        parts = [part for text in topics.values() for part in text.split("\n\n\n")]
        self.passages = [p[at : at + 3000] for p in parts for at in range(0, len(p), 1500)]

    def __len__(self) -> int:
        return 3072

    def __getitem__(self, index: int) -> Any:
        pieces = re.findall(r"\w{1,4}|\S", self.passages[index % len(self.passages)].lower())
        return torch.tensor([zlib.crc32(piece.encode()) % 30_000 for piece in pieces])


def pad(passages: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    tokens = nn.utils.rnn.pad_sequence(passages, batch_first=True)
    return {"input_ids": tokens, "attention_mask": tokens != 0}


class Shards(IterableDataset):
    def __iter__(self) -> Any:
        worker = get_worker_info()
        for shard in range(8)[worker.id :: worker.num_workers] if worker else range(8):
            for index in range(shard * 128, shard * 128 + 128):
                time.sleep(0.002)
                yield torch.full((64,), float(index)), index % 10


def photographs(scratch: Path, count: int, size: tuple[int, int] = (500, 375)) -> Path:
    folder = scratch / f"photographs-{count}-{size[0]}"
    if not folder.exists():
        write_crops(load_photographs(), folder, count, size)
    return folder


def _jpegs(scratch: Path, count: int) -> ImageFiles:
    return ImageFiles(str(photographs(scratch, count)), training_transform(224))


def _heavy_jpegs(scratch: Path) -> Workload:
    dataset = ConcatDataset([_jpegs(scratch, 512)] * 6)
    return Workload(dataset, 1, sleep=0.024, arguments={"batch_size": 128, "shuffle": True})


def _heavy_wait(scratch: Path) -> Workload:
    dataset = Remote(ConcatDataset([_jpegs(scratch, 512)] * 2), 0.026)
    return Workload(dataset, 1, sleep=0.013, storage_is_sleep=True)


def _tensors(scratch: Path) -> Workload:
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    dataset = TensorDataset(torch.tensor(images / 16).float(), torch.tensor(labels))
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    return Workload(dataset, 15, model=model, arguments={"batch_size": 64, "shuffle": True})


def _cnn(scratch: Path) -> Workload:
    model = nn.Sequential(
        *(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 64, 3, 2), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 5)),
    )
    return Workload(Pixels(photographs(scratch, 225), 1024, 32), 3, model=model)


WORKLOADS: dict[str, Callable[[Path], Workload]] = {
    "tensors": _tensors,
    "jpeg-225": lambda scratch: Workload(_jpegs(scratch, 225), 3, sleep=0.008),
    "jpeg-512": lambda scratch: Workload(_jpegs(scratch, 512), 1, sleep=0.04),
    "wait-8ms": lambda _: Workload(Waiting(768, 0.008), 1, sleep=0.01, storage_is_sleep=True),
    "python": lambda _: Workload(PurePython(), 1, sleep=0.02),
    "cnn-cpu": _cnn,
    "jpeg-spawn": lambda scratch: Workload(_jpegs(scratch, 225), 3, sleep=0.008, context="spawn"),
    "text": lambda _: Workload(
        Text(), 1, sleep=0.008, arguments={"batch_size": 32, "shuffle": True, "collate_fn": pad}
    ),
    "large": lambda scratch: Workload(Pixels(photographs(scratch, 225), 960, 288), 1, sleep=0.02),
    "slow-few": lambda _: Workload(
        Waiting(3200, 0.15, every=320), 1, sleep=0.01, storage_is_sleep=True
    ),
    "shards": lambda _: Workload(
        Shards(), 1, sleep=0.01, storage_is_sleep=True, arguments={"batch_size": 32}
    ),
    "heavy-jpeg": _heavy_jpegs,
    "heavy-wait": _heavy_wait,
}
