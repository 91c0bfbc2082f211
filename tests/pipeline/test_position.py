"""Each stage's position: an epoch that starts from it gives exactly the batches still owed."""

import pickle
from contextlib import closing
from functools import partial
from itertools import islice

import pytest
import torch

from loadtune import Config, levers
from loadtune.pipeline.build import build
from loadtune.pipeline.device import CopyStream
from loadtune.pipeline.keys import Keys
from loadtune.pipeline.source import Source
from loadtune.pipeline.stage import Position
from loadtune.pipeline.switching import Switch
from tests.helpers import assert_same
from tests.samples import Augmented, Numbers

ITEMS = [[first, first + 1] for first in range(0, 24, 2)]
WORKERS = Config(num_workers=2)


def plan_for(dataset, config, device=None, **arguments):
    source = Source.of(torch.utils.data.DataLoader(dataset, 2, **arguments))
    return levers.plan_for(source, device, config)


def batches(stage, count=None):
    return [fetched.batch for fetched in islice(stage, count)]


def the_rest(dataset, stage):
    """With no workers, from the position as it would be stored."""
    with closing(stage):
        start = Position(*pickle.loads(pickle.dumps(tuple(stage.position()))))
    return batches(build(Keys(ITEMS, 7, start), plan_for(dataset, Config())))


@pytest.mark.parametrize("taken", [0, 5, 12])
@pytest.mark.parametrize("config", [Config(), WORKERS], ids=["0 workers", "2 workers"])
def test_the_rest_is_the_same_at_another_count_augmentation_included(config, taken):
    whole = batches(build(Keys(ITEMS, 7), plan_for(Augmented(), Config())))
    stage = build(Keys(ITEMS, 7), plan_for(Augmented(), config))
    assert_same(batches(stage, taken) + the_rest(Augmented(), stage), whole)


def test_delivered_batches_are_not_read_again():
    read, dataset = [], Numbers()
    dataset.read = lambda index: read.append(index) or index
    batches(build(Keys(ITEMS, 7, Position(drawn=10, owed=(8,))), plan_for(dataset, Config())))
    assert read == [16, 17, 20, 21, 22, 23]


def test_a_resumed_epoch_can_be_saved_again():
    stage = build(Keys(ITEMS, 7, Position(10, (3, 8))), plan_for(Numbers(), Config()))
    assert batches(stage, 1)[0].tolist() == ITEMS[3]
    assert [b.tolist() for b in the_rest(Numbers(), stage)] == [ITEMS[8], *ITEMS[10:]]


def test_in_the_middle_of_a_switch():
    switch = Switch(WORKERS, Config(), partial(plan_for, Numbers()), *[lambda *_: None] * 2)
    stage = build(Keys(ITEMS, 7), switch)
    seen = batches(stage, 1)
    switch.config = Config(threads=2)
    seen += batches(stage, 1) + the_rest(Numbers(), stage)
    assert [batch.tolist() for batch in seen] == ITEMS


def test_a_batch_that_was_copied_ahead_is_still_owed(fake_gpu, monkeypatch):
    device, ahead = torch.device("cuda"), Config(pin_memory=True, device_prefetch=True)
    stage = build(Keys(ITEMS, 7), plan_for(Numbers(), ahead, device), stream=CopyStream(device))
    monkeypatch.setattr(stage.upstream, "is_ready", lambda: True)
    seen = batches(stage, 3)
    assert len(fake_gpu.copies) == 4
    assert [batch.tolist() for batch in seen + the_rest(Numbers(), stage)] == ITEMS
