"""A sampler that writes to the dataset counts as the loop."""

import pytest
import torch
from torch.utils.data import DataLoader

from loadtune import Config
from tests.helpers import BRIEF, assert_same, found, result_for, tune
from tests.samples import Numbers

pytestmark = pytest.mark.fork


class Sized(Numbers):
    size = 0

    def read(self, index):
        return index, self.size


class Resizes(torch.utils.data.Sampler):
    def __init__(self, dataset, when):
        self.dataset, self.when = dataset, when

    def __iter__(self):
        self._resize("first")
        for start in range(0, 24, 4):
            self._resize("each")
            self._resize("once" if start == 12 else "")
            yield list(range(start, start + 4))
        self._resize("last")

    def _resize(self, when):
        if when == self.when:
            self.dataset.size += 1


def loader_for(when, wait=0.0):
    dataset = Sized(24, wait)
    return DataLoader(dataset, batch_sampler=Resizes(dataset, when))


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("when", ["first", "each", "once", "last"])
def test_each_batch_has_what_the_sampler_wrote_before_it(when, persistent):
    theirs, own = loader_for(when), loader_for(when)
    config = Config(num_workers=1, persistent_workers=persistent)
    ours = result_for(own.dataset, config, batch_size=None).apply(own)
    assert_same([*ours, *ours], [*theirs, *theirs])
    assert own.dataset.size == theirs.dataset.size


def test_tuning_undoes_what_it_wrote_and_adds_no_workers():
    loader = loader_for("each", wait=0.003)
    result = tune(loader, budget=BRIEF)
    assert "size" not in vars(loader.dataset) and result.config.num_workers == 0
    assert "The sampler changes dataset.size" in found(result, "shared-state").message
