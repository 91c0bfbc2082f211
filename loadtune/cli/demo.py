"""`loadtune demo`"""

import argparse
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from loadtune.api import autotune
from loadtune.cli.images import ImageFiles, training_transform
from loadtune.cli.photographs import CREDIT, write_crops
from loadtune.cli.tune import report
from loadtune.pipeline.device import to_device
from loadtune.records.config import UNCHANGING, Config, label
from loadtune.report.outputs import Outputs, say
from loadtune.system.accelerator import devices
from loadtune.system.clock import perf_counter

# Sized so that the demo takes under a minute on 2 cores.
_IMAGES = 320
_STORED_SIZE = (800, 600)
_CROP = 48
_BATCH_SIZE = 32
_EPOCHS = 8


def run(options: argparse.Namespace) -> int:
    outputs = Outputs(options)
    tell = partial(say, file=sys.stderr if outputs.json_only else sys.stdout)
    device = devices.usable_device()
    tell(f"Tuning a small CNN on {_IMAGES} JPEGs.\n{CREDIT}\n")
    with tempfile.TemporaryDirectory(prefix="loadtune-demo-") as folder:
        write_crops(Path(folder), _IMAGES, _STORED_SIZE)
        dataset = ImageFiles(folder, training_transform(_CROP))
        model = _small_cnn(len(dataset.classes)).to(device)
        optimizer = torch.optim.Adam(model.parameters())
        starting = torch.utils.data.DataLoader(dataset, _BATCH_SIZE, shuffle=True)
        training: dict[str, Any] = {"model": model, "step": _loss, "optimizer": optimizer}
        tune = partial(autotune, starting, epochs=_EPOCHS, allow=UNCHANGING, **training)
        result = report(tune, outputs)
        tell(f"\nTraining for {_EPOCHS} epochs with each:")
        before = _train(model, optimizer, starting, device)
        tell(f"  starting settings, {label(result.baseline)}: {before:.2f} s")
        kwargs = result.loader_kwargs
        with warnings.catch_warnings():
            # torch warns of more workers than cores, but this count was measured.
            warnings.filterwarnings("ignore", "This DataLoader will create")
            stock = torch.utils.data.DataLoader(dataset, _BATCH_SIZE, shuffle=True, **kwargs)
            between = _train(model, optimizer, stock, device)
        del stock
        tell(f"  best for torch's own loader, {label(Config(**kwargs))}: {between:.2f} s")
        tuned = result.apply(starting, device=device)
        after = _train(result.apply(model), optimizer, tuned, device)
        tell(f"  tuned settings, {label(result.config)}: {after:.2f} s")
        tell(f"  measured speed-up: {before / after:.2f}; over torch's best, {between / after:.2f}")
    return 0


def _small_cnn(classes: int) -> nn.Module:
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


def _loss(model: nn.Module, batch: Any) -> torch.Tensor:
    images, labels = batch
    return nn.functional.cross_entropy(model(images), labels)


def _train(model: nn.Module, optimizer: Any, loader: Any, device: torch.device) -> float:
    began = perf_counter()
    for _ in range(_EPOCHS):
        for batch in loader:
            _loss(model, to_device(batch, device)).backward()
            optimizer.step()
            optimizer.zero_grad()
    devices.synchronize(device)
    return perf_counter() - began
