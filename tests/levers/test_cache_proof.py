"""The sample cache keeps only what it has verified."""

import contextlib
import os
import random
import uuid
from dataclasses import replace

import numpy as np
import pytest
import torch

from loadtune.cache.samples.code_paths import CodePath
from loadtune.state.draws import DrawDetector
from tests.cache.sample_loaders import short_trials  # noqa: F401
from tests.pipelines import CACHE, Pictures, loader_for, store_of, usual
from tests.samples import Numbers

RARE = 101


class Flaky(Numbers):
    """One file is missing in the first epoch."""

    def __init__(self, folder, how):
        super().__init__(128)
        self.path = folder / "late"
        self.how = how

    def read(self, index):
        return torch.full((32,), float(self.how(self) if index == RARE else index + 1))

    def catches(self):
        try:
            return int(self.path.read_text())
        except OSError:
            return -1

    def suppresses(self):
        with contextlib.suppress(OSError):
            return int(self.path.read_text())
        return -1

    def asks_first(self):
        return int(self.path.read_text()) if os.path.exists(self.path) else -1


def epoch_of(loader):
    return torch.cat(list(loader))[:, 0].tolist()


def cached(dataset, workers=0):
    return loader_for(dataset, replace(CACHE, num_workers=workers), shuffle=False, batch_size=16)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("how", [Flaky.catches, Flaky.suppresses, Flaky.asks_first])
def test_a_stand_in_for_a_failed_read_is_not_kept(how, workers, tmp_path):
    loader = cached(dataset := Flaky(tmp_path, how), workers)
    assert epoch_of(loader)[RARE] == -1 and store_of(loader).entries == 127
    dataset.path.write_text("7")
    assert epoch_of(loader)[RARE] == 7


def test_nor_is_one_that_fails_the_same_way_twice(tmp_path):
    loader = cached(dataset := Flaky(tmp_path, Flaky.catches))
    assert epoch_of(loader)[RARE] == epoch_of(loader)[RARE] == -1
    dataset.path.write_text("7")
    assert epoch_of(loader)[RARE] == 7


@pytest.mark.parametrize(
    "draw",
    [
        lambda _: np.random.default_rng().random(),
        lambda _: random.Random().random(),
        lambda _: np.random.RandomState().rand(),
        lambda _: random.SystemRandom().random(),
        lambda _: torch.Generator().seed() % 2**20,
        lambda _: uuid.uuid4().int % 2**20,
    ],
)
def test_a_rare_draw_from_a_new_generator_is_not_frozen(draw, tmp_path):
    loader = cached(Flaky(tmp_path, draw))
    assert len({epoch_of(loader)[RARE] for _ in range(4)}) == 4


def test_a_rare_branch_is_kept_once_it_has_given_the_same_twice(tmp_path):
    loader = cached(Flaky(tmp_path, lambda _: 5))
    for entries in (127, 128):
        epoch_of(loader)
        assert store_of(loader).entries == entries


class FilledWithScale(Numbers):
    scale = 1

    def read(self, index):
        return torch.full((32,), float(self.scale))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_change_in_the_first_epoch_ends_it(workers):
    loader = cached(dataset := FilledWithScale(64), workers)
    with pytest.warns(UserWarning, match="dataset.scale"):
        for _ in loader:
            dataset.scale = 2
    assert epoch_of(loader) == [2] * 64


@pytest.mark.fork
def test_library_calls_that_workers_replace_are_no_new_branch():
    config = replace(CACHE, num_workers=1, decode_cache=2**24, fast_kernels=True)
    loader = loader_for(Pictures(usual()), config)
    assert len(list(loader)) == 3 and store_of(loader).entries == 12


def test_a_call_is_the_same_edge_whether_its_callee_is_in_c_or_not():
    def edges(function):
        path = CodePath()
        with DrawDetector([]).tracing_calls(path.on_call):
            calls_with_one(function)
        return path.edges

    assert edges(abs) == edges(np.isscalar)


def calls_with_one(function):
    return function(1), None
