"""The next epoch's first batches are guessed. Right or wrong, the loop cannot tell."""

import itertools

import numpy as np
import pytest
import torch
from torch.utils import data

from loadtune import Config
from tests.helpers import draw_all, seed_all
from tests.pipelines import described, loader_for
from tests.samples import Numbers

pytestmark = [pytest.mark.fork, pytest.mark.filterwarnings("error:loadtune")]
AHEAD = Config(num_workers=2, persistent_workers=True, across_epochs=True)
EPOCHS = 7


class Noisy(Numbers):
    offset = 0

    def read(self, index):
        return index + self.offset + torch.rand(())


def nothing(*_):
    pass


def guesses(arguments=dict, between=nothing, step=nothing, config=AHEAD, dataset=Noisy, most=None):
    """The hits and misses of a job whose batches and streams are as with no lever or reader."""

    def run(settings):
        seed_all(0)
        loader, seen = loader_for(dataset(30), settings, **arguments()), []
        for epoch in range(EPOCHS):
            between(loader, epoch)
            seen += [(described(batch), step()) for batch in itertools.islice(loader, most)]
        own = loader.generator and loader.generator.get_state().tolist()
        return (seen, draw_all(), own), loader._loadtune.forecast

    ours, forecast = run(config)
    assert ours == run(Config())[0]
    return forecast.hits, forecast.misses


def sampled(make):
    return lambda: {"shuffle": False, "sampler": make()}


@pytest.mark.parametrize(
    "arguments",
    [
        dict,
        lambda: {"shuffle": False},
        lambda: {"drop_last": True, "generator": torch.Generator().manual_seed(1)},
        lambda: {"batch_size": 30},
        sampled(lambda: data.WeightedRandomSampler(range(1, 31), 20)),
        sampled(lambda: data.SubsetRandomSampler(range(5, 25))),
    ],
    ids=["shuffled", "in order", "own generator", "one batch", "weighted", "subset"],
)
def test_torchs_samplers_are_guessed(arguments):
    assert guesses(arguments) == (EPOCHS - 1, 0)


def test_set_epoch_is_guessed_and_a_jump_is_dropped():
    arguments = sampled(lambda: data.DistributedSampler(range(30), 2, 1))
    assert guesses(arguments, lambda loader, e: loader.sampler.set_epoch(e)) == (EPOCHS - 1, 0)
    hits, misses = guesses(arguments, lambda loader, e: loader.sampler.set_epoch(e + 9 * (e > 3)))
    assert hits >= 3 and misses >= 1


def test_a_validation_loaders_seed_is_learnt():
    assert guesses(between=lambda *_: list(data.DataLoader([1]))) == (EPOCHS - 2, 1)


def test_a_step_that_draws_is_guessed_after():
    assert guesses(step=lambda: torch.rand(()).item()) == (EPOCHS - 1, 0)


def test_it_stops_after_repeated_misses():
    assert guesses(between=lambda _, epoch: torch.rand(100 + epoch)) == (0, 3)


def test_an_epoch_that_is_left_early():
    assert guesses(most=7)[0] == 0


def test_threads():
    config = Config(threads=2, across_epochs=True)
    assert guesses(config=config, dataset=Numbers) == (EPOCHS - 1, 0)


def test_threads_see_what_the_loop_changes_between_epochs():
    class Shifted(Numbers):
        def read(self, index):
            return index + self.offset

    def shift(loader, epoch):
        loader.dataset.offset = 100 * epoch

    assert guesses(between=shift, config=Config(threads=2, across_epochs=True), dataset=Shifted)[1]


def test_nothing_is_read_past_the_last_epoch_that_was_announced():
    loader = loader_for(Noisy(30), AHEAD, epochs=2)
    assert len(list(loader)) == len(list(loader)) == 8
    assert loader._loadtune.forecast.hits == 1 and loader._loadtune.forecast.guess(4) == []


class Backwards(data.Sampler):
    def __iter__(self):
        return reversed(range(30))


def with_a_generator(length):
    dataset = Noisy(length)
    dataset.generator = np.random.default_rng(0)
    return dataset


@pytest.mark.parametrize(
    ("job", "why"),
    [
        ({"arguments": sampled(Backwards)}, "only the order of torch's own samplers"),
        ({"dataset": with_a_generator}, "would use up random numbers"),
        ({"config": Config(num_workers=1, across_epochs=True)}, "needs persistent workers"),
    ],
)
def test_where_it_is_passed_over(job, why):
    with pytest.warns(UserWarning, match=why):
        assert guesses(**job) == (0, 0)
