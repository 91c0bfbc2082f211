"""A worker count is recommended for an iterable only when the same samples arrive."""

import random

import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

from loadtune.pipeline.source import Source
from loadtune.screen.checks.verdict import DatasetTraits, Verdict
from loadtune.screen.epoch_counter import EpochCounter
from simulation.simulated_call import call
from simulation.simulator import World
from tests.helpers import codes, flat
from tests.samples import Stream, Yields

pytestmark = pytest.mark.fork


def share(items):
    worker = get_worker_info()
    return list(items)[worker.id :: worker.num_workers] if worker else list(items)


def shuffled(items, generator=random):
    return generator.sample(list(items), len(items))


def in_batches():
    return (index for start in share(range(0, 48, 4)) for index in range(start, start + 4))


def counter(dataset, seconds=60, **traits):
    return EpochCounter(
        Source.of(DataLoader(dataset, 4)),
        Verdict(forkable=True, traits=DatasetTraits(**traits)),
        0,
        seconds,
    )


@pytest.mark.parametrize(
    ("make", "code"),
    [
        (lambda: shuffled(share(range(48))), None),
        (lambda: share(shuffled(range(48))), "samples-change"),
        (lambda: ((torch.rand(2), index) for index in share(range(48))), None),
        (
            lambda: ((torch.rand(2), index) for index in share(shuffled(range(48)))),
            "samples-change",
        ),
        (lambda: ((torch.rand(2), 0) for _ in share(range(48))), "unverified-shards"),
        (
            lambda: (i for i in share(range(48)) if i < 40 or not get_worker_info()),
            "samples-change",
        ),
    ],
    ids=["shards first", "shuffles first", "augmented", "both", "nothing steady", "filters"],
)
def test_random_iterables_are_compared_by_what_is_steady(make, code):
    assert getattr(counter(Yields(make), random=True).objection(3), "code", None) == code


def test_augmentation_from_the_datasets_own_generator_is_not_taken_for_other_samples():
    generator = random.Random(0)
    dataset = Yields(lambda: ((generator.random(), index) for index in share(range(48))))
    assert counter(dataset, random=True).objection(2) is None


def test_one_worker_is_checked_too_if_the_dataset_can_tell():
    halved = Yields(lambda: range(24 if get_worker_info() else 48))
    assert counter(halved).objection(1).code == "samples-change"
    endless = counter(Stream(-1, shards=2), seconds=0.2)
    assert "unverified" in endless.objection(1).message
    assert counter(Stream(-1), knows_worker=False).objection(1) is None


def test_what_a_rare_sample_adds_up_is_found_in_the_whole_epoch():
    class Skips(Stream):
        def __iter__(self):
            for self.last in super().__iter__():
                if self.last == 40:
                    self.skipped += 1
                yield self.last

    dataset = Skips(shards=2)
    dataset.skipped = 0
    dataset.last = 0
    assert "dataset.skipped" in counter(dataset).objection(2).message and dataset.skipped == 0


def test_hugging_faces_iterables_are_not_taken_on_trust():
    datasets = pytest.importorskip("datasets")
    one, other = (
        datasets.Dataset.from_dict({"id": range(first, first + 24)}).to_iterable_dataset(shards)
        for first, shards in ((0, 2), (100, 3))
    )
    assert counter(one).objection(2) is None
    mixed = datasets.interleave_datasets([one, other])
    assert counter(mixed).objection(2).code == "samples-change"


def test_a_count_that_loses_samples_meets_an_objection():
    leaky = Yields(lambda: share(range(14 if get_worker_info() else 16)))
    objection = counter(leaky).objection(2)
    assert (objection.code, objection.numbers["samples"]) == ("samples-change", 14)


def test_so_does_one_at_which_each_worker_drops_a_short_batch():
    source = Source.of(DataLoader(Stream(16, shards=2), 16, drop_last=True))
    objection = EpochCounter(source, Verdict(forkable=True), 0, 60).objection(2)
    assert (objection.code, objection.numbers["samples"]) == ("drop-last-loss", 16)


def test_a_change_of_order_is_noted_and_only_then():
    same = counter(Yields(in_batches))
    assert same.objection(3) is None and same.order_note(3) is None
    moved = counter(Stream(24, shards=2))
    assert moved.objection(2) is None and moved.order_note(2).numbers["workers"] == 2


def test_a_pick_that_changes_the_order_says_so():
    world = World(cores=2, cpu=0.001, read=0.28, step=0.0, batches=6, batch_size=4, shards=2)
    result, _ = call(world, train_step=None)
    assert result.config.num_workers == 2
    assert "order-changes" in codes(result) and "another order" in flat(result)
    alone, _ = call(world, train_step=None, max_workers=1)
    assert "order-changes" not in codes(alone) and "another order" not in flat(alone)
