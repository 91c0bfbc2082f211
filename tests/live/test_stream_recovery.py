"""An iterable dataset in added workers goes on exactly when they fail or go stale."""

import os
import random
import signal

import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

from tests.helpers import found, tune, twin
from tests.samples import Stream

pytestmark = pytest.mark.fork


class Scaled(IterableDataset):
    def __init__(self, shape, length=48, wait=0.0):
        self.shape = shape
        self.scale = 1
        self.indices = Stream(length, shards=2, wait=wait)

    def __iter__(self):
        for index in self.indices:
            yield self.shape(index, self.scale)


def samples_of(loader, change):
    """Those from before the change, and those from after it."""
    batches = []
    for batch in loader:
        batches.append(batch)
        if len(batches) == 3:
            change()
    return torch.cat(batches[:3]).tolist(), torch.cat(batches[3:]).tolist()


def test_after_a_change_it_goes_on_by_the_samples_ids():
    class WithIds(Scaled):
        def __iter__(self):
            return ({"id": index, "scale": self.scale} for index in Stream(48, shards=2))

    dataset = WithIds(None)
    seen = []
    for step, batch in enumerate(twin(dataset)):
        seen += zip(batch["id"].tolist(), batch["scale"].tolist(), strict=True)
        if step == 2:
            dataset.scale = 2
    assert sorted(index for index, _ in seen) == list(range(48))
    assert [scale for _, scale in seen] == [1] * 12 + [2] * 36


def test_after_a_change_samples_with_no_id_are_known_by_their_positions():
    dataset = Scaled(lambda index, scale: torch.tensor([index + 1, 1]) * scale)
    before, after = samples_of(twin(dataset), lambda: setattr(dataset, "scale", 100))
    assert {scale for _, scale in before} == {1} and {scale for _, scale in after} == {100}
    assert sorted(value // scale for value, scale in before + after) == list(range(1, 49))


def test_equal_samples_are_counted_when_workers_keep_dying():
    def dies(index, _):
        if index == 21 and get_worker_info():
            os.kill(os.getpid(), signal.SIGKILL)
        return index % 5

    assert sorted(torch.cat(list(twin(Scaled(dies)))).tolist()) == sorted(i % 5 for i in range(48))


def test_a_stream_that_could_not_be_recovered_gets_none():
    dataset = Scaled(lambda index, _: (index, random.random()), length=12, wait=0.005)
    result = tune(dataset, batch_size=1, epochs=200, max_workers=2, allow="persistent_workers")
    assert result.config.num_workers == 0
    assert "not the same on a second reading" in found(result, "unrecoverable-stream").message
