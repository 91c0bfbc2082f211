"""Seeded programs whose output a release has fixed. `tests/fixtures/seeded.json` holds it.

They use only public names, so any commit can run them: `python -m tests.released` prints the file.
"""

import json
import random
from itertools import islice

import numpy as np
import torch
from torch.utils.data import DistributedSampler, get_worker_info

import loadtune


def draws():
    """Whole numbers, which are the same on every platform."""
    return [random.getrandbits(20), int(np.random.randint(2**20)), int(torch.randint(2**20, ()))]


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return torch.tensor([index, *draws()])


class AugmentedStream(torch.utils.data.IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        indices = range(worker.id, 10, worker.num_workers) if worker else range(10)
        return (torch.tensor([index, *draws()]) for index in indices)


class Shuffler:
    """A sampler of the user's own, which draws as it goes."""

    def __len__(self):
        return 10

    def __iter__(self):
        left = list(range(10))
        while left:
            yield left.pop(random.randrange(len(left)))


def seed_from_worker(worker):
    np.random.seed(torch.initial_seed() % 2**32)


MAP_STYLE = {
    "in order": dict,
    "shuffled": lambda: {"shuffle": True},
    "with a generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(5)},
    "one rank of two": lambda: {"sampler": DistributedSampler(Augmented(), 2, 1, seed=3)},
    "own sampler": lambda: {"sampler": Shuffler()},
    "usual worker_init_fn": lambda: {"shuffle": True, "worker_init_fn": seed_from_worker},
}


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def two_epochs(loader):
    """The batches, and then what the loop draws."""
    return [*(batch.tolist() for _ in range(2) for batch in loader), draws()]


def map_style(name, **settings):
    seed_all(1)
    return two_epochs(loadtune.DataLoader(Augmented(), 4, **MAP_STYLE[name](), **settings))


def stream(workers):
    seed_all(1)
    return two_epochs(loadtune.DataLoader(AugmentedStream(), 4, num_workers=workers))


def state_after_one_batch():
    seed_all(1)
    loader = loadtune.DataLoader(Augmented(), 4, shuffle=True, config=loadtune.Config())
    batches = iter(loader)
    list(islice(batches, 1))
    return loader.state_dict()


def resumed(state, **settings):
    seed_all(2)
    loader = loadtune.DataLoader(Augmented(), 4, shuffle=True, **settings)
    loader.load_state_dict(state)
    return two_epochs(loader)


if __name__ == "__main__":
    state = state_after_one_batch()
    outputs = {
        "map-style": {name: map_style(name) for name in MAP_STYLE},
        "stream": {workers: stream(workers) for workers in (0, 2)},
        "state": state,
        "resumed": resumed(state),
    }
    print(json.dumps(outputs))
