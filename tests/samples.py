"""Datasets for the tests. They live in a module of their own so that spawned workers find them."""

import multiprocessing
import os
import random
import time

import cloudpickle
import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

SCALE = 1


class Numbers(Dataset):
    """Sample i is i, after a wait that makes workers worth having."""

    def __init__(self, length=64, wait=0.0):
        self.length, self.wait = length, wait

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.wait:
            time.sleep(self.wait)
        return self.read(index)

    def read(self, index):
        return index


class Augmented(Numbers):
    def read(self, index):
        draws = [index, random.random(), np.random.randn(), torch.rand(1).item()]
        return torch.tensor(draws, dtype=torch.float64)


class Scaled(Numbers):
    def read(self, index):
        return (index + 1) * SCALE


class SharedFile(Numbers):
    def __init__(self, path, lazy=False, **arguments):
        super().__init__(**arguments)
        path.write_bytes(b"".join(bytes([index]) * 10_000 for index in range(self.length)))
        self.path, self.file = path, None if lazy else open(path, "rb")  # noqa: SIM115

    def read(self, index):
        self.file = self.file or open(self.path, "rb")  # noqa: SIM115
        self.file.seek(index * 10_000)
        return self.file.read(10_000)[0]


class Mutating(Numbers):
    def __init__(self, data, **arguments):
        super().__init__(len(data), **arguments)
        self.data = data

    def read(self, index):
        row = self.data[index]
        row -= 1
        return row


class PrivateGenerator(Numbers):
    def __init__(self, draw, **arguments):
        super().__init__(**arguments)
        self.draw = draw

    def read(self, index):
        return float(self.draw())


class NeedsInit(Numbers):
    def read(self, index):
        return index + self.offset


def set_offset(worker):
    get_worker_info().dataset.offset = 0


class FailsAt(Numbers):
    def __init__(self, bad, value=None, **arguments):
        super().__init__(**arguments)
        self.bad, self.value = bad, value

    def read(self, index):
        if index != self.bad:
            return torch.full((3,), index)
        if isinstance(self.value, Exception):
            raise self.value
        return self.value


class BreaksInCrowds(Numbers):
    """Fine with up to two workers."""

    def __init__(self, how, **arguments):
        super().__init__(**arguments)
        self.how = how

    def read(self, index):
        worker = get_worker_info()
        if worker is not None and worker.num_workers > 2 and worker.id == 1:
            if self.how == "raise":
                raise ConnectionRefusedError("too many readers")
            if self.how == "unpicklable":
                return lambda: index
            os._exit(9) if self.how == "die" else time.sleep(600)
        return index


class Stream(IterableDataset):
    def __init__(self, length=48, shards=None, wait=0.0):
        self.length, self.shards, self.wait = length, shards, wait

    def __iter__(self):
        worker = get_worker_info() if self.shards else None
        index = 0
        while index != self.length:
            if worker is None or index % self.shards % worker.num_workers == worker.id:
                time.sleep(self.wait)
                yield index
            index += 1


class OddError(Exception):
    def __init__(self, path, line):
        super().__init__(f"{path}:{line}")
        self.line = line


class Portable:
    """Takes its lambdas and closures to a spawned worker, which pickle alone would refuse."""

    def __reduce_ex__(self, protocol):
        if multiprocessing.context.get_spawning_popen() is None:
            return super().__reduce_ex__(protocol)
        return _rebuilt, (type(self), cloudpickle.dumps(vars(self)))


def _rebuilt(kind, state):
    item = kind.__new__(kind)
    vars(item).update(cloudpickle.loads(state))
    return item


class Reads(Portable, Numbers):
    def __init__(self, read, **arguments):
        super().__init__(**arguments)
        self.read = read


class Yields(Portable, IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make())
