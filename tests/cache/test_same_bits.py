"""Random pipelines give the same values, types and strides with each lever on and off."""

import random
import warnings
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import ConcatDataset, Subset
from torchvision import transforms as v1
from torchvision.transforms import v2

from loadtune import Config
from tests.pipelines import (
    MIB,
    NORMALIZE,
    Pair,
    assert_same_batches,
    savings_of,
    shaped,
    store_of,
)


class OwnDraws:
    def __init__(self):
        self.generator = random.Random(3)

    def __call__(self, image):
        return image.rotate(90 * self.generator.randrange(4))


def dark_ones_get_noise(image):
    return image + torch.rand(()) if image.flatten()[0] < 0.1 else image


def on_pictures(t):
    return [
        lambda: t.Resize((16, 16)),
        lambda: t.CenterCrop(14),
        lambda: t.RandomCrop(12, padding=2),
        lambda: t.RandomHorizontalFlip(),
        lambda: t.ColorJitter(0.3, 0.3),
        lambda: t.RandomApply([t.Grayscale(3)], p=0.1),
        lambda: t.RandomChoice([t.RandomInvert(1.0), t.RandomEqualize(1.0)]),
        lambda: t.Grayscale(3),
        lambda: lambda image: image.point(lambda value: value // 2),
        lambda: lambda image: image.rotate(np.random.randn()),
        lambda: lambda image: image if random.random() < 0.9 else image.rotate(180),
        OwnDraws,
    ]


TO_TENSORS = [
    lambda: [v1.ToTensor()],
    lambda: [v1.PILToTensor(), v1.ConvertImageDtype(torch.float32)],
    lambda: [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)],
    lambda: [v2.ToImage(), v2.RandomVerticalFlip(), v2.ToDtype(torch.float16, scale=True)],
    lambda: [np.array, lambda array: array[..., ::-1], np.ascontiguousarray, v1.ToTensor()],
    lambda: [np.array, lambda array: torch.from_numpy(array).permute(2, 0, 1) / 255],
]
ON_TENSORS = [
    lambda: NORMALIZE,
    lambda: v2.Normalize((0.5,) * 3, (0.3,) * 3, inplace=True),
    lambda: v1.RandomErasing(0.3, inplace=True),
    lambda: nn.Sequential(nn.Tanh(), nn.ReLU()),
    lambda: lambda image: image.bfloat16(),
    lambda: lambda image: image - image.mean(),
    lambda: lambda image: image.flip(0),
    lambda: lambda image: image.transpose(1, 2),
    lambda: lambda image: image.mul_(2),
    lambda: dark_ones_get_noise,
]
SAMPLES = [
    lambda self, image, index: (self.transform(image), index),
    lambda self, image, index: Pair(self.transform(image), np.float32(index)),
    lambda self, image, index: {"x": self.transform(image), "y": {"name": f"n{index}"}},
    lambda self, image, index: [self.transform(image), self.transform(image)],
    lambda self, image, index: (self.transform(image), np.asarray(image)[::2, ::-1].copy()),
    lambda self, image, index: (self.transform(image) * 2, index),
    lambda self, image, index: ((x := self.transform(image)), x.shape[1]),
    lambda self, image, index: (self.transform(image), random.random()),
]


def random_dataset(seed):
    draw = random.Random(seed)
    t = draw.choice([v1, v2])
    steps = [make() for make in draw.choices(on_pictures(t), k=draw.randrange(4))]
    steps += draw.choice(TO_TENSORS)()
    steps += [make() for make in draw.choices(ON_TENSORS, [6, 3, *[1] * 8], k=draw.randrange(3))]
    at = draw.randrange(len(steps))
    nested = [t.Compose(steps[: at + 1]), *steps[at + 1 :]]
    sample = draw.choices(SAMPLES, [3, 2, 2, 2, 1, 1, 1, 1])[0]
    dataset = shaped(sample, t.Compose(draw.choice([steps, nested])), length=10)
    wrappers = [lambda: dataset, lambda: Subset(dataset, [7, 1, 1, 4, 9, 0])]
    return draw.choice([*wrappers, lambda: ConcatDataset([each() for each in wrappers])])()


def random_config(seed):
    draw = random.Random(f"config {seed}")
    workers = draw.choice([0, 0, 0, 2])
    levers = draw.choice(["cache", "bytes", "cache bytes"])
    config = Config(num_workers=workers, persistent_workers=draw.random() < 0.7)
    size = draw.choice([64 * MIB, 64 * MIB, 20_000])
    if "cache" not in levers:
        size = 0
    config = replace(config, sample_cache=size, finish_on_device="bytes" in levers)
    return replace(config, across_epochs=config.persistent_workers)


@pytest.mark.fork
@pytest.mark.slow
@pytest.mark.parametrize("first", [0, 30])
def test_random_pipelines_give_the_same_batches(first):
    used = Counter()
    for seed in range(first, first + 30):
        config = random_config(seed)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            loader = assert_same_batches(lambda seed=seed: random_dataset(seed), config)
        ours = [str(each.message) for each in caught if "loadtune" in str(each.message)]
        assert len(ours) <= 1 and all("is passed over" in text for text in ours), (seed, ours)
        if store_of(loader) and store_of(loader).entries:
            used["cache"] += 1
        if config.finish_on_device and savings_of(loader).tail is not None:
            used["bytes"] += 1
        if loader._loadtune.forecast.hits > 0:
            used["across"] += 1
    # A lever that was always passed over would prove nothing.
    assert used["cache"] >= 8 and used["bytes"] >= 5 and used["across"] >= 1, used
