"""Whatever the loader chooses, and whenever, the training is the same."""

import random
from collections import namedtuple
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

import loadtune
from loadtune import Config
from loadtune.loader.epoch import Steering
from loadtune.loader.runtime import Runtime
from loadtune.screen.source import Source
from loadtune.screen.tensors import plain_tensors
from tests import samples
from tests.helpers import assert_same, draw_all, needs_fork, seed_all, tensors

pytestmark = needs_fork


class Scripted(Steering):
    def __init__(self, switches):
        super().__init__(Config())
        self.switches, self.asked, self.used, self.blamed = switches, 0, set(), []

    def before_batch(self, source):
        self.config = self.switches.get(self.asked, self.config)
        self.asked += 1

    def after_batch(self, config, parcel, keys):
        self.used.add(config)

    def blame(self, config, reason):
        super().blame(config, reason)
        self.blamed.append((config, reason))


def steered(steering):
    return mock.patch.object(Runtime, "_steering", lambda *_: steering)


class LazilyRandom(data.Sampler):
    def __iter__(self):
        return (
            (random.randrange(9) + np.random.randint(9) + int(torch.randint(9, ())))
            for _ in range(30)
        )


SAMPLERS = {
    "shuffle": lambda: {"shuffle": True},
    "generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(2)},
    "lazy": lambda: {"sampler": LazilyRandom()},
}


def train(sampler="shuffle", stop=None, seed=0, **arguments):
    seed_all(seed)
    loader = loadtune.DataLoader(samples.Augmented(30), 3, **SAMPLERS[sampler](), **arguments)
    seen = []
    for _ in range(2):
        for position, batch in enumerate(loader):
            seen.append((batch.clone(), draw_all()))
            if position == stop:
                break
    return seen


configs = st.builds(
    Config,
    num_workers=st.sampled_from([0, 1, 2, 3]),
    prefetch_factor=st.sampled_from([1, 2, 4]),
    persistent_workers=st.booleans(),
)


@settings(max_examples=25)
@given(
    switches=st.dictionaries(st.integers(0, 21), configs, min_size=1, max_size=4),
    sampler=st.sampled_from(list(SAMPLERS)),
    stop=st.sampled_from([None, 4, 9]),
    seed=st.integers(0, 99),
)
def test_switching_at_any_batch_changes_nothing(switches, sampler, stop, seed):
    expected = train(sampler, stop, seed, config=Config())
    with steered(Scripted(switches)):
        assert_same(train(sampler, stop, seed), expected)


def test_forced_switches_really_happen():
    steering = Scripted({2: Config(num_workers=2), 3: Config(num_workers=1), 9: Config()})
    with steered(steering):
        train()
    assert {config.num_workers for config in steering.used} == {0, 1, 2}


def test_0_workers_8_workers_and_live_agree():
    expected = train(config=Config())
    assert_same(train(config=Config(num_workers=8)), expected)
    assert_same(train(num_workers=2), expected)


def test_augmentation_differs_between_epochs_samples_and_ranks():
    draws = []
    for rank in range(2):
        with mock.patch("loadtune.loader.runtime.own_rank", lambda rank=rank: rank):
            draws += (
                torch.cat([batch for batch, _ in train(config=Config())])[:, 1:].flatten().tolist()
            )
    assert len(set(draws)) == len(draws) == 2 * 2 * 30 * 3


@pytest.mark.parametrize("how", ["raise", "die", "unpicklable", "hang"])
def test_a_setting_that_fails_is_dropped_and_no_batch_is_lost(how, monkeypatch):
    if how == "hang":
        monkeypatch.setattr("loadtune.loader.epoch._LEAST_PATIENCE_SECONDS", 1.0)
    steering = Scripted({2: Config(num_workers=3)})
    with steered(steering):
        assert list(loadtune.DataLoader(samples.BreaksInCrowds(how, length=20), None)) == list(
            range(20)
        )
    assert [config for config, _ in steering.blamed] == [Config(num_workers=3)]


def test_the_datasets_own_error_is_not_blamed_on_a_setting():
    steering = Scripted({1: Config(num_workers=2)})
    with steered(steering), pytest.raises(samples.OddError) as caught:
        list(loadtune.DataLoader(samples.FailsAt(5, samples.OddError("a", 7))))
    assert caught.value.line == 7 and steering.blamed == []


def test_an_exception_that_pickle_cannot_rebuild_keeps_its_type():
    dataset = samples.FailsAt(0, samples.OddError("a", 7))
    with pytest.raises(samples.OddError, match="a:7") as caught:
        list(loadtune.DataLoader(dataset, config=Config(num_workers=1)))
    assert "in read" in str(caught.value.__cause__)


@given(
    indices=st.lists(st.integers(-64, 63), min_size=1, max_size=30),
    container=st.sampled_from([list, np.array, torch.tensor]),
    size=st.integers(1, 9),
)
def test_gather_gives_what_collate_gives(indices, container, size):
    base = tensors()
    base.tensors += (torch.rand(64, 3, 4, 4).to(memory_format=torch.channels_last),)
    dataset = data.Subset(data.Subset(base, range(64)), container(indices))
    ours = list(loadtune.DataLoader(dataset, size, config=Config(gather=True)))
    theirs = list(data.DataLoader(dataset, size))
    assert_same(ours, theirs)
    assert all(part.is_contiguous() for batch in ours for part in batch)


def test_gather_reads_no_single_sample_and_spares_subclasses():
    class Doubled(data.TensorDataset):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)[0]

    split = data.random_split(tensors(), [60, 4])[0]
    with mock.patch.object(Source, "read", None):
        assert len(list(loadtune.DataLoader(split, 6, config=Config(gather=True)))) == 10
    doubled = loadtune.DataLoader(Doubled(torch.ones(2)), 2, config=Config(gather=True))
    assert next(iter(doubled)).tolist() == [2, 2]
    assert plain_tensors(Source.of(data.DataLoader(tensors(), collate_fn=list))) is None


def test_nested_batches_arrive_on_the_device():
    Pair = namedtuple("Pair", "left right")
    dataset = [{"pair": Pair(torch.ones(1), [torch.ones(1)]), "name": "a"}] * 2
    (batch,) = loadtune.DataLoader(dataset, 2, device="meta", config=Config(device_prefetch=True))
    assert batch["pair"].left.is_meta and batch["pair"].right[0].is_meta
    assert batch["name"] == ["a", "a"]
