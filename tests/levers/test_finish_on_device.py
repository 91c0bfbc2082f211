from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset
from torchvision import transforms

import loadtune
from loadtune import Config
from loadtune.cache.samples.transforms import lookup_table
from tests.cache.sample_loaders import short_trials  # noqa: F401
from tests.pipelines import (
    BYTES,
    MIB,
    NORMALIZE,
    Pictures,
    assert_same_batches,
    epochs_of,
    loader_for,
    shaped,
    usual,
)

pytestmark = pytest.mark.filterwarnings("error:loadtune")


@pytest.fixture
def arrived(monkeypatch):
    """The type of each batch's pixels, as they reached the loop's process."""
    seen = []
    real = lookup_table.Uint8Image.to

    def to(image, device):
        seen.append(image.pixels.dtype)
        return real(image, device)

    monkeypatch.setattr(lookup_table.Uint8Image, "to", to)
    return seen


@pytest.mark.parametrize("rest", [{}, {"num_workers": 2}, {"sample_cache": MIB}])
def test_bytes_travel_and_the_same_floats_arrive(arrived, rest):
    assert_same_batches(lambda: Pictures(usual()), replace(BYTES, **rest))
    assert arrived[-9:] == [torch.uint8] * 9


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.usefixtures("any_gpu")
def test_on_a_gpu(arrived, ahead):
    def batches(config):
        torch.manual_seed(0)
        loader = loader_for(Pictures(usual()), config, device="cuda")
        return [(images.cpu(), images.stride()) for images, _ in loader]

    ours = batches(replace(BYTES, pin_memory=ahead, device_prefetch=ahead))
    assert arrived[-3:] == [torch.uint8] * 3
    torch.testing.assert_close(ours, batches(Config()), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("side", [9, 80])
def test_the_devices_way_of_looking_up_gives_what_the_steps_do(dtype, side):
    steps = [lambda pixels: pixels / 255, NORMALIZE, lambda image: image.to(dtype)]
    table = lookup_table.make_table(steps, lookup_table.ImageFormat(torch.Tensor, (3, side, side)))
    pixels = torch.randint(256, (5, 3, side, side), dtype=torch.uint8)
    for look_up in (lookup_table.look_up, lookup_table.look_up_with_torch):
        assert torch.equal(look_up(pixels, table), transforms.Compose(steps)(pixels))


def by_hand(self, image, index):
    return (self.transform(image) - 0.5) / 0.25, index


@pytest.mark.parametrize(
    "make",
    [
        lambda: shaped(by_hand, usual()),
        lambda: Pictures(usual(transforms.RandomErasing(0.05))),
        lambda: Pictures(usual(lambda image: image / image.max())),
        lambda: Pictures(usual(lambda image: image.flip(0))),
        lambda: Pictures(usual(lambda image: image + torch.arange(12.0))),
    ],
    ids=["by hand", "erased after", "by its maximum", "channels swapped", "by position"],
)
def test_anything_else_at_the_end_keeps_floats(arrived, make):
    with pytest.warns(UserWarning, match="finish_on_device is passed over"):
        assert_same_batches(make, BYTES)
    assert not arrived


def test_a_batch_of_images_with_different_tables_or_none():
    def make():
        plain = transforms.Compose([transforms.CenterCrop(12), transforms.ToTensor()])
        noisy = usual(lambda image: image + np.random.rand())
        return ConcatDataset([Pictures(usual()), Pictures(plain), Pictures(noisy, 2)])

    assert_same_batches(make, BYTES)


def test_a_table_is_dropped_when_the_loop_changes_its_steps():
    def run(config):
        normalize = transforms.Normalize(0.5, 0.5)
        loader = loader_for(Pictures(usual(normalize)), config)
        return epochs_of(loader, 3, lambda epoch: setattr(normalize, "mean", 0.1 * epoch))

    assert run(BYTES) == run(Config())


def test_the_users_collate_fn_gets_floats():
    with pytest.warns(UserWarning, match="only torch's own collate_fn"):
        assert_same_batches(lambda: Pictures(usual()), BYTES, collate_fn=list)


def test_it_needs_a_device():
    with pytest.warns(UserWarning, match="finish_on_device needs a device"):
        loader = loadtune.DataLoader(Pictures(usual()), 4, config=BYTES)
    assert next(iter(loader))[0].dtype == torch.float32
