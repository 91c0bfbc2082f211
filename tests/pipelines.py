"""Datasets with transforms, and a way to compare a loader's batches with a lever on and off."""

import io
from collections import namedtuple
from dataclasses import dataclass, is_dataclass

import numpy as np
import torch
from PIL import Image
from torchvision import transforms

import loadtune
from loadtune import Config
from loadtune.levers.sample_cache import store_in
from tests.helpers import WRITES, draw_all, seed_all

MIB = 2**20
CACHE = Config(sample_cache=64 * MIB)
BYTES = Config(finish_on_device=True)
NORMALIZE = transforms.Normalize((0.4, 0.5, 0.6), (0.2, 0.25, 0.3))
Pair = namedtuple("Pair", "image label")


@dataclass
class Record:
    image: object
    label: int


def picture(index, size=(24, 20)):
    pixels = np.random.default_rng(index).integers(256, size=(*size[::-1], 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


class Pictures(torch.utils.data.Dataset):
    """`shape` makes the sample from the dataset, the decoded image and the index."""

    def __init__(self, transform, length=12, shape=None, log=None):
        self.files = [picture(index) for index in range(length)]
        self.transform, self.shape, self.log = transform, shape, log

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        if self.log is not None:
            with open(self.log, "a") as file:
                file.write(f"{index}\n")
        image = Image.open(io.BytesIO(self.files[index])).convert("RGB")
        return self.sample(image, index)

    def sample(self, image, index):
        return self.transform(image), index


def shaped(sample, transform, **arguments):
    kind = type("Shaped", (Pictures,), {"sample": sample})
    return kind(transform, **arguments)


def usual(*extra):
    steps = [
        transforms.Resize((16, 16)),
        transforms.RandomCrop(12),
        transforms.RandomHorizontalFlip(),
    ]
    return transforms.Compose([*steps, transforms.ToTensor(), NORMALIZE, *extra])


def reads_in(log):
    """Since this was last asked."""
    count = len(log.read_text().split()) if log.exists() else 0
    log.write_text("")
    return count


def described(item):
    """Everything about it that a loop could tell."""
    if isinstance(item, torch.Tensor):
        bits = item.detach().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        return type(item), item.dtype, item.shape, item.stride(), bits
    if isinstance(item, np.ndarray):
        return (
            type(item),
            item.dtype,
            item.shape,
            item.strides,
            item.flags.writeable,
            item.tobytes(),
        )
    if isinstance(item, Image.Image):
        return type(item), item.mode, item.size, item.info, item.tobytes()
    if isinstance(item, dict) or is_dataclass(item):
        pairs = (item if isinstance(item, dict) else vars(item)).items()
        return type(item), [(key, described(part)) for key, part in pairs]
    if isinstance(item, list | tuple):
        return type(item), list(map(described, item))
    return type(item), item


def loader_for(dataset, config, **arguments):
    arguments = {"batch_size": 4, "shuffle": True, "device": "cpu"} | arguments
    if getattr(dataset, "log", None) is not None:
        arguments["ignore"] = WRITES
    return loadtune.DataLoader(dataset, config=config, **arguments)


def epochs_of(loader, count=3, between=lambda epoch: None, seed=0):
    """Each epoch's batches, and what the loop would draw next."""
    seed_all(seed)
    seen = []
    for epoch in range(count):
        between(epoch)
        seen.append([described(batch) for batch in loader])
    return seen, draw_all()


def assert_same_batches(make, config, count=3, **arguments):
    """`make` gives a new dataset each time. Returns the loader that had the levers on."""
    plain = Config(num_workers=config.num_workers, persistent_workers=config.persistent_workers)
    expected = epochs_of(loader_for(make(), plain, **arguments), count)
    loader = loader_for(make(), config, **arguments)
    assert epochs_of(loader, count) == expected
    return loader


def store_of(loader):
    return store_in(loader._loadtune.resources)


def savings_of(loader):
    return loader._loadtune.resources.savings
