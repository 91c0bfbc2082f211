"""A seed gives the batches that it gave in b1e0a8d, and what that release pickled still opens."""

import json
import pickle

import pytest

import loadtune
from loadtune import Config
from tests import released
from tests.conftest import FIXTURE

SEEDED = json.loads(FIXTURE.with_name("seeded.json").read_text())
SETTINGS = pytest.mark.parametrize(
    "settings",
    [{}, {"num_workers": 2}, {"config": Config(num_workers=1)}],
    ids=["live", "live with workers", "fixed"],
)


@SETTINGS
@pytest.mark.parametrize("name", released.MAP_STYLE)
def test_a_seed_gives_the_same_batches(name, settings):
    assert released.map_style(name, **settings) == SEEDED["map-style"][name]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_seed_gives_the_same_stream(workers):
    assert released.stream(workers) == SEEDED["stream"][str(workers)]


@SETTINGS
def test_a_saved_state_resumes_with_the_same_batches(settings):
    assert released.resumed(SEEDED["state"], **settings) == SEEDED["resumed"]


def test_a_new_state_resumes_as_that_one_does():
    assert released.resumed(released.state_after_one_batch()) == SEEDED["resumed"]


def test_a_pickled_config_and_result_open_whole():
    config, result = pickle.loads(FIXTURE.with_name("checkpoint.pickle").read_bytes())
    assert config == Config(num_workers=3, prefetch_factor=4, persistent_workers=True)
    saved = loadtune.Result.load(FIXTURE.with_name("checkpoint_result.json"))
    assert result == saved and result.to_dict() == saved.to_dict() and str(result) == str(saved)
    assert result.config.sample_cache and result.speedup > 1
    assert released.map_style("shuffled", config=config) == SEEDED["map-style"]["shuffled"]
