"""Batch samplers and streams of each shape that `iter` and `next` can be given."""

import itertools
import random

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

ROWS = 14


def own_rows():
    worker = get_worker_info()
    return range(worker.id, ROWS, worker.num_workers) if worker else range(ROWS)


class Generates:
    def __iter__(self):
        yield from self.items()


class Rewinds:
    """It is its own iterator."""

    at = 0

    def __iter__(self):
        self.at = 0
        return self

    def __next__(self):
        if self.at >= len(self.items()):
            raise StopIteration
        self.at += 1
        return self.items()[self.at - 1]


class RewindsLate(Rewinds):
    """Only its first `next` rewinds it, which is after any state could be loaded."""

    def __iter__(self):
        for self.at, item in enumerate(self.items(), 1):  # noqa: B020
            yield item


class CarriesOn(Rewinds):
    """Its cursor outlives a pass that is broken off."""

    def __iter__(self):
        return self

    def __next__(self):
        try:
            return super().__next__()
        except StopIteration:
            self.at = 0
            raise


class CarriesOnInAGenerator:
    def __init__(self):
        self.endless = (item for _ in itertools.count() for item in self.items())

    def __iter__(self):
        return itertools.islice(self.endless, 5)


class HasState:
    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class _Cursor(HasState):
    """An iterator that is not iterable, which is all that torch's loader asks for."""

    def __init__(self, owner):
        self.owner, self.at = owner, 0

    def __next__(self):
        item = Rewinds.__next__(self)
        self.owner.reads += isinstance(item, int)
        return item

    def items(self):
        return self.owner.items()


class HasIterator:
    reads = 0

    def __iter__(self):
        return _Cursor(self)


class _Batches:
    def items(self):
        return [[start, start + 1] for start in range(0, ROWS, 2)]


class _Rows(IterableDataset):
    def items(self):
        return own_rows()


SHAPES = {
    "generator": (Generates,),
    "rewinds": (Rewinds,),
    "rewinds, with a state": (HasState, Rewinds),
    "rewinds late, with a state": (HasState, RewindsLate),
    "carries on": (CarriesOn,),
    "carries on, with a state": (HasState, CarriesOn),
    "state in its iterator": (HasIterator,),
}
SAMPLERS = {name: type("Sampler", (*kinds, _Batches), {}) for name, kinds in SHAPES.items()}
SAMPLERS["carries on in a generator"] = type("Sampler", (CarriesOnInAGenerator, _Batches), {})


def _stream(number, kinds):
    """A spawned worker looks a class up by its name."""
    name = f"Stream{number}"
    globals()[name] = type(name, (*kinds, _Rows), {"__module__": __name__})
    return globals()[name]


STREAMS = {name: _stream(number, kinds) for number, (name, kinds) in enumerate(SHAPES.items())}


class Buffered(IterableDataset):
    """Shuffles within a buffer, by `choose(size)`."""

    at = 0

    def __init__(self, choose):
        self.choose = choose

    def __iter__(self):
        buffer = []
        for row in own_rows()[self.at :]:
            self.at += self.counts
            buffer.append(row)
            if len(buffer) > 4:
                yield buffer.pop(self.choose(len(buffer)))
        while buffer:
            yield buffer.pop(self.choose(len(buffer)))
        self.at = 0

    counts = 0


class LeavesOutItsBuffer(HasState, Buffered):
    counts = 1


class HasOwnGenerator(LeavesOutItsBuffer):
    def __init__(self):
        self.rng = random.Random(3)
        super().__init__(self.rng.randrange)


SHUFFLED = {
    "buffer on random": lambda: Buffered(random.randrange),
    "buffer on numpy": lambda: Buffered(np.random.randint),
    "buffer on torch": lambda: Buffered(lambda size: int(torch.randint(size, ()))),
    "state without its buffer": lambda: LeavesOutItsBuffer(random.randrange),
    "state without its buffer or generator": HasOwnGenerator,
}
