"""Passes that the user's seeding makes alike under torch's loader are alike, and no others."""

import random

import numpy as np
import pytest
import torch
from torch.utils import data

import loadtune
from loadtune import Config
from loadtune.live import dataset_memo
from loadtune.system import twisters
from loadtune.system.rng import seed_rngs
from tests.helpers import draw_all, hazards, screen, seed_all, twin
from tests.live.test_resume import Shuffles, stored
from tests.released import Augmented
from tests.samples import Numbers

SEEDERS = {"random": random.seed, "numpy": np.random.seed, "torch": torch.manual_seed}


def noise(loader):
    """For each generator, the numbers that one pass drew from it."""
    return [tuple(column) for column in torch.cat(list(loader)).T.tolist()[1:]]


def likeness(passes):
    """For each generator: the first pass that each pass is like."""
    return [[column.index(each) for each in column] for column in zip(*passes, strict=True)]


def with_generator():
    return {"generator": torch.Generator().manual_seed(0)}


def seeded_passes(make, seeder, seeds, is_new):
    seed_all(9)
    dataset = Augmented()
    arguments = with_generator()
    passes = []
    loader = make(dataset, batch_size=4, **arguments)
    for seed in seeds:
        if seed is not None:
            SEEDERS[seeder](seed)
        passes.append(noise(make(dataset, batch_size=4, **arguments) if is_new else loader))
    return passes


@pytest.mark.parametrize("is_new", [False, True], ids=["one loader", "a loader for each pass"])
@pytest.mark.parametrize("seeder", SEEDERS)
def test_seeding_before_a_pass_counts(seeder, is_new):
    seeds = [0, 0, 1, None, 0, 1, None, None]
    ours, stock = (
        likeness(seeded_passes(kind, seeder, seeds, is_new))
        for kind in (loadtune.DataLoader, data.DataLoader)
    )
    assert ours == stock and [0, 0, 2, 3, 0, 2, 3, 7] in ours


@pytest.mark.parametrize(
    "config",
    [
        Config(num_workers=2),
        Config(num_workers=1, persistent_workers=True, across_epochs=True),
    ],
)
def test_it_counts_in_added_workers_too(config):
    def added(dataset, **arguments):
        return twin(dataset, config, **arguments)

    expected = seeded_passes(loadtune.DataLoader, "numpy", [0, 0, None, 0], False)
    assert seeded_passes(added, "numpy", [0, 0, None, 0], False) == expected


def test_it_counts_for_a_dataset_that_is_made_anew():
    passes = []
    for _ in range(3):
        np.random.seed(0)
        passes.append(noise(loadtune.DataLoader(Augmented(), 4)))
    assert likeness(passes) == [[0, 1, 2], [0, 0, 0], [0, 1, 2]]


def test_it_does_not_reach_the_users_own_workers():
    def make(dataset, **arguments):
        return loadtune.DataLoader(dataset, config=Config(num_workers=1), **arguments)

    assert likeness(seeded_passes(make, "numpy", [0, 0], False)) == [[0, 1]] * 3


def test_a_sampler_that_draws_as_it_goes_gives_the_same_order_again():
    loader = loadtune.DataLoader(Numbers(22), 4, sampler=Shuffles())
    orders = []
    for seed in (0, 0, 1, 0):
        random.seed(seed)
        np.random.seed(seed)
        orders.append([torch.cat(list(loader)).tolist()])
    assert likeness(orders) == [[0, 0, 2, 0]]


def fixed_seeds(worker):
    np.random.seed(1234 + worker)
    random.seed(torch.initial_seed())


@pytest.mark.fork
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("workers", [1, 2])
def test_a_worker_init_fn_counts(workers, persistent):
    def passes(kind, **arguments):
        loader = kind(Augmented(), 4, worker_init_fn=fixed_seeds, **arguments)
        return likeness([noise(loader) for _ in range(3)])

    settings = {"num_workers": workers, "persistent_workers": persistent}
    stock = passes(data.DataLoader, **settings)
    assert passes(loadtune.DataLoader, config=Config(**settings)) == stock
    assert stock[1] == ([0, 1, 2] if persistent else [0, 0, 0])


@pytest.mark.fork
def test_it_counts_whatever_the_count_of_workers_then_is():
    dataset = Augmented()
    passes = []
    for count in (2, 1, 3):
        config = Config(num_workers=count)
        passes.append(
            noise(loadtune.DataLoader(dataset, 2, worker_init_fn=fixed_seeds, config=config))
        )
    assert likeness(passes) == [[0, 1, 2], [0, 0, 0], [0, 1, 2]]


def seed_from_loader(worker):
    np.random.seed(data.get_worker_info().seed % 2**32)


@pytest.mark.parametrize("function", [fixed_seeds, seed_from_loader])
def test_workers_with_fixed_seeds_are_neither_dropped_nor_kept(function):
    verdict = screen(Augmented(), num_workers=2, worker_init_fn=function)
    assert ("needs-workers" in hazards(verdict)) == (function is fixed_seeds)
    for config in (Config(), Config(num_workers=2, persistent_workers=True)):
        assert any(each.covers(config) for each in verdict.hazards) == (function is fixed_seeds)


def restarted_loader():
    """Makes a loader as a new process would, in a script that seeds once at its start."""
    dataset_memo.forget_all()
    seed_all(1)
    return loadtune.DataLoader(Augmented(), 4, config=Config(), **with_generator())


@pytest.mark.parametrize("had", [1, 4, 6])
def test_it_counts_across_a_resume(had):
    def train(loader, start):
        for _ in range(start, 3):
            np.random.seed(0)
            yield from (batch.tolist() for batch in loader)

    first = restarted_loader()
    training = train(first, 0)
    for _ in range(had):
        next(training)
    state = stored(first.state_dict())
    rest = list(training)
    second = restarted_loader()
    second.load_state_dict(state)
    assert list(train(second, had // 3)) == rest


def test_a_script_that_seeds_once_is_not_given_its_first_epochs_noise_after_resuming():
    first = restarted_loader()
    list(first)
    state = stored(first.state_dict())
    expected = noise(first)
    second = restarted_loader()
    second.load_state_dict(state)
    assert noise(second) == expected


def test_a_generator_that_reading_does_not_use_is_left_exactly_as_it_was():
    before = twisters.fingerprints()
    list(loadtune.DataLoader(Numbers(8), 2, **with_generator()))
    assert twisters.fingerprints() == before


@pytest.mark.parametrize("drawn", [0, 1, 311, 312, 624])
def test_a_stamp_changes_the_state_and_no_number(drawn):
    def numbers(stamps):
        seed_all(4)
        for _ in range(drawn):
            draw_all()
        states = {twisters.fingerprints()}
        for place in [0, 1, 2] * stamps:
            twisters.stamp(place)
            states.add(twisters.fingerprints())
        assert len(states) == 1 + 3 * stamps
        return [draw_all() for _ in range(1300)]

    assert numbers(3) == numbers(0)


@pytest.mark.parametrize("count", [1, 312, 624])
def test_draws_since_seeding_are_seen_however_many(count):
    drawers = random.random, np.random.rand, lambda: torch.rand(1)
    for place, draw in enumerate(drawers):
        seed_rngs(2**60 + 12345)
        assert twisters.drawn_since(2**60 + 12345) == ()
        for _ in range(count):
            draw()
        assert twisters.drawn_since(2**60 + 12345) == (place,)
