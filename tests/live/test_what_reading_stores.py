"""What reading stores is a cache only if it comes out the same in any order and from any seed."""

import functools
import random
from collections import OrderedDict, defaultdict

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

from loadtune import Config
from tests.helpers import codes, screen, twin
from tests.samples import Numbers

pytestmark = pytest.mark.fork
ONE_WORKER = Config(num_workers=1)


class Stores(Numbers):
    """Each method is one way to read."""

    def __init__(self, how):
        super().__init__(24)
        self.how = how
        self.table, self.recent, self.lists = {}, OrderedDict(), defaultdict(list)
        self.slots, self.numbers, self.seen = [None] * 24, np.full(24, -1), np.zeros(10**6, bool)
        self.chosen, self.saw_bad = None, False
        self.square = functools.lru_cache(None)(lambda index: index**2)
        self.drawn = functools.lru_cache(None)(lambda index: random.random())

    def read(self, index):
        return float(self.how(self, index)), get_worker_info() is not None

    def dict_of_results(self, index):
        if index not in self.table:
            self.table[index] = index**2
        return self.table[index]

    def results_that_samples_share(self, index):
        return self.table.setdefault(index // 8, index // 8) + random.random()

    def few_recent_results(self, index):
        self.recent.setdefault(index, index**2)
        if len(self.recent) > 3:
            self.recent.popitem(last=False)
        return self.recent[index]

    def array_of_results(self, index):
        if self.numbers[index] < 0:
            self.numbers[index] = index**2
        return self.numbers[index]

    def cached_function(self, index):
        return self.square(index)

    def draw_kept_in_a_dict(self, index):
        return self.table.setdefault(index, random.random())

    def draw_kept_in_a_list(self, index):
        if self.slots[index] is None:
            self.slots[index] = torch.rand(1).item()
        return self.slots[index]

    def choice_kept_in_an_array(self, index):
        if self.numbers[index] < 0:
            self.numbers[index] = np.random.randint(2)
        return self.numbers[index]

    def unseeded_draw_kept(self, index):
        if index not in self.table:
            self.table[index] = np.random.default_rng().random()
        return self.table[index]

    def draw_kept_by_a_cached_function(self, index):
        return self.drawn(index)

    def one_draw_for_all(self, index):
        if self.chosen is None:
            self.chosen = random.random()
        return self.chosen

    def first_sample_sets_the_scale(self, index):
        if self.chosen is None:
            self.chosen = index + 1
        return index / self.chosen

    def ids_in_order_of_sight(self, index):
        return self.table.setdefault(index, len(self.table))

    def rare_flag(self, index):
        if index == 13:
            self.saw_bad = True
        return index

    def rare_note_in_a_large_array(self, index):
        if index == 13:
            self.seen[index] = True
        return index

    def rare_note_in_a_dict_of_lists(self, index):
        if index == 13:
            self.lists["bad"].append(index)
        return index


CACHES = [
    Stores.dict_of_results,
    Stores.results_that_samples_share,
    Stores.few_recent_results,
    Stores.array_of_results,
    Stores.cached_function,
]
CHOICES = [
    Stores.draw_kept_in_a_dict,
    Stores.draw_kept_in_a_list,
    Stores.choice_kept_in_an_array,
    Stores.unseeded_draw_kept,
    Stores.draw_kept_by_a_cached_function,
    Stores.one_draw_for_all,
    Stores.first_sample_sets_the_scale,
    Stores.ids_in_order_of_sight,
]
NOTES = [Stores.rare_flag, Stores.rare_note_in_a_large_array, Stores.rare_note_in_a_dict_of_lists]


def epoch_of(loader):
    values, in_worker = map(torch.cat, zip(*loader, strict=True))
    return values.tolist(), in_worker


@pytest.mark.parametrize("how", CACHES)
def test_a_cache_keeps_the_workers(how):
    loader = twin(Stores(how))
    assert epoch_of(loader)[1].all() and codes(loader.result) == []


@pytest.mark.parametrize("how", CHOICES)
def test_a_choice_is_made_once_and_in_the_users_process(how):
    loader = twin(Stores(how), ONE_WORKER)
    values, in_worker = epoch_of(loader)
    assert not in_worker.any() and epoch_of(loader)[0] == values


@pytest.mark.parametrize("how", CHOICES)
def test_the_check_finds_such_a_choice(how):
    assert any(hazard.max_workers == 0 for hazard in screen(Stores(how)).hazards)


@pytest.mark.parametrize("how", NOTES)
def test_a_rare_note_reaches_the_loop(how):
    ours, theirs = Stores(how), Stores(how)
    epoch_of(twin(ours, ONE_WORKER))
    epoch_of(DataLoader(theirs, 4))
    assert (ours.saw_bad, ours.lists) == (theirs.saw_bad, theirs.lists)
    assert np.array_equal(ours.seen, theirs.seen)
