"""Jobs of many epochs. Without a GPU, the step is a sleep as long as it took on an H200."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Subset
from torchvision import models, transforms

from benchmarks.real_jobs import CLASSES, FILES, JOBS
from benchmarks.timing import Workload
from benchmarks.workloads import Remote, photographs
from loadtune.cli.images import ImageFiles, training_transform


class OneAtATime(Remote):
    """Storage that more readers cannot speed up, as a spinning disk is."""

    def __init__(self, files: Subset, seconds: float, lock: Path) -> None:
        super().__init__(files, seconds)
        self.lock = lock
        lock.touch()

    def __getitem__(self, index: int) -> Any:
        import fcntl

        with open(self.lock) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            time.sleep(self.seconds)
        return self.files[index]


@dataclass(frozen=True)
class LongJob:
    make: Callable[[Path, torch.device], Workload]
    # The least that the best stock loader ÷ ours should be. None where the job is not run.
    cpu_target: float | None
    gpu_target: float
    allow: tuple[str, ...] = ("sample_cache",)


def _with_step(work: Workload, device: torch.device, sleep: float) -> Workload:
    if device.type == "cpu":
        return replace(work, model=None, sleep=sleep)
    return replace(work, model=(work.model or models.resnet18(num_classes=CLASSES)).to(device))


def _reads(scratch: Path, transform: Callable, count: int) -> Subset:
    """Each index is cached by itself, though several share a file."""
    files = ImageFiles(str(photographs(scratch, FILES)), transform)
    return Subset(files, [index % FILES for index in range(count)])


def _small(scratch: Path, device: torch.device) -> Workload:
    return _with_step(replace(JOBS["small"].make(scratch, device), epochs=20), device, 0.0038)


def _photos(scratch: Path, device: torch.device) -> Workload:
    dataset = _reads(scratch, training_transform(224), 768 if device.type == "cpu" else 3200)
    work = Workload(dataset, 10, arguments={"batch_size": 128, "shuffle": True})
    return _with_step(work, device, 0.0237)


def _validation(scratch: Path, device: torch.device) -> Workload:
    steps = [transforms.Resize(256), transforms.CenterCrop(224)]
    transform = transforms.Compose([*steps, *training_transform(224).transforms[-2:]])
    dataset = _reads(scratch, transform, 512 if device.type == "cpu" else 1280)
    work = Workload(dataset, 20, arguments={"batch_size": 64}, trains=False)
    # A forward pass is a third of a step.
    return _with_step(work, device, 0.013 / 3)


def _slow_storage(scratch: Path, device: torch.device) -> Workload:
    dataset = _reads(scratch, training_transform(224), 768 if device.type == "cpu" else 1920)
    arguments = {"batch_size": 64, "shuffle": True}
    work = Workload(Remote(dataset, 0.03), 10, storage_is_sleep=True, arguments=arguments)
    return _with_step(work, device, 0.013)


def _slow_disk(scratch: Path, device: torch.device) -> Workload:
    work = _slow_storage(scratch, device)
    return replace(work, dataset=OneAtATime(work.dataset.files, 0.005, scratch / "disk"))


def _tiles(scratch: Path, device: torch.device) -> Workload:
    work = JOBS["tiles"].make(scratch, device)
    return replace(work, dataset=Subset(work.dataset, range(25_600)), epochs=10)


LONG_JOBS = {
    "small": LongJob(_small, 4, 4),
    "photos": LongJob(_photos, 1.7, 2.3),
    "validation": LongJob(_validation, 4, 4),
    "slow-storage": LongJob(_slow_storage, 3, 3),
    "slow-disk": LongJob(_slow_disk, 3, 3),
    "tiles": LongJob(_tiles, None, 2, ("sample_cache", "cuda_graphs")),
}
if sys.platform == "win32":
    # Its stand-in for a disk needs flock.
    del LONG_JOBS["slow-disk"]
