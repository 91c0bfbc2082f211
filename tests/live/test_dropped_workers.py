"""Reading leaves the user's workers only while nothing of it lasts in the user's process."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

from loadtune import Config
from tests.helpers import assert_same, codes, result_for
from tests.samples import Numbers

pytestmark = pytest.mark.fork
OWN = Config(num_workers=1)


class Rare(Numbers):
    """Each method writes for one sample only."""

    def __init__(self, how):
        super().__init__(24)
        self.how, self.reads, self.last = how, 0, None
        self.small, self.large = np.ones((24, 2)), torch.ones(5000, 100)
        self.records = [{"box": [1, 1], "id": index} for index in range(3000)]
        self.frame = pd.DataFrame({"x": np.ones(24)})

    def read(self, index):
        return float(self.how(self, index, 1 + (index == 13))), get_worker_info() is not None

    def state(self):
        values = self.small.tolist(), self.large.sum().item(), self.frame.x.tolist()
        return *values, copy.deepcopy(self.records), self.reads

    def small_array(self, index, factor):
        self.small[index] *= factor
        return self.small[index].sum()

    def large_tensor(self, index, factor):
        row = self.large[index]
        return (row.mul_(factor) if factor > 1 else row).sum()

    def inside_a_record(self, index, factor):
        self.records[index]["box"][0] *= factor
        return self.records[index]["box"][0]

    def in_a_frame(self, index, factor):
        if factor > 1:
            self.frame.loc[index, "x"] *= factor
        return self.frame.x[index]

    def count(self, index, factor):
        self.reads += factor - 1
        return self.reads

    def scratch(self, index, factor):
        self.last = index * factor
        return self.last


def without_workers(dataset):
    return result_for(dataset, Config(), OWN).apply(DataLoader(dataset, 4, num_workers=1))


def two_epochs(loader):
    return [torch.cat(column) for column in zip(*loader, *loader, strict=True)]


@pytest.mark.parametrize(
    "how", [Rare.small_array, Rare.large_tensor, Rare.inside_a_record, Rare.in_a_frame, Rare.count]
)
def test_a_rare_write_is_undone_and_the_workers_return(how):
    dataset = Rare(how)
    before = dataset.state()
    loader = without_workers(dataset)
    values, in_worker = two_epochs(loader)
    assert dataset.state() == before
    assert_same(values, two_epochs(DataLoader(Rare(how), 4, num_workers=1))[0])
    assert in_worker.tolist() == [False] * 12 + [True] * 36
    assert "keeps-state" in codes(loader.result)


def test_scratch_lets_them_go():
    loader = without_workers(Rare(Rare.scratch))
    assert not two_epochs(loader)[1].any() and codes(loader.result) == []


def test_reading_keeps_the_modes_that_the_workers_would_have_had():
    class Projected(Numbers):
        def read(self, index):
            return torch.ones(1, 2) @ torch.ones(2, 2)

    batches = iter(without_workers(Projected(8)))
    with torch.autocast("cpu"):
        assert next(batches).dtype == torch.float32
