"""Datasets that share state with the loop, and others that only seem to."""

import collections
import itertools
import os
import random
import time
import types

import numpy as np
import torch

from tests.samples import Numbers

SCALE, NOTES, READS = 1, [], 0
# As a script's loop leaves it. Reading uses only an attribute of this name.
labels = None


class Slotted:
    __slots__ = ("size",)


class Uses(Numbers):
    """Each sample tells all the state that it was made from, and whether a worker made it."""

    shift = 0

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.size, self.table, self.order = 1, {"size": 1}, list(range(10_000))
        self.options, self.slotted = types.SimpleNamespace(size=1, step=0), Slotted()
        self.records, self.labels = [{"label": 0} for _ in range(100)], np.zeros(30_000_000, "i1")
        self.small, self.weights, self.slotted.size = np.zeros(4), torch.zeros(500_000), 1
        self.model, self.parent = torch.nn.Sequential(torch.nn.Linear(1, 1, False)), os.getpid()
        torch.nn.init.ones_(self.model[0].weight)

    def read(self, index):
        state = [self.size, self.table["size"], self.options.size, self.slotted.size, self.shift]
        state += [self.order[index], self.small[0], self.weights[index], getattr(self, "late", 0)]
        state += [self.records[index % 100]["label"], self.labels[index]]
        state += [SCALE, self.model(torch.ones(1)).item(), self.model.training]
        return torch.tensor([os.getpid() != self.parent, *map(float, state)])


CHANGES = {
    "attribute": lambda data, patch: setattr(data, "size", 2),
    "new attribute": lambda data, patch: setattr(data, "late", 2),
    "dict": lambda data, patch: data.table.update(size=2),
    "namespace": lambda data, patch: setattr(data.options, "size", 2),
    "slot": lambda data, patch: setattr(data.slotted, "size", 2),
    "class": lambda data, patch: patch.setattr(Uses, "shift", 2),
    "global": lambda data, patch: patch.setitem(globals(), "SCALE", 2),
    "long list": lambda data, patch: data.order.reverse(),
    "one record of many": lambda data, patch: data.records[17].update(label=2),
    "one value of a large array": lambda data, patch: data.labels.put(17, 2),
    "array": lambda data, patch: data.small.fill(2),
    "one value of a large tensor": lambda data, patch: data.weights[19].add_(1),
    "weights through data": lambda data, patch: data.model[0].weight.data.mul_(2),
    "eval mode": lambda data, patch: data.model.eval(),
}


class Writes(Numbers):
    """`how` names the method that runs for every sample, or for sample 21 alone."""

    seen_by_class = 0

    def __init__(self, how, rarely=False):
        super().__init__(32)
        self.write, self.rarely, self.parent = getattr(self, how), rarely, os.getpid()
        self.notes, self.by_key, self.keys, self.recent = [], {}, set(), collections.deque([0], 1)
        self.count, self.longest, self.seconds, self.text, self.total = 0, 0, 0.0, "", np.zeros(2)
        self.counter, self.groups = collections.Counter(), collections.defaultdict(list)
        self.visited, self.ticket, self.later = np.zeros(32, bool), itertools.count(), None
        self.buffer, self.slots, self.params = np.zeros(3), [None] * 10_000, {}
        self.first, self.last, self.chunk, self.rng = 0, 0, None, random.Random(0)

    def state(self):
        kept = (
            self.notes,
            self.by_key,
            self.keys,
            self.recent,
            self.count,
            self.longest,
            self.text,
        )
        more = (self.total, self.counter, self.groups, self.visited, self.ticket, self.later)
        return repr([*kept, *more, self.seen_by_class, self.seconds > 0, NOTES, READS])

    def read(self, index):
        value = self.write(index) if index == 21 or not self.rarely else None
        return torch.tensor([os.getpid() != self.parent, index, value or 0])

    def appends(self, index):
        self.notes.append(index)

    def notes_by_key(self, index):
        self.by_key[index] = index / 2

    def adds_to_set(self, index):
        self.keys.add(index)

    def keeps_recent(self, index):
        self.recent.append(index)

    def counts(self, index):
        self.count += 1

    def counts_from_class(self, index):
        self.seen_by_class += 1

    def keeps_record(self, index):
        self.longest = max(self.longest, index)

    def times(self, index):
        self.seconds += time.perf_counter()

    def concatenates(self, index):
        self.text += "."

    def sums_in_place(self, index):
        self.total += index

    def sums(self, index):
        self.total = self.total + index

    def counts_labels(self, index):
        self.counter[index % 3] += 1

    def groups_labels(self, index):
        self.groups[index % 3].append(index)

    def marks(self, index):
        self.visited[index] = True

    def takes_ticket(self, index):
        next(self.ticket)

    def starts_a_list(self, index):
        self.later = self.later or []
        self.later.append(index)

    def appends_to_global(self, index):
        NOTES.append(index)

    def counts_in_global(self, index):
        global READS
        READS += 1

    def keeps_last_draw(self, index):
        self.count, self.total = random.randrange(1000), np.random.rand(2)

    def keeps_unseeded_draw(self, index):
        self.seconds, self.total = time.perf_counter(), np.random.default_rng().random(2)

    def sometimes_keeps_draw(self, index):
        if random.random() < 0.3:
            self.count = random.randrange(1000)

    def keeps_parameters(self, index):
        self.params["angle"] = random.random()

    def reuses_buffer(self, index):
        self.buffer[:] = index
        return int(self.buffer.sum())

    def sets_up(self, index):
        if self.later is None:
            self.later = {"offset": 5}
        return self.later["offset"]

    def caches(self, index):
        if index not in self.by_key:
            self.by_key[index] = index * 2
        return self.by_key[index]

    def caches_in_slots(self, index):
        if self.slots[index * 313 % 10_000] is None:
            self.slots[index * 313 % 10_000] = np.full(2, index)
        return int(self.slots[index * 313 % 10_000][0])

    def keeps_chunk_open(self, index):
        if not self.first <= index < self.last:
            self.first, self.last = index // 3 * 3, index // 3 * 3 + 3
            self.chunk = np.arange(self.first, self.last)
        return int(self.chunk[index - self.first])


_METHODS = list(vars(Writes))
PILING = _METHODS[_METHODS.index("appends") : _METHODS.index("keeps_last_draw")]
HARMLESS = _METHODS[_METHODS.index("keeps_last_draw") : _METHODS.index("keeps_chunk_open") + 1]
