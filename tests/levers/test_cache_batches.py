"""The sample cache on datasets that read whole batches, where a sample may depend on the rest."""

import random
from dataclasses import replace

import pytest
import torch
from torch.utils.data import Subset

from loadtune import Config
from tests.pipelines import CACHE, assert_same_batches, epochs_of, loader_for, reads_in, store_of

pytestmark = pytest.mark.filterwarnings("error:loadtune")
# The trial on copies reads none from here on.
LATE = 96
IN_ORDER = {"batch_size": 8, "shuffle": False, "collate_fn": list}


def row(key):
    return torch.full((4,), key + 1.0)


def rows(keys):
    return list(map(row, keys))


class Batches:
    """`read` makes a batch from its keys."""

    def __init__(self, read=rows, length=128, log=None):
        self.read = read
        self.length = length
        self.log = log

    def __len__(self):
        return self.length

    def __getitem__(self, key):
        raise AssertionError("torch's loader never calls this")

    def __getitems__(self, keys):
        if self.log is not None:
            with open(self.log, "a") as file:
                file.write("read\n" * len(keys))
        return self.read(keys)


def padded(length_of):
    def read(keys):
        longest = max(map(length_of, keys))
        return [{"ids": [key] * length_of(key) + [0] * (longest - length_of(key))} for key in keys]

    return read


def assert_stops(make, why, count=3, **arguments):
    with pytest.warns(UserWarning, match=f"read alone.*{why}"):
        assert store_of(assert_same_batches(make, CACHE, count, **arguments)) is None


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.fork)])
def test_later_epochs_come_from_the_cache_also_under_a_subset(tmp_path, workers):
    log = tmp_path / "reads"
    config = replace(CACHE, num_workers=workers, persistent_workers=bool(workers))

    def make():
        return Subset(Batches(log=log), range(127, -1, -2))

    loader = assert_same_batches(make, config, ignore=("writes-files",))
    reads_in(log)
    assert len(list(loader)) == 16
    assert store_of(loader).entries == 64 and reads_in(log) <= 8


def test_ragged_samples_are_kept_where_nothing_pads_them():
    loader = assert_same_batches(
        lambda: Batches(lambda keys: [[key] * (key % 5) for key in keys]), CACHE, collate_fn=list
    )
    assert store_of(loader).entries == 128


@pytest.mark.parametrize(
    ("read", "why"),
    [
        (padded(lambda key: 1 + key % 3), "others in its batch"),
        (lambda keys: [row(key) - sum(keys) for key in keys], "others in its batch"),
        (lambda keys: [frozenset(keys) for _ in keys], "others in its batch"),
        (lambda keys: torch.stack(rows(keys)), "does not return a list"),
        (lambda keys: rows(keys[:1]), "does not return a list"),
        (lambda keys: [row(key) + random.random() for key in keys], "uses random numbers"),
        (lambda keys: [random.random() for _ in keys[1:]] * 0 + rows(keys), "others in its batch"),
    ],
    ids=["padding", "statistics", "in a set", "a tensor", "fewer", "random", "draws for a batch"],
)
def test_the_trial_refuses_samples_that_depend_on_their_batch(read, why):
    with pytest.warns(UserWarning, match=f"sample_cache is passed over.*{why}"):
        assert store_of(assert_same_batches(lambda: Batches(read), CACHE, 1, **IN_ORDER)) is None


def scaled_by_an_outlier(keys):
    return [row(key) / (2 if 101 in keys else 1) for key in keys]


def draws_for_late_batches(keys):
    if len(keys) > 1 and keys[0] >= LATE:
        random.random()
    return rows(keys)


@pytest.mark.parametrize(
    ("read", "why"),
    [
        (scaled_by_an_outlier, "others in its batch"),
        (padded(lambda key: 3 if key == 101 else 2), "others in its batch"),
        (lambda keys: rows([key for key in keys if key != 101]), "does not return a list"),
        (draws_for_late_batches, "uses random numbers"),
    ],
    ids=["statistics", "padding", "a filter", "a draw"],
)
def test_what_the_trial_missed_is_caught_on_the_first_real_batch(read, why):
    assert_stops(lambda: Batches(read), why, **IN_ORDER)


longer_when_late = padded(lambda key: 3 if key >= LATE else 2)


class Scripted:
    """A batch sampler. Its first epoch is in order; its last ends with the batch `odd`."""

    def __init__(self, odd):
        self.odd = odd
        self.epoch = 0

    def __len__(self):
        return 32

    def __iter__(self):
        batches = [list(range(first, first + 4)) for first in range(0, 128, 4)]
        return iter([*batches[:-2], self.odd] if self.epoch else batches)


@pytest.mark.parametrize(
    ("read", "odd"),
    [
        (longer_when_late, [0, 1, 2, 100]),
        (
            lambda keys: [
                (each, "x" * (key % 3))
                for key, each in zip(keys, longer_when_late(keys), strict=True)
            ],
            [0, 1, 2, 100],
        ),
        (lambda keys: [row(key) / keys.count(key) for key in keys], [0, 0, 1, 2]),
        (lambda keys: [row(key) * (0 if len(keys) == 3 else 1) for key in keys], [0, 1, 2]),
    ],
    ids=["lengths", "lengths beside ragged text", "a repeated index", "a short batch"],
)
def test_a_new_kind_of_batch_of_kept_samples_is_compared_before_it_is_delivered(read, odd):
    def run(config):
        sampler = Scripted(odd)
        arguments = {"batch_size": 1, "shuffle": False, "collate_fn": list}
        loader = loader_for(Batches(read), config, batch_sampler=sampler, **arguments)

        def between(epoch):
            sampler.epoch = epoch
            assert not (epoch and config.sample_cache) or store_of(loader).entries >= 124

        return epochs_of(loader, 2, between)

    with pytest.warns(UserWarning, match="others in its batch"):
        assert run(CACHE) == run(Config())


def test_a_batch_with_a_sample_that_draws_is_made_by_the_dataset_from_its_seed():
    def read(keys):
        return [row(key) + (random.random() if key == 101 else 0) for key in keys]

    def collate(samples):
        return samples, random.random()

    loader = assert_same_batches(lambda: Batches(read), CACHE, **IN_ORDER | {"collate_fn": collate})
    assert store_of(loader).entries == 120


def test_reading_alone_does_not_write_over_the_real_batch():
    def make():
        buffer = torch.zeros(8, 4)
        return Batches(lambda keys: list(buffer[: len(keys)].copy_(torch.stack(rows(keys)))))

    assert store_of(assert_same_batches(make, CACHE)).entries == 128


def test_hits_are_checked_now_and_then(tmp_path):
    path = tmp_path / "label"
    path.write_text("1")
    loader = loader_for(Batches(lambda keys: [int(path.read_text())] * len(keys), 16), CACHE)
    list(loader)
    batches = iter(loader)
    next(batches)
    path.write_text("2")
    with pytest.warns(UserWarning, match="read alone"):
        assert torch.cat(list(batches)).tolist() == [2] * 12


def test_a_full_cache_leaves_the_other_batches_to_the_dataset():
    def make():
        return Batches(lambda keys: [row(key).repeat(50) for key in keys])

    store = store_of(assert_same_batches(make, Config(sample_cache=40_000), **IN_ORDER))
    assert store.is_full and 8 <= store.entries < 128


def test_threads_get_no_cache():
    loader = loader_for(Batches(length=8), replace(CACHE, threads=2))
    with pytest.warns(UserWarning, match="threads share the random generators"):
        assert len(list(loader)) == 2
