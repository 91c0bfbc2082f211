"""Whatever the loader chooses, and whenever, the training is the same."""

import os
import random
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

import loadtune
from loadtune import Config, levers
from loadtune.live import runtime
from loadtune.pipeline.events import EventQueue, ReaderFailed
from loadtune.pipeline.switching import ReaderHistory, Settings, SwitchingTransport
from loadtune.system.process.start_methods import start_method
from tests import samples
from tests.helpers import assert_same, draw_all, seed_all


class Scripted:
    """Stands in for the supervisor: it changes the settings before the batches in `switches`."""

    def __init__(self, switches, first=None):
        self.switches, self.asked, self.used = switches, 0, set()
        self.events, self.history = EventQueue(), ReaderHistory()
        self._settings = Settings(first or Config(), Config())

    @property
    def blamed(self):
        return [(each.config, each.reason) for each in self.events if type(each) is ReaderFailed]

    def settings(self):
        return self._settings

    def plan(self, config):
        return levers.plan_for(self.source, None, config)

    def stop_other_reads(self, since):
        return False

    def transport(self, keys, control, *rest):
        script, self.source = self, control.plan(Config()).source

        class Steered(SwitchingTransport):
            def __next__(self):
                if script.asked in script.switches:
                    script._settings = Settings(script.switches[script.asked], Config())
                script.asked += 1
                fetched = super().__next__()
                script.used.add(fetched.config)
                return fetched

        return Steered(keys, self, *rest)


@contextmanager
def steered(script):
    """Loaders follow `script`, and do not tune."""
    off = mock.patch.dict(os.environ, LOADTUNE_OFF="1")
    with off, mock.patch.object(runtime, "SwitchingTransport", script.transport):
        yield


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


@settings(max_examples=12 if start_method(None) == "fork" else 4)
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
    script = Scripted({2: Config(num_workers=2), 3: Config(num_workers=1), 9: Config()})
    with steered(script):
        train()
    assert {config.num_workers for config in script.used} == {0, 1, 2}


def test_0_workers_8_workers_and_live_agree():
    expected = train(config=Config())
    assert_same(train(config=Config(num_workers=8)), expected)
    assert_same(train(num_workers=2), expected)


def test_spawned_workers_agree_too():
    spawned = Config(num_workers=1, persistent_workers=True)
    assert_same(train(config=spawned, multiprocessing_context="spawn"), train(config=Config()))


def test_augmentation_differs_between_epochs_samples_and_ranks():
    draws = []
    for rank in range(2):
        with mock.patch("loadtune.pipeline.forecast.own_rank", lambda rank=rank: rank):
            draws += (
                torch.cat([batch for batch, _ in train(config=Config())])[:, 1:].flatten().tolist()
            )
    assert len(set(draws)) == len(draws) == 2 * 2 * 30 * 3


@pytest.mark.parametrize("how", ["raise", "die", "unpicklable", "hang"])
def test_a_setting_that_fails_is_dropped_and_no_batch_is_lost(how, monkeypatch):
    if how == "hang":
        monkeypatch.setattr("loadtune.pipeline.switching._LEAST_TIMEOUT_SECONDS", 1.0)
    script = Scripted({2: Config(num_workers=3)})
    with steered(script):
        assert list(loadtune.DataLoader(samples.BreaksInCrowds(how, length=20), None)) == list(
            range(20)
        )
    assert [config for config, _ in script.blamed] == [Config(num_workers=3)]


class RaisesOddly(samples.FailsAt):
    def read(self, index):
        if index == self.bad:
            raise samples.OddError("a", 7)
        return index


def test_the_datasets_own_error_is_not_blamed_on_a_setting():
    script = Scripted({1: Config(num_workers=2)})
    with steered(script), pytest.raises(samples.OddError) as caught:
        list(loadtune.DataLoader(RaisesOddly(5)))
    assert caught.value.line == 7 and script.blamed == []


def test_an_exception_that_pickle_cannot_rebuild_keeps_its_type():
    dataset = RaisesOddly(0)
    with pytest.raises(samples.OddError, match="a:7") as caught:
        list(loadtune.DataLoader(dataset, config=Config(num_workers=1)))
    assert "in read" in str(caught.value.__cause__)
