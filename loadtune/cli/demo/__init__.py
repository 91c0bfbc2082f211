"""`loadtune demo`: tunes a small job on a folder of JPEGs, and then times it for real."""

import argparse
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch.utils.data import DataLoader

from loadtune.api import autotune
from loadtune.cli.demo import drawings, photographs
from loadtune.cli.demo.crops import write_crops
from loadtune.cli.demo.training import EPOCHS, loss_of, small_cnn, timed_training
from loadtune.cli.images import ImageFiles, training_transform
from loadtune.cli.tune import tune_and_report
from loadtune.records.config import UNCHANGING, Config, label
from loadtune.report.outputs import Outputs, say
from loadtune.result import Result
from loadtune.system.accelerator import devices

# Sized so that the demo takes under a minute on 2 cores.
_IMAGES = 320
_STORED_SIZE = (800, 600)
_CROP = 48
_BATCH_SIZE = 32


def run(options: argparse.Namespace) -> int:
    outputs = Outputs(options)
    tell = partial(say, file=sys.stderr if outputs.json_only else sys.stdout)
    device = devices.usable_device()
    pictures, origin = _pictures()
    tell(f"Tuning a small CNN on {_IMAGES} JPEGs.\n{origin}\n")
    with tempfile.TemporaryDirectory(prefix="loadtune-demo-") as folder:
        write_crops(pictures, Path(folder), _IMAGES, _STORED_SIZE)
        dataset = ImageFiles(folder, training_transform(_CROP))
        model = small_cnn(len(dataset.classes)).to(device)
        optimizer = torch.optim.Adam(model.parameters())
        loader = DataLoader(dataset, _BATCH_SIZE, shuffle=True)
        tune = partial(
            autotune,
            loader,
            model=model,
            step=loss_of,
            optimizer=optimizer,
            epochs=EPOCHS,
            allow=UNCHANGING,
        )
        result = tune_and_report(tune, outputs)
        _compare_settings(result, loader, model, optimizer, device, tell)
    return 0


def _pictures() -> tuple[dict[str, Image.Image], str]:
    """Returns a picture for each class, and the words that tell the user where they are from."""
    if photographs.are_installed():
        return photographs.load(), photographs.CREDIT
    origin = "loadtune drew these pictures, as scikit-image's photographs are not installed."
    return drawings.draw(), f"{origin}\n{photographs.HOW_TO_GET}"


def _compare_settings(
    result: Result,
    loader: DataLoader[Any],
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    device: torch.device,
    tell: Callable[[str], None],
) -> None:
    """Trains with the starting settings, the best stock ones and the tuned ones."""
    tell(f"\nTraining for {EPOCHS} epochs with each:")
    starting = timed_training(model, optimizer, loader, device)
    tell(f"  starting settings, {label(result.baseline)}: {starting:.2f} s")

    settings = result.loader_kwargs
    with warnings.catch_warnings():
        # torch warns of more workers than cores, but this count was measured.
        warnings.filterwarnings("ignore", "This DataLoader will create")
        stock_loader = DataLoader(loader.dataset, _BATCH_SIZE, shuffle=True, **settings)
        stock = timed_training(model, optimizer, stock_loader, device)
    # Its workers may be persistent.
    del stock_loader
    tell(f"  best for torch's own loader, {label(Config(**settings))}: {stock:.2f} s")

    tuned_loader = result.apply(loader, device=device)
    tuned = timed_training(result.apply(model), optimizer, tuned_loader, device)
    tell(f"  tuned settings, {label(result.config)}: {tuned:.2f} s")
    tell(f"  measured speed-up: {starting / tuned:.2f}; over torch's best, {stock / tuned:.2f}")
