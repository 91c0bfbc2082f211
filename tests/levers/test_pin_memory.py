"""Pinning, on a stand-in GPU."""

from types import SimpleNamespace

import torch

import loadtune
from loadtune import Config
from loadtune.levers.pin_memory import PinMemory
from tests.samples import Numbers

CUDA = torch.device("cuda")
SECOND_GPU = torch.device("cuda:1")


def test_pinning_happens_on_the_loaders_own_gpu(fake_gpu):
    batch = SimpleNamespace(pin_memory=lambda: str(fake_gpu.selected))
    loader = loadtune.DataLoader(
        Numbers(1), collate_fn=lambda _: batch, device=SECOND_GPU, config=Config(pin_memory=True)
    )
    assert list(loader) == ["cuda:1"]
    assert PinMemory().hazard(batch, SECOND_GPU).covers(Config(pin_memory=True))
