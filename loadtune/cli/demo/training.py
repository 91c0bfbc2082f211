"""The demo's model and its training loop."""

from collections.abc import Iterable, Sequence

import torch
from torch import nn

from loadtune.pipeline.device import to_device
from loadtune.system.accelerator import devices
from loadtune.system.clock import perf_counter

EPOCHS = 8


def small_cnn(classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, stride=2),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, stride=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(16, classes),
    )


def loss_of(model: nn.Module, batch: Sequence[torch.Tensor]) -> torch.Tensor:
    images, labels = batch
    return nn.functional.cross_entropy(model(images), labels)


def timed_training(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    loader: Iterable[Sequence[torch.Tensor]],
    device: torch.device,
) -> float:
    """Trains for `EPOCHS`, and returns the seconds that took."""
    began = perf_counter()
    for _ in range(EPOCHS):
        for batch in loader:
            loss_of(model, to_device(batch, device)).backward()
            optimizer.step()
            optimizer.zero_grad()
    devices.synchronize(device)
    return perf_counter() - began
